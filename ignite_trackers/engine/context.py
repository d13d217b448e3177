"""The one object that we keep on an engine. The parts that are attached there meet through it.

One iteration calls them in this order, whatever the order of attaching (see `Order`):

1. `ITERATION_STARTED`: the logger notes the position. After the user's handlers, the step's timer starts.
2. The step runs. `timed` parts, `record_*` calls and optimizer hooks leave their numbers in the context.
3. `ITERATION_COMPLETED`: the timers stop, and monitors measure.
4. The reducer adds all those numbers and the step's output to the open window.
5. If the window ends here, monitors get `before_close`, and it goes to the other ranks, to the pipeline and to each
   handler's subscription.
6. The user's handlers run, and those from `logger.attach`, as they were attached. Those of `setup_tracking` run last.

When the run ends, the reducer closes the last window (5), monitors take their last measurements, and handlers write it.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.core.finding import Finding, finding_line, with_curves_step
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.monitor_hooks import MonitorHooks
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.windows.accumulator import MetricAccumulator
from ignite_trackers.windows.observations import Observations
from ignite_trackers.windows.outputs import Group
from ignite_trackers.windows.parser import OutputParser, Reductions
from ignite_trackers.windows.pipeline import Pipeline
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.windows.stopwatch import Spans
from ignite_trackers.windows.tap import RowTap
from ignite_trackers.windows.totals import RunningTotals
from ignite_trackers.writer.run_writer import RunWriter

# The keys of Ignite's own entries in `state.times`.
RUN_TIME = Events.COMPLETED.name
EPOCH_TIME = Events.EPOCH_COMPLETED.name


class EngineContext:
    """All our state on one engine.

    Attributes:
        attachments: those that have a name, of which an engine has one each, such as "reducer".
        writers: those of our loggers that have handlers here, once for each handler.
        findings: those of its monitors that are to be repeated when the run ends.
        ignored_findings: the kinds that its monitors don't report.
        exchange: None unless the engine's windows are combined over ranks.
        subscriptions: the reducer's windows for the handlers, from the time that it first sees a run.
        totals: the running totals of the reducer's windows.
        timers: the stopwatch of each `TimeHandler`, by its name, `freq` and `period`.
        timer_keys: the entries of `state.times` that Ignite or a `TimeHandler` writes.
        spans, span_times: the `timed` parts of the step that is running, and the seconds of the last step's.
        new_times, measurements: what timers and monitors have measured since the reducer last took it. So each time
            counts once, however long it stays in `state.times`.
        observations, recorded: what the running step has recorded, and the section and name of all that any step has.
        tap: gets each iteration's numbers, if a monitor wants them.
        status: what becomes of its run if the logger closes now, unless that run has come to its end.
        is_between_passes, finish_held_loop: for a `LoopEngine`: whether its last loop over the batches is over, and
            what finishes its run if the program has left that, given the error that is being handled.
        fed_early: an iteration that the reducer has taken before its end, for a checkpoint.
        abandoned: the iteration in which the last run ended before the step was done. Nothing is logged at it.
        cost: one number, the seconds that our handlers have taken.
        lock: held while one of our handlers runs, so that another thread can save or close between them.
    """

    def __init__(self) -> None:
        self.attachments: dict[Any, Attachment] = {}
        self.writers: list[RunWriter] = []
        self.monitors: list[MonitorHooks] = []
        self.findings: list[Finding] = []
        self.ignored_findings: list[str] = []
        self.parser = OutputParser(MetricAccumulator(), Reductions(None))
        self.pipeline = Pipeline()
        self.exchange: Exchange | None = None
        self.subscriptions: Subscriptions | None = None
        self.totals = RunningTotals({})
        self.timers: dict[tuple[str, bool, bool], Any] = {}
        self.timer_keys = {RUN_TIME, EPOCH_TIME}
        self.spans = Spans()
        self.span_times: dict[str, float] = {}
        self.new_times: dict[str, float] = {}
        self.measurements: list[dict[MetricKey, dict[str, Any]]] = []
        self.observations: Observations | None = None
        self.recorded: set[tuple[str, str]] = set()
        self.tap: RowTap | None = None
        self.status: str | None = None
        self.is_between_passes = False
        self.finish_held_loop: Callable[[BaseException | None], object] | None = None
        self.fed_early = -1
        self.abandoned = -1
        self.cost = [0.0]
        self.lock = threading.RLock()
        self._own_errors = ErrorReporter()
        self._handing_over: Callable[[], object] | None = None

    @property
    def errors(self) -> ErrorReporter:
        """The reporter of the engine's logger. Of several loggers, a strict one counts."""
        reporters = [writer.errors for writer in self.writers]
        return max(reporters, key=lambda reporter: reporter.strict, default=self._own_errors)

    def measure(self, group: MetricKey, values: Mapping[str, Any]) -> None:
        """Leave numbers for the reducer's window. A name that comes twice in one step counts twice."""
        rows = self.measurements
        if not rows or (group.reduction != "last" and not rows[-1].get(group, {}).keys().isdisjoint(values)):
            rows.append({})
        rows[-1].setdefault(group, {}).update(values)

    def take_measurements(self) -> list[list[Group]]:
        rows = self.measurements
        self.measurements = []
        return [list(row.items()) for row in rows]

    def hand_over(self, move: Callable[[], object], first: Callable[[], object] | None = None) -> None:
        """Move a window from one part to the next, so that Ctrl-C can't lose it. Repeating `move` must do no harm.

        It is also moved if `first`, which may wait, is interrupted or fails.
        """
        try:
            self._handing_over = move
            try:
                if first:
                    first()
            finally:
                if self._handing_over is not None:  # Else a signal handler has done it.
                    move()
        except (KeyboardInterrupt, SystemExit):
            self.finish_handing_over()
            raise
        finally:
            self._handing_over = None

    def finish_handing_over(self) -> None:
        """For a signal handler that saves or closes in the middle of it."""
        move = self._handing_over
        self._handing_over = None
        if move:
            move()

    def have_monitors_seen_all(self) -> bool:
        latest = self.subscriptions.latest if self.subscriptions else None
        return self.pipeline.is_idle() or (latest is not None and latest.is_processed)

    def placed(self, finding: Finding) -> Finding:
        """With its step on the curves in the message, if those count something else than iterations."""
        subscriptions = self.subscriptions  # Another thread may detach the reducer.
        if finding.step is None or subscriptions is None:
            return finding
        for subscription in subscriptions.all():
            if (step := subscription.curve_steps.at(finding.step)) is not None:
                return with_curves_step(finding, step)
        return finding

    def repeat_findings(self) -> None:
        """Unless a window is still to be seen. Then it is left to the logger's `close`."""
        if self.findings and self.have_monitors_seen_all():
            lines = [f"  {finding_line(self.placed(finding))}" for finding in self.findings]
            self.findings = []
            announce("\n".join(["Findings of this run:", *lines]))

    def drop_tap(self) -> None:
        self.tap = None

    def step_timer(self) -> Any:
        """The stopwatch of `add_time_handlers`, if those are attached."""
        return self.timers.get(("iter", True, True)) if "timer iter" in self.attachments else None

    def data_timer(self) -> Any:
        """The same for the wait for a batch."""
        return self.timers.get(("get_batch", False, True))

    def detach(self, name: Any) -> None:
        if name in self.attachments:
            self.attachments[name].remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the engine is untracked."""
        return tuple, ()


def context_of(engine: Engine) -> EngineContext:
    context: EngineContext | None = engine.__dict__.get("_trackers")
    if not context:
        context = engine.__dict__["_trackers"] = EngineContext()
    return context


def new_attachment(engine: Engine, name: Any = None) -> Attachment:
    """An empty attachment. If it has a `name`, what was attached under that name before is removed."""
    context = context_of(engine)
    attachment = Attachment(engine, context.cost, context.lock)
    if name is not None:
        context.detach(name)
        context.attachments[name] = attachment
        attachment.on_remove(lambda: context.attachments.pop(name))
    return attachment
