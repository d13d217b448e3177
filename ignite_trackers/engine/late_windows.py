"""Windows whose numbers weren't there when their handler ran, because the ranks are out of step."""

import threading
from collections import deque
from collections.abc import Callable

from ignite_trackers.core import at_exit
from ignite_trackers.core.threads import BackgroundThread
from ignite_trackers.windows.result import WindowResult
from ignite_trackers.writer.pending import Fill, PendingRecord
from ignite_trackers.writer.sink import Sink

# All that hold a window. Any tracked engine's iteration looks at them, since an evaluator may not run again.
waiting: dict["LateWindows", None] = {}


class WindowWrite:
    """A window as a handler writes it: `fill` adds it to a record, at `fixed_step` or else at its own iteration."""

    def __init__(
        self, result: WindowResult, fill: Fill, fixed_step: int | None, new_record: Callable[[int], PendingRecord]
    ) -> None:
        self.result = result
        self.fill = fill
        self.new_record = new_record
        self._fixed_step = fixed_step
        self.first_step = self.step

    @property
    def step(self) -> int:
        """It moves on if another rank turns out to have had more batches."""
        return self.result.iteration if self._fixed_step is None else self._fixed_step

    def fits_its_record(self) -> bool:
        """Whether it can go into the record that its handler made."""
        return self.result.has_own_values and self.result.has_arrived() and self.step == self.first_step

    def is_known_empty(self) -> bool:
        result = self.result
        return not result.has_own_values and result.ready() and not result.read().keys


class LateWindows:
    """Those of one handler and logger. They are written in order, so that no curve ever goes back."""

    def __init__(self) -> None:
        self._queue: deque[tuple[WindowWrite, Sink]] = deque()
        self._undecided: deque[tuple[WindowWrite, Sink]] = deque()  # Their handlers' records are still on their way.
        self._unwritten: deque[None] = deque()  # Also counts late ones that wait in a tracker's queue.
        self._deciding = threading.RLock()
        self._writing = threading.Lock()

    def fill_or_add(self, record: PendingRecord, window: WindowWrite, sink: Sink) -> None:
        """Put the window into the handler's own record if it comes in time. Only a background thread waits for it."""
        result = window.result
        if window.fits_its_record() and not (self._undecided or self._unwritten):
            record.defer(window.fill, result.nbytes)
            return
        entry = (window, sink)
        self._undecided.append(entry)
        waiting[self] = None

        def fill(pending: PendingRecord) -> None:
            if sink.is_thread_safe:
                result.is_prompt()
            with self._deciding:
                if entry not in self._undecided:
                    return
                is_in_time = window.fits_its_record() and not self._unwritten
                if not is_in_time:
                    self._postpone(window, sink)
                self._undecided.remove(entry)
                self._postpone_those_without_a_record()
            if is_in_time:
                window.fill(pending)

        record.defer(fill, result.nbytes)

    def add(self, window: WindowWrite, sink: Sink) -> None:
        """For a window without values of this rank's, which gets a record only if another rank has some."""
        if window.is_known_empty():
            return
        waiting[self] = None
        with self._deciding:
            self._undecided.append((window, sink))
            self._postpone_those_without_a_record()
        self.write_arrived()

    def _postpone_those_without_a_record(self) -> None:
        while self._undecided and not self._undecided[0][0].result.has_own_values:
            self._postpone(*self._undecided.popleft())

    def _postpone(self, window: WindowWrite, sink: Sink) -> None:
        window.result.want()
        self._unwritten.append(None)
        self._queue.append((window, sink))
        waiting[self] = None
        sink.before_close(lambda: write_all(sink))

    def write_arrived(self, patience: float = 0) -> None:
        if not self._writing.acquire(timeout=patience):
            return
        try:
            while self._queue and self._queue[0][0].result.has_arrived():
                window, sink = self._queue[0]
                if isinstance(threading.current_thread(), BackgroundThread) and not sink.is_thread_safe:
                    return
                self._queue.popleft()
                self._write(window, sink)
            waiting.pop(self, None)
        finally:
            if self._undecided or self._queue:
                waiting[self] = None
            self._writing.release()

    def write_all(self, only_to: Sink | None) -> None:
        """Wait for them all. No handler's record can be counted on to do so, since its logger is about to close."""
        windows = [window for window, sink in [*self._undecided, *self._queue] if only_to in (None, sink)]
        for window in windows:
            window.result.settle()
        if windows:
            with self._deciding:
                if self._unwritten or not all(each.fits_its_record() or each.is_known_empty() for each in windows):
                    while self._undecided:
                        self._postpone(*self._undecided.popleft())
            self.write_arrived(patience=1)  # Not for long: a signal handler may have interrupted the writing.

    def _write(self, window: WindowWrite, sink: Sink) -> None:
        result = window.result
        if window.is_known_empty():
            self._unwritten.pop()
            return
        pending = window.new_record(window.step)
        pending.defer(window.fill, result.nbytes)
        pending.defer(lambda _: self._unwritten.pop())
        sink.submit(pending)


def write_arrived() -> None:
    for windows in list(waiting):
        windows.write_arrived()


def write_all(only_to: Sink | None = None) -> None:
    for windows in list(waiting):
        windows.write_all(only_to)


@at_exit.after_the_loggers
def _write_to_stock_loggers_that_were_never_closed() -> None:
    sinks = {sink for windows in list(waiting) for _, sink in list(windows._queue)}
    write_all()
    for sink in sinks:
        sink.flush()
