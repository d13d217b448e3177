"""Keeps track of what a logger has attached to engines, and of which engine is its trainer."""

import functools
from typing import Any, NamedTuple

from ignite.engine import Engine, Events, State

from ignite_trackers.handlers.attachment import RUN_ENDS, AnyEvents, Attachment, Order, check_events, each_event
from ignite_trackers.handlers.checks import check_function
from ignite_trackers.handlers.follower import Follower
from ignite_trackers.handlers.inbox import counts_iterations
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.observer import observe
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.trackers.outlet import Outlet
from ignite_trackers.values.record import Progress

_SURELY_THE_TRAINER = 3


class _WindowWriter(NamedTuple):
    engine: Engine
    handler: MetricLoggingHandler
    event: Any
    every_window: bool


class Wiring:
    def __init__(self, logger: Any, outlet: Outlet) -> None:
        self._logger, self._outlet = logger, outlet
        self._attachments: list[Attachment] = []
        self._writers: list[_WindowWriter] = []
        self._follower: Follower | None = None
        self._saved_window: dict[str, Any] | None = None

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
        observer = observe(engine)
        for earlier in [wiring for wiring in observer.wirings if wiring._outlet.displaced]:
            earlier.detach()
        attachment = self.keep(Attachment(engine))
        observer.wirings.append(self)
        attachment.on_remove(lambda: observer.wirings.remove(self))
        ours = isinstance(handler, (MetricLoggingHandler, VisualizationHandler))
        # Ignite's handlers read weights from the device before the writer could tell them not to bother.
        if ours or self._outlet.session(quietly=True) or not type(handler).__module__.startswith("ignite."):
            for event in events:
                attachment.on_with(event, handler, order, self._logger, event, *args, **(kwargs or {}))
        if isinstance(handler, MetricLoggingHandler):
            self._write_last_window(engine, handler, events, attachment)
        if getattr(handler, "optimizer", None) is not None:
            self.follow(engine, getattr(handler, "tag", None), 2)
        elif any(map(counts_iterations, events)):
            self.follow(engine, getattr(handler, "tag", None), 1)
        return attachment

    def keep(self, attachment: Attachment) -> Attachment:
        """Have it removed when the logger closes."""
        self._attachments.append(attachment)
        return attachment

    def _write_last_window(self, engine: Engine, handler: Any, events: list[Any], attachment: Attachment) -> None:
        repeating = [event for event in events if counts_iterations(event) or event == Events.EPOCH_COMPLETED]
        if repeating:
            writer = _WindowWriter(engine, handler, repeating[0], counts_iterations(repeating[0]))
            self._writers.append(writer)
            attachment.on_remove(lambda: self._writers.remove(writer))
            write = functools.partial(handler.write_unread, logger=self._logger, event=writer.event)
            attachment.on(RUN_ENDS, write, Order.LAST_WRITE)

    def follow(self, engine: Engine, tag: str | None, sureness: int = _SURELY_THE_TRAINER) -> None:
        """Take `engine` for the trainer, unless there is better reason to think that of another."""
        if self._follower is not None:
            if self._follower.sureness >= sureness:
                return
            self._saved_window = self._follower.saved_window
            self._follower.attachment.remove()
        self._follower = Follower(engine, tag or "train", sureness, self._outlet)
        self._follower.saved_window, self._saved_window = self._saved_window, None
        self.keep(self._follower.attachment)
        if session := self._outlet.session(quietly=True):
            session.timeline.has_trainer = True

    def progress(self) -> Progress | None:
        return self._follower.progress() if self._follower else None

    def window_state(self) -> dict[str, Any] | None:
        return self._follower.window_state() if self._follower else self._saved_window

    def load_window(self, state: dict[str, Any] | None) -> None:
        if self._follower:
            self._follower.saved_window = state
        else:
            self._saved_window = state

    def write_closed_windows(self) -> None:
        """For a checkpoint or an evaluation that runs before the handlers of the same iteration."""
        for engine, handler, event, every_window in self._writers:
            state = engine.state
            if (
                every_window
                and engine.last_event_name == event
                and (not event.filter or event.filter(engine, state.iteration))
            ):
                handler.write_unread(engine, self._logger, event)

    def write_open_windows(self) -> None:
        """After an error or Ctrl-C, no event says that the run has ended."""
        if session := self._outlet.session(quietly=True):
            self.write_closed_windows()
            session.timeline.end_run()
        for engine, handler, event, _ in self._writers:
            if reducer := observe(engine).reducer:
                reducer.close_alone()
                handler.write_unread(engine, self._logger, event)

    def detach(self) -> None:
        self._saved_window = self.window_state()  # For a checkpoint that is saved after `close`.
        while self._attachments:
            self._attachments.pop().remove()
        self._follower = None
