"""Adds handlers to an engine at a fixed place in the order, so that the order of attaching does not matter."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from ignite.engine import CallableEventWithFilter, Engine, Events, EventsList, State
from ignite.engine.events import RemovableEventHandle

Event = str | CallableEventWithFilter
AnyEvents = Event | EventsList

# `terminate(skip_completed=True)` fires only the first, and an ordinary end only the second.
RUN_ENDS = Events.TERMINATE | Events.COMPLETED


class Order(IntEnum):
    """Where a handler runs among those of its event. The user's own stay as they are, at `AS_ATTACHED`."""

    STOP_CLOCKS = -3
    MEASURE = -2
    REDUCE = -1
    AS_ATTACHED = 0
    LAST_MEASURE = 1
    LAST_WRITE = 2
    START_CLOCKS = 3


def each_event(events: AnyEvents) -> list[Any]:
    return list(events) if isinstance(events, EventsList) else [events]


def check_engine(engine: object, argument: str = "engine") -> None:
    if not isinstance(engine, Engine):
        raise TypeError(f"{argument} must be an Ignite Engine, not {type(engine).__name__}")


def check_events(engine: Engine, events: AnyEvents) -> None:
    """Raise before anything is attached or replaced, so that a wrong call changes nothing."""
    check_engine(engine)
    for event in each_event(events):
        if event == Events.EXCEPTION_RAISED:
            raise ValueError("Events.EXCEPTION_RAISED can't be used: a handler on it would swallow errors and Ctrl-C")
        if event not in _private(engine, "_allowed_events"):
            raise ValueError(f"{event!r} is not an event of this engine")
        if getattr(event, "filter", None) and event not in State.event_to_attr:
            raise ValueError(f"Ignite has no counter for {event!r}, so it can't be filtered")


def _private(engine: Engine, name: str) -> Any:
    """Ignite has no public way to list or order an engine's handlers, or to name its step function."""
    return getattr(engine, name)


def attached_handlers(engine: Engine) -> Iterator[tuple[Event, Any, tuple[Any, ...]]]:
    """Each handler on the engine, without the wrapper of its filter, with its event and further arguments."""
    for event, entries in _private(engine, "_event_handlers").items():
        for handler, args, _ in entries:
            if hasattr(handler, "_action"):
                yield event, handler._action, handler._args
            else:
                yield event, getattr(handler, "__wrapped__", handler), args[1:]


def own_cost(engine: Engine) -> list[float]:
    """One number: the seconds that our handlers have taken on this engine."""
    cost: list[float] = vars(engine).setdefault("_trackers_cost", [0.0])
    return cost


def step_name(engine: Engine) -> str:
    step = _private(engine, "_process_function")
    return str(getattr(step, "__qualname__", type(step).__qualname__))


def _restore_order(engine: Engine) -> None:
    handlers = _private(engine, "_event_handlers")
    for event, entries in handlers.items():
        # A new list, because the engine may be going through the old one right now.
        handlers[event] = sorted(entries, key=lambda entry: getattr(entry[0], "_order", Order.AS_ATTACHED))


def _make_handler(event: Any, action: Any, args: tuple[Any, ...], cost: list[float]) -> Callable[[Engine], None]:
    """A function of its own, so that removing it leaves other uses of the action alone.

    It applies the event's filter itself, in a tenth of the time that Ignite's wrapper takes.
    """
    passes = getattr(event, "filter", None)
    counter = State.event_to_attr[event] if passes else ""

    def handler(engine: Engine) -> None:
        if passes is None or passes(engine, getattr(engine.state, counter)):
            began = time.perf_counter()
            action(engine, *args)
            cost[0] += time.perf_counter() - began

    return handler


class Attachment(RemovableEventHandle):
    """A set of handlers on one engine that is removed together."""

    def __init__(self, engine: Engine) -> None:
        self.engine = weakref.ref(engine)
        self._undo: list[Callable[[], object]] = []

    def on(
        self,
        events: AnyEvents,
        action: Callable[..., object],
        order: Order = Order.AS_ATTACHED,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        tiny: bool = False,
    ) -> None:
        """Call `action(engine, *args, **kwargs)`. Its time counts as our own, unless it is too `tiny` to time."""
        engine = self.engine()
        assert engine is not None
        for event in each_event(events):
            handler: Any = functools.partial(action, **kwargs or {})
            if args or not tiny or getattr(event, "filter", None):
                handler = _make_handler(event, handler if kwargs else action, args, own_cost(engine))
            vars(handler).update(_order=order, _action=action, _args=args)
            unfiltered = (
                CallableEventWithFilter(event.value, None, event.name) if getattr(event, "filter", None) else event
            )
            self._undo.append(engine.add_event_handler(unfiltered, handler).remove)
        if order != Order.AS_ATTACHED:
            _restore_order(engine)
            if not engine.has_event_handler(_restore_order, Events.STARTED):
                # Handlers that the user adds later would otherwise land behind those that must be last.
                engine.add_event_handler(Events.STARTED, _restore_order)

    def __bool__(self) -> bool:
        return bool(self._undo)

    def on_remove(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
