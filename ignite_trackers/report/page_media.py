"""The media of the page, as the data that its script steps through."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any

from ignite_trackers.media.tabular import CurveData, MediaCell, TableData, cell_text
from ignite_trackers.runs.data import RunData

_BYTES_IN_ALL = 4 * 2**20
_MOST_STEPS = 100
_LARGEST_FILE = 8 * 2**20
_LARGEST_IMAGE = (720, 720)
_MOST_ROWS = 200
_LONGEST_TEXT = 20_000
_TYPES = {"gif": "image/gif", "mp4": "video/mp4", "webm": "video/webm", "wav": "audio/wav", "png": "image/png"}
_SHOWN = ("image", "video", "audio", "text", "histogram", "table", "curve")


def media_data(runs: Sequence[RunData], full: bool, notices: list[str]) -> list[dict[str, Any]]:
    """Each key's last value is always there, and as many earlier ones, evenly spread, as fit."""
    keys = [(place, run, key, points) for place, run in enumerate(runs) for key, points in run.media.items()]
    found = []
    thinned = 0
    for place, run, key, points in keys:
        last = _item(run, *points[-1], full)
        count = len(points) if full else min(_MOST_STEPS, max(1, _BYTES_IN_ALL // len(keys) // len(str(last))))
        chosen = sorted(
            {round(index * (len(points) - 1) / (count - 1)) for index in range(count - 1)} - {len(points) - 1}
        )
        thinned += len(chosen) + 1 < len(points)
        found.append(
            {"run": place, "key": key, "items": [*(_item(run, *points[index], full) for index in chosen), last]}
        )
    if thinned:
        notices.append(f"Of {thinned:,} media keys, only some steps are shown. --full keeps all.")
    return found


def _item(run: RunData, step: int, entry: dict[str, Any], full: bool) -> dict[str, Any]:
    item = {"step": step, "caption": entry.get("caption")}
    try:
        return {**item, **_content(run, entry, full)}
    except Exception:  # A stored file can be damaged in any way.
        return {**item, "text": "Its file can't be read."}


def _content(run: RunData, entry: dict[str, Any], full: bool) -> dict[str, Any]:
    kind = entry["kind"]
    if kind == "text":
        is_cut = len(entry["text"]) > _LONGEST_TEXT and not full
        return {
            "text": entry["text"][:_LONGEST_TEXT] + "\n(The rest is left out. --full keeps it.)"
            if is_cut
            else entry["text"]
        }
    if kind == "histogram":
        return {"edges": entry["edges"], "counts": entry["counts"]}
    if kind not in _SHOWN:
        return {"text": f"A {kind}" + (f", stored as {entry['path']}" if "path" in entry else "")}
    path = run.file(entry["path"])
    if kind == "image":
        return {"url": _url("png", _thumbnail(path, full)), "legend": _legend(entry)}
    if path.stat().st_size > _LARGEST_FILE and not full and kind != "table":
        return {"text": f"It is too large to be shown without --full. It is stored as {entry['path']}"}
    if kind == "curve":
        curve = CurveData.from_bytes(path.read_bytes())
        x, y = ([value if abs(value) < 1e300 else None for value in axis] for axis in (curve.x, curve.y))
        return {"x": x, "y": y, "labels": [curve.x_label, curve.y_label]}
    if kind == "table":
        columns, rows = TableData.from_bytes(path.read_bytes())
        shown = rows if full else rows[:_MOST_ROWS]
        more = (
            f"These are the first {len(shown):,} of {len(rows):,} rows. --full keeps all."
            if len(shown) < len(rows)
            else ""
        )
        return {"columns": columns, "rows": [list(map(_cell, row)) for row in shown], "text": more}
    return {"url": _url(path.suffix[1:], path.read_bytes())}


def _cell(cell: Any) -> dict[str, str]:
    return {"url": _url(cell.suffix, cell.data)} if isinstance(cell, MediaCell) else {"text": cell_text(cell)}


def _url(suffix: str, data: bytes) -> str:
    return f"data:{_TYPES[suffix]};base64,{base64.b64encode(data).decode()}"


def _thumbnail(path: Any, full: bool) -> bytes:
    import PIL.Image

    with PIL.Image.open(path, formats=["PNG", "JPEG"]) as picture:
        if not full:
            picture.thumbnail(_LARGEST_IMAGE)
        picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _legend(entry: dict[str, Any]) -> list[tuple[str, str]]:
    legend = entry.get("legend")
    pairs = legend.items() if isinstance(legend, dict) else ()
    return [(name, colour) for name, colour in pairs if re.fullmatch("[0-9a-f]{6}", str(colour))]
