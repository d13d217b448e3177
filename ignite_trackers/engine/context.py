"""The one object that we keep on an engine. The parts that are attached there meet through it.

One iteration calls them in this order, whatever the order of attaching (see `Order`):

1. `ITERATION_STARTED`: the logger notes the position. After the user's handlers, the step's timer starts.
2. The step runs. `timed` parts, `record_*` calls and optimizer hooks leave their numbers in the context.
3. `ITERATION_COMPLETED`: the timers stop, and monitors measure.
4. The reducer adds all those numbers and the step's output to the open window.
5. If the window ends here, monitors get `before_close`, it is sent to the other ranks, and it goes to each
   handler's subscription. Monitors get `on_window` in a thread of their own.
6. The user's handlers run, and those from `logger.attach`, as they were attached. Those of `setup_tracking` run last.

When the run ends, the reducer closes the last window (5), monitors take their last measurements, and handlers write it.
"""

import threading
from collections.abc import Mapping
from typing import Any, Protocol

from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.monitor_runner import MonitorRunner
from ignite_trackers.engine.state import EPOCH_TIME, RUN_TIME
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.windows.accumulator import MetricAccumulator
from ignite_trackers.windows.observations import Observations
from ignite_trackers.windows.outputs import Group
from ignite_trackers.windows.parser import OutputParser, Reductions
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.windows.stopwatch import Spans
from ignite_trackers.windows.tap import RowTap
from ignite_trackers.windows.totals import RunningTotals


class Reducer(Protocol):
    """What handlers and loggers ask of the engine's `DistributedReducer`."""

    role: str

    def close_window(self, engine: Engine) -> None: ...
    def close_alone(self) -> None: ...
    def reopens_window(self, engine: Engine) -> bool: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class AttachedLogger(Protocol):
    errors: ErrorReporter

    def make_way(self, errors: ErrorReporter) -> None: ...
    def log_notes(self, notes: dict[str, Any], step: int | None) -> None: ...


class EngineContext:
    """All our state on one engine.

    Attributes:
        closer: the reducer's `WindowCloser`.
        subscriptions: the reducer's windows for the handlers, from the time that it first sees a run.
        loggers: those of ours that have handlers here, once for each handler.
        timers: the stopwatch of each `TimeHandler`, by its name, `freq` and `period`.
        timer_keys: the entries of `state.times` that Ignite or a `TimeHandler` writes.
        spans, span_times: the `timed` parts of the step that is running, and the seconds of the last step's.
        new_times, measurements: what timers and monitors have measured since the reducer last took it. So each time
            counts once, however long it stays in `state.times`.
        observations, recorded: what the running step has recorded, and the section and name of all that any step has.
        totals: the running totals of the reducer's windows.
        tap: gets each iteration's numbers, if a monitor wants them.
        fed_early: an iteration that the reducer has taken before its end, for a checkpoint.
        abandoned: the iteration in which the last run ended before the step was done. Nothing is logged at it.
        cost: one number, the seconds that our handlers have taken.
        lock: held while one of our handlers runs, so that another thread can save or close between them.
    """

    def __init__(self) -> None:
        self.parser = OutputParser(MetricAccumulator(), Reductions(None))
        self.reducer: Reducer | None = None
        self.closer: Any = None
        self.subscriptions: Subscriptions | None = None
        self.monitors = MonitorRunner()
        self.loggers: list[AttachedLogger] = []
        self.timers: dict[tuple[str, bool, bool], Any] = {}
        self.timer_keys = {RUN_TIME, EPOCH_TIME}
        self.spans = Spans()
        self.span_times: dict[str, float] = {}
        self.new_times: dict[str, float] = {}
        self.cost = [0.0]
        self.lock = threading.RLock()
        self.parts: dict[Any, Attachment] = {}
        self.measurements: list[dict[MetricKey, dict[str, Any]]] = []
        self.observations: Observations | None = None
        self.recorded: set[tuple[str, str]] = set()
        self.totals = RunningTotals({})
        self.tap: RowTap | None = None
        self.fed_early = -1
        self.abandoned = -1
        self._own_errors = ErrorReporter()

    @property
    def errors(self) -> ErrorReporter:
        """The reporter of the engine's logger. Of several loggers, a strict one counts."""
        reporters = [logger.errors for logger in self.loggers]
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

    def exchange(self) -> Exchange | None:
        """None unless the engine's windows are combined over ranks."""
        return self.closer.exchange if self.closer else None

    def drop_tap(self) -> None:
        self.tap = None

    def step_timer(self) -> Any:
        """The stopwatch of `add_time_handlers`, if those are attached."""
        return self.timers.get(("iter", True, True)) if "timer iter" in self.parts else None

    def remove_part(self, part: Any) -> None:
        if part in self.parts:
            self.parts[part].remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the engine is untracked."""
        return tuple, ()


def context_of(engine: Engine) -> EngineContext:
    context: EngineContext | None = engine.__dict__.get("_trackers")
    if not context:
        context = engine.__dict__["_trackers"] = EngineContext()
    return context


def new_attachment(engine: Engine, part: Any = None) -> Attachment:
    """An empty attachment. If it is for a `part`, what was attached under that name before is removed."""
    context = context_of(engine)
    attachment = Attachment(engine, context.cost, context.lock)
    if part is not None:
        context.remove_part(part)
        context.parts[part] = attachment
        attachment.on_remove(lambda: context.parts.pop(part))
    return attachment
