"""A stored run, as its curves are after every resume."""

import bisect
import os
from array import array
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ignite_trackers.runs.lines import read_lines
from ignite_trackers.trackers.layout import METRICS
from ignite_trackers.values.problems import import_extra


class _Series:
    """The points of one key, with the line that each came from."""

    __slots__ = ("lines", "steps", "values")

    def __init__(self, values: Any) -> None:
        self.lines, self.steps, self.values = array("q"), array("q"), values

    def drop_from(self, line: int) -> None:
        start = bisect.bisect_left(self.lines, line)
        del self.lines[start:], self.steps[start:], self.values[start:]


class Run:
    """What `read_run` returns.

    Attributes:
        folder, run_id, name, config: as they were logged.
        lines: the numbers of the lines of `metrics.jsonl` that no resume has replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self._forget(None)
        read_lines(path, self._take)

    def _forget(self, run_id: str | None) -> None:
        self.run_id = run_id
        self.name: str | None = None
        self.config: dict[str, Any] = {}
        self.lines, self._positions = array("q"), array("d")
        self._scalars: dict[str, _Series] = {}
        self._media: dict[str, _Series] = {}
        self._started_at = 0

    def _take(self, number: int, line: dict[str, Any]) -> None:
        if "start" in line:
            self._start(number, line["start"])
            return
        step = line["step"]
        self.lines.append(number)
        self._positions.append(line.get("position", step))
        self.config.update(line.get("config", ()))
        for name, by_key in (("scalars", self._scalars), ("media", self._media)):
            for key, value in line.get(name, {}).items():
                series = by_key.get(key) or by_key.setdefault(key, _Series(array("d") if name == "scalars" else []))
                # A point that the resumed run logs again, as when it validates at its start, replaces the old one.
                if series.lines and series.lines[-1] < self._started_at and series.steps[-1] == step:
                    series.drop_from(series.lines[-1])
                series.lines.append(number)
                series.steps.append(step)
                series.values.append(value)

    def _start(self, number: int, start: dict[str, Any]) -> None:
        if self.run_id not in (None, start.get("run_id")):
            self._forget(None)
        self.run_id, self.name, self._started_at = start.get("run_id"), start.get("name") or self.name, number
        if (resume_after := start.get("resume_after")) is None:
            return
        while self._positions and self._positions[-1] > resume_after:
            self._positions.pop()
            number = self.lines.pop()
        for by_key in (self._scalars, self._media):
            for key, series in list(by_key.items()):
                series.drop_from(number)
                if not series.lines:
                    del by_key[key]

    def keys(self) -> list[str]:
        """The keys of the scalars, sorted."""
        return sorted(self._scalars)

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

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {len(self.lines):,} records, {len(self._scalars):,} keys>"


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run from its `metrics.jsonl`, also while it is being written.

    The result has `keys()`, `scalars(key)`, `config`, `media`, `to_pandas()` and `plot()`.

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
    return Run(path)
