"""Format 1 of `metrics.jsonl`, in both directions. docs/run-format.md describes it."""

import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.media import Media, Text
from ignite_trackers.core.record import Record
from ignite_trackers.media.audio import Audio
from ignite_trackers.media.files import File, Graph, Summary
from ignite_trackers.media.histogram import Bins, Histogram
from ignite_trackers.media.image import Encoded, Picture
from ignite_trackers.media.point_cloud import PointCloud
from ignite_trackers.media.video import Video
from ignite_trackers.storage.layout import store_file, store_media

FORMAT = 1

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_BLOBS = {kind.kind: kind for kind in (File, Graph, Summary)}


def encode_float(number: float) -> float | str:
    """Strict JSON has no NaN or infinity. `float` reads these strings back."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def start_line(run_id: str, name: str | None, resume_after: float | None, time: float) -> bytes:
    start = {"run_id": run_id, "name": name, "resume_after": resume_after}
    return _to_json({"format": FORMAT, "time": time, "start": start}).encode() + b"\n"


def record_line(record: Record, media: dict[str, Any]) -> bytes:
    line: dict[str, Any] = {"format": FORMAT, "step": record.step, "time": record.time}
    if record.position not in (None, record.step):
        line["position"] = record.position
    optional: dict[str, Any] = {"phase": record.phase, "partial": record.partial, "scalars": record.scalars}
    optional.update(media=media, notes=record.notes)
    line.update({name: value for name, value in optional.items() if value})
    if record.config is not None:
        line["config"] = record.config
    try:
        return _to_json(line).encode() + b"\n"
    except ValueError:
        line["scalars"] = {key: encode_float(number) for key, number in record.scalars.items()}
        return _to_json(line).encode() + b"\n"


def store(folder: Path, key: str, step: int, media: Media) -> dict[str, Any]:
    """Write a value's file, if it has one, and give its entry for the line."""
    entry: dict[str, Any] = {"kind": media.kind, **({"caption": media.caption} if media.caption else {})}
    if isinstance(media, Text):
        return {**entry, "text": media.text, "markdown": media.markdown}
    if isinstance(media, Histogram):
        bins = media.bins
        return {**entry, **bins._asdict(), "sum": encode_float(bins.sum), "sum_squares": encode_float(bins.sum_squares)}
    if isinstance(media, File):
        return {**entry, "path": store_file(folder, key, media.data)}
    if isinstance(media, Picture):
        suffix, data = "png", media.png.data
        entry.update(height=media.png.height, width=media.png.width)
    elif isinstance(media, Video):
        suffix, data = media.format, media.file
    elif isinstance(media, Audio):
        suffix, data = "wav", media.wav
        entry.update(sample_rate=media.sample_rate)
    elif isinstance(media, PointCloud):
        np.save(file := io.BytesIO(), media.points)
        suffix, data = "npy", file.getvalue()
    else:
        suffix, data = "pb", media.data  # type: ignore[attr-defined]
    return {**entry, "path": store_media(folder, key, step, suffix, data)}


def restore(entry: dict[str, Any], resolve: Callable[[str], Path]) -> Media:
    """The value that `store` wrote, with the same encoded bytes. `resolve` finds a file of the run."""
    kind, caption = entry["kind"], entry.get("caption")
    if kind == Text.kind:
        return Text(entry["text"], markdown=entry["markdown"])
    if kind == Histogram.kind:
        fields = {name: entry[name] for name in Bins._fields}
        bins = Bins(**{**fields, "sum": float(entry["sum"]), "sum_squares": float(entry["sum_squares"])})
        return _encoded(Histogram, 0, None, bins=bins, flaw=lambda: None)
    path = resolve(entry["path"])
    if kind == Video.kind:
        return Video(path, caption=caption)
    data = path.read_bytes()
    if kind == Picture.kind:
        return _encoded(Picture, len(data), caption, png=Encoded(data, entry["height"], entry["width"]))
    if kind == Audio.kind:
        return _encoded(Audio, len(data), caption, wav=data, sample_rate=entry["sample_rate"])
    if kind == PointCloud.kind:
        points = np.load(io.BytesIO(data))
        return PointCloud(points[..., :3], points[..., 3:].astype(np.uint8) if points.shape[-1] > 3 else None, caption)
    return _BLOBS[kind](data)


def _encoded(kind: type[Media], nbytes: int, caption: str | None, **results: Any) -> Media:
    """A value whose encoding is already known, and whose raw data is gone."""
    media = kind.__new__(kind)
    Media.__init__(media, nbytes, caption)
    vars(media).update(results)
    return media
