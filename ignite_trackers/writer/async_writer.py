"""Delivers records to one tracker, in order, from a thread of its own."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.errors import BackgroundThread, ErrorReporter, describe
from ignite_trackers.trackers.base import Tracker
from ignite_trackers.writer.parcel import Parcel
from ignite_trackers.writer.queue import Backlog, Slot

# The least time between a thread's turns, each of which takes the interpreter from training. It also bounds the time
# between flushes in a burst, and must leave room within the half second that a kill may cost.
_GATHER_SECONDS = 0.1
_DEFAULT_FLUSH_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.05, 5.0
_RETRY_SECONDS_AT_CLOSE = 2.0
_TRIES_BEFORE_PASSING = 6
_MOST_PASSED = 64
_REFUSALS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError, NotImplementedError)


class AsyncWriter:
    """A tracker's queue and thread.

    A tracker that raises is retried with back-off. One that has been in a single call for `timeout` seconds counts
    as failed too. A full queue holds the caller back unless the tracker has failed; then it drops records.
    """

    def __init__(self, tracker: Tracker, errors: ErrorReporter, max_bytes: int, timeout: float) -> None:
        self.tracker, self.name = tracker, type(tracker).__name__
        self.backlog = Backlog()
        self._errors, self._max_bytes, self._timeout = errors, max_bytes, timeout
        self._flush_secs: float = getattr(tracker, "flush_secs", _DEFAULT_FLUSH_SECONDS)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._has_work, self._hurry = threading.Event(), threading.Event()
        self._stalls_at = math.inf
        self._failures = 0  # Since the last success.
        self._picky = False
        self._dirty, self._flushed_at = False, -math.inf
        self._flushes_asked = self._flushes_tried = 0
        self._last_try_at: float | None = None  # Set by `begin_close`.
        self._ended = False
        self._thread = BackgroundThread(self._work, self.name)
        self._thread.start()

    def put(self, item: Parcel | Callable[[Tracker], object]) -> None:
        with self._lock:
            self.backlog.append(item)
        if not self._has_work.is_set():
            self._has_work.set()
        if self.backlog.nbytes > self._max_bytes:
            self._make_room()
        elif self._stalls_at < time.monotonic():
            self._report_stall()

    def _make_room(self) -> None:
        if not self._failures:
            self._hurry.set()
        # One record may be larger than the whole queue.
        self._wait(lambda: self.backlog.nbytes <= self._max_bytes or len(self.backlog.slots) <= 1 or self._failures > 0)
        with self._lock:
            if self._failures or self._stalled():
                self.backlog.shrink_to(self._max_bytes)

    def begin_flush(self) -> Callable[[], None]:
        """Ask for a flush. The result waits until it is done, or until the tracker has failed at it."""
        with self._lock:
            ticket = self._flushes_asked = self._flushes_asked + 1
        self._wake()
        return lambda: self._wait(lambda: self._flushes_tried >= ticket)

    def begin_close(self) -> None:
        self._last_try_at = time.monotonic() + _RETRY_SECONDS_AT_CLOSE
        self._wake()

    def end_close(self, deadline: float) -> None:
        """Wait while the tracker makes progress, but not past `deadline`. What it has not taken by then is missed."""
        try:
            self._wait(lambda: time.monotonic() > deadline)
        finally:
            with self._lock:
                finished, self._ended = self._ended, True
                self.backlog.give_up()
                self.backlog.missed += getattr(self.tracker, "unsaved", 0)
        if finished:
            self._thread.join()

    def _wake(self) -> None:
        self._hurry.set()
        self._has_work.set()

    def _stalled(self) -> bool:
        return self._stalls_at < time.monotonic()

    def _wait(self, done: Callable[[], bool]) -> None:
        with self._changed:
            while not (self._ended or done() or self._stalled()):
                self._changed.wait(0.02)
        if self._stalled():
            self._report_stall()

    def _report_stall(self) -> None:
        self._errors.report(
            (self, "stalled"),
            f"{self.name} has made no progress for {self._timeout:g} s, as with a dead network or mount. "
            "Training goes on, and it catches up if it recovers.",
        )

    def _work(self) -> None:
        try:
            while self._last_try_at is None:
                self._rest()
                self._take_turn()
            while not self._take_turn() and time.monotonic() < self._last_try_at and not self._ended:
                time.sleep(_FIRST_RETRY_SECONDS)
            self._call(self.tracker.close, getattr(self.tracker, "close_secs", 0))
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _rest(self) -> None:
        rested_from = time.monotonic()
        if self._failures:
            pause = min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures - 1, 10), _LONGEST_RETRY_SECONDS)
        else:
            self._has_work.wait(max(0, self._flushed_at + self._flush_secs - time.monotonic()) if self._dirty else None)
            pause = rested_from + _GATHER_SECONDS - time.monotonic()
        if pause > 0:
            self._hurry.wait(pause)
        self._hurry.clear()
        self._has_work.clear()

    def _take_turn(self) -> bool:
        """Deliver all that is queued. False if the tracker failed."""
        asked, began = self._flushes_asked, time.monotonic()
        healthy, left = True, len(self.backlog.slots)
        while healthy and left and not self._ended:
            healthy, left = self._deliver_first(), left - 1
            # What is written must not wait behind a long queue, or behind a picture that is slow to encode.
            if left and (time.monotonic() - began > _GATHER_SECONDS or self._next_has_media()):
                self._flush(forced=False)
                began = time.monotonic()
        flushed = self._flush(forced=asked > self._flushes_tried or self._last_try_at is not None)
        if healthy and flushed:
            self._failures = 0
        with self._changed:
            self._flushes_tried = asked
            self._changed.notify_all()
        return healthy and flushed

    def _next_has_media(self) -> bool:
        with self._lock:
            return bool(self.backlog.slots and getattr(self.backlog.slots[0].item, "media", None))

    def _deliver_first(self) -> bool:
        slot, error = self._attempt(0)
        if error is None:
            return True
        # In an outage nothing may overtake the record. Only at the end is any error worth a try with the next one.
        about_the_record = isinstance(error, _REFUSALS) or (self._last_try_at and not isinstance(error, OSError))
        if not about_the_record or not (self._picky or self._failures >= _TRIES_BEFORE_PASSING):
            return False
        return type(slot.item) is Parcel and self._pass_refused_records()  # type: ignore[union-attr]

    def _pass_refused_records(self) -> bool:
        """If the tracker takes a later record, it is at work, and those that it still refuses are given up."""
        for index in range(1, _MOST_PASSED):
            slot, error = self._attempt(index)
            if slot is None:
                break
            if error is None:
                self._picky = True
                for _ in range(index):
                    refused, error = self._attempt(0)
                    with self._lock:
                        if error and refused and refused in self.backlog.slots:
                            self.backlog.remove(refused, delivered=False)
                return True
        return False

    def _attempt(self, index: int) -> tuple[Slot | None, BaseException | None]:
        with self._lock:
            if index >= len(self.backlog.slots):
                return None, None
            slot = self.backlog.in_use = self.backlog.slots[index]
        error = self._call(lambda: self._hand_over(slot.item))
        with self._lock:
            self.backlog.in_use = None
            if error is None and not self._ended:
                self.backlog.remove(slot, delivered=True)
                self._dirty, self._failures = True, 0
        return slot, error

    def _hand_over(self, item: Any) -> None:
        if type(item) is Parcel:
            self.tracker.write(item.record)
        else:
            item(self.tracker)

    def _flush(self, forced: bool) -> bool:
        if self._dirty and (forced or time.monotonic() >= self._flushed_at + self._flush_secs):
            if self._call(self.tracker.flush):
                return False
            self._dirty, self._flushed_at = False, time.monotonic()
        return True

    def _call(self, action: Callable[[], object], patience: float = 0) -> BaseException | None:
        self._stalls_at = time.monotonic() + max(self._timeout, patience)
        try:
            action()
        except BaseException as error:  # Even a tracker that calls sys.exit only fails.
            self._failures += 1
            # A full disk is one fault, however many trackers write to it.
            subject = getattr(error, "errno", None) or (self, type(error).__name__)
            message = f"{self.name} failed: {describe(error)}\nTraining goes on, and it catches up if it recovers."
            self._errors.report(subject, message)
            return error.with_traceback(None)
        finally:
            self._stalls_at = math.inf
        return None
