"""Adds handlers to an engine at a fixed place in the order, so that the order of attaching does not matter."""

import functools
import inspect
import threading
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

    FINISH_INNER_LOOPS = -4
    STOP_CLOCKS = -3
    MEASURE = -2
    REDUCE = -1
    AS_ATTACHED = 0
    LAST_MEASURE = 1
    LAST_WRITE = 2
    START_CLOCKS = 3


def each_event(events: AnyEvents) -> list[Any]:
    return list(events) if isinstance(events, EventsList) else [events]


def counts_iterations(event: Event) -> bool:
    return State.event_to_attr.get(event) == "iteration"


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
            raise ValueError(f"{event} is not an event of this engine")  # On Python 3.11.2 its `repr` raises.
        if getattr(event, "filter", None) and event not in State.event_to_attr:
            raise ValueError(f"Ignite has no counter for {event}, so it can't be filtered")


def _private(engine: Engine, name: str) -> Any:
    """Ignite has no public way to list or order an engine's handlers, or to name its step function."""
    return getattr(engine, name)


def step_name(engine: Engine) -> str:
    step = _private(engine, "_process_function")
    return str(getattr(step, "__qualname__", type(step).__qualname__))


class _Handler(functools.partial[Any]):
    """One of ours on an engine. It takes no argument, since Ignite's weak reference to the engine can't be pickled."""

    __signature__ = inspect.Signature()  # Else Ignite works it out, which is most of what attaching costs.
    order = Order.AS_ATTACHED
    action: Any = None
    action_args: tuple[Any, ...] = ()
    stands_for: Any = None
    event: Any = None
    engine: "weakref.ref[Engine]"

    def __eq__(self, other: object) -> bool:
        """So that the engine's `has_event_handler` and `remove_event_handler` find the user's handler behind it."""
        if isinstance(other, _Handler) or self.stands_for is None:
            return other is self
        # If the user has also added it in another way, as through Ignite's logger, they mean that one.
        return bool(other == self.stands_for) and not _has_plain_handler(self.engine(), self.event, other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """On a copy of the engine it does nothing."""
        return functools.partial, (tuple,)


def attached_handlers(engine: Engine) -> Iterator[tuple[Event, Any, tuple[Any, ...]]]:
    """Each handler on the engine, without the wrapper of its filter, with its event and further arguments."""
    for event, entries in _private(engine, "_event_handlers").items():
        for handler, args, _ in entries:
            if isinstance(handler, _Handler):
                yield event, handler.action, handler.action_args
            else:
                yield event, getattr(handler, "__wrapped__", handler), args[1:]


def plain_handlers(engine: Engine) -> Iterator[tuple[Event, Any, tuple[Any, ...], bool]]:
    """The same of those that aren't ours, and whether each has a filter."""
    for event, entries in _private(engine, "_event_handlers").items():
        for handler, args, _ in entries:
            if not isinstance(handler, _Handler):
                is_filtered = hasattr(handler, "_parent")  # Ignite marks its wrapper so.
                yield event, handler.__wrapped__ if is_filtered else handler, args[1:], is_filtered


def _has_plain_handler(engine: Any, event: Event, sought: object) -> bool:
    if engine is None:  # A logger that is collected along with its engine closes after weak references have gone.
        return False
    handlers = [handler for handler, _, _ in _private(engine, "_event_handlers")[event]]
    return any(getattr(each, "__wrapped__", each) == sought for each in handlers if not isinstance(each, _Handler))


def _remove(handler: _Handler) -> None:
    """By identity, since Ignite's own removal would also take the user's handler that this one stands for."""
    if (engine := handler.engine()) is not None:
        handlers = _private(engine, "_event_handlers")
        handlers[handler.event] = [entry for entry in handlers[handler.event] if entry[0] is not handler]


def call_early(engine: Engine, event: Event) -> None:
    """Call those of our handlers that come before the user's."""
    for handler, _, _ in _private(engine, "_event_handlers")[event]:
        if isinstance(handler, _Handler) and handler.order < Order.AS_ATTACHED:
            handler()


def _restore_order(engine: Engine) -> None:
    handlers = _private(engine, "_event_handlers")
    for event, entries in list(handlers.items()):
        # A new list, because the engine may be going through the old one right now.
        handlers[event] = sorted(entries, key=lambda entry: entry[0].order if isinstance(entry[0], _Handler) else 0)


def _keep_order(engine: Engine) -> None:
    """While any of ours has a fixed place, sort again at each run's start, since the user may have added handlers."""
    handlers = [entry[0] for entries in [*_private(engine, "_event_handlers").values()] for entry in entries]
    is_needed = any(isinstance(handler, _Handler) and handler.order for handler in handlers)
    keepers = [handler for handler in handlers if isinstance(handler, _Handler) and handler.func is _restore_order]
    if is_needed and not keepers:
        engine.add_event_handler(Events.STARTED, _Handler(_restore_order, weakref.proxy(engine)))
    elif keepers and not is_needed:
        engine.remove_event_handler(keepers[0], Events.STARTED)
    _restore_order(engine)


class Attachment(RemovableEventHandle):
    """A set of handlers on one engine that is removed together. They hold `lock`, and add their time to `cost[0]`."""

    owner: object = None  # The part that they belong to, if others have to find it.

    def __init__(self, engine: Engine, cost: list[float], lock: "threading.RLock") -> None:
        self.engine = weakref.ref(engine)
        self._cost = cost
        self._lock = lock
        self._undo: list[Callable[[], object]] = []

    def on(
        self,
        events: AnyEvents,
        action: Callable[..., object],
        order: Order = Order.AS_ATTACHED,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        tiny: bool = False,
        stands_for: Any = None,
    ) -> None:
        """Call `action(engine, *args, **kwargs)`. Its time counts as our own, unless it is too `tiny` to time.

        The engine takes it for the handler that it `stands_for`, if the user asks about that or removes it.
        """
        engine = self.engine()
        assert engine is not None
        check_events(engine, events)
        for event in each_event(events):
            is_filtered = getattr(event, "filter", None) is not None
            call = functools.partial(action, **kwargs) if kwargs else action
            if args or is_filtered or not tiny:
                handler = _Handler(self._filtered_and_timed(event, call, args))
            else:
                handler = _Handler(call, weakref.proxy(engine))
            handler.order = order
            handler.action = action
            handler.action_args = args
            handler.stands_for = stands_for
            handler.event = CallableEventWithFilter(event.value, None, event.name) if is_filtered else event
            handler.engine = self.engine
            engine.add_event_handler(handler.event, handler)
            self._undo.append(functools.partial(_remove, handler))
        _keep_order(engine)

    def after_each_handler(
        self, event: Event, before_all: Callable[[], object], make: Callable[[Any], Callable[[], object]]
    ) -> None:
        """Have what `make` gives for each of the user's present handlers called right after that one."""
        engine = self.engine()
        assert engine is not None
        entries: list[Any] = []
        has_begun = False

        def add(function: Callable[[], object]) -> None:
            mark = _Handler(function)
            mark.event = event
            mark.engine = self.engine
            entries.append((mark, (), {}))
            self._undo.append(functools.partial(_remove, mark))

        for entry in _private(engine, "_event_handlers").get(event, ()):
            is_ours = isinstance(entry[0], _Handler)
            handler = entry[0].stands_for if is_ours else getattr(entry[0], "__wrapped__", entry[0])
            is_users = not is_ours or (entry[0].order == Order.AS_ATTACHED and handler is not None)
            if is_users and not has_begun:
                add(before_all)
            has_begun = is_users
            entries.append(entry)
            if is_users:
                add(make(handler))
        if entries:
            _private(engine, "_event_handlers")[event] = entries

    def _filtered_and_timed(self, event: Any, action: Any, args: tuple[Any, ...]) -> Callable[[], None]:
        """It applies the event's filter itself, in a tenth of the time that Ignite's wrapper takes."""
        passes = getattr(event, "filter", None)
        counter = State.event_to_attr[event] if passes else ""
        reference: Callable[[], Any] = self.engine
        cost = self._cost
        lock = self._lock
        undo = self._undo

        def handler() -> None:
            engine = reference()
            if passes is None or passes(engine, getattr(engine.state, counter)):
                with lock:
                    if undo:  # Else it has been removed since the engine began to fire this event.
                        began = time.perf_counter()
                        action(engine, *args)
                        cost[0] += time.perf_counter() - began

        return handler

    def on_remove(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.owner = None  # It often holds this, and would keep all that it has until the next collection.
        if (engine := self.engine()) is not None:
            _keep_order(engine)
