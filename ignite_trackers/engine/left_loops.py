"""The loops over a `LoopEngine` that were left, until they are finished.

Python doesn't tell a generator whether its loop was left by `break` or by an error, and it swallows what the generator
raises then. So such a loop waits here for the next use of a tracked engine, its state or a logger. If an error is being
handled at that time, and it came through the line at which the loop was left, nothing is fired.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from ignite_trackers.core import at_exit
from ignite_trackers.core.callers import in_background
from ignite_trackers.core.errors import announce

T = TypeVar("T")
Line = tuple[object, int | None]  # A code object, and a line in it.


class LeftLoop(NamedTuple):
    """A loop whose generator has been closed.

    Attributes:
        finish: gets the error that has left it, if any.
        must_wait: given the engine or state that is in use, whether finishing it now would cut that one's loop in two.
        owners: its engine and that engine's state.
    """

    finish: Callable[[BaseException | None], object]
    must_wait: Callable[[object], bool]
    owners: tuple[Any, ...]
    line: Line
    thread: int
    is_tracked: bool


waiting: dict[object, LeftLoop] = {}  # The innermost first.
_finishing: set[int] = set()  # The threads that are at it. The handlers of an inner loop must not finish the outer.


def line_of_the_loop() -> Line:
    """For a generator: where the function stands that is driving or closing it, through any wrappers."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if not _is_between(frame))
    return next(((frame.f_code, frame.f_lineno) for frame in frames), (None, None))


def _is_between(frame: Any) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_globals.get("__package__") == __package__


def finish(used: object = None) -> None:
    """Those of this thread, and those of the engine or state that is being `used`."""
    if waiting:
        error = sys.exc_info()[1]
        if not isinstance(error, GeneratorExit):  # Else Python would swallow a handler's error, and Ctrl-C.
            finish_after(error, used)


def finish_after(error: BaseException | None, used: object = None) -> None:
    thread = threading.get_ident()
    if thread in _finishing or in_background():
        return
    try:
        _finishing.add(thread)
        for key, loop in list(waiting.items()):
            is_due = loop.thread == thread or any(used is owner for owner in loop.owners)
            if is_due and not loop.must_wait(used) and waiting.pop(key, None) is not None:
                loop.finish(error if _came_through(error, loop.line) else None)
    finally:
        _finishing.discard(thread)


def _came_through(error: BaseException | None, line: Line) -> bool:
    """The error itself, or one during whose handling it was raised."""
    while error is not None:
        if any((frame.f_code, number) == line for frame, number in traceback.walk_tb(error.__traceback__)):
            return True
        error = error.__context__
    return False


class FinishingAttribute:
    """An attribute whose use finishes the loops that were left, since their handlers may change it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if waiting:
            finish(instance)
        return instance.__dict__[self._name]

    def __set__(self, instance: Any, value: Any) -> None:
        if waiting:
            finish(instance)
        instance.__dict__[self._name] = value


@at_exit.before_the_loggers
def _finish_at_exit() -> None:
    error = at_exit.scripts_error()
    if error is None and any(loop.is_tracked for loop in waiting.values()):
        announce(
            "The program ended right after it had left a loop, which counts as finished. To tell `break` from "
            "`sys.exit`, use the logger in a `with` block."
        )
    finish_after(error)


class LoopIterable(Generic[T]):
    """Each `for` gets a generator of its own, which ends with that loop even if a progress bar holds on to this."""

    def __init__(self, start: Callable[[], Iterator[T]], length: Callable[[], int]) -> None:
        self._start = start
        self._length = length
        self._for_next: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._for_next or self._start()

    def __next__(self) -> T:
        self._for_next = self._for_next or self._start()
        return next(self._for_next)

    def __len__(self) -> int:
        return self._length()
