"""A deadline for calls that have none of their own."""

import functools
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from ignite_trackers.core.threads import BackgroundThread

T = TypeVar("T")


class TimeoutRunner:
    """Runs one call at a time in a thread, and stops waiting for it after a while.

    A call to a store whose host is frozen blocks in C++, whatever the store's own timeout says.
    """

    def __init__(self) -> None:
        self._idle = threading.Lock()
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: BackgroundThread | None = None
        weakref.finalize(self, self._calls.put, None)

    def run(self, call: Callable[[], T], seconds: float) -> T:
        if not self._idle.acquire(blocking=False):
            raise TimeoutError("an earlier call is still unanswered")
        outcome: dict[str, Any] = {}
        self._calls.put(functools.partial(_attempt, call, outcome, self._idle))
        if self._thread is None:
            self._thread = BackgroundThread(functools.partial(_work, self._calls), "reducer")
            self._thread.start()
        if not self._idle.acquire(timeout=seconds):
            raise TimeoutError(f"no answer within {seconds:g} s")
        self._idle.release()
        if "error" in outcome:
            raise outcome.pop("error")
        result: T = outcome["result"]
        return result

    def rest(self) -> None:
        """End the thread until the next call, unless it is stuck in one."""
        if self._thread and not self._idle.locked():
            thread = self._thread
            self._thread = None
            self._calls.put(None)
            thread.join()


def _attempt(call: Callable[[], object], outcome: dict[str, Any], idle: Any) -> None:
    try:
        outcome["result"] = call()
    except Exception as error:
        outcome["error"] = error
    finally:
        idle.release()


def _work(calls: "SimpleQueue[Callable[[], None] | None]") -> None:
    while call := calls.get():
        call()
        del call  # It holds the store, whose port must be free once the job's group is destroyed.
