"""What a run comes to: how it ended, its findings, last and best values and time budget, in words and as JSON."""

import json
import math
import re
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.directions import Directions, is_main_score
from ignite_trackers.core.errors import as_shown
from ignite_trackers.core.formatting import encode_float, number
from ignite_trackers.core.keys import chosen_keys, sounds_like_evaluation, under
from ignite_trackers.diagnosis.curves import is_reinforcement_learning
from ignite_trackers.report.headline import headline
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.state import run_names
from ignite_trackers.storage.status import that_trained

KEY_DIAGNOSTICS = ("throughput-*", "grad-*/norm")  # Of the timers' and monitors' keys, these stand among the scores.
_ENDINGS = {"running": "running", "killed": "killed, with no chance to close"}
_NEARLY_FULL_PERCENT = 90
_BY_NAME = Directions()
_NO_BEST = re.compile(r"(lr|grad)(-|/|$)")
_ACTIVITIES = {
    "data": "waiting for data",
    "step": "the step",
    "evaluation": "evaluation",
    "handlers": "other handlers",
    "logging": "logging",
}


class Value(NamedTuple):
    """`best` is None if nothing tells whether lower or higher is better."""

    key: str
    last: float
    last_step: int
    best: float | None = None
    best_step: int | None = None
    best_is: str | None = None
    lowest: float | None = None
    lowest_step: int | None = None
    highest: float | None = None
    highest_step: int | None = None

    def extremes(self) -> list[tuple[str, float, int]]:
        """The best, or both."""
        both = [(which, getattr(self, which), getattr(self, f"{which}_step")) for which in ("lowest", "highest")]
        return [each for each in both if each[1] is not None and self.best_is in (None, each[0])]


class Share(NamedTuple):
    label: str
    seconds: float
    share: float
    within_step: bool


def outcome_rows(run: RunData) -> dict[str, str]:
    rows = {"Status": _status(run), "Checked": _checked(run)}
    if run.ignored:
        rows["Not checked"] = f"for {', '.join(run.ignored)}, as ignore_findings asked"
    if run.resumes:
        earlier = [launch["status"] for launch in that_trained(run.launches)][:-1]
        endings = f"; the earlier launches ended as {', '.join(earlier)}" if earlier else ""
        rows["Resumed"] = f"after step {', '.join(f'{step:,}' for step in run.resumes)}{endings}"
    if run.damage:
        rows["Damaged"] = " ".join(run.damage)
    if run.remarks:
        rows["Note"] = as_shown(" ".join([*run.remarks, *_better_hidden_score(run)]))
    return rows


def _better_hidden_score(run: RunData) -> list[str]:
    """A sentence if an earlier launch did better than the one that is shown."""
    for key in [key for key in headline(run) if is_main_score(key) or sounds_like_evaluation(key)]:
        if best := _BY_NAME.best_of(key):
            sign = 1 if best == "highest" else -1
            shown = max((sign * value for value in run.curve(key)[1] if math.isfinite(value)), default=-math.inf)
            better = [(sign * value, step) for step, value in run.hidden_curve(key) if sign * value > shown]
            return [
                f"The best {key!r} is hidden: {number(sign * value)} at step {step:,}."
                for value, step in sorted(better)[-1:]
            ]
    return []


def _status(run: RunData) -> str:
    launch = run.last_launch
    if run.status == "unknown":
        return "unknown: the run doesn't say how it ended"
    if not run.has_times:
        return f"{run.status}, at step {run.step_reached or 0:,}"
    job = f", Slurm job {launch['slurm_job']}" if launch["slurm_job"] else ""
    when = "last sign of life" if run.status in _ENDINGS else "ended"
    where = f"at step {run.step_reached or 0:,} on {launch['host']}{job}"
    return f"{_ENDINGS.get(run.status, run.status)}, {where}; {when} {_time(launch['seen'])}{_memory(run)}"


def _memory(run: RunData) -> str:
    key = "system/host_memory_percent"
    percent = run.curve(key)[1][-1] if run.status == "killed" and run.has(key) else 0
    return (
        f". {number(percent)}% of the memory was in use, so it may have run out"
        if percent >= _NEARLY_FULL_PERCENT
        else ""
    )


def _time(seconds: Any) -> str:
    if seconds is None or not 0 < seconds < time.time() * 2:
        return "at an unknown time"
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _checked(run: RunData) -> str:
    if not run.checked:
        return "nothing, since the run has no curves"
    if run.checked == ["nonfinite"] and is_reinforcement_learning(run.keys()):
        return "only for NaN, since losses may rise and jump in reinforcement learning"
    if run.checked == ["nonfinite"]:
        return 'only for NaN, since no training curve has "loss" in its name'
    source = "while training" if "data_bound" in run.checked else "in the stored curves alone"
    return f"for {', '.join(run.checked)}, {source}"


def values_of(run: RunData, directions: Directions) -> list[Value]:
    found = []
    for key in sorted(
        [*chosen_keys(run.keys()), *chosen_keys(run.keys(), KEY_DIAGNOSTICS)],
        key=lambda key: [not key.startswith(first) for first in ("loss", "metrics")],
    ):
        steps, values = map(np.asarray, run.curve(key))
        finite = np.isfinite(values)
        value = Value(key, float(values[-1]), int(steps[-1]))
        if finite.any() and not _NO_BEST.match(key):
            at = {
                which: np.where(finite, sign * values, np.inf).argmin()
                for which, sign in (("lowest", 1), ("highest", -1))
            }
            points = {which: (float(values[index]), int(steps[index])) for which, index in at.items()}
            best_is = directions.best_of(key)
            best, best_step = points[best_is] if best_is else (None, None)
            extremes = (*points["lowest"], *points["highest"])
            value = Value(key, value.last, value.last_step, best, best_step, best_is, *extremes)
        found.append(value)
    return found


def time_budget(run: RunData) -> list[Share]:
    seconds = run.seconds
    if not seconds.get("wall"):
        return []
    shares = []
    for activity, label in _ACTIVITIES.items():
        within = under(f"{activity}/", seconds)
        for name, value, nested in [
            (label, seconds.get(activity, 0.0), False),
            *((*item, True) for item in within.items()),
        ]:
            shares.append(Share(name, value, value / seconds["wall"], nested))
    return shares


def no_findings(run: RunData) -> str:
    """A run that crashed or was interrupted gets no all-clear."""
    return (
        "No findings."
        if run.status in ("finished", "running", "pruned")
        else "Nothing was found in what the run stored."
    )


def traces(run: RunData) -> dict[str, str]:
    """The error's traceback and the stacks of the last stall, by title. Of ranks at the same line, one is shown."""
    found = {"Traceback": str(run.error.get("traceback", ""))} if run.error else {}
    by_line: dict[str, list[dict[str, Any]]] = {}
    for place in run.stacks:
        by_line.setdefault(place["line"], []).append(place)
    for places in by_line.values():
        ranks = ", ".join(str(place["rank"]) for place in places)
        found[f"At the last stall, rank {ranks} was {places[0]['phase']}"] = places[0]["stack"]
    return found


def as_json(runs: Sequence[RunData], directions: Directions = _BY_NAME) -> str:
    """`findings` holds those of all runs, and `runs` each run's own."""
    described = [
        {
            "name": name,
            "folder": run.location,
            "status": run.status,
            "error": run.error,
            "launches": run.launches,
            "checked": run.checked,
            "ignored": run.ignored,
            "model": run.model,
            "resumes": run.resumes,
            "damage": run.damage,
            "remarks": run.remarks,
            "findings": run.findings,
            "values": [{**value._asdict(), "last": encode_float(value.last)} for value in values_of(run, directions)],
            "seconds": run.seconds,
            "config": run.config,
            "environment": run.environment,
        }
        for run, name in run_names(runs).items()
    ]
    return json.dumps({"findings": [finding for run in runs for finding in run.findings], "runs": described}, indent=2)
