"""The lines of `metrics.jsonl` as series of points, without what resumes have replaced."""

import bisect
import itertools
import os
from array import array
from pathlib import Path
from typing import Any

from ignite_trackers.runs.lines import read_lines
from ignite_trackers.storage.layout import METRICS


class Series:
    """The points of one key, with the line that each came from."""

    __slots__ = ("lines", "steps", "values")

    def __init__(self, values: Any) -> None:
        self.lines = array("q")
        self.steps = array("q")
        self.values = values

    def drop(self, first_line: int, end_line: int) -> None:
        span = slice(bisect.bisect_left(self.lines, first_line), bisect.bisect_left(self.lines, end_line))
        del self.lines[span], self.steps[span], self.values[span]


class History:
    """`lines` has the numbers of the lines that still count, and `scalars`, `media` and `notes` a series by key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._forget()

    @classmethod
    def read(cls, log_dir: str | os.PathLike[str]) -> "History":
        path = Path(log_dir).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"There is no folder {path}.")
        path = path if path.is_file() else path / METRICS
        if not path.is_file():
            raise FileNotFoundError(f"There is no {path}. A run has one if 'jsonl' is among its trackers.")
        history = cls(path)
        read_lines(path, history.take)
        history._tidy()
        return history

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

    def take(self, number: int, line: dict[str, Any]) -> None:
        """Add one line of `metrics.jsonl`."""
        if "start" in line:
            self._start(number, line["start"])
            return
        step = line["step"]
        self.lines.append(number)
        self._positions.append(line.get("position", step))
        self.config.update(line.get("config", ()))
        for name, by_key in (("scalars", self.scalars), ("media", self.media), ("notes", self.notes)):
            for key, value in line.get(name, {}).items():
                series = by_key.get(key) or by_key.setdefault(key, Series(array("d") if name == "scalars" else []))
                series.lines.append(number)
                series.steps.append(step)
                series.values.append(value)

    def _start(self, number: int, start: dict[str, Any]) -> None:
        if self.run_id not in (None, start.get("run_id")):
            self._forget()
        self.run_id = start.get("run_id")
        self.name = start.get("name") or self.name
        self.starts.append(number)
        if (resume_after := start.get("resume_after")) is None:
            return
        # Each earlier attempt loses its tail. Of a trainer that ran twice in one attempt, the first run stays.
        for began, ended in itertools.pairwise([0, *self.starts]):
            first = bisect.bisect(self.lines, began)
            end = bisect.bisect(self.lines, ended)
            cut = end
            while cut > first and self._positions[cut - 1] > resume_after:
                cut -= 1
            if cut < end:
                for series in self._all_series():
                    series.drop(self.lines[cut], ended)
                del self.lines[cut:end], self._positions[cut:end]

    def _all_series(self) -> list[Series]:
        return [*self.scalars.values(), *self.media.values(), *self.notes.values()]

    def _tidy(self) -> None:
        """A point that a resumed run logs again, as when it validates at its start, replaces the old one."""
        for by_key in (self.scalars, self.media):
            for key, series in list(by_key.items()):
                for start in self.starts:
                    after = bisect.bisect(series.lines, start)
                    if 0 < after < len(series.lines) and series.steps[after - 1] == series.steps[after]:
                        series.drop(series.lines[after - 1], start)
                if not series.lines:
                    del by_key[key]

    def shows(self, key: str, line: int) -> bool:
        """Whether the value of `key` on that line is part of the run."""
        for series in filter(None, (self.scalars.get(key), self.media.get(key))):
            index = bisect.bisect_left(series.lines, line)
            if series.lines[index : index + 1].count(line):
                return True
        return False
