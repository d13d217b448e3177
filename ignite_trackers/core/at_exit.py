"""Closes the loggers that are still open when the program ends, without touching signals or the exception hook."""

import atexit
import concurrent.futures.thread  # noqa: F401  W&B needs it, and it can't be imported once the exit has begun.
import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

# By id. An owner is held weakly, so that it can be collected with all that it holds, until it closes for that reason.
_open: dict[int, tuple[int, Callable[[], Any], Callable[[Any], object]]] = {}
_first_steps: list[Callable[[], object]] = []
_last_steps: list[Callable[[], object]] = []


def close_at_exit(owner: object, close: Callable[[Any], object]) -> None:
    """Call `close(owner)` then."""
    _open[id(owner)] = (os.getpid(), weakref.ref(owner), close)


def is_open(owner: object) -> bool:
    return id(owner) in _open and _open[id(owner)][0] == os.getpid()


def keep(owner: object) -> None:
    """For `__del__`. The owner then stays, and counts as open until it has closed."""
    pid, _, close = _open[id(owner)]
    _open[id(owner)] = (pid, lambda: owner, close)


def after_the_loggers(step: Callable[[], object]) -> Callable[[], object]:
    """A decorator. Such steps are made in reverse order, so that a module's comes before those of what it imports."""
    _last_steps.insert(0, step)
    return step


def before_the_loggers(step: Callable[[], object]) -> Callable[[], object]:
    """A decorator."""
    _first_steps.append(step)
    return step


def scripts_error() -> BaseException | None:
    """Python keeps the error that ended a script, but not the code of `sys.exit`. A prompt's last error is old."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def forget(owner: object) -> None:
    _open.pop(id(owner), None)


def open_owners() -> list[Any]:
    owners = [reference() for pid, reference, _ in list(_open.values()) if pid == os.getpid()]
    return [owner for owner in owners if owner is not None]


def _close_all() -> None:
    closings: list[Callable[[], object]] = [
        functools.partial(entry[2], owner) for owner in open_owners() if (entry := _open.pop(id(owner), None))
    ]
    for step in [*_first_steps, *closings, *_last_steps]:
        try:
            step()
        except Exception:
            traceback.print_exc()


def _close_unless_threads_still_run() -> None:
    if not any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        _close_all()


def _register() -> None:
    atexit.register(_close_all)
    # Private, as in concurrent.futures. It runs before W&B's own exit hook shuts its service down, and also in
    # processes of multiprocessing, which skip atexit.
    with contextlib.suppress(RuntimeError):  # The interpreter is already shutting down.
        threading._register_atexit(_close_unless_threads_still_run)  # type: ignore[attr-defined]


_register()
