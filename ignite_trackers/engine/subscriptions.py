"""Hands each closed window to each handler exactly once."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from ignite.engine import Engine
from ignite.handlers.base_logger import BaseHandler

from ignite_trackers.engine.attachment import Event, attached_handlers, counts_iterations
from ignite_trackers.engine.late_windows import LateWindows
from ignite_trackers.engine.monitor_runner import WindowReport
from ignite_trackers.windows.outputs import OutputTransform
from ignite_trackers.windows.result import WindowResult

_MOST_UNREAD = 16


class Subscriber(BaseHandler):
    """A handler that writes the reducer's windows."""

    tag: str
    output_transform: OutputTransform | None


@dataclass
class Subscription:
    """What one handler has not yet written to one logger.

    Attributes:
        unread, reports: the closed windows, and what the monitors make of them.
        in_flight: those that a handler has taken but not yet submitted. A signal may close the logger just then.
        late: those that it has taken, and that have yet to come from other ranks.
        notes: what monitors have said apart from any window.
        on_iterations: whether the handler is attached to an iteration event, whatever else it is attached to.
        metrics_written, last_iteration: `state.metrics` and the iteration at its last write.
    """

    unread: list[WindowResult] = field(default_factory=list)
    reports: list[WindowReport] = field(default_factory=list)
    in_flight: list[WindowResult] = field(default_factory=list)
    late: LateWindows = field(default_factory=LateWindows)
    notes: dict[str, Any] = field(default_factory=dict)
    on_iterations: bool = False
    metrics_written: dict[Any, Any] = field(default_factory=dict)
    last_iteration: int | None = None

    def take(self) -> tuple[WindowResult | None, list[WindowReport]]:
        """Everything since the last write, as one window."""
        unread = self.in_flight = self.unread
        self.unread = []
        reports = self.reports
        self.reports = []
        return WindowResult.of_several(unread) if unread else None, reports

    def take_notes(self) -> dict[str, Any]:
        notes = self.notes
        self.notes = {}
        return notes


class Subscriptions:
    """All subscriptions to one engine's reducer.

    Attributes:
        by_iteration: whether the reducer closes its windows at an iteration event.
        views: the handlers' own output transforms by tag, which the reducer applies too if it `takes_views`.
        latest, latest_with_values: the last window, and the last to which this rank added something.
    """

    def __init__(self, by_iteration: bool, takes_views: bool) -> None:
        self.by_iteration = by_iteration
        self.views: dict[str, OutputTransform] = {}
        self.latest: WindowResult | None = None
        self.latest_with_values: WindowResult | None = None
        self._latest_report = WindowReport()
        self._takes_views = takes_views
        self._by_handler: weakref.WeakKeyDictionary[Subscriber, weakref.WeakKeyDictionary[Any, Subscription]]
        self._by_handler = weakref.WeakKeyDictionary()

    def begin_run(self, engine: Engine) -> None:
        """Look for handlers on the engine, since a stock logger doesn't tell a handler that it has been attached."""
        self.latest = self.latest_with_values = None
        self.views = {}
        for by_logger in self._by_handler.values():
            by_logger.update(
                {logger: Subscription(late=old.late, notes=old.notes) for logger, old in by_logger.items()}
            )
        for event, handler, args in attached_handlers(engine):
            if isinstance(handler, Subscriber) and args and hasattr(type(args[0]), "__weakref__"):
                self.of(handler, args[0], event)

    def of(self, handler: Subscriber, logger: Any, event: Event) -> Subscription:
        by_logger = self._by_handler.setdefault(handler, weakref.WeakKeyDictionary())
        if logger not in by_logger:
            by_logger[logger] = Subscription([self.latest], [self._latest_report]) if self.latest else Subscription()
        subscription = by_logger[logger]
        subscription.on_iterations |= counts_iterations(event)
        if handler.output_transform is not None and self._takes_views:
            self.views[handler.tag] = handler.output_transform
        return subscription

    def view_of(self, handler: Subscriber) -> str:
        return handler.tag if handler.output_transform is not None and self._takes_views else ""

    def publish(self, result: WindowResult, report: WindowReport | None) -> None:
        """There is no `report` on a rank where nothing reads the window."""
        self.latest = result
        self._latest_report = report or WindowReport()
        if result.has_own_values:
            self.latest_with_values = result
        if report is None:
            return
        for _, subscription in self.all():
            # A handler that writes rarely gets its windows merged early, which keeps the memory constant.
            if len(subscription.unread) >= _MOST_UNREAD and all(unread.ready() for unread in subscription.unread):
                subscription.unread = [WindowResult.of_several(subscription.unread).read()]
                done = next((n for n, each in enumerate(subscription.reports) if not each.done), None)
                subscription.reports[:done] = [WindowReport.of_several(subscription.reports[:done])]
            subscription.unread.append(result)
            subscription.reports.append(report)

    def by_logger(self) -> list[tuple[Any, Subscription]]:
        return [item for by_logger in list(self._by_handler.values()) for item in list(by_logger.items())]

    def all(self) -> list[tuple[str, Subscription]]:
        """Each with its handler's tag."""
        return [(handler.tag, each) for handler, by_logger in self._by_handler.items() for each in by_logger.values()]
