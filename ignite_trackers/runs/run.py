"""A stored run, as its curves are after every resume."""

import html
import itertools
import os
from array import array
from pathlib import Path
from typing import Any

from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.patterns import Patterns, as_patterns
from ignite_trackers.runs.history import History


class Run:
    """What `read_run` returns. In a notebook it shows as a report.

    Attributes:
        folder: where it is stored.
        run_id, name, config: as they were logged.

    Example:
        >>> logger.log({"loss": 0.5, "inputs": Image(loader[0])}, step=1)
        >>> logger.flush()
        >>> run = read_run(logger.log_dir)
        >>> step, entry = run.media["inputs"][-1]
        >>> run.keys(), run.file(entry["path"]).suffix
        (['loss'], '.png')
    """

    def __init__(self, history: History) -> None:
        self.folder, self._history = history.path.parent, history
        self.run_id, self.name, self.config = history.run_id, history.name, history.config
        self._scalars, self._media, self._notes = history.scalars, history.media, history.notes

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

    def file(self, relative: str) -> Path:
        """The file that an entry names. A path or a link that leads out of the run's folder is refused."""
        path = (self.folder / relative).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ValueError(f"{relative!r} lies outside the run's folder")
        if not path.is_file():
            raise FileNotFoundError(f"{relative!r} is missing from the run's folder")
        return path

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each step and a column for each key. Of two values at a step, it has the later."""
        pandas = import_extra("pandas", "plot")
        columns = {key: pandas.Series(*reversed(self.curve(key)), dtype=float) for key in self.keys()}
        frame = pandas.DataFrame({key: column[~column.index.duplicated("last")] for key, column in columns.items()})
        return frame.sort_index().rename_axis("step")

    def plot(self, keys: Patterns | None = None) -> Any:
        """A Matplotlib figure of the keys that match the glob patterns; by default the losses, metrics and rates."""
        from ignite_trackers.runs.plots import plot_run

        return plot_run(self, None if keys is None else as_patterns(keys, "keys"))

    def _repr_html_(self) -> str | None:
        from ignite_trackers.runs.page import render

        try:
            return render([self], whole_page=False)
        except ModuleNotFoundError as error:
            return f"<pre>{html.escape(f'{self!r}. {error}')}</pre>"

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {len(self._history.lines):,} records, {len(self._scalars):,} keys>"


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run from its `metrics.jsonl`, also while it is being written.

    The result has `keys()`, `scalars(key)`, `config`, `media`, `findings`, `to_pandas()` and `plot()`.

    Example:
        >>> with TrackerLogger("runs/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_run("runs/a").scalars("loss")
        [(1, 0.5)]
    """
    return Run(History.read(log_dir))
