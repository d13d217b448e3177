"""Our threads, and ways to wait that take no lock: a signal handler may log while the code it interrupted does too."""

import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue


class BackgroundThread(threading.Thread):
    """A thread of ours. An error in it would reach nobody, so `ErrorReporter` holds that for the training thread."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=f"ignite_trackers {name}", daemon=True)


class Wakeup:
    """Like `threading.Event`, but `wait` clears it."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it was set in time."""
        if seconds is not None and seconds <= 0 and self._tokens.empty():
            return False
        try:
            self._tokens.get(timeout=None if seconds is None else max(seconds, 0))
        except Empty:
            return False
        return True


def wait_until(done: Callable[[], object], seconds: float = math.inf) -> bool:
    """Whether it was done in time."""
    deadline = time.monotonic() + seconds
    pause = 0.0001
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.005)
    return True
