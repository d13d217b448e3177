"""Findings: what was wrong with a run, in plain sentences."""

import threading
from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import printable
from ignite_trackers.diagnosis.finding import Detector, Finding
from ignite_trackers.diagnosis.losses import Nonfinite, Spikes
from ignite_trackers.diagnosis.memory import MemoryGrowth
from ignite_trackers.diagnosis.waiting import Waiting
from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.monitors.base import Monitor
from ignite_trackers.handlers.monitors.wall_clock import WallClock
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.writer.pending import PendingRecord


class HealthMonitor(Monitor):
    """Finds NaN, loss spikes, slow data loading, a rank that holds the others up, and memory that keeps growing.

    It writes no keys. Each finding is said once through the `ignite_trackers` logger of `logging`, stored with the
    run, and repeated when training ends. Memory is watched only beside a `SystemMonitor`.

    Attributes:
        findings: those so far, each with `kind`, `message`, `step`, `key` and `rank`.

    Example:
        >>> monitor = HealthMonitor()
        >>> handle = monitor.attach(trainer)
        >>> state = trainer.run(loader)
        >>> monitor.findings
        []
    """

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._detectors: list[Detector] = []
        self._nonfinite = Nonfinite()
        self._speaks = False
        self._summed_up = 0
        self._lock = threading.Lock()

    def _connect(self, engine: Engine, attachment: Attachment) -> None:
        WallClock.of(engine, attachment)
        attachment.on(Events.STARTED, self._begin)
        attachment.on(RUN_ENDS, self._end, Order.START_CLOCKS)
        attachment.on_remove(self._sum_up)

    def _begin(self, engine: Engine) -> None:
        if not self._detectors or not engine.state.iteration:
            self._nonfinite = Nonfinite()
            self._detectors = [self._nonfinite, Spikes(), Waiting(context_of(engine).spans), MemoryGrowth()]

    def examine(self, result: WindowResult, speaks: bool) -> None:
        self._record(result, speaks, (finding for detector in self._detectors for finding in detector.see(result)))

    def watch_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        """Its NaN becomes one of this monitor's findings."""
        return _EvaluatorHealth(self, tag, trainer).attach(evaluator)

    def _record(self, result: WindowResult, speaks: bool, findings: Iterable[Finding]) -> None:
        with self._lock:
            found = list(findings)
            self.findings += found
            self._speaks = speaks
        result.findings += [finding._asdict() for finding in found]
        for finding in found:
            if speaks and finding.kind != "nonfinite":  # The reducer has warned of that.
                announce(_line(finding))

    def report(self, result: WindowResult, tag: str, draft: PendingRecord, notes: dict[str, Any]) -> None:
        if result.findings:
            notes["findings"] = result.findings

    def _end(self, engine: Engine) -> None:
        """If the last window is still on the GPU, this is left to the logger's `close`."""
        inboxes = context_of(engine).inboxes
        if inboxes and inboxes.latest and inboxes.latest.ready():
            self._sum_up()

    def _sum_up(self) -> None:
        fresh, self._summed_up = self.findings[self._summed_up :], len(self.findings)
        if fresh and self._speaks:
            announce("\n".join(["Findings of this run:", *(f"  {_line(finding)}" for finding in fresh)]))


class _EvaluatorHealth(Monitor):
    def __init__(self, health: HealthMonitor, tag: str, trainer: Engine) -> None:
        self._health, self._tag, self._trainer = health, tag, trainer
        self._iteration = 0

    def before_close(self, engine: Engine) -> None:
        self._iteration = self._trainer.state.iteration

    def examine(self, result: WindowResult, speaks: bool) -> None:
        self._health._record(result, speaks, self._health._nonfinite.see_evaluation(result, self._tag, self._iteration))

    def report(self, result: WindowResult, tag: str, draft: PendingRecord, notes: dict[str, Any]) -> None:
        self._health.report(result, tag, draft, notes)


def _line(finding: Finding) -> str:
    return printable(f"{finding.kind}: {finding.message}")
