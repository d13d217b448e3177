"""A stored run as users get it."""

import os
from typing import Any

from ignite_trackers.core.keys import Patterns, as_patterns
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report.page import notebook_html
from ignite_trackers.report.plots import plot_run
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.reader import read_history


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
        columns = {key: pandas.Series(*reversed(self.curve(key)), dtype=float) for key in self.keys()}
        frame = pandas.DataFrame({key: column[~column.index.duplicated("last")] for key, column in columns.items()})
        return frame.sort_index().rename_axis("step")

    def plot(self, keys: Patterns | None = None) -> Any:
        """A Matplotlib figure of the keys that match the glob patterns; by default the losses, metrics and rates."""
        return plot_run(self, None if keys is None else as_patterns(keys, "keys"))

    def _repr_html_(self) -> str | None:
        return notebook_html([self])

    def __repr__(self) -> str:
        return f"<Run {self.location!r}: {len(self._history.lines):,} records, {len(self._scalars):,} keys>"


def read_run(log_dir: str | os.PathLike[str]) -> Run:
    """Read a run from a folder or an fsspec URL, also while it is being written.

    A folder without our `metrics.jsonl` is read from its TensorBoard event files, whoever wrote them.

    The result has `keys()`, `scalars(key)`, `config`, `media`, `findings`, `to_pandas()` and `plot()`.

    Example:
        >>> with TrackerLogger("runs/a") as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> read_run("runs/a").scalars("loss")
        [(1, 0.5)]
    """
    return Run(read_history(log_dir))
