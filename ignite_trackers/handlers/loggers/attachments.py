"""What a logger has attached to engines, and the windows that its handlers have yet to write."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ignite.engine import Engine, Events, State

from ignite_trackers.core.callers import in_background, in_signal_handler
from ignite_trackers.core.checks import check_function
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.keys import by_class_name, sounds_like_evaluation
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.engine import left_loops, running
from ignite_trackers.engine.attachment import (
    RUN_ENDS,
    AnyEvents,
    Attachment,
    Order,
    check_events,
    counts_iterations,
    each_event,
)
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.engine.monitor_hooks import MonitorHooks
from ignite_trackers.engine.reducer import Reducer, reducer_of, remove_hidden_reducer
from ignite_trackers.engine.step_engine import StepEngine, step_counted_as_done
from ignite_trackers.handlers.loggers.follower import Confidence, TrainerFollower
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.metrics_watch import MetricsWatch
from ignite_trackers.handlers.other_ranks import OfferedRuns, offer_runs
from ignite_trackers.handlers.record_jobs import Derived
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.writer.run_writer import RunWriter

_SECONDS_FOR_A_HANDLER = 5.0
_SECONDS_FOR_A_HANDLER_IN_BACKGROUND = 0.2  # One that takes longer is most likely waiting for that very thread.

_of_all_loggers: "weakref.WeakSet[LoggerAttachments]" = weakref.WeakSet()


class _Attached(NamedTuple):
    engine: Engine
    handler: MetricLoggingHandler
    event: Any


class LoggerAttachments:
    def __init__(self, logger: Any, writer: RunWriter) -> None:
        self.errors = writer.errors
        self.follower = TrainerFollower(writer)
        self.derived: list[Derived] = []
        self._logger = logger
        self._writer = writer
        self._attachments: list[Attachment] = []
        self._offered: list[OfferedRuns] = []
        self._engines: dict[Engine, bool] = {}  # For each, whether it was in a loop when this logger came.
        self._repeating: list[_Attached] = []  # Those that write during a run may be left with its last window.
        self._at_the_end: list[_Attached] = []
        self._detached: dict[str, Reducer] = {}
        self._saved_windows: dict[str, Any] = {}
        self._saved_monitors: dict[str, Any] = {}
        _of_all_loggers.add(self)

    def attach(
        self,
        engine: Engine,
        handler: Any,
        event_name: AnyEvents,
        order: Order,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Attachment:
        check_events(engine, event_name)
        check_function(handler, "handler", optional=False)
        events = each_event(event_name)
        for event in events:
            if event not in State.event_to_attr:
                raise ValueError(f"Ignite has no counter for {event}, so there is no step to log it at")
        for earlier in list(_of_all_loggers):
            if earlier._writer.reopen and engine in earlier._engines:
                earlier._detach_as_replaced(self.errors)
        attachment = self.keep(new_attachment(engine))
        writers = context_of(engine).writers
        writers.append(self._writer)
        attachment.on_remove(lambda: writers.remove(self._writer))
        # On a rank that doesn't write, Ignite's own handlers would read weights from the device for nothing.
        is_ours = isinstance(handler, (MetricLoggingHandler, VisualizationHandler))
        is_needed = is_ours or self._writer.is_open() or not type(handler).__module__.startswith("ignite.")
        for event in events:
            if is_needed:
                attachment.on(event, handler, order, (self._logger, event, *args), kwargs, stands_for=handler)
            else:
                attachment.on(event, lambda _: None, stands_for=handler)
        if isinstance(handler, MetricLoggingHandler):
            attachment.on(Events.STARTED, running.begin_run, Order.REDUCE)
            attachment.on(RUN_ENDS, running.end_run, Order.REDUCE)
            attachment.on_remove(lambda: _stop_recording(attachment.engine()))
            self.derived += filter(None, [handler.derived])
            for watch in filter(None, [handler.watch_metrics(engine, self._writer, event) for event in events]):
                attachment.on_remove(watch.attachment.remove)
        if isinstance(handler, MetricLoggingHandler) and events == [Events.COMPLETED]:
            closing = _Attached(engine, handler, Events.COMPLETED)
            self._at_the_end.append(closing)
            attachment.on_remove(lambda: self._at_the_end.remove(closing))
        repeats = [event for event in events if counts_iterations(event) or event == Events.EPOCH_COMPLETED]
        if isinstance(handler, MetricLoggingHandler) and repeats:
            repeating = _Attached(engine, handler, repeats[0])
            self._repeating.append(repeating)
            attachment.on_remove(lambda: self._repeating.remove(repeating))
            attachment.on(RUN_ENDS, lambda _: self._write_rest(repeating), Order.LAST_WRITE)
            attachment.on(Events.EPOCH_STARTED, self._pass_on_loaded_states)
        self.follower.consider(engine, getattr(handler, "tag", None), _confidence(handler, events))
        return attachment

    def cover_other_ranks(
        self, evaluator: Engine, handler: MetricLoggingHandler, writer: int, step: Callable[[], int]
    ) -> None:
        """Have the `writer` rank also write the evaluator's runs if only other ranks make them."""
        attachment = self.keep(new_attachment(evaluator))
        exchange = context_of(evaluator).exchange
        if writer != global_rank():
            offer_runs(attachment, handler, writer, step)
        elif exchange and self._writer.has_trackers:
            self._offered.append(OfferedRuns(evaluator, exchange, handler, self._writer))
            attachment.on_remove(self._offered[-1].stop)

    def write_runs_of_other_ranks(self) -> None:
        while self._offered:
            self._offered.pop().finish()

    def hide_after(self, position: int | None) -> None:
        """Have the launch hide what the folder's run logged after that, as `purge_step` asks."""
        self._writer.launch.purge_after = position

    def ignore_findings(self, kinds: list[str], engines: Iterable[Engine]) -> None:
        """Have the engines' monitors leave those kinds out until the logger closes, and have the run say so."""
        for engine in engines if kinds else ():
            ignored = context_of(engine).ignored_findings = list(kinds)
            self.keep(new_attachment(engine)).on_remove(ignored.clear)
        if kinds:
            self._writer.log_note("ignored", kinds)

    def keep(self, attachment: Attachment) -> Attachment:
        """Have it removed when the logger closes."""
        self._attachments.append(attachment)
        if (engine := attachment.engine()) is not None:
            self._engines.setdefault(engine, context_of(engine).finish_held_loop is not None)
        return attachment

    def _detach_as_replaced(self, errors: ErrorReporter) -> None:
        """A newer logger has taken over the folder and an engine, as when a notebook's cell is run again."""
        self.detach()
        if not self._writer.launch.placed:
            message = f"This logger replaces another for {self._writer.log_dir}, whose handlers were removed."
            errors.report("replaced", f"{message} To keep both, give each a folder of its own.")

    def detach(self) -> None:
        self._saved_monitors = self.monitor_states()
        self._detached = self._reducers()
        while self._attachments:
            self._attachments.pop().remove()
        self.follower.detach()
        for context in self.contexts():
            if not context.writers:
                context.detach("inner loops")
            if context.subscriptions:
                context.subscriptions.drop(self._writer)
        self._engines = {}

    def keep_last_state(self) -> None:
        """For a checkpoint that is saved after `close`. By now the trackers have waited for the device."""
        if self._detached:
            with contextlib.suppress(RuntimeError):  # After a CUDA error they can't be read, and nor can the model.
                self._saved_windows = self.window_states()
            self._detached = {}

    def window_states(self) -> dict[str, Any]:
        """The reducers' states by their handlers' tags."""
        return {**{tag: reducer.state_dict() for tag, reducer in self._reducers().items()}, **self._saved_windows}

    def monitor_states(self) -> dict[str, Any]:
        """The monitors' states by their handlers' tags."""
        states = {}
        for engine, handler, _ in list(self._repeating):
            saved = {name: self.errors.attempt(name, each.state_dict) for name, each in _monitors_of(engine).items()}
            states[handler.tag] = {name: state for name, state in saved.items() if state}
        return {**states, **self._saved_monitors}

    def _reducers(self) -> dict[str, Reducer]:
        attached = {handler.tag: reducer_of(context_of(engine)) for engine, handler, _ in list(self._repeating)}
        return {**self._detached, **{tag: reducer for tag, reducer in attached.items() if reducer}}

    def load(self, windows: dict[str, Any], monitors: dict[str, Any]) -> None:
        self._saved_windows = dict(windows)
        self._saved_monitors = dict(monitors)
        self._pass_on_loaded_states()

    def write_closed_windows(self) -> None:
        """For a checkpoint or an evaluation that runs before the handlers of the same iteration."""
        for context in self.contexts():
            context.finish_handing_over()
        for repeating in list(self._repeating):
            engine, handler, event = repeating
            if watch := MetricsWatch.of(engine, handler, self._writer):
                watch.write_so_far(engine)
            if counts_iterations(event) and engine.last_event_name == event and _passes_now(event, engine):
                self._write_rest(repeating)

    def counting_the_running_step(self) -> AbstractContextManager[None]:
        engine = None if in_background() else running.stepping_engine()
        is_ours = any(repeating.engine is engine for repeating in self._repeating)
        return step_counted_as_done(engine) if is_ours and isinstance(engine, StepEngine) else contextlib.nullcontext()

    def finish_loops(self, error: BaseException | None) -> None:
        """Those of `LoopEngine`s, as the logger closes, unless that may be in the middle of a loop's body."""
        left_loops.finish_after(error)
        for engine, was_in_a_loop in reversed(list(self._engines.items())):
            context = context_of(engine)
            left_loops.finish_after(error, engine)
            is_last_logger = set(context.writers) <= {self._writer}
            if context.finish_held_loop and is_last_logger and not was_in_a_loop and not in_signal_handler():
                context.finish_held_loop(error)

    def write_open_windows(self) -> None:
        """After an error or Ctrl-C, no event says that the run has ended."""
        self.write_closed_windows()
        for attached in list(self._at_the_end):
            # A handler before ours may have raised, as a tuner's does to prune the trial for this very score.
            if attached.engine.last_event_name == Events.COMPLETED:
                self._write_rest(attached)
        self._writer.end_run()
        for repeating in list(self._repeating):
            if reducer := reducer_of(context_of(repeating.engine)):
                reducer.close_aborted_run(repeating.engine)
        self.write_rest()

    def write_rest(self) -> None:
        for repeating in list(self._repeating) if self._writer.is_open() else ():
            self._write_rest(repeating)

    def drain(self, seconds: float = math.inf, settles: bool = False) -> bool:
        """Wait until the monitors have seen the closed windows, and the records of those are finished."""
        return all([context.pipeline.drain(self.errors, seconds, settles) for context in self.contexts()])  # noqa: C419

    def contexts(self) -> list[EngineContext]:
        return [context_of(engine) for engine in list(self._engines)]

    @contextlib.contextmanager
    def pausing_handlers(self) -> Iterator[None]:
        """Keep our handlers from running in another thread, unless one of them is stuck."""
        seconds = _SECONDS_FOR_A_HANDLER_IN_BACKGROUND if in_background() else _SECONDS_FOR_A_HANDLER
        with contextlib.ExitStack() as held:
            for context in self.contexts():
                if context.lock.acquire(timeout=seconds):
                    held.callback(context.lock.release)
            yield

    def _write_rest(self, repeating: _Attached) -> None:
        engine, handler, event = repeating
        if engine.has_event_handler(handler, event):  # The user may have taken it off the engine.
            handler.write_rest(engine, self._logger, event)

    def _pass_on_loaded_states(self, running_engine: Engine | None = None) -> None:
        """Tried again at each epoch's start, since handlers and reducers may be attached after the state is loaded."""
        for engine, handler, _ in self._repeating:
            if handler.tag in self._saved_windows and (reducer := reducer_of(context_of(engine))):
                reducer.load_state_dict(self._saved_windows.pop(handler.tag))
            # A run that starts over makes its monitors forget, so theirs wait for the first epoch.
            states = self._saved_monitors.pop(handler.tag, {}) if engine is running_engine else {}
            for name, monitor in _monitors_of(engine).items() if states and engine.state.iteration else ():
                if name in states:
                    self.errors.attempt(name, monitor.load_state_dict, states[name])


def _monitors_of(engine: Engine) -> dict[str, MonitorHooks]:
    return by_class_name(context_of(engine).monitors, type)


def _stop_recording(engine: Engine | None) -> None:
    """Without a handler of ours, nothing is left of what was attached only for recorded values."""
    if engine is None or len((context := context_of(engine)).writers) > 1:
        return
    if not context.monitors:
        remove_hidden_reducer(context)
    if reducer_of(context) is None:
        running.end_run(engine)


def _confidence(handler: Any, events: list[Any]) -> Confidence:
    if getattr(handler, "optimizer", None) is not None:
        return Confidence.HAS_AN_OPTIMIZER
    if not any(map(counts_iterations, events)):
        return Confidence.NONE
    if sounds_like_evaluation(str(getattr(handler, "tag", ""))):
        return Confidence.AN_EVALUATOR
    own_axis = isinstance(handler, MetricLoggingHandler) and not handler.global_step_transform
    return Confidence.ON_ITS_OWN_AXIS if own_axis else Confidence.LOGS_BY_ITERATION


def _passes_now(event: Any, engine: Engine) -> bool:
    """Only Ignite's own filters are asked a second time. The user's may count their calls."""
    passes = getattr(event, "filter", None)
    if passes is None:
        return True
    return getattr(passes, "__module__", "").startswith("ignite.") and bool(passes(engine, engine.state.iteration))
