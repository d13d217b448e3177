"""Spikes, divergence and collapse in a stored loss. Of a curve that has only grown, it looks at the new points."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ignite_trackers.core.finding import Finding
from ignite_trackers.diagnosis.losses import LossWatch
from ignite_trackers.diagnosis.rates import RateLog
from ignite_trackers.storage.series import Series


class StoredRates(RateLog):
    """Looks up all steps of a curve at once."""

    def __init__(self, series: Series | None) -> None:
        super().__init__()
        steps = np.array(series.steps if series else [0])
        order = np.argsort(steps, kind="stable")
        self._steps = steps[order]
        self._rates = np.array(series.values if series else [0.0])[order]

    def column(self, steps: Sequence[int]) -> "np.ndarray[Any, Any]":
        latest = np.searchsorted(self._steps, steps, side="right") - 1
        return np.asarray(self._rates[latest.clip(0)])

    def at(self, steps: Sequence[int]) -> list[float]:
        return list(self.column(steps).tolist())


@dataclass
class _Progress:
    """The detector after `count` points, whose steps, values and learning rates were the bytes in `seen`."""

    watch: LossWatch = field(default_factory=lambda: LossWatch("step"))
    count: int = 0
    seen: tuple[bytes, ...] = (b"", b"", b"")
    findings: list[Finding] = field(default_factory=list)


def shapes_of(key: str, series: Series, rates: StoredRates) -> list[Finding]:
    columns = (series.steps.tobytes(), series.values.tobytes(), rates.column(series.steps).tobytes())
    # It is taken out while in use, so that neither another thread nor an error can leave it half done.
    progress = series.memo.pop(_Progress, None)
    if progress is None or not all(map(bytes.startswith, columns, progress.seen)):  # As after a resume.
        progress = _Progress()
    progress.watch.rates = rates
    progress.findings += progress.watch.see(key, series.steps[progress.count :], series.values[progress.count :])
    progress.count = len(series.steps)
    progress.seen = columns
    findings = list(progress.findings)
    series.memo[_Progress] = progress
    return findings
