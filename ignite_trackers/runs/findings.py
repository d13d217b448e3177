"""A stored run's findings: those that its monitors stored, and what the same detectors find in its curves."""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.directions import split_key
from ignite_trackers.core.finding import Finding, stored_finding
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import is_diagnostic, sounds_like_evaluation, sounds_like_training_loss
from ignite_trackers.diagnosis.curves import is_a_loss, is_back, is_reinforcement_learning
from ignite_trackers.diagnosis.losses import LossWatch
from ignite_trackers.diagnosis.rates import RateLog, is_a_rate
from ignite_trackers.storage.history import History
from ignite_trackers.storage.series import Series

CURVE_KINDS = ("nonfinite", "spike", "diverged", "collapsed")
_LONGEST_END = 50
_INCIDENTS = ("spike", "nonfinite", "stall")  # The other kinds are conditions that last.


def stored_findings(history: History) -> list[Finding]:
    """What a resumed run found again is left out, and so is a failure, which the run's status has."""
    findings: list[Finding] = []
    first_found_in: dict[str, int] = {}
    series = history.notes.get("findings") or Series([])
    for line, noted in zip(series.lines, series.values, strict=True):
        start = bisect.bisect(history.starts, line)
        for entry in noted:
            finding = stored_finding(entry)
            identity = repr([finding.kind, finding.key, finding.step if finding.kind in _INCIDENTS else None])
            if first_found_in.setdefault(identity, start) != start or finding in findings or finding.kind == "failed":
                continue
            stalls = [index for index, each in enumerate(findings) if (each.kind, each.step) == ("stall", finding.step)]
            if finding.kind == "stall" and stalls:  # It says that training went on.
                stall = findings[stalls[-1]]
                findings[stalls[-1]] = stall._replace(message=f"{stall.message} ({finding.message})")
            else:
                findings.append(finding)
    return findings


def training_losses(keys: Sequence[str]) -> list[str]:
    """The curves whose shape is checked. A validation loss may rise in a healthy run."""

    def is_checked(key: str) -> bool:
        section, phase, name = split_key(key)
        if section:
            return section == "loss" and not sounds_like_evaluation(phase) and is_a_loss(name)
        return sounds_like_training_loss(key) and not is_diagnostic(key) and "scale" not in key

    return list(filter(is_checked, keys))


def checked_kinds(keys: Sequence[str], while_training: Iterable[str]) -> list[str]:
    """Only those that could have been found."""
    kinds = [*(CURVE_KINDS if training_losses(keys) else CURVE_KINDS[: bool(keys)]), *while_training]
    skipped = CURVE_KINDS[1:] if is_reinforcement_learning(keys) else ()
    return [kind for kind in dict.fromkeys(kinds) if kind not in skipped]


def all_findings(scalars: Mapping[str, Series], stored: Sequence[Finding], was_watched: bool) -> list[Finding]:
    """The stored ones, as they stand at the run's end, and then those in the curves.

    If a `HealthMonitor` watched the trainer, it has seen every iteration of the handlers' losses.
    """
    watch = LossWatch("step")
    losses = training_losses(list(scalars))
    if rate := next((key for key in scalars if is_a_rate(key) and not is_diagnostic(key)), None):
        watch.rates = RateLog(scalars[rate].steps, scalars[rate].values)
    for finding in stored:
        if finding.kind == "nonfinite":
            watch.nonfinite(finding.key or "", bool(_curve_of(finding, losses)), finding.step or 0, None)
        elif finding.kind in CURVE_KINDS:
            watch.is_news(finding)
    found: list[Any] = [
        watch.nonfinite(key, key in losses, step, None) for step, key in sorted(_first_nonfinite(scalars))
    ]
    shapes = [
        finding
        for key in ([] if is_reinforcement_learning(scalars) else losses)
        if not (was_watched and split_key(key).section)
        for finding in watch.see(key, scalars[key].steps, scalars[key].values)
    ]
    found += filter(watch.is_news, sorted(shapes, key=_step))
    found = sorted(filter(None, found), key=_step)
    # What was said while training stays. A rise that was never reported and has passed is not worth a finding.
    lasting = [each for each in found if each.kind != "diverged" or not _level_if_back(each, found, scalars, losses)]
    return [_at_the_end(finding, [*stored, *found], scalars, losses) for finding in [*stored, *lasting]]


def _curve_of(finding: Finding, losses: Sequence[str]) -> str | None:
    """A monitor names a loss as the step does, without its section."""
    return next((key for key in losses if finding.key in (key, split_key(key).name)), None)


def _level_if_back(
    finding: Finding, findings: Sequence[Finding], scalars: Mapping[str, Series], losses: Sequence[str]
) -> str | None:
    """As text, where a loss that had diverged or collapsed stood in the end, or before it did so again."""
    key = _curve_of(finding, losses)
    if key is None or finding.step is None:
        return None
    steps, values = np.asarray(scalars[key].steps), np.asarray(scalars[key].values)
    again = [_step(each) for each in findings if each.kind == finding.kind and _step(each) > finding.step]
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


def _at_the_end(
    finding: Finding, findings: Sequence[Finding], scalars: Mapping[str, Series], losses: Sequence[str]
) -> Finding:
    level = _level_if_back(finding, findings, scalars, losses) if finding.kind in ("diverged", "collapsed") else None
    if level is None:
        return finding
    if finding.kind == "collapsed":
        said = f"was exactly 0 for a while from step {finding.step}, and came back to {level}. Look at those batches."
        return finding._replace(message=f"{finding.key!r} {said}")
    said = f"rose for a while from about step {finding.step}, and came back to {level}. It has not diverged after all."
    return finding._replace(kind="spike", message=f"{finding.key!r} {said}")


def _first_nonfinite(scalars: Mapping[str, Series]) -> Iterator[tuple[int, str]]:
    for key, series in scalars.items():
        if not is_diagnostic(key) and len(bad := np.flatnonzero(~np.isfinite(series.values))):
            yield series.steps[bad[0]], key


def _step(finding: Finding) -> float:
    return math.inf if finding.step is None else finding.step
