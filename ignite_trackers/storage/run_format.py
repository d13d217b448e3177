"""Writes the lines of `metrics.jsonl`, in format 1. docs/run-format.md describes it."""

import json
from typing import Any

from ignite_trackers.core.formatting import encode_float
from ignite_trackers.core.record import Record

FORMAT = 1
Line = dict[str, Any]  # A start or a record, as JSON gives it.

# What each new point of a start replaces on its own curve.
NOTHING = "nothing"
POINTS = "points"  # The stored point at its step.
TAILS = "tails"  # That one and all later ones, unless the curve has no earlier point.
# These are logged without a step, so a later one is another version and replaces no point.
UNSTEPPED_KINDS = ("file", "graph")
OUTPUT_TAG = "captured output"  # In event files, the text that the note "output" is in `metrics.jsonl`.

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def start_line(run_id: str, name: str | None, resume_after: float | None, replaces: str | None, time: float) -> bytes:
    start = {"run_id": run_id, "name": name, "resume_after": resume_after}
    if replaces:
        start["replaces"] = replaces
    return _to_json({"format": FORMAT, "time": time, "start": start}).encode() + b"\n"


def record_line(record: Record, media: dict[str, Any]) -> bytes:
    line: dict[str, Any] = {"format": FORMAT, "step": record.step, "time": record.time}
    if record.position not in (None, record.step):
        line["position"] = record.position
    optional: dict[str, Any] = {"phase": record.phase, "partial": record.partial, "late": record.late}
    optional.update(scalars=record.scalars, media=media, notes=record.notes)
    line.update({name: value for name, value in optional.items() if value})
    if record.config is not None:
        line["config"] = record.config
    try:
        return _to_json(line).encode() + b"\n"
    except ValueError:
        line["scalars"] = {key: encode_float(number) for key, number in record.scalars.items()}
        return _to_json(line).encode() + b"\n"
