"""Closes the loggers that are still open when the program ends, without touching signals or the exception hook."""

import atexit
import concurrent.futures.thread  # noqa: F401  W&B needs it, and it can't be imported once the exit has begun.
import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

_open: dict[object, tuple[int, Callable[[], object]]] = {}
_last_steps: list[Callable[[], object]] = []


def close_at_exit(owner: object, close: Callable[[], object]) -> None:
    _open[owner] = (os.getpid(), close)


def after_the_loggers(step: Callable[[], object]) -> Callable[[], object]:
    """A decorator. Such steps are made in reverse order, so that a module's comes before those of what it imports."""
    _last_steps.insert(0, step)
    return step


def forget(owner: object) -> None:
    _open.pop(owner, None)


def open_owners() -> list[Any]:
    return [owner for owner, (pid, _) in list(_open.items()) if pid == os.getpid()]


def _close_all() -> None:
    for step in [*(_open.pop(owner)[1] for owner in open_owners()), *_last_steps]:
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
