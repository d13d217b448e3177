"""A deadline for calls that have none of their own."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ignite_trackers.values.problems import BackgroundThread

T = TypeVar("T")


class Errand:
    """Runs one call at a time in a thread, and stops waiting for it after a while.

    A call to a store whose host is frozen blocks in C++, whatever the store's own timeout says.
    """

    def __init__(self) -> None:
        self._idle = threading.Lock()

    def run(self, call: Callable[[], T], seconds: float) -> T:
        if not self._idle.acquire(blocking=False):
            raise TimeoutError("an earlier call is still unanswered")
        outcome: dict[str, Any] = {}

        def attempt() -> None:
            try:
                outcome["result"] = call()
            except Exception as error:
                outcome["error"] = error
            finally:
                self._idle.release()

        BackgroundThread(attempt, "reducer").start()
        if not self._idle.acquire(timeout=seconds):
            raise TimeoutError(f"no answer within {seconds:g} s")
        self._idle.release()
        if "error" in outcome:
            raise outcome.pop("error")
        result: T = outcome["result"]
        return result
