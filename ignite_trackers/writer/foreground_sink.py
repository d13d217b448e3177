"""A sink for a logger that only the training thread may call, as Ignite's are."""

from collections import deque
from pathlib import Path

from ignite_trackers.core import at_exit
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Record
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.sink import Sink

# Those that hold a record. Each iteration of any engine looks at them, since an evaluator may not run again.
waiting: dict["ForegroundSink", None] = {}


class ForegroundSink(Sink):
    """Writes each record at once. One whose window has yet to come from other ranks is written at a later call."""

    has_trackers = True

    def __init__(self, errors: ErrorReporter, log_dir: Path) -> None:
        super().__init__(errors, log_dir)
        self._queue: deque[PendingRecord] = deque()
        self._last_written = -1

    def is_active(self) -> bool:
        return True

    def submit(self, pending: PendingRecord, has_step: bool = True) -> None:
        if not pending:
            return
        pending.seal()
        self._last_step = pending.record.step
        if pending.pipeline is None:
            self.errors.attempt("Reading from a device", pending.finish)
            self._deliver(pending)
            return
        self._queue.append(pending)
        waiting[self] = None
        if pending.pipeline.has_all_windows():
            pending.pipeline.drain(self.errors)
        self.write_finished()
        if self._queue:
            self._settle_before_closing()
        self.errors.raise_held()

    def write_finished(self) -> None:
        held_up = set()  # The records of one pipeline stay in order, so that no curve goes back.
        for pending in list(self._queue):
            if pending.pipeline in held_up or not pending.is_finished():
                held_up.add(pending.pipeline)
            elif pending in self._queue:  # A signal handler may have closed the logger by now.
                self._queue.remove(pending)
                self._deliver(pending)
        if not self._queue:
            waiting.pop(self, None)

    def settle(self) -> None:
        """Wait for the late windows, and write them."""
        for pipeline in {pending.pipeline for pending in self._queue if pending.pipeline}:
            pipeline.drain(self.errors, settles=True)
        self.write_finished()

    def _deliver(self, pending: PendingRecord) -> None:
        if pending.number != self._last_written:
            self._last_written = pending.number
            if not (record := pending.to_record()).is_empty():
                self.errors.attempt("Ignite's logger", self._write, record)

    def _write(self, record: Record) -> None:
        raise NotImplementedError

    def _settle_before_closing(self) -> None:
        raise NotImplementedError


def write_finished() -> None:
    for sink in list(waiting):
        sink.write_finished()


@at_exit.after_the_loggers
def _write_to_loggers_that_were_never_closed() -> None:
    for sink in list(waiting):
        sink.settle()
        sink.flush()
