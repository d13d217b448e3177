"""Hands each closed window to each handler exactly once."""

import weakref
from typing import Any

from ignite.engine import Engine, State
from ignite.handlers.base_logger import BaseHandler

from ignite_trackers.handlers.attachment import Event, attached_handlers
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.metrics.result import WindowResult

_MOST_UNREAD = 16


def counts_iterations(event: Event) -> bool:
    return State.event_to_attr.get(event) == "iteration"


class WindowReader(BaseHandler):
    """A handler that writes the reducer's windows."""

    tag: str
    output_transform: OutputTransform | None


class Inbox:
    """The windows that one handler has not yet written to one logger.

    Attributes:
        on_iterations: whether the handler is attached to an iteration event, whatever else it is attached to.
        notes: what monitors have said apart from any window.
        metrics_written, last_iteration: `state.metrics` and the iteration at its last write.
    """

    def __init__(self) -> None:
        self.on_iterations = False
        self.metrics_written: dict[Any, Any] = {}
        self.last_iteration: int | None = None
        self.notes: dict[str, Any] = {}
        self.unread: list[WindowResult] = []

    def put(self, result: WindowResult) -> None:
        if len(self.unread) >= _MOST_UNREAD and all(unread.ready() for unread in self.unread):
            self.unread = [WindowResult.of_several(self.unread).read()]
        self.unread.append(result)

    def take(self) -> WindowResult | None:
        """Everything since the last write, as one window."""
        unread, self.unread = self.unread, []
        return WindowResult.of_several(unread) if unread else None


class Inboxes:
    """All inboxes of one engine's reducer.

    Attributes:
        by_iteration: whether the reducer closes its windows at an iteration event.
        views: the handlers' own output transforms by tag, which the reducer applies too if it has none itself.
        latest: the last window.
        only_monitors: whether the windows are there for the monitors alone, and the handlers log current values.
    """

    def __init__(self, by_iteration: bool, adopt_transforms: bool, only_monitors: bool) -> None:
        self.by_iteration, self.only_monitors = by_iteration, only_monitors
        self.views: dict[str, OutputTransform] = {}
        self.latest: WindowResult | None = None
        self._adopt_transforms = adopt_transforms
        self._inboxes: weakref.WeakKeyDictionary[WindowReader, weakref.WeakKeyDictionary[Any, Inbox]]
        self._inboxes = weakref.WeakKeyDictionary()

    def begin_run(self, engine: Engine) -> None:
        """Look for handlers on the engine, since a stock logger doesn't tell a handler that it has been attached."""
        self.latest, self.views = None, {}
        for inbox in self._all():
            inbox.unread, inbox.metrics_written, inbox.last_iteration = [], {}, None
        for event, handler, args in attached_handlers(engine):
            if isinstance(handler, WindowReader) and args:
                self.of(handler, args[0], event)

    def of(self, handler: WindowReader, logger: Any, event: Event) -> Inbox:
        by_logger = self._inboxes.setdefault(handler, weakref.WeakKeyDictionary())
        if (inbox := by_logger.get(logger)) is None:
            inbox = by_logger[logger] = Inbox()
            inbox.unread = [self.latest] if self.latest else []
        inbox.on_iterations |= counts_iterations(event)
        if handler.output_transform is not None and self._adopt_transforms:
            self.views[handler.tag] = handler.output_transform
        return inbox

    def view_of(self, handler: WindowReader) -> str:
        return handler.tag if handler.output_transform is not None and self._adopt_transforms else ""

    def publish(self, result: WindowResult) -> None:
        self.latest = result
        for inbox in self._all():
            inbox.put(result)

    def note(self, name: str, content: Any) -> None:
        for inbox in self._all():
            inbox.notes[name] = content

    def by_tag(self) -> dict[str, list[Inbox]]:
        by_tag: dict[str, list[Inbox]] = {}
        for handler, by_logger in self._inboxes.items():
            by_tag.setdefault(handler.tag, []).extend(by_logger.values())
        return by_tag

    def _all(self) -> list[Inbox]:
        return [inbox for by_logger in self._inboxes.values() for inbox in by_logger.values()]
