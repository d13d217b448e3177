"""A curve as the page gets it: a table whose rows are real points, each with its place on every x axis."""

import base64
import functools
import math
import re
import zlib
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.keys import sounds_like_evaluation, words_of
from ignite_trackers.report.plots import LARGEST, range_keys
from ignite_trackers.report.thinning import Array, extremes, stretch_means
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.dialects import dialect_of

# The keys that count something in the course of a run, under the names that trainers give them.
_COUNTS = {
    "epoch": re.compile(r"(train |trainer )?epoch"),
    "samples": re.compile(r"(.* )?samples seen|(train )?consumed samples"),
    "tokens": re.compile(r"(.* )?tokens seen|(train )?(num|total|consumed) tokens"),
}
_POINTS_OF_A_STRETCH = 3
_OPEN_ROWS = 8  # The last rows, which change while their stretch fills up.


class Zoom(NamedTuple):
    """`lead` points before it are sent too, so that the smoothing begins at its true level."""

    axis: str
    low: float
    high: float
    lead: int = 0


class Table(NamedTuple):
    """Beside `value` and the axes, a loss may have its window's `low` and `high`.

    A thinned curve has `count` and `mean`. The middle point of each stretch holds those of the stretch's finite values,
    and in the other rows the count is -1.
    """

    columns: list[str]
    rows: Array

    def packed(self, have: str = "") -> dict[str, Any]:
        """Without the rows that the page has. `have` is what it got with them."""
        count = int(have.partition("-")[0] or 0)
        kept = count if self._receipt(count) == have else 0
        return {
            "columns": self.columns,
            "kept": kept,
            "rows": base64.b64encode(self.rows[kept:].tobytes()).decode(),
            "have": self._receipt(max(len(self.rows) - _OPEN_ROWS, 0)),
        }

    def _receipt(self, count: int) -> str:
        return f"{count}-{zlib.crc32(self.rows[:count].tobytes(), zlib.crc32(str(self.columns).encode())):x}"


def curve_table(run: RunData, key: str, most: int | None, zoom: Zoom | None = None) -> Table:
    """With about `most` points within the zoom, or with all."""
    axes = axes_of(run, key)
    inside = _inside(axes, zoom)
    count = inside.stop - inside.start
    # A power of two, so that the stretches stay the same while the curve grows.
    width = 1 if most is None or count <= most else 2 ** math.ceil(math.log2(_POINTS_OF_A_STRETCH * count / most))
    start = max(inside.start - (zoom.lead if zoom else 0), 0) // width * width
    span = slice(start, inside.stop)
    values = np.asarray(run.curve(key)[1])[span]
    kept = np.arange(len(values))
    columns = {}
    if width > 1:
        middles, counts, means = stretch_means(values, width)
        kept = np.union1d(extremes(values, width), middles)
        columns = {"count": np.full(len(kept), -1.0), "mean": np.zeros(len(kept))}
        columns["count"][np.searchsorted(kept, middles)] = counts
        columns["mean"][np.searchsorted(kept, middles)] = means
    columns["value"] = values[kept]
    columns.update({name: axis[span][kept] for name, axis in axes.items()})
    if (ends := range_keys(run, key)) and len(kept):
        for name, end, pick in zip(("low", "high"), ends, (np.fmin, np.fmax), strict=True):
            steps, extreme = map(np.asarray, run.curve(end))
            edge = _extremes_at(columns["step"], steps, extreme, pick, is_whole=not start)
            columns[name] = np.where(np.abs(edge) < LARGEST, edge, columns["value"])
    return Table(list(columns), np.column_stack(list(columns.values())).astype("<f8"))


def axes_of(run: RunData, key: str) -> dict[str, Array]:
    """Each point's x on each axis that the run has. It is NaN where the run doesn't say."""
    steps = np.asarray(run.curve(key)[0])
    axes = {"step": steps}
    if run.has_times:
        axes["time"] = np.asarray(run.x_values(key, "time"))
    for axis, counter in counters_among(tuple(run.last_values)).items():
        at, counted = map(np.asarray, run.curve(counter))
        # The size of each batch may have such a name too, but doesn't rise.
        if (np.diff(at) >= 0).all() and (np.diff(counted) >= 0).all() and (axis == "epoch" or _rises(counted)):
            axes[axis] = np.where(steps == 0, 0, np.nan) if at[0] else np.full(len(steps), np.nan)
            is_covered = (at[0] <= steps) & (steps <= at[-1])
            axes[axis][is_covered] = np.interp(steps[is_covered], at, counted)
    if (epochs := run.epochs_at(key)) is not None:
        axes["epoch"] = epochs
    elif counts_epochs(run, key):
        axes["epoch"] = steps
    return axes


def _rises(counted: Array) -> bool:
    return len(counted) == 1 or bool(counted[-1] > counted[0])


def counts_epochs(run: RunData, key: str) -> bool:
    """Whether this curve's steps are epochs while the training's are iterations, as with MMEngine's validation."""
    if not (run.has("epoch") and run.has("data_time")) or dialect_of("step", run.last_values).has_one_axis:
        return False
    iterations, epochs = run.curve("epoch")
    return run.curve(key)[0][-1] <= epochs[-1] < iterations[-1]


@functools.lru_cache(maxsize=256)
def counters_among(keys: tuple[str, ...]) -> dict[str, str]:
    """By axis. An evaluator counts its samples too, which say nothing about how far training is."""
    found: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: "train" not in key):
        for axis, pattern in _COUNTS.items():
            if pattern.fullmatch(words_of(key)) and not sounds_like_evaluation(key):
                found.setdefault(axis, key)
    return found


def _inside(axes: dict[str, Array], zoom: Zoom | None) -> slice:
    """With one more point on each side, so that the line runs to the chart's edges."""
    count = len(axes["step"])
    if zoom is None or zoom.axis not in axes:
        return slice(0, count)
    after = np.flatnonzero(axes[zoom.axis] >= zoom.low)
    before = np.flatnonzero(axes[zoom.axis] <= zoom.high)
    start = max(after[0] - 1, 0) if len(after) else count - 1
    return slice(int(start), int(max(min(before[-1] + 2, count) if len(before) else 1, start + 1)))


def _extremes_at(kept_steps: Array, steps: Array, values: Array, pick: Any, is_whole: bool) -> Array:
    """Each kept point gets the extreme of the windows since the one before it, so that no spike is lost."""
    is_inside = (steps <= kept_steps[-1]) & (is_whole | (steps >= kept_steps[0]))
    found = np.full(len(kept_steps), np.nan)
    pick.at(found, np.searchsorted(kept_steps, steps[is_inside]).clip(0, len(kept_steps) - 1), values[is_inside])
    return found
