"""Stored runs as users get them: the data, with the methods that show it."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, overload

from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.keys import Patterns, as_patterns, chosen_keys
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report.page.saved import notebook_html
from ignite_trackers.report.plots import plot_groups, plot_run
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.discovery import Location, listed, read_each
from ignite_trackers.runs.reader import read_history
from ignite_trackers.runs.state import run_names
from ignite_trackers.runs.sweep import differing_settings, group_runs, summarize, warn_of_left_out

_OWN_COLUMNS = ("name", "status", "step", "mean", "std", "count", "left_out")


class Run(RunData):
    """What `read_run` returns. In a notebook it shows as a report.

    Attributes:
        folder, location: where it is stored. For a URL, `location` has that and `folder` a temporary copy.
        run_id, name, config: as they were logged.

    Example:
        >>> logger.log({"loss": 0.5, "inputs": Image(loader[0])}, step=1)
        >>> logger.flush()
        >>> run = read_run(logger.log_dir)
        >>> step, entry = run.media["inputs"][-1]
        >>> run.keys(), run.file(entry["path"]).suffix
        (['loss'], '.png')
    """

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each step and a column for each key. Of two values at a step, it has the later."""
        pandas = import_extra("pandas", "plot")
        columns = {storable(key): pandas.Series(*reversed(self.curve(key)), dtype=float) for key in self.keys()}
        frame = pandas.DataFrame({key: column[~column.index.duplicated("last")] for key, column in columns.items()})
        return frame.sort_index().rename_axis("step")

    def plot(self, keys: Patterns | None = None) -> Any:
        """A Matplotlib figure of the keys that match the glob patterns; by default the losses, metrics and rates."""
        return plot_run(self, None if keys is None else as_patterns(keys, "keys"))

    def _repr_html_(self) -> str | None:
        return notebook_html([self])

    def __repr__(self) -> str:
        return f"<Run {self.location!r}: {len(self._history.lines):,} records, {len(self._scalars):,} keys>"


class Runs(Sequence[Run]):
    """What `read_runs` returns. In a notebook it shows as a report.

    Attributes:
        skipped: what is wrong with each folder that couldn't be read.

    Example:
        >>> for seed in range(2):
        ...     with TrackerLogger(f"sweep/{seed}", config={"seed": seed}) as logger:
        ...         logger.log({"acc": 0.5 + seed / 4}, step=1)
        >>> float(read_runs("sweep").summary("acc")["mean"][0])
        0.625
    """

    def __init__(self, runs: Iterable[Run], skipped: Iterable[str] = ()) -> None:
        self._runs = list(runs)
        self.skipped = list(skipped)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | slice) -> "Run | Runs":
        return Runs(self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        return f"<Runs: {len(self):,}>"

    def rows(self) -> list[dict[str, Any]]:
        """The rows of `table` as dicts."""
        settings = differing_settings(self)
        keys = {key for run in self for key in run.keys()}  # noqa: SIM118
        return [
            {
                "name": name,
                "status": run.status,
                "step": run.last_step,
                **{_column(setting, keys): values[index] for setting, values in settings.items()},
                **{
                    f"scalars/{key}" if key in _OWN_COLUMNS else key: run.last_values[key]
                    for key in chosen_keys(run.keys())
                },
            }
            for index, (run, name) in enumerate(run_names(self).items())
        ]

    def table(self) -> Any:
        """A DataFrame with a row for each run: its name, status and step, the settings that differ, and last values."""
        return _frame(self.rows())

    def summary(self, key: str, *, over: str | None = "seed", at: str = "last", unfinished: bool = False) -> Any:
        """A DataFrame with the `mean`, `std` and `count` of each combination of settings, over the setting `over`.

        `at` is "last", "min" or "max". Runs that didn't finish are named in `left_out` and in a warning, unless
        `unfinished` counts them in.
        """
        groups = group_runs(self, key, over, unfinished)
        names: dict[RunData, str] = run_names(self)
        rows = [
            {
                **{_column(setting, ()): value for setting, value in group.settings.items()},
                "mean": mean,
                "std": std,
                "count": count,
                "left_out": ", ".join(f"{names[run]} ({why})" for run, why in group.left_out.items()),
            }
            for group, mean, std, count in summarize(groups, key, at)
        ]
        warn_of_left_out(groups, names)
        return _frame(rows)

    def plot(self, key: str, *, over: str | None = None, x: str = "step", unfinished: bool = False) -> Any:
        """A Matplotlib figure with a line for each run, or with `over` the mean and a band of one standard deviation.

        `x` is "step", "time" or another key. A run that didn't finish is a dashed line of its own, and says so.
        """
        return plot_groups(group_runs(self, key, over, unfinished), run_names(self), key, x, by_run=over is None)

    def _repr_html_(self) -> str:
        return notebook_html(self, self.skipped)


def _frame(rows: list[dict[str, Any]]) -> Any:
    """Beside a gap or a float, pandas would make a float of a 64-bit seed, and so round it."""
    pandas = import_extra("pandas", "plot")
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        given = (row.get(name, math.nan) for row in rows)
        cells = [storable(cell) if isinstance(cell, str) else cell for cell in given]  # Its text has to be UTF-8.
        whole = [cell for cell in cells if type(cell) is int]
        would_round = len(whole) < len(cells) and any(abs(cell) > 2**53 for cell in whole)
        columns[storable(name)] = pandas.Series(cells, dtype=object if would_round else None)
    return pandas.DataFrame(columns)


def _column(setting: str, keys: Any) -> str:
    return f"config/{setting}" if setting in _OWN_COLUMNS or setting in keys else setting


def read_run(log_dir: str | os.PathLike[str], *, with_hidden: bool = False) -> Run:
    """Read a run from a folder or an fsspec URL, also while it is being written.

    A folder without our `metrics.jsonl` is read from its TensorBoard event files, whoever wrote them, or else
    from another trainer's log. Such a file can also be given itself. `with_hidden` keeps the points that a restart in
    it would hide.

    The result has `keys()`, `scalars(key)`, `config`, `media`, `findings`, `to_pandas()` and `plot()`.

    Example:
        >>> with TrackerLogger("runs/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_run("runs/a").scalars("loss")
        [(1, 0.5)]
    """
    run = Run(read_history(log_dir), with_hidden)
    for remark in run.remarks:
        announce(remark)
    return run


def read_runs(*locations: Location | Iterable[Location], with_hidden: bool = False) -> Runs:
    """Read the runs in folders, parents of folders, globs or URLs. One that can't be read is skipped with a warning.

    Example:
        >>> with TrackerLogger("sweep/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_runs("sweep").table()["status"].tolist()
        ['finished']
    """
    return Runs(*read_each(listed(locations), lambda location: read_run(location, with_hidden=with_hidden)))
