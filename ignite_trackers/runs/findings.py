"""A stored run's findings: those that its monitors stored, and what the same detectors find in its curves."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.finding import Finding, stored_finding
from ignite_trackers.core.keys import is_diagnostic, sounds_like_evaluation, sounds_like_training_loss
from ignite_trackers.diagnosis.curves import is_a_loss
from ignite_trackers.diagnosis.losses import LossWatch
from ignite_trackers.runs.keys import split_key
from ignite_trackers.storage.history import History
from ignite_trackers.storage.series import Series

CURVE_KINDS = ("nonfinite", "spike", "diverged", "collapsed")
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


def findings_in_curves(scalars: Mapping[str, Series], stored: Sequence[Finding], was_watched: bool) -> list[Finding]:
    """If a `HealthMonitor` watched the trainer, it has seen every iteration of the handlers' losses."""
    watch = LossWatch("step")
    losses = training_losses(list(scalars))
    for finding in stored:
        if finding.kind == "nonfinite":
            is_loss = any(key == finding.key or key.endswith(f"/{finding.key}") for key in losses)
            watch.nonfinite(finding.key or "", is_loss, finding.step or 0, None)
        elif finding.kind in CURVE_KINDS:
            watch.is_news(finding)
    found: list[Any] = [
        watch.nonfinite(key, key in losses, step, None) for step, key in sorted(_first_nonfinite(scalars))
    ]
    shapes = [
        finding
        for key in losses
        if not (was_watched and split_key(key).section)
        for finding in watch.see(key, scalars[key].steps, scalars[key].values)
    ]
    found += filter(watch.is_news, sorted(shapes, key=_step))
    return sorted(filter(None, found), key=_step)


def _first_nonfinite(scalars: Mapping[str, Series]) -> Iterator[tuple[int, str]]:
    for key, series in scalars.items():
        if not is_diagnostic(key) and len(bad := np.flatnonzero(~np.isfinite(series.values))):
            yield series.steps[bad[0]], key


def _step(finding: Finding) -> float:
    return math.inf if finding.step is None else finding.step
