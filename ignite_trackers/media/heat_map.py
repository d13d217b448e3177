"""A square matrix with class names on both axes, drawn with Pillow so that it needs no plotting library."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import Array, HostCopy
from ignite_trackers.core.libraries import import_pillow
from ignite_trackers.media.fonts import font_for
from ignite_trackers.media.image import Picture

_PALE = np.array([246, 250, 255])
_DARK = np.array([12, 60, 130])
_NOT_FINITE = (220, 60, 60)
_FONT_SIZE = 22  # Large for its cell, because TensorBoard's cards shrink pictures to less than half.
_LINE = 26
_LONGEST_NAME = 24
_MOST_CLASSES_WITH_NUMBERS = 30


class HeatMap(Picture):
    """Row `i` and column `j` show `matrix[i, j]`. For Ignite's confusion matrix, rows are the true classes."""

    def __init__(self, matrix: torch.Tensor | Array, names: Sequence[str]) -> None:
        import_pillow()
        self._matrix = HostCopy(matrix)
        self._names = [_shorten(" ".join(name.split())) for name in names]
        super().__init__(self._matrix.nbytes)

    def pixels(self) -> Array:
        import PIL.Image
        import PIL.ImageDraw
        import PIL.ImageFont

        matrix = self._matrix.read().astype(np.float64)
        count = len(self._names)
        font = font_for("".join(self._names), _FONT_SIZE)
        numbered = count <= _MOST_CLASSES_WITH_NUMBERS
        cell = 44 if numbered else max(1, 1200 // count)
        side = cell * count
        shade = _shades(matrix)
        colours = (_PALE + shade[..., None] * (_DARK - _PALE)).astype(np.uint8)
        colours[~np.isfinite(matrix)] = _NOT_FINITE

        labels = self._labels(font, cell)
        margin = labels.width
        canvas = PIL.Image.new("RGB", (margin + side + 8 + _LINE, side + margin + 8 + _LINE), "white")
        canvas.paste(PIL.Image.fromarray(colours).resize((side, side), PIL.Image.Resampling.NEAREST), (margin, 8))
        canvas.paste(labels, (0, 8))
        canvas.paste(labels.rotate(90, expand=True), (margin, side + 8))
        # Right of the rows and below the columns.
        for text, angle, corner in (
            ("true", 270, (margin + side + 8, 8)),
            ("predicted", 0, (margin, side + margin + 8)),
        ):
            strip = PIL.Image.new("RGB", (max(side, 5 * _LINE), _LINE), "white")
            PIL.ImageDraw.Draw(strip).text(
                (max(side / 2, font.getlength(text) / 2), _LINE / 2), text, "#555", font, "mm"
            )
            canvas.paste(strip.rotate(angle, expand=True), corner)
        if numbered:
            draw = PIL.ImageDraw.Draw(canvas)
            widest = max(font.getlength(_cell_text(value)) for value in matrix.flat)
            font = PIL.ImageFont.load_default(min(_FONT_SIZE, _FONT_SIZE * (cell - 4) / widest))
            for (row, column), value in np.ndenumerate(matrix):
                centre = (margin + (column + 0.5) * cell, 8 + (row + 0.5) * cell)
                draw.text(centre, _cell_text(value), "white" if shade[row, column] > 0.5 else "black", font, "mm")
        return np.asarray(canvas)

    def _labels(self, font: Any, cell: int) -> Any:
        """The names as a strip, one for each row. Where rows are thinner than text, only some are named."""
        import PIL.Image
        import PIL.ImageDraw

        width = math.ceil(max(map(font.getlength, self._names))) + _LINE
        strip = PIL.Image.new("RGB", (width, cell * len(self._names)), "white")
        draw = PIL.ImageDraw.Draw(strip)
        for row in range(0, len(self._names), math.ceil(_LINE / cell)):
            draw.text((width - _LINE / 2, max((row + 0.5) * cell, _LINE / 2)), self._names[row], "black", font, "rm")
        return strip


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def _shades(matrix: Array) -> Array:
    finite = np.where(np.isfinite(matrix), matrix, 0.0)
    low = min(finite.min(), 0.0)
    return np.asarray((finite - low) / (finite.max() - low or 1.0))


def _cell_text(value: float) -> str:
    if value.is_integer() and abs(value) < 100_000:
        return str(int(value))
    return f"{value:.2f}" if abs(value) < 100 else f"{value:.1e}".replace("e+0", "e")
