"""A stored run's curves: which are training losses and evaluations, what their steps count, and overfitting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.directions import split_key
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.keys import is_diagnostic, sounds_like_evaluation, sounds_like_training_loss
from ignite_trackers.diagnosis import overfitting
from ignite_trackers.diagnosis.curves import is_a_loss
from ignite_trackers.storage.series import Series

Array = np.ndarray[Any, Any]

_MOST_CURVES = 8


def training_losses(keys: Sequence[str]) -> list[str]:
    """The curves whose shape is checked. A validation loss may rise in a healthy run."""

    def is_checked(key: str) -> bool:
        section, phase, name = split_key(key)
        if section:
            return section == "loss" and not sounds_like_evaluation(phase) and is_a_loss(name)
        return sounds_like_training_loss(key) and not is_diagnostic(key) and "scale" not in key

    return list(filter(is_checked, keys))


def iterations_of(series: Series, positions: Sequence[float]) -> Array:
    """How many iterations were done at each of its points. `positions` are those of the history's lines."""
    return np.asarray(np.floor(np.asarray(positions)[np.asarray(series.lines)]))


def step_on_curve(iteration: int, series: Series, positions: Sequence[float]) -> int:
    """Where an iteration lies on a curve whose steps may count something else, such as samples."""
    iterations = iterations_of(series, positions)
    # The median, since with uneven shards the last point of a curve that counts iterations is a little off.
    counts_iterations = np.median(np.abs(iterations - series.steps)) == 0
    if counts_iterations or (np.diff(iterations) < 0).any():  # Iterations that go back can't be interpolated.
        return iteration
    return round(float(np.interp(iteration, np.append(0, iterations), np.append(0, series.steps))))


def with_overfitting(findings: list[Finding], scalars: Mapping[str, Series]) -> list[Finding]:
    """The curves span all launches, and show whether the loss came down again."""
    evaluations = {phase: each for phase, each in evaluations_in(scalars).items() if each.loss_name()}
    found = [
        overfitting.find_overfitting(each, "step", phase and f" of {phase!r}") for phase, each in evaluations.items()
    ]
    said = [index for index, finding in enumerate(findings) if finding.kind == overfitting.KIND]
    if not said:
        return [*findings, *list(filter(None, found))[:1]]
    losses = [each.scores[each.loss_name() or ""] for each in evaluations.values()]
    if losses and all(loss[-1] <= min(loss[: -overfitting.LAST]) for loss in losses):
        finding = findings[said[0]]
        findings[said[0]] = finding._replace(message=f"{finding.message} (By the run's end it had come down again.)")
    return findings


def evaluations_in(scalars: Mapping[str, Series]) -> dict[str, overfitting.Evaluations]:
    """By the evaluator's tag, which is "" for keys that are no handler's."""
    training = {split_key(key).name: scalars[key] for key in training_losses(list(scalars))[:_MOST_CURVES]}
    by_phase: defaultdict[str, dict[str, Series]] = defaultdict(dict)
    for key, series in scalars.items() if training else ():
        section, phase, name = split_key(key)
        if (
            section in ("", "loss", "metrics")
            and sounds_like_evaluation(phase or name)
            and "train" not in (phase or name)
        ):
            by_phase[phase].setdefault(name, series)
    found = {}
    for phase, scores in by_phase.items():
        steps = np.asarray(max((series.steps for series in scores.values()), key=len))
        at_those_steps = {name: each.values for name, each in scores.items() if np.array_equal(each.steps, steps)}
        means = {name: _means_up_to(steps, series) for name, series in training.items()}
        found[phase] = overfitting.Evaluations(steps.tolist(), at_those_steps, means)
    return found


def _means_up_to(steps: Array, series: Series) -> Any:
    """For each of the steps, the mean of the curve since the one before, or its nearest values if it has none there."""
    ends = np.searchsorted(series.steps, steps, side="right")
    counts = np.diff(ends, prepend=0)
    with np.errstate(all="ignore"):
        sums = np.diff(np.concatenate([[0], np.cumsum(series.values)])[ends], prepend=0)
        return np.where(counts > 0, sums / counts, np.interp(steps, series.steps, series.values))
