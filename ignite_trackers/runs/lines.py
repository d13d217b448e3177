"""Reads `metrics.jsonl` line by line, and says what is wrong with the lines that it can't use."""

import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import TrackerWarning
from ignite_trackers.storage.run_format import FORMAT

_MOST_LINES_NAMED = 10
_TYPES: dict[str, Any] = {
    "step": int,
    "time": (int, float),
    "position": (int, float),
    "phase": str,
    "start": dict,
    "scalars": dict,
    "media": dict,
    "config": dict,
    "notes": dict,
}


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from enumerate(file, 1)


def read_lines(path: Path, take: Callable[[int, dict[str, Any]], None]) -> None:
    """Give each usable line to `take`, with its number. Damaged ones are skipped with one warning."""
    damaged = []
    torn = None
    usable = 0
    for number, text in numbered_lines(path):
        if text.isspace():
            continue
        try:
            line = parse(text)
        except _NewerFormat as newer:
            raise ValueError(
                f"Line {number} of {path} is in format {newer}, and this release reads format {FORMAT}. "
                "Upgrade ignite-trackers."
            ) from None
        except (ValueError, TypeError, RecursionError, OverflowError):
            if text.endswith("\n"):
                damaged.append(number)
            else:
                torn = number
            continue
        usable += 1
        take(number, line)
    if damaged and not usable:
        raise ValueError(
            f"No line of {path} is a record. It must be saved as UTF-8, with one JSON object on each line."
        )
    if damaged:
        more = f" and {len(damaged) - _MOST_LINES_NAMED} more" if len(damaged) > _MOST_LINES_NAMED else ""
        named = ", ".join(f"line {number}" for number in damaged[:_MOST_LINES_NAMED])
        warnings.warn(f"{path} is damaged at {named}{more}. The rest was read.", TrackerWarning, stacklevel=4)
    if torn:
        message = (
            f"The last line of {path}, line {torn}, is incomplete and was skipped: its run was killed or is writing."
        )
        warnings.warn(message, TrackerWarning, stacklevel=4)


class _NewerFormat(Exception):
    pass


def parse(text: str) -> dict[str, Any]:
    line = json.loads(text)
    if type(line) is not dict or type(line.get("format")) is not int:
        raise ValueError
    if line["format"] > FORMAT:
        raise _NewerFormat(line["format"])
    if not all(isinstance(value, _TYPES.get(name, object)) for name, value in line.items()):
        raise ValueError
    if "start" in line:
        if not isinstance(line["start"].get("resume_after") or 0, (int, float)):
            raise ValueError
    elif not -(2**63) <= line.get("step") < 2**63:  # type: ignore[operator]
        raise ValueError
    if "scalars" in line:
        line["scalars"] = {key: float(value) for key, value in line["scalars"].items()}
    if "media" in line and not all(isinstance(entry, dict) and "kind" in entry for entry in line["media"].values()):
        raise ValueError
    if "notes" in line:
        _check_notes(line["notes"])
    return line


def _check_notes(notes: dict[str, Any]) -> None:
    if not isinstance(notes.get("environment", {}), dict) or not isinstance(notes.get("seconds", {}), dict):
        raise ValueError
    if not all(isinstance(seconds, (int, float)) for seconds in notes.get("seconds", {}).values()):
        raise ValueError
    if not all(isinstance(found, dict) and {"kind", "message"} <= found.keys() for found in notes.get("findings", ())):
        raise ValueError
