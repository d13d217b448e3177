"""Several stored runs as users get them."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, overload

from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report.page import notebook_html
from ignite_trackers.report.plots import plot_groups
from ignite_trackers.report.run import Run, read_run
from ignite_trackers.runs.discovery import Location, read_each
from ignite_trackers.runs.keys import chosen_keys
from ignite_trackers.runs.sweep import differing_settings, group_runs, run_names, summarize, warn_of_left_out

_OWN_COLUMNS = ("name", "status", "step", "mean", "std", "count", "left_out")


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
        return import_extra("pandas", "plot").DataFrame(self.rows())

    def summary(self, key: str, *, over: str | None = "seed", at: str = "last", unfinished: bool = False) -> Any:
        """A DataFrame with the `mean`, `std` and `count` of each combination of settings, over the setting `over`.

        `at` is "last", "min" or "max". Runs that didn't finish are named in `left_out` and in a warning, unless
        `unfinished` counts them in.
        """
        groups = group_runs(self, key, over, unfinished)
        names = run_names(self)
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
        return import_extra("pandas", "plot").DataFrame(rows)

    def plot(self, key: str, *, over: str | None = None, x: str = "step", unfinished: bool = False) -> Any:
        """A Matplotlib figure with a line for each run, or with `over` the mean and a band of one standard deviation.

        `x` is "step", "time" or another key. A run that didn't finish is a dashed line of its own, and says so.
        """
        return plot_groups(group_runs(self, key, over, unfinished), run_names(self), key, x, by_run=over is None)

    def _repr_html_(self) -> str:
        return notebook_html(self, self.skipped)


def _column(setting: str, keys: Any) -> str:
    return f"config/{setting}" if setting in _OWN_COLUMNS or setting in keys else setting


def read_runs(*locations: Location | Iterable[Location]) -> Runs:
    """Read the runs in folders, parents of folders, globs or URLs. One that can't be read is skipped with a warning.

    Example:
        >>> with TrackerLogger("sweep/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_runs("sweep").table()["status"].tolist()
        ['finished']
    """
    listed = [each for given in locations for each in ([given] if isinstance(given, (str, os.PathLike)) else given)]
    return Runs(*read_each(listed, read_run))
