"""Keeps track of what a logger has attached to engines, and of which engine is its trainer."""

import contextlib
import functools
from enum import IntEnum
from typing import Any, NamedTuple

from ignite.engine import Engine, Events, State

from ignite_trackers.core.checks import check_function
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Progress
from ignite_trackers.handlers.attachment import RUN_ENDS, AnyEvents, Attachment, Order, check_events, each_event
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.loggers.follower import Follower
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler, write_unread
from ignite_trackers.handlers.reducing.subscriptions import counts_iterations
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.writer.outlet import Outlet


class Sureness(IntEnum):
    """How much reason there is to take an engine for the trainer."""

    NONE = 0
    LOGS_BY_ITERATION = 1
    ON_ITS_OWN_AXIS = 2
    HAS_AN_OPTIMIZER = 3
    CERTAIN = 4


class _WindowWriter(NamedTuple):
    engine: Engine
    handler: MetricLoggingHandler
    event: Any


class Wiring:
    def __init__(self, logger: Any, outlet: Outlet, errors: ErrorReporter) -> None:
        self._logger, self._outlet, self._errors = logger, outlet, errors
        self._attachments: list[Attachment] = []
        self._writers: list[_WindowWriter] = []
        self._follower: Follower | None = None
        self._saved_windows: dict[str, Any] = {}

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
        context = context_of(engine)
        self._detach_displaced(context.wirings)
        attachment = self.keep(Attachment(engine))
        context.wirings.append(self)
        attachment.on_remove(lambda: context.wirings.remove(self))
        ours = isinstance(handler, (MetricLoggingHandler, VisualizationHandler))
        # Ignite's handlers read weights from the device before the writer could tell them not to bother.
        if ours or self._outlet.session(quietly=True) or not type(handler).__module__.startswith("ignite."):
            for event in events:
                attachment.on(event, handler, order, (self._logger, event, *args), kwargs)
        if isinstance(handler, MetricLoggingHandler):
            self._write_last_window(engine, handler, events, attachment)
        if sureness := _sureness(handler, events):
            self.follow(engine, getattr(handler, "tag", None), sureness)
        return attachment

    def _detach_displaced(self, wirings: list["Wiring"]) -> None:
        """The handlers of a logger whose folder a newer one has taken, as when a notebook cell is run again."""
        for earlier in {wiring for wiring in wirings if wiring._outlet.displaced}:
            earlier.detach()
            if earlier._outlet.timeline_state()["run_id"] is None:
                message = f"This logger replaces another for {self._outlet.log_dir}, whose handlers were removed."
                self._errors.report("replaced", message)

    def keep(self, attachment: Attachment) -> Attachment:
        """Have it removed when the logger closes."""
        self._attachments.append(attachment)
        return attachment

    def _write_last_window(self, engine: Engine, handler: Any, events: list[Any], attachment: Attachment) -> None:
        repeating = [event for event in events if counts_iterations(event) or event == Events.EPOCH_COMPLETED]
        if repeating:
            writer = _WindowWriter(engine, handler, repeating[0])
            self._writers.append(writer)
            attachment.on_remove(lambda: self._writers.remove(writer))
            write = functools.partial(write_unread, handler, logger=self._logger, event=writer.event)
            attachment.on(RUN_ENDS, write, Order.LAST_WRITE)
            attachment.on(Events.EPOCH_STARTED, self._hand_windows_over)

    def follow(self, engine: Engine, tag: str | None, sureness: Sureness = Sureness.CERTAIN) -> None:
        """Take `engine` for the trainer, unless there is better reason to think that of another."""
        follower = self._follower
        if follower is None or sureness > follower.sureness:
            self._switch_to(engine, tag, sureness)
        elif sureness == follower.sureness and engine is not follower.engine:
            # Of equals, the first to run is the outer one.
            for rival, its_tag in ((engine, tag), (follower.engine, follower.phase)):
                claim = functools.partial(self._claim, tag=its_tag, sureness=sureness)
                self.keep(Attachment(rival)).on(Events.STARTED, claim)

    def _claim(self, engine: Engine, tag: str | None, sureness: Sureness) -> None:
        if self._follower and self._follower.sureness == sureness:
            self._switch_to(engine, tag, Sureness.CERTAIN)

    def _switch_to(self, engine: Engine, tag: str | None, sureness: Sureness) -> None:
        if self._follower:
            self._follower.attachment.remove()
        self._follower = Follower(engine, tag or "train", sureness, self._outlet)
        self.keep(self._follower.attachment)
        if session := self._outlet.session(quietly=True):
            session.timeline.trainers_iteration = lambda: engine.state.iteration

    def progress(self) -> Progress | None:
        return self._follower.progress() if self._follower else None

    def window_states(self) -> dict[str, Any]:
        """The reducers' states by their handlers' tags."""
        keepers = {writer.handler.tag: context_of(writer.engine).keeper for writer in self._writers}
        return {**{tag: keeper.state_dict() for tag, keeper in keepers.items() if keeper}, **self._saved_windows}

    def load_windows(self, states: dict[str, Any]) -> None:
        self._saved_windows = dict(states)
        self._hand_windows_over()

    def _hand_windows_over(self, _: object = None) -> None:
        """Tried again at each epoch's start, since handlers and reducers may be attached after the state is loaded."""
        for engine, handler, *_ in self._writers if self._saved_windows else ():
            if handler.tag in self._saved_windows and (keeper := context_of(engine).keeper):
                keeper.load_state_dict(self._saved_windows.pop(handler.tag))

    def write_closed_windows(self) -> None:
        """For a checkpoint or an evaluation that runs before the handlers of the same iteration."""
        for engine, handler, event in self._writers:
            if counts_iterations(event) and engine.last_event_name == event and _passes_now(event, engine):
                write_unread(handler, engine, self._logger, event)

    def write_open_windows(self) -> None:
        """After an error or Ctrl-C, no event says that the run has ended."""
        if session := self._outlet.session(quietly=True):
            self.write_closed_windows()
            session.timeline.end_run()
        for engine, handler, event in self._writers:
            if keeper := context_of(engine).keeper:
                keeper.close_alone()
                write_unread(handler, engine, self._logger, event)

    def detach(self) -> None:
        with contextlib.suppress(RuntimeError):  # After a CUDA error they can't be read, and nor can the model.
            self._saved_windows = self.window_states()  # For a checkpoint that is saved after `close`.
        while self._attachments:
            self._attachments.pop().remove()
        self._follower = None


def _sureness(handler: Any, events: list[Any]) -> Sureness:
    if getattr(handler, "optimizer", None) is not None:
        return Sureness.HAS_AN_OPTIMIZER
    if not any(map(counts_iterations, events)):
        return Sureness.NONE
    own_axis = isinstance(handler, MetricLoggingHandler) and not handler.global_step_transform
    return Sureness.ON_ITS_OWN_AXIS if own_axis else Sureness.LOGS_BY_ITERATION


def _passes_now(event: Any, engine: Engine) -> bool:
    """Only Ignite's own filters are asked a second time. The user's may count their calls."""
    check = getattr(event, "filter", None)
    return check is None or (
        getattr(check, "__module__", "").startswith("ignite.") and check(engine, engine.state.iteration)
    )
