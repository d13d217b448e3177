"""Listens to standard output and error, and keeps what is printed there off the progress bar.

It wraps the `write` of the stream objects, and doesn't replace them. Logging handlers hold on to those objects, and
libraries ask them whether they are a terminal. What C code and other processes write never passes here.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.streams import open_bars

_LONGEST_LINE = 10_000
_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_SECONDS_FOR_AN_OPEN_LINE = 5.0
_SECONDS_FOR_THE_TERMINAL = 1.0

_lock = threading.RLock()  # For the listeners and their lines. No code of another's runs under it.
_terminal = threading.RLock()  # So that the bar isn't drawn between its clearing and a printed line.
_wrapped: dict[int, "_Stream"] = {}
_writing: set[int] = set()  # The threads that are in a `write`. One stream may pass its text on to another.


class _Stream:
    """One stream, while anything listens to it."""

    def __init__(self, stream: Any) -> None:
        self.listeners: list[Callable[[str], object]] = []
        self._line = ""  # What has been printed since the last line's end.
        self._open_since: float | None = None  # Since when the cursor has stood behind that.
        self._stream = stream
        self._pid = os.getpid()
        self._had_own_write = "write" in vars(stream)
        self._write = stream.write
        stream.write = self.write

    def unwrap(self) -> None:
        """If another library has wrapped it since, ours stays below that, and only passes the text on."""
        if vars(self._stream).get("write") != self.write:
            return
        if self._had_own_write:
            self._stream.write = self._write
        else:
            del self._stream.write

    def write(self, text: Any) -> Any:
        thread = threading.get_ident()
        if not self.listeners or self._pid != os.getpid() or thread in _writing or not isinstance(text, str):
            return self._write(text)
        caller = sys._getframe().f_back  # There is none when Python itself prints a traceback.
        is_tqdms = caller is not None and str(caller.f_globals.get("__name__")).startswith("tqdm.")
        # Not for ever: a stream that hands its text to `logging` takes the two locks in the other order.
        has_terminal = bool(open_bars) and _terminal.acquire(timeout=_SECONDS_FOR_THE_TERMINAL)
        try:
            _writing.add(thread)
            return self._write_for_tqdm(text) if is_tqdms else self._write_above_the_bar(text)
        finally:
            _writing.discard(thread)
            if has_terminal:
                _terminal.release()

    def _write_for_tqdm(self, text: str) -> Any:
        if text.startswith("\r"):  # A bar is drawn or cleared. It waits a while for the end of an open line.
            is_free = not open_bars or all(each.leave_line(_SECONDS_FOR_AN_OPEN_LINE) for each in [*_wrapped.values()])
            return self._write(text) if is_free else len(text)
        if self._line or _ESCAPE_CODES.sub("", text).strip():  # Else it only moves between its bars.
            self._hear(text)
        return self._write(text)

    def _write_above_the_bar(self, text: str) -> Any:
        """The console draws its bar again within a moment."""
        if all(each._open_since is None for each in [*_wrapped.values()]):
            for bar in list(open_bars.values()):
                bar.clear(nolock=True)  # A thread that holds tqdm's lock may be waiting for the terminal.
        self._hear(text)
        return self._write(text)

    def leave_line(self, seconds: float) -> bool:
        """Whether the cursor is at a line's start. A line that has been open for that long is ended first."""
        if self._open_since is not None and time.monotonic() >= self._open_since + seconds:
            self._open_since = None
            self._write("\n")
        return self._open_since is None

    def end_line(self) -> None:
        if self._line:
            self._hear("\n")

    def _hear(self, text: str) -> None:
        with _lock:
            *lines, rest = (self._line + text).split("\n")
            self._line = rest[max(rest.rfind("\r", 0, -1), 0) :][: _LONGEST_LINE + 1]
            if text:
                self._open_since = time.monotonic() if rest else None
            for line in map(_as_it_looks, lines):
                for listener in self.listeners:
                    listener(line)


def _as_it_looks(line: str) -> str:
    """Without colours, and without what a carriage return has had written over."""
    line = _ESCAPE_CODES.sub("", line.rstrip("\r").rpartition("\r")[2])
    return (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}...") + "\n"


def listen(listener: Callable[[str], object]) -> None:
    """It gets each line, on the thread that prints. This raises for a stream that takes no attribute."""
    with _lock:
        for stream in filter(None, [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]):
            wrapped = _wrapped[id(stream)] = _wrapped.get(id(stream)) or _Stream(stream)
            if listener not in wrapped.listeners:
                wrapped.listeners.append(listener)


def stop_listening(listener: Callable[[str], object]) -> None:
    for wrapped in list(_wrapped.values()) if open_bars else ():
        wrapped.leave_line(0)  # The bar is drawn once more.
    with _lock:
        for key, wrapped in list(_wrapped.items()):
            if listener in wrapped.listeners:
                wrapped.end_line()
                wrapped.listeners.remove(listener)
            if not wrapped.listeners:
                _wrapped.pop(key).unwrap()
