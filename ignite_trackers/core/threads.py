"""Our threads, and ways to wait that take no lock: a signal handler may log while the code it interrupted does too."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.errors import ErrorReporter

Job = Callable[[], object]

SECONDS_PER_TICK = 0.25
_IDLE_SECONDS = 10.0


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
        self.is_open = True
        claim = object()  # setdefault is atomic, so of two threads only one releases the lock.
        if self._openers.setdefault(None, claim) is claim:
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        """Whether it opened in time."""
        if not self.is_open and seconds > 0 and self._lock.acquire(timeout=seconds):
            self._lock.release()
        return self.is_open


class Worker:
    """Does jobs in order, in a thread that is there only while it is needed. A job that raises gives one warning.

    Attributes:
        jobs: those that wait, after the one that is being done.
    """

    def __init__(self, name: str) -> None:
        self.jobs: deque[Job] = deque()
        self._name = name
        self._errors = ErrorReporter()
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._turn = threading.Lock()  # Held by the one thread that takes jobs.
        self._may_end = False

    def submit(self, job: Job) -> None:
        self.submit_all([job])

    def submit_all(self, jobs: Iterable[Job]) -> None:
        self._may_end = False
        self.jobs.extend(jobs)
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()
        if self.jobs and not self._turn.locked():
            try:
                BackgroundThread(self._work, self._name).start()
            except RuntimeError:  # At the interpreter's exit no thread can start.
                self._may_end = True
                self._work()

    def finish(self, seconds: float) -> None:
        """Let the thread end once it has no work, and wait that long for it."""
        self._may_end = True
        self._wakeup.set()
        if seconds and self._thread is not threading.current_thread():
            wait_until(lambda: not self.jobs and not (self._thread and self._thread.is_alive()), seconds)

    def go_on_in_a_new_thread(self) -> None:
        """Leave the present job to its thread, which ends with it. The caller must keep that job from returning."""
        self._thread = None
        self.jobs.popleft()
        self._turn.release()
        self.wake()

    def _work(self) -> None:
        # The thread takes the lock itself, since Ctrl-C may come between any two lines of the one that starts it.
        while self.jobs and self._turn.acquire(blocking=False):
            self._thread = threading.current_thread()
            # It also ends when it has been idle for long, since a run that fails tells nobody.
            while self.jobs or (not self._may_end and self._wakeup.wait(_IDLE_SECONDS)):
                if self.jobs:
                    self._errors.attempt("A job in the background", self.jobs[0])
                    if self._thread is not threading.current_thread():
                        return
                    self.jobs.popleft()
            self._turn.release()


class _Ticker:
    """One thread for all that has to happen by the clock, even while training is stuck."""

    def __init__(self) -> None:
        self.methods: dict[weakref.WeakMethod[Job], ErrorReporter] = {}
        self.worker = Worker("ticker")
        self.wakeup = Wakeup()

    def run(self) -> None:
        while self.methods:
            if not self.wakeup.wait(SECONDS_PER_TICK):
                for reference, errors in list(self.methods.items()):
                    self._call(reference, errors)

    def _call(self, reference: "weakref.WeakMethod[Job]", errors: ErrorReporter) -> None:
        if (method := reference()) is None:
            self.methods.pop(reference, None)
        elif reference in self.methods:
            errors.attempt(type(method.__self__).__name__, method)  # type: ignore[attr-defined]


_tickers: dict[int, _Ticker] = {}  # By process, since a forked one has no thread.


def start_ticking(method: Job, errors: ErrorReporter) -> None:
    """Call a bound method at each tick, until `stop_ticking` or until its object is gone. It must not block."""
    if not threading.main_thread().is_alive():  # At the interpreter's exit, a new thread may not start.
        return
    ticker = _tickers.get(os.getpid()) or _tickers.setdefault(os.getpid(), _Ticker())
    ticker.methods[weakref.WeakMethod(method)] = errors
    if len(ticker.worker.jobs) < 2:  # The first may be just about to end.
        ticker.worker.submit(ticker.run)
        ticker.worker.finish(0)


def stop_ticking(method: Job) -> None:
    ticker = _tickers.get(os.getpid())
    if ticker and ticker.methods.pop(weakref.WeakMethod(method), None) and not ticker.methods:
        ticker.wakeup.set()
        ticker.worker.finish(SECONDS_PER_TICK)
