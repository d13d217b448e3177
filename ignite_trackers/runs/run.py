"""A stored run, as its curves are after every resume."""

import bisect
import html
import itertools
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ignite_trackers.runs.lines import read_lines
from ignite_trackers.trackers.layout import METRICS
from ignite_trackers.values.libraries import import_extra

_DIAGNOSTIC = re.compile(r"(range|timing|throughput|grad|health)-|(system|timing)/")


class _Series:
    """The points of one key, with the line that each came from."""

    __slots__ = ("lines", "steps", "values")

    def __init__(self, values: Any) -> None:
        self.lines, self.steps, self.values = array("q"), array("q"), values

    def drop(self, first_line: int, end_line: int) -> None:
        span = slice(bisect.bisect_left(self.lines, first_line), bisect.bisect_left(self.lines, end_line))
        del self.lines[span], self.steps[span], self.values[span]


class Run:
    """What `read_run` returns.

    Attributes:
        folder, run_id, name, config: as they were logged.
        lines: the numbers of the lines of `metrics.jsonl` that no resume has replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self._forget(None)

    def read(self) -> "Run":
        read_lines(self.path, self.take)
        self._tidy()
        return self

    def _forget(self, run_id: str | None) -> None:
        self.run_id = run_id
        self.name: str | None = None
        self.config: dict[str, Any] = {}
        self.lines, self._positions = array("q"), array("d")
        self._scalars: dict[str, _Series] = {}
        self._media: dict[str, _Series] = {}
        self._notes: dict[str, _Series] = {}
        self._starts: list[int] = []

    def take(self, number: int, line: dict[str, Any]) -> None:
        """Add one line of `metrics.jsonl`."""
        if "start" in line:
            self._start(number, line["start"])
            return
        step = line["step"]
        self.lines.append(number)
        self._positions.append(line.get("position", step))
        self.config.update(line.get("config", ()))
        for name, by_key in (("scalars", self._scalars), ("media", self._media), ("notes", self._notes)):
            for key, value in line.get(name, {}).items():
                series = by_key.get(key) or by_key.setdefault(key, _Series(array("d") if name == "scalars" else []))
                series.lines.append(number)
                series.steps.append(step)
                series.values.append(value)

    def _start(self, number: int, start: dict[str, Any]) -> None:
        if self.run_id not in (None, start.get("run_id")):
            self._forget(None)
        self.run_id, self.name = start.get("run_id"), start.get("name") or self.name
        self._starts.append(number)
        if (resume_after := start.get("resume_after")) is None:
            return
        # Each earlier attempt loses its tail. Of a trainer that ran twice in one attempt, the first run stays.
        for began, ended in itertools.pairwise([0, *self._starts]):
            first, end = bisect.bisect(self.lines, began), bisect.bisect(self.lines, ended)
            cut = end
            while cut > first and self._positions[cut - 1] > resume_after:
                cut -= 1
            if cut < end:
                for series in self._all_series():
                    series.drop(self.lines[cut], ended)
                del self.lines[cut:end], self._positions[cut:end]

    def _all_series(self) -> list[_Series]:
        return [*self._scalars.values(), *self._media.values(), *self._notes.values()]

    def _tidy(self) -> None:
        """A point that a resumed run logs again, as when it validates at its start, replaces the old one."""
        for by_key in (self._scalars, self._media):
            for key, series in list(by_key.items()):
                for start in self._starts:
                    after = bisect.bisect(series.lines, start)
                    if 0 < after < len(series.lines) and series.steps[after - 1] == series.steps[after]:
                        series.drop(series.lines[after - 1], start)
                if not series.lines:
                    del by_key[key]

    def keys(self) -> list[str]:
        """The keys of the scalars, sorted."""
        return sorted(self._scalars)

    def main_keys(self) -> list[str]:
        """The keys without those of timers and monitors."""
        return [key for key in self.keys() if not _DIAGNOSTIC.match(key)]

    def scalars(self, key: str) -> list[tuple[int, float]]:
        """`(step, value)` in the order in which they were logged."""
        steps, values = self.curve(key)
        return list(zip(steps, values, strict=True))

    def curve(self, key: str) -> tuple["array[int]", "array[float]"]:
        """The steps and the values as two compact arrays."""
        if key not in self._scalars:
            known = self.keys()
            raise KeyError(f"{key!r} is not a scalar of this run. It has {known[:20]}{' and more' * (len(known) > 20)}")
        return self._scalars[key].steps, self._scalars[key].values

    @property
    def media(self) -> dict[str, list[tuple[int, dict[str, Any]]]]:
        """`(step, entry)` for each key. An entry has the `kind`, and the value itself or its `path` in the folder."""
        return {key: list(zip(series.steps, series.values, strict=True)) for key, series in self._media.items()}

    def _noted(self, name: str) -> list[Any]:
        return list(self._notes[name].values) if name in self._notes else []

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Each with its `kind`, `message`, `step`, `key` and `rank`. What a resumed run found again is left out."""
        found: dict[Any, dict[str, Any]] = {}
        for finding in itertools.chain.from_iterable(self._noted("findings")):
            whole = {name: finding.get(name) for name in ("kind", "message", "step", "key", "rank")}
            found.setdefault(repr([whole["kind"], whole["kind"] in ("spike", "nonfinite") and whole["step"]]), whole)
        return list(found.values())

    @property
    def environment(self) -> dict[str, Any]:
        """The command, git commit, versions and hardware of the run's latest start."""
        return dict(*self._noted("environment")[-1:])

    @property
    def seconds(self) -> dict[str, float]:
        """Where the trainer's time went, in all. The parts other than `step/…` add up to `wall`."""
        totals: dict[str, float] = {}
        for window in self._noted("seconds"):
            for part, seconds in window.items():
                totals[part] = totals.get(part, 0.0) + seconds
        return totals

    def shows(self, key: str, line: int) -> bool:
        """Whether the value of `key` on that line is part of the run."""
        for series in filter(None, (self._scalars.get(key), self._media.get(key))):
            index = bisect.bisect_left(series.lines, line)
            if series.lines[index : index + 1].count(line):
                return True
        return False

    def file(self, relative: str) -> Path:
        """The file that an entry names. A path or a link that leads out of the run's folder is refused."""
        path = (self.folder / relative).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ValueError(f"{relative!r} lies outside the run's folder")
        if not path.is_file():
            raise FileNotFoundError(f"{relative!r} is missing from the run's folder")
        return path

    def select(self, patterns: str | Iterable[str]) -> Iterator[str]:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        return (key for key in self.keys() if any(key == pattern or fnmatchcase(key, pattern) for pattern in listed))

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each step and a column for each key. Of two values at a step, it has the later."""
        pandas = import_extra("pandas", "plot")
        columns = {key: pandas.Series(*reversed(self.curve(key)), dtype=float) for key in self.keys()}
        frame = pandas.DataFrame({key: column[~column.index.duplicated("last")] for key, column in columns.items()})
        return frame.sort_index().rename_axis("step")

    def plot(self, keys: str | Iterable[str] | None = None) -> Any:
        """A Matplotlib figure of the keys that match the glob patterns; by default the losses, metrics and rates."""
        from ignite_trackers.runs.plots import plot_runs

        return plot_runs([self], keys)

    def _repr_html_(self) -> str | None:
        from ignite_trackers.runs.page import render

        try:
            return render([self], whole_page=False)
        except ModuleNotFoundError as error:
            return f"<pre>{html.escape(f'{self!r}. {error}')}</pre>"

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {len(self.lines):,} records, {len(self._scalars):,} keys>"


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run from its `metrics.jsonl`, also while it is being written.

    The result has `keys()`, `scalars(key)`, `config`, `media`, `findings`, `to_pandas()` and `plot()`. In a
    notebook it shows as a report.

    Example:
        >>> with TrackerLogger("runs/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_run("runs/a").scalars("loss")
        [(1, 0.5)]
    """
    path = Path(log_dir).expanduser()
    path = path if path.is_file() else path / METRICS
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. A run has one if 'jsonl' is among its trackers.")
    return Run(path).read()
