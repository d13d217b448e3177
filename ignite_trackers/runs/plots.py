"""Curves as Matplotlib figures, thinned so that a long run stays small and keeps its spikes."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ignite_trackers.core.formatting import printable
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.keys import chosen_keys

Array = npt.NDArray[Any]

_BUCKETS = 500
MOST_CHARTS = 60
_PHASED = re.compile(r"(loss|metrics|lr|timing|throughput|grad|health)-([^/]+)/(.*)", re.DOTALL)


def thin(steps: Any, values: Any) -> tuple[Array, Array]:
    """The first, the last, and the lowest and highest point of each of a few hundred stretches. NaN is the extreme."""
    steps = np.asarray(steps)
    values = np.asarray(values)
    if len(steps) <= 2 * _BUCKETS:
        return steps, values
    width = math.ceil(len(values) / _BUCKETS)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(stretches)) * width
    kept = np.unique([0, len(values) - 1, *(starts + stretches.argmin(1)), *(starts + stretches.argmax(1))])
    return steps[kept], values[kept]


def charts(runs: Sequence[RunData], patterns: Sequence[str] | None) -> dict[str, list[tuple[RunData, str, str]]]:
    """For each chart's title, its curves as (run, key, phase). The phases of one value share a chart."""
    found: dict[str, list[tuple[RunData, str, str]]] = {}
    for run in runs:
        for key in chosen_keys(run.keys(), patterns):
            match = _PHASED.fullmatch(key)
            found.setdefault(f"{match[1]}/{match[3]}" if match else key, []).append(
                (run, key, match[2] if match else "")
            )
    first = ("loss", "metrics", "lr")
    order = sorted(found, key=lambda title: [not title.startswith(f"{section}/") for section in first])
    return {title: found[title] for title in order}


def draw(axes: Any, title: str, curves: Sequence[tuple[RunData, str, str]], names: dict[RunData, str]) -> None:
    lines = []
    labels = []
    for run, key, phase in curves:
        steps, values = thin(*run.curve(key))
        (line,) = axes.plot(steps, values, linewidth=1.3, marker="o" if len(steps) < 30 else None, markersize=3)
        bad = steps[~np.isfinite(values)]
        axes.plot(bad, np.ones(len(bad)), "x", color="crimson", transform=axes.get_xaxis_transform(), clip_on=False)
        if key.startswith("loss-") and {f"range{key[4:]}/min", f"range{key[4:]}/max"} <= set(run.keys()):
            axes.fill_between(*_band(run, f"range{key[4:]}"), color=line.get_color(), alpha=0.18, linewidth=0)
        lines.append(line)
        labels.append(" ".join(filter(None, [names.get(run), phase])))
    # Users' keys are text, not TeX.
    axes.set_title(printable(title), fontsize=10, loc="left", parse_math=False)
    if any(labels):
        for text in axes.legend(
            lines, [f" {printable(label)}" for label in labels], fontsize=8, frameon=False
        ).get_texts():
            text.set_parse_math(False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)


def _band(run: RunData, prefix: str) -> tuple[Array, Array, Array]:
    (steps, low) = thin(*run.curve(f"{prefix}/min"))
    (high_steps, high) = thin(*run.curve(f"{prefix}/max"))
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
    found = list(charts([run], patterns).items())[:MOST_CHARTS]
    if patterns is not None and not found:
        raise KeyError(f"No key matches {patterns!r}")
    columns = max(1, min(len(found), 3))
    rows = max(1, math.ceil(len(found) / columns))
    figure = new_figure(4 * columns, 2.8 * rows)
    for index, (title, curves) in enumerate(found):
        draw(figure.add_subplot(rows, columns, index + 1), title, curves, {})
    return figure
