"""Curves as Matplotlib figures, thinned so that a long run stays small and keeps its spikes."""

import colorsys
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.directions import split_key
from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import distinct_hue, printable
from ignite_trackers.core.keys import chosen_keys, is_diagnostic
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report.charts import charts_of
from ignite_trackers.report.thinning import Array, thin
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.sweep import Group

_MOST_CHARTS = 60
_MOST_INSIDE = 6  # A longer legend goes beside the axes.
LARGEST = 1e300  # A charting library's own arithmetic would overflow near the largest float.


def _drawable(x: Any, y: Any) -> tuple[Array, Array, Array]:
    """The thinned points that can be drawn, and the x of those that can't."""
    kept = thin(y)
    x = np.asarray(x)[kept]
    y = np.asarray(y)[kept]
    is_drawable = np.abs(y) < LARGEST
    return x[is_drawable], y[is_drawable], x[~is_drawable]


def _charts(run: RunData, patterns: Sequence[str] | None) -> list[tuple[str, dict[str, str]]]:
    """Losses, metrics and rates come first, and what timers and monitors logged last."""

    def place(phases: dict[str, str]) -> list[bool]:
        key = next(iter(phases))
        return [is_diagnostic(key), *(split_key(key).section != section for section in ("loss", "metrics", "lr"))]

    charts = charts_of(chosen_keys(run.keys(), patterns))
    return sorted(charts.items(), key=lambda chart: place(chart[1]))


def range_keys(run: RunData, key: str) -> tuple[str, str] | None:
    """Those of a loss's lowest and highest value in each window, if the run has them."""
    section, phase, name = split_key(key)
    low, high = (f"range-{phase}/{name}/{end}" for end in ("min", "max"))
    return (low, high) if section == "loss" and run.has(low) and run.has(high) else None


def _draw(axes: Any, run: RunData, title: str, phases: dict[str, str]) -> None:
    lines = []
    for key in phases:
        lines.append(_line(axes, *run.curve(key)))
        if ends := range_keys(run, key):
            axes.fill_between(*_band(run, *ends), color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    # Users' keys are text, not TeX.
    axes.set_title(printable(title), fontsize=10, loc="left", parse_math=False)
    _finish(axes, lines, [phase or key * (len(phases) > 1) for key, phase in phases.items()])


def _line(axes: Any, x: Any, y: Any, **style: Any) -> Any:
    x, y, bad = _drawable(x, y)
    (line,) = axes.plot(x, y, **{"linewidth": 1.3, "marker": "o" if len(x) < 30 else None, "markersize": 3, **style})
    on_the_top_edge = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
    axes.plot(bad, np.ones(len(bad)), "x", color="crimson", **on_the_top_edge)
    return line


def _finish(axes: Any, lines: list[Any], labels: list[str], **placing: Any) -> None:
    if any(labels):
        legend = axes.legend(lines, [f" {printable(label)}" for label in labels], fontsize=8, frameon=False, **placing)
        for text in legend.get_texts():
            text.set_parse_math(False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)


def plot_groups(groups: Sequence[Group], names: dict[RunData, str], key: str, x: str, by_run: bool) -> Any:
    is_crowded = len(groups) > _MOST_INSIDE
    figure = new_figure(7.5 if is_crowded else 5, 3.4)
    axes = figure.add_subplot()
    lines = []
    labels = []
    for place, group in enumerate(groups):
        colour = f"C{place}" if len(groups) <= 10 else colorsys.hsv_to_rgb(distinct_hue(place), 0.8, 0.8)
        if group.runs:
            at, mean, std = _mean_curve(group.runs, key, x)
            lines.append(_line(axes, at, mean, color=colour, marker=None if len(at) > 1 else "o"))
            settings = ", ".join(f"{name}={value}" for name, value in group.settings.items())
            labels.append(names[group.runs[0]] if by_run else f"{settings} (n={len(group.runs)})".strip())
            if len(group.runs) > 1:
                kept = thin(mean)
                axes.fill_between(
                    at[kept], (mean - std)[kept], (mean + std)[kept], color=colour, alpha=0.2, linewidth=0
                )
        for run, why in group.left_out.items():
            points = (run.x_values(key, x), run.curve(key)[1]) if run.has(key) else ([], [])
            lines.append(_line(axes, *points, color=colour, linestyle="--", linewidth=0.8, marker=None))
            labels.append(f"{names[run]} ({why})")
    axes.set_xlabel(printable("seconds" if x == "time" else x), parse_math=False)
    axes.set_ylabel(printable(key), parse_math=False)
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": math.ceil(len(lines) / 18)}
    _finish(axes, lines, labels, **(beside if is_crowded else {}))
    return figure


def _mean_curve(runs: Sequence[RunData], key: str, x: str) -> tuple[Array, Array, Array]:
    """Over the range that all of them cover, so that the mean doesn't jump where one ends."""
    curves = [(run.x_values(key, x), np.asarray(run.curve(key)[1])) for run in runs]
    if len(curves) == 1:
        return *curves[0], np.zeros(len(curves[0][0]))
    at = np.unique(np.concatenate([own for own, _ in curves]))
    at = at[(at >= max(own[0] for own, _ in curves)) & (at <= min(own[-1] for own, _ in curves))]
    values = np.array([np.interp(at, *curve) for curve in curves])
    with np.errstate(all="ignore"):
        return at, values.mean(0), values.std(0, ddof=1)


def _band(run: RunData, low_key: str, high_key: str) -> tuple[Array, Array, Array]:
    steps, low, _ = _drawable(*run.curve(low_key))
    high_steps, high, _ = _drawable(*run.curve(high_key))
    if not len(steps) or not len(high_steps):
        return steps[:0], steps[:0], steps[:0]
    both = np.union1d(steps, high_steps)
    return both, np.interp(both, steps, low), np.interp(both, high_steps, high)


def new_figure(width: float, height: float) -> Any:
    """A figure that pyplot doesn't hold on to, and that shows itself in a notebook all the same."""

    class Figure(import_extra("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            self.savefig(file := io.BytesIO(), format="png")
            return file.getvalue()

    return Figure(figsize=(width, height), layout="constrained")


def plot_run(run: RunData, patterns: Sequence[str] | None) -> Any:
    found = _charts(run, patterns)
    if len(found) > _MOST_CHARTS:
        announce(f"The figure shows {_MOST_CHARTS} of {len(found)} charts. Its keys= chooses others.")
        found = found[:_MOST_CHARTS]
    if patterns is not None and not found:
        raise KeyError(f"No key matches {patterns!r}")
    columns = max(1, min(len(found), 3))
    rows = max(1, math.ceil(len(found) / columns))
    figure = new_figure(4 * columns, 2.8 * rows)
    for index, (title, phases) in enumerate(found):
        _draw(figure.add_subplot(rows, columns, index + 1), run, title, phases)
    return figure
