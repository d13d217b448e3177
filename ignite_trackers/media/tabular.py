"""The stored forms of tables and curves, as trackers and the report read them. They need no torch."""

import base64
import io
import json
import math
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.formatting import number
from ignite_trackers.media.encoding import EncodedImage
from ignite_trackers.media.fonts import font_for

_PLOT = (640, 440)
_AXES = (86, 16, _PLOT[0] - 24, _PLOT[1] - 60)  # Their left, top, right and bottom edge.
_TICKS = 5


class MediaCell(NamedTuple):
    """An image or a sound in a table."""

    kind: str
    suffix: str
    data: bytes
    caption: str | None

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "data": base64.b64encode(self.data).decode()}


class TableData(NamedTuple):
    """A cell is None, a bool, a number, a string or a `MediaCell`."""

    columns: list[str]
    rows: list[list[Any]]

    def to_bytes(self) -> bytes:
        rows = [[_cell_to_json(cell) for cell in row] for row in self.rows]
        return json.dumps({"columns": self.columns, "rows": rows}, allow_nan=False).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "TableData":
        stored = json.loads(data)
        return cls(
            list(map(str, stored["columns"])), [[_cell_from_json(cell) for cell in row] for row in stored["rows"]]
        )


def _cell_to_json(cell: Any) -> Any:
    if isinstance(cell, float) and not math.isfinite(cell):
        return {"number": str(cell)}  # Strict JSON has no NaN, and a plain string would be text.
    return cell.to_json() if isinstance(cell, MediaCell) else cell


def _cell_from_json(cell: Any) -> Any:
    if not isinstance(cell, dict):
        return cell
    if "number" in cell:
        return float(cell["number"])
    return MediaCell(cell["kind"], cell["suffix"], base64.b64decode(cell["data"]), cell["caption"])


def cell_text(cell: Any) -> str:
    if cell is None:
        return ""
    return f"{cell:.6g}" if isinstance(cell, float) else str(cell)


class CurveData(NamedTuple):
    """It is stored as a table of two columns."""

    x_label: str
    y_label: str
    x: list[float]
    y: list[float]

    def as_table(self) -> TableData:
        return TableData([self.x_label, self.y_label], [list(point) for point in zip(self.x, self.y, strict=True)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "CurveData":
        (x_label, y_label), rows = TableData.from_bytes(data)
        return cls(x_label, y_label, [float(x) for x, _ in rows], [float(y) for _, y in rows])

    def draw(self) -> EncodedImage:
        """For destinations that can't plot. It uses Pillow, since Matplotlib is optional and keeps to one thread."""
        import PIL.Image
        import PIL.ImageDraw

        canvas = PIL.Image.new("RGB", _PLOT, "white")
        draw = PIL.ImageDraw.Draw(canvas)
        font = font_for(self.x_label + self.y_label, 14)
        left, top, right, bottom = _AXES
        x, x_ticks = _spread(self.x, left, right)
        y, y_ticks = _spread(self.y, bottom, top)
        for at, value in x_ticks:
            draw.line([at, top, at, bottom], "#e3e6ea")
            draw.text((at, bottom + 6), number(value), "black", font, "ma")
        for at, value in y_ticks:
            draw.line([left, at, right, at], "#e3e6ea")
            draw.text((left - 6, at), number(value), "black", font, "rm")
        is_finite = np.isfinite(x) & np.isfinite(y)
        for stretch in np.split(np.column_stack([x, y]), np.flatnonzero(~is_finite)):  # A NaN leaves a gap.
            points = stretch[np.isfinite(stretch).all(1)]
            draw.line(points.ravel().tolist(), "#1f77b4", 2)
            if len(points) < 30:
                for centre in points:
                    draw.ellipse([*(centre - 3), *(centre + 3)], "#1f77b4")
        draw.text(((left + right) / 2, _PLOT[1] - 8), " ".join(self.x_label.split()), "black", font, "md")
        side = PIL.Image.new("RGB", (bottom - top, 20), "white")
        PIL.ImageDraw.Draw(side).text((side.width / 2, 10), " ".join(self.y_label.split()), "black", font, "mm")
        canvas.paste(side.rotate(90, expand=True), (2, top))
        canvas.save(file := io.BytesIO(), "PNG", compress_level=1)
        return EncodedImage(file.getvalue(), _PLOT[1], _PLOT[0])


def _spread(values: list[float], first: int, last: int) -> tuple[Any, list[tuple[float, float]]]:
    """The values as positions between two pixels, and the position and value of each tick."""
    halves = np.array(values) / 2  # The span of the largest floats would overflow.
    finite = halves[np.isfinite(halves)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
    if low == high:
        margin = max(abs(low) / 100, 0.25)
        low -= margin
        high += margin
    ticks = zip(np.linspace(first, last, _TICKS).tolist(), (2 * np.linspace(low, high, _TICKS)).tolist(), strict=True)
    return first + (halves - low) / (high - low) * (last - first), list(ticks)
