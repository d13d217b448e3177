"""A run's media as the page shows them. Files are named by a function, since a served page and a saved one differ."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.formatting import encode_float
from ignite_trackers.media.tabular import CurveData, MediaCell, TableData, cell_text
from ignite_trackers.runs.data import RunData

Entry = dict[str, Any]

# By kind and suffix. Whatever isn't listed is only ever a download, so that no stored file runs as a page.
_TYPES = {
    "image": {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"},
    "video": {"gif": "image/gif", "mp4": "video/mp4", "webm": "video/webm", "ogg": "video/ogg"},
    "audio": {"wav": "audio/wav"},
}
DOWNLOAD = "application/octet-stream"
_MOST_CLOUD_POINTS = 3000
_MOST_COLUMNS = 200
_ROWS = 48


def type_of(kind: str, suffix: str) -> str:
    return _TYPES.get(kind, {}).get(suffix.lstrip(".").lower(), DOWNLOAD)


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def media_item(run: RunData, step: int, entry: Entry, address_of: Callable[[Path, str], str | None]) -> dict[str, Any]:
    """`address_of` takes a file and its type. It gives None for a file that is left out."""
    item = {"step": step, "caption": entry.get("caption")}
    try:
        return {**item, **_content(run, entry, address_of)}
    except Exception as error:  # A stored file can be damaged in any way.
        cause = error if type(error) in (FileNotFoundError, ValueError) else type(error).__name__
        return {**item, "note": f"Its file can't be read: {cause}."}


def _content(run: RunData, entry: Entry, address_of: Callable[[Path, str], str | None]) -> dict[str, Any]:
    kind = entry["kind"]
    if kind == "text":
        return {"text": entry["text"]}
    if kind == "histogram":
        bad = int(entry.get("nonfinite") or 0)
        note = f"{bad:,} of {bad + sum(entry['counts']):,} values are NaN or infinite, and in no bin." if bad else None
        return {**_bars(entry), "note": note}
    if "path" not in entry:
        return {"text": f"A {kind}, which the page can't show."}
    path = run.file(entry["path"])
    if kind == "curve":
        curve = CurveData.from_bytes(path.read_bytes())
        x, y = (list(map(encode_float, axis)) for axis in (curve.x, curve.y))
        return {"x": x, "y": y, "labels": [curve.x_label, curve.y_label]}
    if kind == "table":
        columns, rows = TableData.from_bytes(path.read_bytes())
        return {"columns": columns, "rows": [list(map(_cell, row)) for row in rows]}
    media_type = type_of(kind, path.suffix)
    content = _cloud(path) if kind == "point cloud" else {}
    if url := address_of(path, media_type):
        return {**content, "file": {"url": url, "type": media_type, "name": path.name}, "legend": _legend(entry)}
    return {**content, "text": f"This {kind} isn't in the saved page. It is stored as {entry['path']}"}


def _bars(entry: Entry) -> dict[str, Any]:
    """TensorBoard's bins widen away from 0. Drawn as they are, they would give a bell two humps."""
    edges = np.clip(entry["edges"], -1e300, 1e300)
    widths = np.diff(edges)[1:-1]  # The outer two may end at the lowest and the highest value.
    if len(edges) <= _ROWS or widths.max() <= 2 * widths.min():
        return {"edges": entry["edges"], "counts": entry["counts"], "labels": ["value", "count"]}
    even = np.linspace(edges[0], edges[-1], _ROWS + 1)
    labels = ["value", f"count, spread from {len(edges) - 1:,} uneven bins to {_ROWS} even ones"]
    return {"edges": even.tolist(), "counts": _counts_in(even, entry).tolist(), "labels": labels}


def _cell(cell: Any) -> Any:
    if not isinstance(cell, MediaCell):
        return cell_text(cell)
    media_type = type_of(cell.kind, cell.suffix)
    return {"url": data_url(media_type, cell.data), "type": media_type, "name": cell.caption or cell.kind}


def _cloud(path: Path) -> dict[str, Any]:
    """The first cloud of its batch, seen along the z axis."""
    points = np.load(io.BytesIO(path.read_bytes()))[0]
    shown = points[:: -(-len(points) // _MOST_CLOUD_POINTS)]
    x, y = (list(map(encode_float, axis)) for axis in shown[:, :2].T.astype(float).round(6).tolist())
    return {"x": x, "y": y, "labels": ["x", f"y ({len(shown):,} of {len(points):,} points)"], "isScatter": True}


def _legend(entry: Entry) -> list[tuple[str, str]]:
    legend = entry.get("legend")
    return [(name, str(colour)) for name, colour in legend.items()] if isinstance(legend, dict) else []


def media_steps(points: Sequence[tuple[int, Entry]]) -> dict[str, Any]:
    """The steps of one key, and for histograms the picture of them all."""
    return {"steps": [step for step, _ in points], "density": _density(points)}


def _density(points: Sequence[tuple[int, Entry]]) -> dict[str, Any] | None:
    """A column for each histogram, or for a few neighbours together, with the share of the values in each row."""
    histograms = [(step, entry) for step, entry in points if entry["kind"] == "histogram"]
    binned = [entry for _, entry in histograms if len(entry["edges"]) == len(entry["counts"]) + 1 > 1]
    if len(histograms) < 2 or not binned:
        return None
    # A chart's arithmetic would overflow near the largest float.
    low = max(min(entry["edges"][0] for entry in binned), -1e300)
    high = min(max(entry["edges"][-1] for entry in binned), 1e300)
    if high <= low:
        low, high = low - max(abs(low), 1) / 2, low + max(abs(low), 1) / 2
    rows = np.linspace(low, high, _ROWS + 1)
    width = -(-len(histograms) // _MOST_COLUMNS)
    columns = [histograms[start : start + width] for start in range(0, len(histograms), width)]
    counts = np.array([sum(_counts_in(rows, entry) for _, entry in column) for column in columns])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1e-300)
    return {
        "steps": [column[-1][0] for column in columns],
        "low": low,
        "high": high,
        # Rounded up, so that a single outlier stays visible.
        "percents": np.ceil(100 * shares - 1e-9).astype(int).tolist(),
        "badSteps": [column[-1][0] for column in columns if any(entry.get("nonfinite") for _, entry in column)],
    }


def _counts_in(rows: Any, entry: Entry) -> Any:
    """A bin's values are taken to be spread evenly over it."""
    if not len(entry["edges"]) == len(entry["counts"]) + 1 > 1:
        return np.zeros(len(rows) - 1)
    below = np.interp(rows[1:-1], entry["edges"], np.cumsum([0.0, *entry["counts"]]))
    return np.diff([0, *below, sum(entry["counts"])])
