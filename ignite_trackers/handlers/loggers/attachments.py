"""What a logger has attached to engines, and the windows that its handlers have yet to write."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ignite.engine import Engine, Events, State

from ignite_trackers.core.checks import check_function
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.keys import sounds_like_evaluation
from ignite_trackers.engine import late_windows, running
from ignite_trackers.engine.attachment import (
    RUN_ENDS,
    AnyEvents,
    Attachment,
    Order,
    call_early,
    check_events,
    counts_iterations,
    each_event,
)
from ignite_trackers.engine.context import EngineContext, Reducer, context_of, new_attachment
from ignite_trackers.engine.loop_engine import LoopEngine
from ignite_trackers.engine.reducer import FOR_MONITORS
from ignite_trackers.handlers.derived import Derived
from ignite_trackers.handlers.loggers.follower import Confidence, TrainerFollower
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.writer.run_writer import RunWriter

_SECONDS_FOR_A_HANDLER = 5.0


class _RepeatingHandler(NamedTuple):
    """A handler that writes again and again during a run, and so may be left with a last window at its end."""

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
        self._repeating: list[_RepeatingHandler] = []
        self._detached: dict[str, Reducer] = {}
        self._saved_windows: dict[str, Any] = {}
        self._saved_monitors: dict[str, Any] = {}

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
                raise ValueError(f"Ignite has no counter for {event!r}, so there is no step to log it at")
        loggers = context_of(engine).loggers
        for earlier in set(loggers):
            earlier.make_way(self.errors)
        attachment = self.keep(new_attachment(engine))
        loggers.append(self)
        attachment.on_remove(lambda: loggers.remove(self))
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
            self.derived += filter(None, [handler._derived])
        repeats = [event for event in events if counts_iterations(event) or event == Events.EPOCH_COMPLETED]
        if isinstance(handler, MetricLoggingHandler) and repeats:
            repeating = _RepeatingHandler(engine, handler, repeats[0])
            self._repeating.append(repeating)
            attachment.on_remove(lambda: self._repeating.remove(repeating))
            attachment.on(RUN_ENDS, lambda _: self._write_unread(repeating), Order.LAST_WRITE)
            attachment.on(Events.EPOCH_STARTED, self._hand_windows_over)
        self.follower.consider(engine, getattr(handler, "tag", None), _confidence(handler, events))
        return attachment

    def keep(self, attachment: Attachment) -> Attachment:
        """Have it removed when the logger closes."""
        self._attachments.append(attachment)
        return attachment

    def make_way(self, errors: ErrorReporter) -> None:
        """Detach if a newer logger has taken over the folder, as when a notebook's cell is run again."""
        if self._writer.reopen:
            self.detach()
            if not self._writer.launch.placed:
                message = f"This logger replaces another for {self._writer.log_dir}, whose handlers were removed."
                errors.report("replaced", f"{message} To keep both, give each a folder of its own.")

    def log_notes(self, notes: dict[str, Any], step: int | None) -> None:
        self._writer.log_notes(notes, step)

    def detach(self) -> None:
        self._saved_monitors = self.monitor_states()
        self._detached = self._reducers()
        while self._attachments:
            self._attachments.pop().remove()
        self.follower.detach()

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
        runners = {handler.tag: context_of(engine).monitors for engine, handler, _ in list(self._repeating)}
        return {**{tag: runner.states(self.errors) for tag, runner in runners.items()}, **self._saved_monitors}

    def _reducers(self) -> dict[str, Reducer]:
        attached = {handler.tag: context_of(engine).reducer for engine, handler, _ in list(self._repeating)}
        return {**self._detached, **{tag: reducer for tag, reducer in attached.items() if reducer}}

    def load(self, windows: dict[str, Any], monitors: dict[str, Any]) -> None:
        self._saved_windows = dict(windows)
        self._saved_monitors = dict(monitors)
        self._hand_windows_over()

    def write_closed_windows(self) -> None:
        """For a checkpoint or an evaluation that runs before the handlers of the same iteration."""
        for repeating in list(self._repeating):
            engine, _, event = repeating
            if counts_iterations(event) and engine.last_event_name == event and _passes_now(event, engine):
                self._write_unread(repeating)

    @contextlib.contextmanager
    def counting_the_running_step(self) -> Iterator[None]:
        """A plain loop saves inside its step, which the checkpoint counts as done. So the window must have it too."""
        engine = running.stepping_engine()
        is_ours = any(repeating.engine is engine for repeating in self._repeating)
        if not (is_ours and isinstance(engine, LoopEngine)):
            yield
            return
        context = context_of(engine)
        last_event = engine.last_event_name
        engine.last_event_name = Events.ITERATION_COMPLETED
        has_results = context.observations is not None or engine.state.output is not None
        try:
            if has_results:
                call_early(engine, Events.ITERATION_COMPLETED)
                context.fed_early = engine.state.iteration
            yield
        finally:
            engine.last_event_name = last_event
            if has_results and (timer := context.step_timer()):
                timer.start()

    def write_open_windows(self) -> None:
        """After an error or Ctrl-C, no event says that the run has ended."""
        for engine, handler, event in list(self._repeating):
            if subscriptions := context_of(engine).subscriptions:
                subscription = subscriptions.of(handler, self._logger, event)
                subscription.unread[:0] = subscription.in_flight
                subscription.in_flight = []
        self.write_closed_windows()
        self._writer.end_run()
        for repeating in list(self._repeating):
            if reducer := context_of(repeating.engine).reducer:
                reducer.close_alone()
                self._write_unread(repeating)
        late_windows.write_all(self._writer)

    def contexts(self) -> list[EngineContext]:
        engines = dict.fromkeys(attachment.engine() for attachment in list(self._attachments))
        return [context_of(engine) for engine in engines if engine is not None]

    @contextlib.contextmanager
    def pausing_handlers(self) -> Iterator[None]:
        """Keep our handlers from running in another thread, unless one of them is stuck."""
        with contextlib.ExitStack() as held:
            for context in self.contexts():
                if context.lock.acquire(timeout=_SECONDS_FOR_A_HANDLER):
                    held.callback(context.lock.release)
            yield

    def _write_unread(self, repeating: _RepeatingHandler) -> None:
        engine, handler, event = repeating
        if engine.has_event_handler(handler, event):  # The user may have taken it off the engine.
            handler.write_unread(engine, self._logger, self._writer, event)

    def _hand_windows_over(self, running_engine: Engine | None = None) -> None:
        """Tried again at each epoch's start, since handlers and reducers may be attached after the state is loaded."""
        for engine, handler, _ in self._repeating:
            if handler.tag in self._saved_windows and (reducer := context_of(engine).reducer):
                reducer.load_state_dict(self._saved_windows.pop(handler.tag))
            # A run that starts over makes its monitors forget, so theirs wait for the first epoch.
            if (
                engine is running_engine
                and (states := self._saved_monitors.pop(handler.tag, None))
                and engine.state.iteration
            ):
                context_of(engine).monitors.load_states(states, self.errors)


def _stop_recording(engine: Engine | None) -> None:
    """Without a handler of ours, nothing is left of what was attached only for recorded values."""
    if engine is None or len((context := context_of(engine)).loggers) > 1:
        return
    if context.reducer and context.reducer.role == FOR_MONITORS and not context.monitors.monitors:
        context.remove_part("reducer")
    if context.reducer is None:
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
