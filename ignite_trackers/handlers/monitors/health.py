"""Findings: what was wrong with a run, in plain sentences."""

from collections.abc import Iterable

from ignite.engine import Engine, Events

from ignite_trackers.diagnosis.finding import Detector, Finding
from ignite_trackers.diagnosis.losses import Nonfinite, Spikes
from ignite_trackers.diagnosis.memory import MemoryGrowth
from ignite_trackers.diagnosis.waiting import Waiting
from ignite_trackers.handlers.attachment import Attachment
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.monitors.base import Monitor, SingleMonitor
from ignite_trackers.handlers.monitors.wall_clock import WallClock
from ignite_trackers.metrics.means import Means


class HealthMonitor(SingleMonitor):
    """Finds NaN, loss spikes, slow data loading, a rank that holds the others up, and memory that keeps growing.

    It writes no keys. Each finding is said once through the `ignite_trackers` logger of `logging`, stored with the
    run, and repeated when training ends. Memory is watched only beside a `SystemMonitor`.

    Attributes:
        findings: those so far, each a `Finding`.

    Example:
        >>> monitor = HealthMonitor()
        >>> handle = monitor.attach(trainer)
        >>> state = trainer.run(loader)
        >>> monitor.findings
        []
    """

    def __init__(self) -> None:
        self._nonfinite = Nonfinite()
        self._detectors: list[Detector] = []

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        WallClock.of(engine, attachment)
        attachment.on(Events.STARTED, self._begin)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        """Its NaN becomes one of this monitor's findings."""
        return _EvaluatorHealth(self, tag, trainer).attach(evaluator)

    def on_window(self, means: Means) -> None:
        for detector in self._detectors:
            self._report_all(detector.see(means.window))

    def _begin(self, engine: Engine) -> None:
        if not self._detectors or not engine.state.iteration:
            self._nonfinite = Nonfinite()
            self._detectors = [self._nonfinite, Spikes(), Waiting(context_of(engine).spans), MemoryGrowth()]

    def _report_all(self, findings: Iterable[Finding]) -> None:
        for kind, message, step, key, rank in findings:
            self.report(kind, message, key, step=step, rank=rank, quiet=kind == "nonfinite")  # The reducer warns of it.


class _EvaluatorHealth(Monitor):
    def __init__(self, health: HealthMonitor, tag: str, trainer: Engine) -> None:
        self.is_default = health.is_default
        self._health = health
        self._tag = tag
        self._trainer = trainer

    def before_close(self, engine: Engine) -> None:
        self.measure("trainer", {"iteration": self._trainer.state.iteration}, "max")

    before_save = before_close

    def on_window(self, means: Means) -> None:
        iteration = int(means.section("trainer").get("iteration", self._trainer.state.iteration))
        self._health._report_all(self._health._nonfinite.see_evaluation(means.window, self._tag, iteration))
