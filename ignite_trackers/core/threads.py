"""Our threads, and ways to wait that take no lock: a signal handler may log while the code it interrupted does too."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 10.0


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


class Latch:
    """Opens once, and stays open."""

    def __init__(self) -> None:
        self.is_open = False
        self._lock = threading.Lock()
        self._lock.acquire()
        self._openers: dict[None, object] = {}

    def open(self) -> None:
        claim = object()  # setdefault is atomic, so of two threads only one releases the lock.
        if self._openers.setdefault(None, claim) is claim:
            self.is_open = True
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        """Whether it opened in time."""
        if not self.is_open and seconds > 0 and self._lock.acquire(timeout=seconds):
            self._lock.release()
        return self.is_open


class Worker:
    """Does jobs in order, in a thread that is there only while it is needed."""

    def __init__(self, name: str) -> None:
        self.jobs: deque[Callable[[], object]] = deque()
        self._name = name
        self._wakeup = Wakeup()
        self._thread: BackgroundThread | None = None
        self._alive = threading.Lock()  # Held for the thread while it takes jobs.
        self._may_end = False

    def submit(self, job: Callable[[], object]) -> None:
        self._may_end = False
        self.jobs.append(job)
        self._wakeup.set()
        if self._alive.acquire(blocking=False):
            self._thread = BackgroundThread(self._work, self._name)
            try:
                self._thread.start()
            except RuntimeError:  # At the interpreter's exit no thread can start.
                self._thread = None
                self._may_end = True
                self._work()

    def finish(self, seconds: float) -> None:
        """Let the thread end once it has no work, and wait that long for it."""
        self._may_end = True
        self._wakeup.set()
        thread = self._thread
        if thread and thread is not threading.current_thread():
            wait_until(lambda: not thread.is_alive(), seconds)

    def _work(self) -> None:
        while True:
            while self.jobs:
                self.jobs[0]()
                self.jobs.popleft()
            # It also ends when it has been idle for long, since a run that fails tells nobody.
            if self._may_end or not self._wakeup.wait(_IDLE_SECONDS):
                self._alive.release()
                # A job that came just before the release found no reason to start another thread.
                if not self.jobs or not self._alive.acquire(blocking=False):
                    return
