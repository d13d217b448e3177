"""Whether output goes to someone who is watching, or to a log file, whose lines need the time."""

import contextlib
import os
import shutil
import time
from typing import Any, TextIO

WIDTH_OF_A_NOTEBOOK = 160

open_bars: dict[int, Any] = {}  # The tqdm bars that consoles are showing, by their ids.


def is_terminal(stream: TextIO) -> bool:
    """A script's own class that copies its output to a file often has only `write` and `flush`."""
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


def watched_width(stream: TextIO) -> int | None:
    """None if nobody is watching: for a file, and for a pseudo-terminal without a size, as some schedulers give."""
    if type(stream).__module__.startswith("ipykernel"):
        return WIDTH_OF_A_NOTEBOOK
    if not is_terminal(stream):
        return None
    with contextlib.suppress(OSError, AttributeError):
        return os.get_terminal_size(stream.fileno()).columns or None
    return shutil.get_terminal_size().columns


def dated_in_a_file(line: str, stream: TextIO, at: float) -> str:
    """The line with the time `at` before it, unless someone is watching the stream."""
    if watched_width(stream) is not None:
        return line
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}  {line}"
