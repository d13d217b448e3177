"""Hands each closed window to each handler exactly once."""

import bisect
import weakref
from typing import Any

from ignite.engine import Engine
from ignite.handlers.base_logger import BaseHandler

from ignite_trackers.engine.attachment import Event, attached_handlers, counts_iterations
from ignite_trackers.windows.outputs import OutputTransform
from ignite_trackers.windows.window import Window
from ignite_trackers.writer.sink import Sink

_MOST_UNWRITTEN = 16
_MOST_POINTS = 256


class Subscriber(BaseHandler):
    """A handler that writes the reducer's windows."""

    tag: str
    output_transform: OutputTransform | None

    def subscribe(self, engine: Engine, logger: Any, event: Event) -> object:
        raise NotImplementedError


class RisingSteps:
    """A run's last window may move on to where another rank ended. The next run's must not fall back behind it."""

    def __init__(self) -> None:
        self.last_iteration = 0  # This rank's own, kept by the training thread.
        self._last_step = 0

    def after_the_last(self, step: int) -> int:
        """For the pipeline."""
        self._last_step = max(step, self._last_step + 1)
        return self._last_step


class CurveSteps:
    """The steps that a `global_step_transform` gave at a handler's writes, by iteration.

    They are kept because the transform can't be asked about an earlier iteration, and may count its own calls.
    """

    def __init__(self) -> None:
        self._points: list[tuple[int, int]] = []  # Replaced and never changed, since other threads read it.

    def add(self, iteration: int, step: int) -> None:
        earlier = self._points[: bisect.bisect_left(self._points, (iteration,))]
        self._points = [*(earlier if len(earlier) < _MOST_POINTS else earlier[::2]), (iteration, step)]

    def at(self, iteration: int) -> int | None:
        """By the line through the two nearest points. None before the first write."""
        points = self._points
        if not points or not points[-1][0]:
            return None
        points = points if len(points) > 1 else [(0, 0), *points]
        after = min(max(bisect.bisect_left(points, (iteration,)), 1), len(points) - 1)
        (first, first_step), (second, second_step) = points[after - 1 : after + 1]
        return round(first_step + (second_step - first_step) * (iteration - first) / (second - first))


class Subscription:
    """What one handler has yet to write to one logger.

    Attributes:
        windows: those that have closed since its last write.
        notes, findings: what monitors have said since. Our own loggers get their findings at once instead.
        on_iterations: whether the handler is attached to an iteration event, whatever else it is attached to.
        last_iteration: the engine's at its last write.
    """

    def __init__(self, handler: "weakref.ref[Subscriber]", tag: str, sink: Sink) -> None:
        self.handler = handler
        self.tag = tag
        self.sink = sink
        self.notes: dict[str, Any] = {}
        self.findings: list[dict[str, Any]] = []
        self._last_added: Window | None = None
        self.steps = RisingSteps()
        self.curve_steps = CurveSteps()
        self._taker: object = None
        self.begin_run()

    def begin_run(self) -> None:
        self.windows: list[Window] = []
        self.on_iterations = False
        self.last_iteration: int | None = None

    def add(self, window: Window) -> None:
        """Adding one twice in a row counts once."""
        windows = self.windows
        # A handler that writes rarely gets its windows merged early, which keeps the memory constant.
        if len(windows) >= _MOST_UNWRITTEN and windows[_MOST_UNWRITTEN - 1].is_processed:
            windows = [Window.of_several(windows[:_MOST_UNWRITTEN]), *windows[_MOST_UNWRITTEN:]]
        if window is not self._last_added:
            self.windows, self._last_added = [*windows, window], window

    def take(self, windows: list[Window], notes: dict[str, Any], taker: object) -> bool:
        """Whether those `windows` are the taker's. A signal handler may have written them since it looked."""
        if self.windows is windows:
            self.windows, self._taker = [], taker
            for name, note in notes.items():  # A monitor may be adding others right now.
                if self.notes.get(name) is note:
                    self.notes.pop(name, None)
        return self._taker is taker


class Subscriptions:
    """All subscriptions to one engine's windows.

    Attributes:
        views: the handlers' own output transforms by tag, which the reducer applies too if it `takes_views`.
        latest: the last window of this run.
    """

    def __init__(self, takes_views: bool) -> None:
        self.views: dict[str, OutputTransform] = {}
        self.latest: Window | None = None
        self._takes_views = takes_views
        self._by_pair: dict[tuple[int, Sink], Subscription] = {}

    def all(self) -> list[Subscription]:
        return list(self._by_pair.values())

    def begin_run(self, engine: Engine) -> None:
        """Look for handlers on the engine, since a stock logger doesn't tell a handler that it has been attached."""
        self.latest = None
        self.views = {}
        for subscription in self.all():
            subscription.begin_run()
            if engine.state.iteration < subscription.steps.last_iteration:
                subscription.steps = RisingSteps()
        for event, handler, args in list(attached_handlers(engine)):
            if isinstance(handler, Subscriber) and args:
                handler.subscribe(engine, args[0], event)

    def of(self, handler: Subscriber, sink: Sink, event: Event) -> Subscription:
        pair = (id(handler), sink)
        if pair not in self._by_pair:
            reference = weakref.ref(handler, lambda _: self._by_pair.pop(pair, None))
            self._by_pair[pair] = Subscription(reference, handler.tag, sink)
            if self.latest:
                self._by_pair[pair].add(self.latest)
        subscription = self._by_pair[pair]
        subscription.on_iterations |= counts_iterations(event)
        if self.view_of(handler) and handler.output_transform:
            self.views[handler.tag] = handler.output_transform
        return subscription

    def view_of(self, handler: Subscriber) -> str:
        return handler.tag if handler.output_transform is not None and self._takes_views else ""

    def publish(self, window: Window, is_needed: bool) -> None:
        for subscription in self.all() if is_needed else ():
            subscription.add(window)
        self.latest = window

    def drop(self, sink: Sink) -> None:
        """For a logger that has closed."""
        self._by_pair = {pair: each for pair, each in self._by_pair.items() if each.sink is not sink}
