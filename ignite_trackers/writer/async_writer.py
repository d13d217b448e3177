"""Delivers records to one tracker, in order, from a thread of its own."""

import dataclasses
import functools
import math
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.callers import BackgroundThread, in_background
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.threads import Wakeup, wait_until
from ignite_trackers.trackers.base import BaseTracker, class_of, overrides
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.queue import QueueItem, RecordQueue

# The least time between the thread's turns, each of which takes the interpreter from training. It also bounds the time
# between flushes in a burst, and must leave room within the half second that a kill may cost.
_GATHER_SECONDS = 0.1
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 5.0
_RETRY_SECONDS_AT_CLOSE = 2.0
# Clients raise a bare RuntimeError for outages too, so it gets this long to pass before a later record may overtake.
_VAGUE_ERROR_SECONDS = 2.0
_LONGEST_WAIT_FOR_OTHERS = 5.0

_tracker_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class AsyncWriter:
    """A queue and a thread for one tracker, so that neither training nor another tracker waits for it.

    A tracker that raises is retried with back-off. One that has been in a single call for `timeout` seconds counts
    as failed too. A full queue holds the caller back unless the tracker has failed; then it drops records.
    """

    def __init__(self, tracker: BaseTracker, errors: ErrorReporter, max_bytes: int, timeout: float) -> None:
        self.tracker = tracker
        self.name = class_of(tracker).__name__
        self.needs_run = overrides(tracker, "open_run")
        self.queue = RecordQueue()
        self._errors = errors
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._has_work = Wakeup()
        self._hurry = Wakeup()
        self._flush_requests: deque[list[bool]] = deque()
        self._next_flush = -math.inf
        self._has_unflushed = False
        self._latest_written = 0  # The number of that item.
        self._written_lately: deque[int] = deque(maxlen=16)  # The numbers of those records.
        self._failures = 0  # Since the last success.
        self._failing_since = 0.0
        self._stalls_at = math.inf
        self._last_try_at: float | None = None  # Set by `begin_close`.
        self._outcome: tuple[str, BaseException | None] = ("unknown", None)
        self._ended = self._is_closing_tracker = False
        self._thread = BackgroundThread(self._work, self.name)
        _tracker_threads.add(self._thread)
        self._thread.start()

    def put(self, pending: PendingRecord) -> None:
        self.queue.append(QueueItem(pending, is_urgent=_has_findings(pending)))
        self._has_work.set()

    def put_call(self, call: Callable[[], object], is_urgent: bool = False, is_start: bool = False) -> None:
        """Make the call in the tracker's thread. If it raises, the records behind it wait until it succeeds."""
        self.queue.append(QueueItem(None, call, is_urgent, is_start))
        self._has_work.set()

    def make_room(self) -> None:
        """Hold the caller back while the queue is full, unless the tracker has failed. Then drop records."""
        queue = self.queue
        if queue.nbytes <= self._max_bytes or in_background():  # The queue may be waiting for that very thread.
            self._check_stall()
            return
        if not self._failures:
            self._hurry.set()
        # One record may be larger than the whole queue.
        self._wait(
            lambda: queue.nbytes <= self._max_bytes or len(queue.items) <= 1 or self._failures > 0 or self.is_idle()
        )
        if self._failures or self._check_stall():
            queue.shrink_to(self._max_bytes)

    def is_idle(self) -> bool:
        """Whether it has nothing to deliver, other than records that wait for late ranks."""
        records = (item.pending for item in list(self.queue.items))
        return all(pending is not None and pending.pipeline and pending.pipeline.is_late for pending in records)

    def notify(self, hook: Callable[..., object], *args: Any) -> None:
        """Call a hook in the tracker's thread, once. If it raises, there is a warning."""
        self.put_call(lambda: self._errors.attempt(self.name, hook, *args))

    def begin_flush(self) -> Callable[[], None]:
        """Ask for a flush of the finished records. The result waits until it is done, or the tracker has failed."""
        answered: list[bool] = []
        self._flush_requests.append(answered)
        self._wake()
        # A tracker, such as an alert's target, that waited for a flush could wait for itself, or for one that does.
        if threading.current_thread() in _tracker_threads:
            return lambda: None
        return lambda: self._wait(lambda: bool(answered))

    def begin_close(self, status: str, error: BaseException | None) -> None:
        if self._last_try_at is None:
            self._outcome = (status, error)
            self._last_try_at = time.monotonic() + _RETRY_SECONDS_AT_CLOSE
        self._wake()

    def has_ended(self) -> bool:
        return self._ended

    def end_close(self, deadline: float) -> int:
        """Wait while the tracker makes progress, but not past `deadline`. Gives the number of records it missed."""
        try:
            self._wait(lambda: time.monotonic() > deadline and not self._is_closing_tracker)
            if self._is_closing_tracker and not self._ended:
                message = f"{self.name} was cut off while it closed, so its destination may lack the run's end."
                self._errors.report((self, "cut off"), f"{message} `ignite-trackers replay` can send the run again.")
            if self._ended:
                wait_until(lambda: not self._thread.is_alive(), _GATHER_SECONDS)  # `join` isn't safe from a signal.
        finally:
            self._ended = True
        return self.queue.give_up() + (self._errors.attempt(self.name, self.tracker.unsaved) or 0)

    def _wake(self) -> None:
        self._hurry.set()
        self._has_work.set()

    def _wait(self, done: Callable[[], bool]) -> None:
        wait_until(lambda: self._check_stall() or self._ended or done())

    def _check_stall(self) -> bool:
        if time.monotonic() <= self._stalls_at:
            return False
        if self._is_closing_tracker:
            return True
        self._errors.report(
            (self, "stalled"),
            f"{self.name} has made no progress for {self._timeout:g} s, as with a dead network or mount. "
            "Training goes on, and it catches up if it recovers. If it is only slow, raise tracker_timeout.",
        )
        return True

    # The rest runs in the tracker's thread.

    def _work(self) -> None:
        try:
            while self._last_try_at is None:
                self._sleep()
                self._take_turn()
            while not self._take_turn() and time.monotonic() < self._last_try_at and not self._ended:
                time.sleep(_FIRST_RETRY_SECONDS)
            self._call(lambda: self.tracker.set_outcome(*self._outcome))
            self._is_closing_tracker = True
            self._call(self.tracker.close, self.tracker.close_secs)
        finally:
            self._outcome = ("unknown", None)  # The error's traceback holds the model.
            self._ended = True

    def _sleep(self) -> None:
        if self._failures:
            self._hurry.wait(min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures - 1, 10), _LONGEST_RETRY_SECONDS))
        else:
            began = time.monotonic()
            if not self.queue.items:  # Else some aren't finished, and it looks again in a moment.
                self._has_work.wait(self._next_flush - began if self._has_unflushed else None)
            self._hurry.wait(began + _GATHER_SECONDS - time.monotonic())
        self._has_work.wait(0)

    def _take_turn(self) -> bool:
        """Deliver all that is due. False if the tracker failed."""
        requests = [self._flush_requests.popleft() for _ in range(len(self._flush_requests))]
        items = self._due()
        began = time.monotonic()
        healthy = True
        for item in items:
            # What is written must not wait behind a long queue, or behind a picture that is slow to encode.
            if time.monotonic() - began > _GATHER_SECONDS or getattr(item.pending, "media", None):
                self._flush(forced=False)
                began = time.monotonic()
            if self._ended or not self._deliver(item):
                healthy = False
                break
        healthy &= self._flush(forced=bool(requests) or self._last_try_at is not None)
        if healthy:
            self._failures = 0
        for answered in requests:
            answered.append(True)
        return healthy

    def _due(self) -> list[QueueItem]:
        return self.queue.due(is_closing=self._last_try_at is not None)

    def _deliver(self, item: QueueItem) -> bool:
        """Whether the item has left the queue, so that the next one may follow."""
        error = self._attempt(item)
        if error is None:
            return True
        if item.call or self._is_record_error(error) is False:
            return False  # In an outage, nothing may overtake it.
        is_vague = type(error) is RuntimeError and self._last_try_at is None
        if is_vague and time.monotonic() < self._failing_since + _VAGUE_ERROR_SECONDS:
            return False
        return self._attempt(item) is None or self._skip_refused_records()

    def _skip_refused_records(self) -> bool:
        """Offer each later record once. If the tracker takes one, it works, and those that it still refuses must go."""
        items = self._due()
        for index, item in enumerate(items):
            if item.was_refused or item.call or self._ended:
                continue
            error = self._attempt(item)
            if error is None:
                for earlier in items[:index]:
                    self._attempt(earlier, is_last_try=True)
                return True
            if self._is_record_error(error) is False:
                break
        return False

    def _attempt(self, item: QueueItem, is_last_try: bool = False) -> BaseException | None:
        """Hand the item to the tracker. Gives the error if it stays in the queue."""
        if not item.claim.acquire(blocking=False):
            return None  # It has been removed, or is being dropped.
        pending = item.pending
        error = self._call(item.call or (lambda: self._write(pending, item.number)))
        if error is None:
            self.queue.remove(item, delivered=True)
            self._has_unflushed = True
            if item.is_start:  # The records that were held until the launch had its place are now written again.
                self._written_lately.clear()
            if pending is not None and item.is_urgent:  # Someone may be waiting for it.
                self._next_flush = -math.inf
            self._failures = 0
            return None
        verdict = False if item.call else self._is_record_error(error)
        if verdict or (verdict is None and is_last_try):
            self.queue.remove(item, delivered=False)
            self._failures = 0
            return None
        item.was_refused = verdict is None
        item.claim.release()
        return error

    def _write(self, pending: PendingRecord | None, number: int) -> None:
        if pending is not None and pending.number not in self._written_lately:  # None if `close` has given it up.
            record = pending.to_record()
            if not record.is_empty():  # It is if no rank has added to its window.
                self.tracker.write(dataclasses.replace(record, late=True) if number < self._latest_written else record)
                self._latest_written = max(self._latest_written, number)
            self._written_lately.append(pending.number)

    def _is_record_error(self, error: BaseException) -> bool | None:
        return self._errors.attempt(f"{self.name}.is_record_error", self.tracker.is_record_error, error)

    def _flush(self, forced: bool) -> bool:
        if self._has_unflushed and (forced or time.monotonic() >= self._next_flush):
            if self._call(self.tracker.flush):
                return False
            self._has_unflushed = bool(self._errors.attempt(self.name, self.tracker.has_backlog))
            self._next_flush = time.monotonic() + max(self.tracker.flush_secs, self._has_unflushed)
        return True

    def _call(self, action: Callable[[], object], patience: float = 0) -> BaseException | None:
        self._stalls_at = time.monotonic() + max(self._timeout, patience)
        try:
            action()
        except BaseException as error:  # Even a tracker that calls sys.exit only fails.
            if not self._failures:
                self._failing_since = time.monotonic()
            self._failures += 1
            self._report(error)
            return error
        finally:
            self._stalls_at = math.inf
        return None

    def _report(self, error: BaseException) -> None:
        message = f"{self.name} failed: {describe(error)}\nTraining goes on, and it catches up if it recovers."
        if not isinstance(error, OSError):
            message += " A record that it keeps refusing is skipped.\n" + "".join(traceback.format_exception(error))
        # A full disk is one fault, however many trackers write to it.
        self._errors.report(getattr(error, "errno", None) or (self, type(error).__name__), message, error)


def wait_for_each_other(writers: list[AsyncWriter]) -> None:
    """Hold each thread at this place in its queue, until all that came before is in the run's files."""
    written = {writer: threading.Event() for writer in writers if writer.tracker.stores_run}

    def arrive(writer: AsyncWriter) -> None:
        if writer in written:
            writer.tracker.flush()
            written[writer].set()
        deadline = time.monotonic() + _LONGEST_WAIT_FOR_OTHERS  # A tracker that has failed never arrives.
        for event in written.values():
            event.wait(deadline - time.monotonic())

    for writer in writers:
        writer.put_call(functools.partial(arrive, writer), is_start=True)


def _has_findings(pending: PendingRecord) -> bool:
    return "findings" in (pending.record.notes or ())
