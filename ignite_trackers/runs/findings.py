"""A stored run's findings: those that its monitors stored, and what the same detectors find in its curves."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.directions import split_key
from ignite_trackers.core.finding import Finding, with_curves_step
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import is_diagnostic, sounds_like_evaluation, under
from ignite_trackers.diagnosis import overfitting
from ignite_trackers.diagnosis.curves import is_back, is_reinforcement_learning
from ignite_trackers.diagnosis.losses import MOST_CURVES, LossWatch, counts_as_a_loss, is_harmless_nan
from ignite_trackers.diagnosis.rates import is_a_rate
from ignite_trackers.runs.curves import Array, evaluations_in, step_on_curve, training_losses, with_overfitting
from ignite_trackers.runs.loss_shapes import StoredRates, shapes_of
from ignite_trackers.runs.stored_findings import step_of
from ignite_trackers.storage.series import Series

CURVE_KINDS = ("nonfinite", "spike", "diverged", "collapsed")
_LONGEST_END = 50


def checked_kinds(scalars: Mapping[str, Series], while_training: Iterable[str]) -> list[str]:
    """Only those that could have been found."""
    keys = list(scalars)
    kinds = [*(CURVE_KINDS if training_losses(keys) else CURVE_KINDS[: bool(keys)]), *while_training]
    kinds += [overfitting.KIND for evaluations in evaluations_in(scalars).values() if evaluations.loss_name()]
    skipped = CURVE_KINDS[1:] if is_reinforcement_learning(keys) else ()
    return [kind for kind in dict.fromkeys(kinds) if kind not in skipped]


def all_findings(
    scalars: Mapping[str, Series], positions: Sequence[float], stored: Sequence[Finding], was_watched: bool
) -> list[Finding]:
    """The stored ones, as they stand at the run's end, and then those in the curves.

    If a `HealthMonitor` watched the trainer, it has seen every iteration of the handlers' losses. Its findings count
    iterations, so they are placed on a curve by the `positions` of the lines, whatever the curve's own steps count.
    """
    watch = LossWatch("step")
    losses = training_losses(list(scalars))
    rates = StoredRates(next((scalars[key] for key in scalars if is_a_rate(key) and not is_diagnostic(key)), None))
    first_nans = sorted(_first_nonfinite(scalars))
    nan_losses = [*losses, *(key for _, key, is_loss in first_nans if is_loss)]
    for finding in stored:
        if finding.kind == "nonfinite":
            watch.nonfinite(finding.key or "", bool(_curve_of(finding, nan_losses)), finding.step or 0, None)
        elif finding.kind in CURVE_KINDS:
            watch.is_news(finding)
    found: list[Any] = [watch.nonfinite(key, is_loss, step, None) for step, key, is_loss in first_nans]
    unwatched = [key for key in losses if not (was_watched and split_key(key).section)]
    judged = [] if is_reinforcement_learning(scalars) else unwatched[:MOST_CURVES]
    shapes = [finding for key in judged for finding in shapes_of(key, scalars[key], rates)]
    found += filter(watch.is_news, sorted(shapes, key=step_of))
    found = sorted(filter(None, found), key=step_of)
    at_the_end = []
    for finding in [*stored, *found]:
        key = _curve_of(finding, losses) if finding.kind in ("diverged", "collapsed") else None
        is_stored = finding in stored
        if key is not None:
            series = scalars[key]
            steps = np.asarray(positions)[np.asarray(series.lines)] if is_stored else np.asarray(series.steps)
            level = _level_if_back(finding, stored if is_stored else found, steps, np.asarray(series.values))
            # What was said while training stays. A rise that was never reported, and has passed, is no finding.
            if level is not None and finding.kind == "diverged" and not is_stored:
                continue
            finding = finding if level is None else _as_passed(finding, level, "iteration" if is_stored else "step")
        at_the_end.append(_with_its_curves_step(finding, scalars, positions) if is_stored else finding)
    return with_overfitting(at_the_end, scalars)


def _with_its_curves_step(finding: Finding, scalars: Mapping[str, Series], positions: Sequence[float]) -> Finding:
    """From the whole curve. It replaces the step that was estimated while training."""
    series = next((scalars[key] for key in scalars if key.startswith("loss-train/")), None)
    if series is None or finding.step is None or finding.step > positions[series.lines[-1]]:
        return finding
    return with_curves_step(finding, step_on_curve(finding.step, series, positions))


def _curve_of(finding: Finding, losses: Sequence[str]) -> str | None:
    """A monitor names a loss as the step does, without its section."""
    return next((key for key in losses if finding.key in (key, split_key(key).name)), None)


def _level_if_back(finding: Finding, findings: Sequence[Finding], steps: Array, values: Array) -> str | None:
    """As text, where a loss that had diverged or collapsed stood in the end, or before it did so again."""
    if finding.step is None:
        return None
    again = [step_of(each) for each in findings if each.kind == finding.kind and step_of(each) > finding.step]
    before = values[(steps < finding.step) & np.isfinite(values)]
    after = values[(steps > finding.step) & (steps < min(again, default=math.inf))]
    if not len(before) or len(after) < 2:
        return None
    level = float(np.median(_last_part(after)))
    if finding.kind == "collapsed":
        return number(level) if math.isfinite(level) and _last_part(after).all() else None
    stretches = np.array_split(before, math.ceil(len(before) / len(_last_part(before))))
    best = min(map(np.median, stretches))
    # In a window's mean a rise may hardly show. It has then not come back, as long as the curve is at its highest.
    return number(level) if is_back(level, float(best)) and level < np.nanmax(after) / 1.2 else None


def _last_part(values: Any) -> Any:
    return values[-max(1, min(len(values) // 10, _LONGEST_END)) :]


def _as_passed(finding: Finding, level: str, unit: str) -> Finding:
    since = f"for a while from about {unit} {finding.step}, and came back to {level}"
    if finding.kind == "collapsed":
        return finding._replace(message=f"{finding.key!r} was exactly 0 {since}. Look at those batches.")
    return finding._replace(kind="spike", message=f"{finding.key!r} rose {since}. It has not diverged after all.")


def _first_nonfinite(scalars: Mapping[str, Series]) -> Iterator[tuple[int, str, bool]]:
    """With whether it is a training loss."""
    for key, series in scalars.items():
        if not is_diagnostic(key) and len(bad := np.flatnonzero(~np.isfinite(series.values))):
            section, phase, name = split_key(key)
            losses = under(f"loss-{phase}/", scalars) if section == "loss" else {}
            is_loss = counts_as_a_loss(name, losses) and not sounds_like_evaluation(phase)
            if not is_harmless_nan(name, losses):
                yield series.steps[bad[0]], key, is_loss or bool(training_losses([key]))
