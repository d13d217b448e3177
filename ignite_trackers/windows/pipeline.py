"""Takes closed windows to finished records, in order, off the training thread."""

import functools
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ignite_trackers.core.callers import in_background
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import Job, Latch, Worker, start_ticking, stop_ticking, wait_until
from ignite_trackers.windows.window import Window

PATIENCE_SECONDS = 10.0  # How long a monitor or another function of the user's may hold the records up.
SECONDS_FOR_A_DEVICE = 20.0
_MOST_POSTPONED = 1024


@dataclass
class _Call:
    """One call of a guarded function. Whoever takes `claim` first, its thread or the guard, decides what follows."""

    name: str
    owner: Hashable
    errors: ErrorReporter
    must_run: bool
    began: float = math.inf
    claim: threading.Lock = field(default_factory=threading.Lock)
    returned: Latch = field(default_factory=Latch)
    is_left_behind: bool = False


class Pipeline:
    """One thread that does all the waiting for a device and for other ranks, and runs monitors and `derived`.

    A record has its place in the trackers' queues from the start. The jobs here fill it in, and the last one marks it
    as finished. So a window that is on time takes the same way as a late one, and only doesn't have to wait.

    Attributes:
        is_late: whether it is waiting for ranks that are out of step. Other records then pass those that it has.
    """

    def __init__(self) -> None:
        self.is_late = False
        self._worker = Worker("pipeline")
        self._latest: Window | None = None
        self._waits_since = math.inf
        self._call: _Call | None = None
        self._is_guarding = False
        self._seconds_taken: defaultdict[Hashable, float] = defaultdict(float)  # By owner, since it last caught up.
        self._slow: dict[Hashable, Worker] = {}  # A thread for each owner that is too slow to be waited for.
        self._postponed: deque[None] = deque()  # One for each call that those have yet to make.

    def submit(self, jobs: Iterable[Job]) -> None:
        if self.is_idle():
            self._seconds_taken.clear()
        self._worker.submit_all(jobs)

    def receiving(self, window: Window, errors: ErrorReporter) -> Job:
        """A job that waits for the window's numbers."""
        self._latest = window
        return functools.partial(errors.attempt, "Reading a window", self._receive, window)

    def waiting_for_device(self, read: Job, errors: ErrorReporter) -> Job:
        """A job that calls `read`."""
        return functools.partial(errors.attempt, "Reading from a device", self._wait_for_device, read)

    def guarded(
        self,
        name: str,
        owner: Hashable,
        function: Callable[[], Any],
        take: Callable[[Any], object],
        errors: ErrorReporter,
        must_run: bool = False,
    ) -> Job:
        """A job that calls a function of the user's, and gives a result other than None to `take`.

        If the function raises, or its `owner` is too slow, a warning has its `name` and the jobs behind it go on. While
        an owner is too slow its functions are left out, but those that `must_run` are called in a thread of its own.
        """
        return functools.partial(self._guard, _Call(name, owner, errors, must_run), function, take)

    def drain(self, errors: ErrorReporter, seconds: float = math.inf, settles: bool = False) -> bool:
        """Wait for the jobs so far, and give whether they are done. Only if it `settles` does it wait for late ranks.

        In a thread of ours, as from a monitor or a tracker, it would wait for itself, so there it returns at once.
        """
        if not self._worker.jobs or in_background():
            return not self._worker.jobs
        if settles and self._latest:
            self._latest.settle()
        done = Latch()
        self._worker.submit(done.open)
        deadline = time.monotonic() + seconds
        while not done.wait(0.01):
            self._check_call()  # At the interpreter's exit there may be no ticker.
            if time.monotonic() > self._waits_since + SECONDS_FOR_A_DEVICE:
                message = (
                    f"The device hasn't delivered a record's numbers for {SECONDS_FOR_A_DEVICE:g} s, as when it hangs."
                )
                errors.report("device", f"{message} That record and the later ones are written if it recovers.")
                return False
            if time.monotonic() > deadline or (self.is_late and not settles):
                return False
        return True

    def wait_for_slow_monitors(self) -> None:
        """As the logger closes, they get some time for the windows that they have yet to see."""
        if not in_background():
            wait_until(lambda: not self._postponed, PATIENCE_SECONDS)

    def has_all_windows(self) -> bool:
        """Whether `drain` would wait for no other rank."""
        return self._latest is None or (self._latest.has_arrived() and not self.is_late)

    def is_idle(self) -> bool:
        return not self._worker.jobs

    def end_thread(self, seconds: float) -> None:
        """Let it end once it has no work, and wait that long for it. A later job starts another."""
        self._worker.finish(seconds)
        if self._is_guarding and self.is_idle():
            self._is_guarding = False
            stop_ticking(self._check_call)

    def _receive(self, window: Window) -> None:
        if not window.ready():  # Then no function is what the records wait for.
            self._seconds_taken.clear()
        self._wait_for_device(window.turns_out_late)
        self.is_late = not window.has_arrived()
        try:
            window.wait()
        finally:
            self.is_late = False
        self._wait_for_device(window.read)

    def _wait_for_device(self, read: Job) -> None:
        self._waits_since = time.monotonic()
        try:
            read()
        finally:
            self._waits_since = math.inf

    def _guard(self, call: _Call, function: Callable[[], Any], take: Callable[[Any], object]) -> None:
        attempt = functools.partial(call.errors.attempt, call.name)
        if (slow := self._slow.get(call.owner)) and slow.jobs:
            if call.must_run and len(self._postponed) >= _MOST_POSTPONED:
                call.errors.report(
                    ("skips", call.name), f"{call.name} is so slow that it skips windows. Use longer ones."
                )
            elif call.must_run:
                self._postponed.append(None)
                slow.submit_all([functools.partial(attempt, function), self._postponed.pop])
                slow.finish(0)
            return
        if not self._is_guarding:
            self._is_guarding = True
            start_ticking(self._check_call, call.errors)
        call.began = time.monotonic()
        self._call = call
        result = attempt(function)
        call.returned.open()
        if not call.claim.acquire(blocking=False):
            wait_until(lambda: call.is_left_behind)
            return
        self._call = None
        if call.must_run:  # A monitor that is slower than training would hold the records up ever longer.
            self._seconds_taken[call.owner] += time.monotonic() - call.began
        if result is not None:
            attempt(take, result)

    def _check_call(self) -> None:
        """Python can't stop a function, so one that is too slow keeps its thread, and the pipeline takes another."""
        call = self._call
        if call is None or time.monotonic() - call.began + self._seconds_taken.get(call.owner, 0) < PATIENCE_SECONDS:
            return
        if call.claim.acquire(blocking=False):
            self._call = None
            self._seconds_taken.pop(call.owner, None)
            slow = self._slow[call.owner] = Worker("slow function")
            slow.submit(lambda: call.returned.wait(threading.TIMEOUT_MAX))
            slow.finish(0)
            with call.errors.holding():
                call.errors.report(
                    ("slow", call.name),
                    f"{call.name} has held the records up for {PATIENCE_SECONDS:g} s, so some lack its values. "
                    "Make it quicker, or use longer windows.",
                )
            self._worker.go_on_in_a_new_thread()
            call.is_left_behind = True
