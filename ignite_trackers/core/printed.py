"""Listens to standard output and error, and keeps what is printed there off the progress bar.

It wraps the `write` of the stream objects, and doesn't replace them. Logging handlers hold on to those objects, and
libraries ask them whether they are a terminal. What C code and other processes write never passes here.
"""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.libraries import if_imported
from ignite_trackers.core.streams import open_bars

_LONGEST_LINE = 10_000
_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

_lock = threading.RLock()  # One for both streams, which share a terminal.
_wrapped: dict[int, "_Stream"] = {}


class _Stream:
    """One stream, while anything listens to it."""

    def __init__(self, stream: Any) -> None:
        self.listeners: list[Callable[[str], object]] = []
        self.line = ""  # What has been printed since the last line's end.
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
        if not self.listeners or self._pid != os.getpid() or not isinstance(text, str):
            return self._write(text)
        is_tqdms = str(sys._getframe(1).f_globals.get("__name__")).startswith("tqdm.")
        with _lock:
            if is_tqdms and text.startswith("\r"):  # A bar is drawn or cleared. Ours waits for an open line's end.
                return len(text) if open_bars and any(each.line for each in _wrapped.values()) else self._write(text)
            if is_tqdms and not self.line and not _ESCAPE_CODES.sub("", text).strip():  # It moves between its bars.
                return self._write(text)
            with contextlib.ExitStack() as above_the_bar:
                if open_bars and not is_tqdms:
                    # Without tqdm's lock, since a thread that holds that may be waiting for ours.
                    mode = if_imported("tqdm", "tqdm").external_write_mode(self._stream, nolock=True)
                    with contextlib.suppress(RuntimeError):  # Another thread has just made or closed a bar.
                        above_the_bar.enter_context(mode)
                written = self._write(text)
                self._hear(text)
                return written

    def end_line(self) -> None:
        if self.line:
            self._hear("\n")

    def _hear(self, text: str) -> None:
        *lines, rest = (self.line + text).split("\n")
        self.line = rest[max(rest.rfind("\r", 0, -1), 0) :][: _LONGEST_LINE + 1]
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
        for stream in filter(None, [sys.stdout, sys.stderr]):
            wrapped = _wrapped[id(stream)] = _wrapped.get(id(stream)) or _Stream(stream)
            if listener not in wrapped.listeners:
                wrapped.listeners.append(listener)


def stop_listening(listener: Callable[[str], object]) -> None:
    with _lock:
        for key, wrapped in list(_wrapped.items()):
            if listener in wrapped.listeners:
                wrapped.end_line()
                wrapped.listeners.remove(listener)
            if not wrapped.listeners:
                _wrapped.pop(key).unwrap()
