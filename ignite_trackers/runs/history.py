"""The lines of `metrics.jsonl` and its parts as series of points, without what later starts have replaced."""

import bisect
import itertools
import math
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.runs.lines import numbered_lines, parse, read_lines
from ignite_trackers.runs.series import Series
from ignite_trackers.storage.bucket import Bucket
from ignite_trackers.storage.layout import METRICS, metrics_path, part_paths
from ignite_trackers.storage.run_format import NOTHING, POINTS, TAILS, UNSTEPPED_KINDS

Line = dict[str, Any]


class History:
    """`lines` has the numbers of the lines that still count, and `scalars`, `media` and `notes` a series by key.

    Lines are numbered in the order in which they are taken, which includes those of the run's parts.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bucket: Bucket | None = None
        self.damage: list[str] = []
        self.times = array("d")  # For each line, when it was written.
        self.embedded: dict[str, bytes] = {}  # The media that are inside event files, by a path.
        self._origins = array("q")  # For each line, its number in the main file, or 0 if it is of a part.
        self._lines_of_parts: dict[int, Line] = {}
        self._forget()

    @classmethod
    def read(cls, log_dir: str | os.PathLike[str]) -> "History":
        """From a local folder or file. `read_history` takes any location."""
        given = Path(log_dir)
        path = next((each for each in (given, metrics_path(given)) if each.is_file()), given / METRICS)
        history = cls(path)
        history._read([] if given.is_file() else part_paths(given))
        return history

    def _read(self, parts: list[Path]) -> None:
        # A part comes after the launch that was running when it began.
        waiting = sorted(
            filter(None, ([line for _, line in read_lines(path, self.damage)] for path in parts)), key=_start_time
        )
        for origin, line in read_lines(self.path, self.damage):
            while "start" in line and self.starts and waiting and _start_time(waiting[0]) < line.get("time", 0):
                self._take_part(waiting.pop(0))
            self.take(line, origin)
        for part in waiting:
            self._take_part(part)
        self._end_launch()
        self._tidy()

    def _forget(self) -> None:
        self.run_id: str | None = None
        self.name: str | None = None
        self.config: dict[str, Any] = {}
        self.lines = array("q")
        self._positions = array("d")
        self.scalars: dict[str, Series] = {}
        self.media: dict[str, Series] = {}
        self.notes: dict[str, Series] = {}
        self.starts: list[int] = []
        self.resumes: list[int] = []  # The steps after which training went on.
        self._resume_is_open = False
        self._trainers_starts: list[int] = []
        self._attached: dict[str, list[Line]] = {}
        self._replaces: str | None = None
        self._only_adds = False

    def take(self, line: Line, origin: int = 0) -> None:
        self._origins.append(origin)
        number = len(self._origins)
        self.times.append(line.get("time", math.nan))
        if "start" in line:
            self._start(number, line["start"], is_part=not origin)
            return
        step: int = line["step"]
        if self._resume_is_open and line.get("scalars"):  # Without a trainer, its first point shows where it goes on.
            self._resume_is_open = False
            self.resumes.append(step - 1)
        self.lines.append(number)
        self._positions.append(line.get("position", step))
        if "config" in line:
            self.config = {**self.config, **line["config"], **(self.config if self._only_adds else {})}
        if "media" in line:
            self._follow_renamed_files(line["media"])
        for name, by_key in (("scalars", self.scalars), ("media", self.media), ("notes", self.notes)):
            for key, value in line.get(name, {}).items():
                series = by_key.get(key) or by_key.setdefault(key, Series(array("d") if name == "scalars" else []))
                series.lines.append(number)
                series.steps.append(step)
                series.values.append(value)

    def _take_part(self, lines: list[Line]) -> None:
        start = lines[0].get("start", {})
        # A job that appends may have come before the run had its id.
        if start.get("run_id") == self.run_id or start.get("replaces") == NOTHING:
            self._end_launch()
            self._replaces = None
            if start.get("replaces") == POINTS:
                self._drop_stored_steps(lines[1:])
            for line in lines:
                self.take(line)
                self._lines_of_parts[len(self._origins)] = line

    def _drop_stored_steps(self, lines: list[Line]) -> None:
        """A launch that is running or was killed before its place was known has announced nothing, so hides nothing."""
        for name, by_key in (("scalars", self.scalars), ("media", self.media)):
            keys = {key for line in lines for key in line.get(name, ())}
            stored = {key: set(by_key[key].steps) for key in keys if key in by_key}
            for line in lines:
                line[name] = {k: v for k, v in line.get(name, {}).items() if line["step"] not in stored.get(k, ())}

    def _follow_renamed_files(self, media: dict[str, Line]) -> None:
        """An attached file gives up its name to a newer version."""
        for entry in media.values():
            if entry["kind"] == "file" and "path" in entry:
                if entry.get("previous"):
                    for older in self._attached.pop(entry["path"], ()):
                        older["path"] = entry["previous"]
                self._attached.setdefault(entry["path"], []).append(entry)

    def _start(self, number: int, start: Line, is_part: bool) -> None:
        self._end_launch()
        if not is_part:
            if self.run_id not in (None, start["run_id"]):
                self._forget()
            self.run_id = start["run_id"]
        self._replaces = start.get("replaces")
        self._only_adds = is_part or self._replaces == POINTS
        self.name = (self.name or start.get("name")) if self._only_adds else (start.get("name") or self.name)
        if start.get("resume_after") is not None and self.starts:
            self.resumes.append(int(start["resume_after"]))
        self._resume_is_open = self._replaces == TAILS and start.get("resume_after") is None
        self.starts.append(number)
        if self._replaces is None:
            self._trainers_starts.append(number)
        if start.get("resume_after") is not None:
            self._hide_after(start["resume_after"])

    def _hide_after(self, position: float) -> None:
        """Each earlier launch loses its tail. Of a trainer that ran twice in one launch, the first run stays."""
        for began, ended in itertools.pairwise([0, *self.starts]):
            first = bisect.bisect(self.lines, began)
            end = bisect.bisect(self.lines, ended)
            cut = end
            while cut > first and self._positions[cut - 1] > position:
                cut -= 1
            if cut < end:
                for series in (*self.scalars.values(), *self.media.values(), *self.notes.values()):
                    series.drop(self.lines[cut], ended)
                del self.lines[cut:end], self._positions[cut:end]

    def _end_launch(self) -> None:
        if self._replaces:
            for series in (*self.scalars.values(), *self.media.values()):
                if not _is_unstepped(series):
                    series.replace_stored(self.starts[-1], self._replaces)

    def _tidy(self) -> None:
        for by_key in (self.scalars, self.media):
            for key, series in list(by_key.items()):
                for start in self._trainers_starts:
                    series.replace_repeated_point(start)
                if series.is_shuffled:
                    series.sort_by_step()
                if not series.lines:
                    del by_key[key]

    def visible_lines(self) -> Iterator[tuple[int, Line]]:
        """The lines in `lines`, read again."""
        main = numbered_lines(self.path)
        for number in self.lines:
            if origin := self._origins[number - 1]:
                yield number, parse(next(text for at, text in main if at == origin))[0]
            else:
                yield number, self._lines_of_parts[number]


def _start_time(part: list[Line]) -> float:
    return float(part[0].get("time", math.inf))


def _is_unstepped(series: Series) -> bool:
    return isinstance(series.values, list) and any(entry["kind"] in UNSTEPPED_KINDS for entry in series.values[:1])
