"""Stores what the process prints with the run: its beginning as it comes, and its end when the logger closes."""

import threading
import time
from collections import deque

from ignite_trackers.core import printed
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.writer.run_writer import RunWriter

_FIRST_CHARACTERS = 2**20
_LAST_CHARACTERS = 2**18
_SECONDS_BETWEEN_WRITES = 5.0


class OutputCapture:
    """The run's files are only ever appended to, so the end has to wait in memory until it is known to be the end."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._unwritten: deque[str] = deque()
        self._room = _FIRST_CHARACTERS
        self._last_lines: deque[str] = deque()
        self._last_size = 0
        self._left_out = 0
        self._next_write = 0.0
        self._lock = threading.RLock()

    def start(self) -> None:
        self._writer.errors.attempt("Capturing the output", printed.listen, self._add)
        start_ticking(self._tick, self._writer.errors)

    def stop(self) -> None:
        printed.stop_listening(self._add)
        stop_ticking(self._tick)
        if self._left_out:
            self._unwritten.append(f"[{self._left_out:,} lines are left out here.]\n")
            self._left_out = 0
        self._unwritten += self._last_lines
        self._last_lines.clear()
        self._last_size = 0
        self.write()

    def write(self) -> None:
        writer = self._writer
        with self._lock:  # So that two threads keep the lines in order.
            lines = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if not lines or not writer.is_open():
                return
            self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
            text = storable(writer.masker.text("".join(lines), "the output"))
            writer.masker.announce()
            writer.log_note("output", text)

    def _tick(self) -> None:
        if time.monotonic() >= self._next_write:
            self.write()

    def _add(self, line: str) -> None:
        if self._room > 0:
            self._room -= len(line)
            self._unwritten.append(line)
            if self._room <= 0:
                self._unwritten.append("[Of the further output, only the end is kept, when the logger closes.]\n")
            return
        self._last_lines.append(line)
        self._last_size += len(line)
        while self._last_size > _LAST_CHARACTERS:
            self._last_size -= len(self._last_lines.popleft())
            self._left_out += 1
