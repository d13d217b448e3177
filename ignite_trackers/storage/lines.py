"""Reads the lines of one `metrics.jsonl`: forward from where it stopped, or backward from the end."""

import codecs
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.formatting import printable, some_of
from ignite_trackers.storage.fields import NOT_JSON, NewerFormat, WrongField, parse
from ignite_trackers.storage.run_format import FORMAT, Line
from ignite_trackers.storage.source import Bookmark, Budget, Tail

_CHUNK_BYTES = 2**14
_BYTES_OF_A_TAIL = 2**20
_MOST_LINES_NAMED = 10


class LineFile:
    """Gives each usable line once. With a `tail` it skips most of those that are there already.

    It raises a `ValueError` for a file with no usable line or in a newer format. If the file `is_part`, that is only
    `damage`, since the run can be read without it.
    """

    def __init__(self, path: Path, tail: Tail | None = None, is_part: bool = False) -> None:
        self.path = path
        self.tail = tail
        self._is_part = is_part
        self._bookmark = Bookmark(path)
        self._number = 1  # Of the line at the bookmark.
        self._damaged: dict[int, str] = {}
        self._damage_in_tail: str | None = None
        self._is_torn = False
        self._has_records = False

    def new_lines(self, budget: Budget | None = None) -> Iterator[Line]:
        budget = budget or Budget()
        with self._bookmark.open() as file:
            self._is_torn = False
            if self.tail and not self._has_records:
                first = file.readline()
                end = file.seek(0, os.SEEK_END)
                end -= len(unended_line(self.path, end))
                # The first line has the run's name. If it is unusable, only reading all can tell what the file is.
                if len(first) < end and (line := parse_or_none(first)):
                    self._has_records = True
                    self._bookmark.offset = end
                    yield line
                    yield from reversed(list(_tail_backward(self.path, self.tail, len(first), end, self._look_at)))
                file.seek(self._bookmark.offset)
            for text in file:
                if budget.left <= 0 and text.endswith(b"\n"):  # A torn end is nothing to come back for.
                    budget.unread += len(text) + max(os.fstat(file.fileno()).st_size - file.tell(), 0)
                    return
                offset = self._bookmark.offset
                if line := self._take(text):
                    yield line
                budget.left -= self._bookmark.offset - offset
                if not text.endswith(b"\n"):  # What is written from now on belongs to this line.
                    break
        if self._damaged and not (self._has_records or self._is_part):
            raise ValueError(f"No line of {self.path} is a record. {_cause(self._damaged)}")

    def _take(self, text: bytes) -> Line | None:
        is_ended = text.endswith(b"\n")
        try:
            line, fault = _line_and_fault(text)
        except NewerFormat as newer:
            if not self._is_part:
                raise ValueError(
                    f"Line {self._number} of {self.path} is in format {newer}, and this release reads format {FORMAT}. "
                    "Upgrade ignite-trackers."
                ) from None
            line, fault = None, f"the format is {newer}"
        if line is None and fault in (None, NOT_JSON) and not is_ended:  # It is read again once it is whole.
            self._is_torn = fault is not None
            return None
        if fault:
            self._damaged[self._number] = fault
        self._has_records |= line is not None
        self._bookmark.offset += len(text)
        self._number += is_ended
        return line

    def _look_at(self, text: bytes) -> Line | None:
        try:
            line, fault = _line_and_fault(text)
        except NewerFormat as newer:
            line, fault = None, f"the format is {newer}"
        self._damage_in_tail = fault or self._damage_in_tail
        return line

    def damage(self) -> list[str]:
        """What has been left out so far. After a `tail`, the lines' numbers aren't known."""
        if self.tail:
            reason = next(iter(self._damaged.values()), self._damage_in_tail)
            return [f"{self.path} is damaged: in one line, {printable(reason)}. The rest was read."] if reason else []
        found = [f"{self.path} is damaged at {_describe(self._damaged)}"] if self._damaged else []
        if self._is_torn:
            found.append(
                f"The last line of {self.path}, line {self._number}, is incomplete and was skipped: "
                "its run was killed or is writing."
            )
        return found


def _line_and_fault(text: bytes) -> tuple[Line | None, str | None]:
    """What can be used of it, and the first thing that is wrong with it. A blank line has neither."""
    try:
        line, wrong = parse(text)
    except NewerFormat:
        raise
    except WrongField as error:
        return None, str(error)
    except (ValueError, RecursionError):
        return None, NOT_JSON if text.removeprefix(codecs.BOM_UTF8).strip() else None
    return line, wrong[0] if wrong else None


def _cause(damaged: dict[int, str]) -> str:
    for number, reason in damaged.items():
        if reason != NOT_JSON:
            return f"In line {number}, {printable(reason)}. Another program may have written the file."
    return "It must be saved as UTF-8, with one JSON object on each line."


def _describe(damaged: dict[int, str]) -> str:
    named = list(damaged)[:_MOST_LINES_NAMED]
    where = some_of([f"line {number}" for number in damaged], _MOST_LINES_NAMED)
    reasons = " ".join(f"In line {number}, {printable(damaged[number])}." for number in named)
    return f"{where}. The rest was read. {reasons}"


def _tail_backward(
    path: Path, tail: Tail, begin: int, end: int, parsed: Callable[[bytes], Line | None]
) -> Iterator[Line]:
    """The lines that `tail` asks for, and every start among them. The others are told by their bytes, unparsed."""
    missing = tail.records
    of_evaluation = [b"val", b"test"] if tail.evaluation else []
    of_findings = [b'"findings"'] if tail.findings else []
    resumed_after = math.inf  # Records that a resume has probably hidden are given too, but don't count.
    searched = 0

    def is_wanted(text: bytes) -> bool:
        return missing > 0 or _has_any(text, (*of_evaluation, *of_findings, b'"start"'))

    for chunk in chunks_backward(path, begin, end):
        for text in reversed(chunk.splitlines()) if is_wanted(chunk) else ():
            if not is_wanted(text) or not (line := parsed(text)):
                continue
            if "start" in line:
                if line["start"].get("resume_after") is not None:
                    resumed_after = min(resumed_after, line["start"]["resume_after"])
            elif missing <= 0 and not _has_any(text, of_evaluation):
                line["scalars"] = {}  # Later records were skipped, so these may not be the last values.
            elif line["scalars"] and line["position" if "position" in line else "step"] <= resumed_after:
                missing -= 1
                if missing < 0:
                    of_evaluation = []
            yield line
            if missing <= 0 and not (of_evaluation or of_findings or tail.starts):
                return
        searched += len(chunk)
        if searched >= _BYTES_OF_A_TAIL:
            if not of_findings:
                return
            missing = 0
            of_evaluation = []


def _has_any(text: bytes, marks: Iterable[bytes]) -> bool:
    return max(map(text.find, marks), default=-1) >= 0


def chunks_backward(path: Path, begin: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Runs of whole lines, from the last one before `end` to the one at `begin`."""
    with path.open("rb") as file:
        size_of_file = file.seek(0, os.SEEK_END)
        end = size_of_file if end is None else min(end, size_of_file)
        size = _CHUNK_BYTES
        while end > begin:
            start = file.seek(max(end - size, begin))
            chunk = file.read(end - start)
            first_line = chunk.find(b"\n", 0, -1) + 1 if start > begin else 0
            if start > begin and not first_line:  # One line is longer than the chunk.
                size *= 2
                continue
            yield chunk[first_line:]
            end = start + first_line


def unended_line(path: Path, end: int | None = None) -> bytes:
    """What follows the last line break."""
    return next(chunks_backward(path, 0, end), b"").rpartition(b"\n")[2]


def lines_backward(path: Path, names: Collection[Any], end: int | None = None) -> Iterator[Line]:
    """The usable lines that mention one of the `names`, from the last to the first.

    The caller may take names out as it finds them, and the search ends when none is left.
    """
    quoted = {name: json.dumps(name).encode() for name in names}

    def is_wanted(text: bytes) -> bool:
        return any(quoted[name] in text for name in names)

    for chunk in chunks_backward(path, 0, end):
        if not names:
            return
        if is_wanted(chunk):
            yield from filter(None, map(parse_or_none, filter(is_wanted, reversed(chunk.splitlines()))))


def parse_or_none(text: bytes) -> Line | None:
    """For those who look something up. It is for `LineFile` to name damage."""
    try:
        return parse(text)[0]
    except (ValueError, RecursionError):
        return None


def curves_of(line: Line) -> list[str]:
    return [] if "start" in line else [*line["scalars"], *line.get("media", ())]
