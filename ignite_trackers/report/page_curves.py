"""The curves of the page, as the data that its script draws."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.formatting import some_of
from ignite_trackers.report.plots import LARGEST, charts, range_keys, thin
from ignite_trackers.runs.data import RunData

_POINTS_IN_ALL = 200_000
_MOST_POINTS = 2000
_FEWEST_POINTS = 40
_TOTALS = {"samples": "throughput-train/samples_seen", "tokens": "throughput-train/tokens_seen"}


def chart_data(runs: Sequence[RunData], full: bool, notices: list[str]) -> list[dict[str, Any]]:
    """A loss's range is its band, and no chart of its own."""
    found = {title: curves for title, curves in charts(runs, ["*"]).items() if not title.startswith("range-")}
    count = sum(3 if range_keys(run, key) else 1 for curves in found.values() for run, key, _ in curves)
    most = None if full else max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // max(count, 1)))
    curves = [(key, np.asarray(run.curve(key)[1])) for each in found.values() for run, key, _ in each]
    if thinned := sum(most is not None and len(values) > most for _, values in curves):
        notices.append(
            f"{thinned:,} curves are thinned to about {most:,} points, with their extremes kept. --full keeps all."
        )
    if huge := [key for key, values in curves if (np.isfinite(values) & (np.abs(values) > LARGEST)).any()]:
        notices.append(f"Values beyond 1e300 can't be drawn, and are marked like infinity: in {some_of(huge)}.")
    places = {run: place for place, run in enumerate(runs)}
    return [
        {
            "title": title,
            "curves": [{"run": places[run], "phase": phase, **_curve(run, key, most)} for run, key, phase in each],
        }
        for title, each in found.items()
    ]


def _curve(run: RunData, key: str, most: int | None) -> dict[str, Any]:
    steps, values = map(np.asarray, run.curve(key))
    values = np.where(np.abs(values) > LARGEST, np.inf, values)
    kept = thin(values, most)
    axes = {"step": steps[kept]}
    if run.has_times:
        axes["time"] = np.asarray(run.x_values(key, "time"))[kept]
    axes.update({name: run.x_values(key, total)[kept] for name, total in _TOTALS.items() if run.has(total)})
    curve: dict[str, Any] = {"key": key, "y": _packed(values[kept])}
    curve["x"] = {name: _packed(axis) for name, axis in axes.items()}
    if ends := range_keys(run, key):
        picks = zip(ends, (np.fmin, np.fmax), strict=True)
        band = [_extremes_at(steps[kept], *run.curve(end), pick) for end, pick in picks]
        curve["band"] = [_packed(np.where(np.abs(edge) < LARGEST, edge, values[kept])) for edge in band]
    curve["findings"] = [
        {"step": finding["step"], "text": finding["kind"]}
        for finding in run.findings
        if finding["step"] is not None and _is_about(finding["key"], key)
    ]
    return curve


def _extremes_at(kept_steps: Any, steps: Any, values: Any, pick: Any) -> Any:
    """Each kept point gets the extreme of the windows since the one before it, so that no spike is lost."""
    extremes = np.full(len(kept_steps), np.nan)
    pick.at(extremes, np.searchsorted(kept_steps, steps).clip(0, len(kept_steps) - 1), values)
    return extremes


def _is_about(subject: str | None, key: str) -> bool:
    """A finding without a key is marked on the trainer's losses."""
    return key.startswith("loss-train/") if subject is None else key == subject or key.endswith(f"-train/{subject}")


def _packed(numbers: Any) -> str:
    return base64.b64encode(np.asarray(numbers, "<f8").tobytes()).decode()
