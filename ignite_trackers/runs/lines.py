"""Reads `metrics.jsonl` line by line, and says what is wrong with the lines that it can't use."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import warn
from ignite_trackers.core.formatting import printable, some_of
from ignite_trackers.runs.fields import START, WrongField, checked, drop_wrong_fields, whole_number
from ignite_trackers.storage.run_format import FORMAT

_MOST_LINES_NAMED = 10
_NOT_JSON = "it is no JSON object"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from enumerate(file, 1)


def read_lines(path: Path, damage: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each usable line with its number. What is damaged is left out, with a warning that is added to `damage`."""
    damaged: dict[int, str] = {}
    torn = None
    usable = 0
    for number, text in numbered_lines(path):
        if text.isspace():
            continue
        try:
            line, wrong = parse(text)
        except _NewerFormat as newer:
            raise ValueError(
                f"Line {number} of {path} is in format {newer}, and this release reads format {FORMAT}. "
                "Upgrade ignite-trackers."
            ) from None
        except WrongField as error:
            damaged[number] = str(error)
            continue
        except (ValueError, RecursionError):
            if text.endswith("\n"):
                damaged[number] = _NOT_JSON
            else:
                torn = number
            continue
        if wrong:
            damaged[number] = wrong[0]
        usable += 1
        yield number, line
    if damaged and not usable:
        raise ValueError(f"No line of {path} is a record. {_cause(damaged)}")
    if damaged:
        damage.append(f"{path} is damaged at {_describe(damaged)}")
        warn(damage[-1])
    if torn:
        message = (
            f"The last line of {path}, line {torn}, is incomplete and was skipped: its run was killed or is writing."
        )
        damage.append(message)
        warn(message)


def _cause(damaged: dict[int, str]) -> str:
    for number, reason in damaged.items():
        if reason != _NOT_JSON:
            return f"In line {number}, {printable(reason)}. Another program may have written the file."
    return "It must be saved as UTF-8, with one JSON object on each line."


def _describe(damaged: dict[int, str]) -> str:
    named = list(damaged)[:_MOST_LINES_NAMED]
    where = some_of([f"line {number}" for number in damaged], _MOST_LINES_NAMED)
    reasons = " ".join(f"In line {number}, {printable(damaged[number])}." for number in named)
    return f"{where}. The rest was read. {reasons}"


class _NewerFormat(Exception):
    pass


def parse(text: str) -> tuple[dict[str, Any], list[str]]:
    """The line without the fields that are wrong, and what is wrong with those. It raises if nothing can be used."""
    line = json.loads(text)
    if type(line) is not dict:
        raise ValueError(_NOT_JSON)
    if checked("format", whole_number, line.get("format")) > FORMAT:
        raise _NewerFormat(int(line["format"]))
    if line.get("start") is not None:
        line["start"] = checked("start", START, line["start"])
    else:
        line["step"] = checked("step", whole_number, line.get("step"))
    return line, drop_wrong_fields(line)
