"""Who is calling: the user's own code, at which a message can point, a library, or one of our threads."""

import functools
import os
import re
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), "<frozen")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_FRAMEWORKS = ("ignite_trackers", "ignite", "torch", *sys.stdlib_module_names)


class BackgroundThread(threading.Thread):
    """A thread of ours. An error in it would reach nobody, so `ErrorReporter` holds that for the training thread."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=f"ignite_trackers {name}", daemon=True)


def in_background() -> bool:
    return isinstance(threading.current_thread(), BackgroundThread)


def in_signal_handler() -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(None))


class SourceLine(NamedTuple):
    file: str
    number: int


@functools.lru_cache(maxsize=1024)
def is_users_file(file: str) -> bool:
    return not file.startswith((_OUR_FOLDER, *_PYTHONS_OWN)) and not _INSTALLED.search(file)


def users_line() -> SourceLine | None:
    """The innermost line of the user's that led here. If all their code is installed, the first past the frameworks."""
    past_frameworks = None
    frame: Any = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if is_users_file(file):
            return SourceLine(file, frame.f_lineno)
        if past_frameworks is None and frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS:
            past_frameworks = SourceLine(file, frame.f_lineno)
        frame = frame.f_back
    return past_frameworks
