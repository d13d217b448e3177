"""How a fault in logging reaches the user without ending the run."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from ignite_trackers.core.callers import SourceLine, in_background, users_line
from ignite_trackers.core.libraries import if_imported
from ignite_trackers.core.streams import dated_in_a_file

T = TypeVar("T")

# Keys that change on every step would otherwise warn, and be remembered, without end.
MAX_WARNINGS_OF_A_KIND = 1000
SEE_THE_TRACEBACK = "To stop there with a traceback, pass strict=True."

_log = logging.getLogger("ignite_trackers")
_shown_paths: dict[str, str] = {}
_warned: dict[Any, Any] = {}  # Where the `warnings` module notes what it has shown.


class TrackerWarning(UserWarning):
    """Something could not be logged, and training went on. If an error caused it, that is its `__cause__`.

    Example:
        >>> import warnings
        >>> warnings.filterwarnings("ignore", message=".*'debug/raw'", category=TrackerWarning)
    """


class TrackerError(RuntimeError):
    """Raised in place of a `TrackerWarning` under `strict=True`.

    Example:
        >>> try:
        ...     TrackerLogger("runs/a", strict=True).log({"model": object()}, step=1)
        ... except TrackerError as error:
        ...     print(error)
        'model' was not logged: a value of type object can't be logged. Log a number, a text, an array or media
    """


class ErrorReporter:
    """Turns each fault into one warning, or into an error if `strict`. A logger and all its parts share one.

    A warning points at the user's line that caused it. From the background, it points at the one that made the logger.
    """

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._reported: dict[Hashable, dict[Hashable, object]] = {}
        self._held: list[Exception] = []
        self._holding_threads: list[int] = []
        self._made_at = users_line()

    def as_strict(self) -> "ErrorReporter":
        """A reporter for one strict part. What it holds is raised by this reporter too."""
        strict = ErrorReporter(strict=True)
        strict._held = self._held
        strict._holding_threads = self._holding_threads
        return strict

    def report(
        self, subject: Hashable, message: str, cause: BaseException | None = None, at: SourceLine | None = None
    ) -> None:
        """Warn once for each `subject`. The first item of a tuple is its kind, and each kind has a cap of its own."""
        message = as_shown(message)
        fault = TrackerError(message) if self.strict else TrackerWarning(message)
        fault.__cause__ = cause
        must_hold = self._must_hold()
        if self.strict and not must_hold:
            raise fault
        kind = subject[0] if isinstance(subject, tuple) else subject
        reported = self._reported.setdefault(kind, {})
        if len(reported) >= MAX_WARNINGS_OF_A_KIND and subject not in reported:
            self.report((("capped", kind),), f"{message} (After {len(reported):,} such warnings, this is the last.)")
            return
        claim = object()  # setdefault is atomic, so of two threads only one reports.
        if reported.setdefault(subject, claim) is not claim:
            return
        _log.debug(message, exc_info=cause)
        if isinstance(fault, TrackerError):
            self._held.append(fault)
            return
        try:
            warn(fault, at or users_line() or self._made_at)
        except TrackerWarning:  # The user's warning filter asked for an error.
            if not must_hold:
                raise
            self._held.append(fault)

    def announce_once(self, subject: Hashable, message: str) -> None:
        """For a notice that several trackers may have reason to give."""
        claim = object()
        if self._reported.setdefault("notices", {}).setdefault(subject, claim) is claim:
            announce(message)

    def report_value(self, key: str, reason: object, at: SourceLine | None = None) -> None:
        self.report(("value", key), f"{key!r} was not logged: {reason}", at=at)

    def attempt(self, what: str, action: Callable[..., T], *args: Any) -> T | None:
        """Call something whose failure must cost a warning and nothing else."""
        try:
            return action(*args)
        except BaseException as error:
            # Ctrl-C and `sys.exit` are for the user to get. In a thread of ours they could only end that thread.
            if not isinstance(error, Exception) and not in_background():
                raise
            if isinstance(error, (TrackerError, TrackerWarning)) and not self._must_hold():
                raise
            self.report(what, f"{what} failed, and training goes on: {describe(error)}. {SEE_THE_TRACEBACK}", error)
            return None

    def raise_held(self) -> None:
        """Raise, on the caller's thread, what a background thread could not."""
        if self._held and not self._must_hold():
            held = self._held[:]
            del self._held[: len(held)]
            raise type(held[0])("\n".join(map(str, held))) from held[0].__cause__

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold this thread's errors too, for work such as closing that must not stop halfway."""
        self._holding_threads.append(threading.get_ident())
        try:
            yield
        finally:
            self._holding_threads.remove(threading.get_ident())

    def _must_hold(self) -> bool:
        return in_background() or threading.get_ident() in self._holding_threads

    def __reduce__(self) -> tuple[Any, ...]:
        return ErrorReporter, (self.strict,)


def warn(warning: str | Warning, at: SourceLine | None = None) -> None:
    """A `TrackerWarning` at a line of the user's. For warning filters, its module is this one."""
    file, number = at or users_line() or (__file__, 0)
    warnings.warn_explicit(warning, TrackerWarning, file, number, __name__, _warned)


def announce(message: str) -> None:
    """Tell the user something that is no fault of logging. Without a logging set-up, it goes to standard error."""
    message = as_shown(message)
    if not _log.hasHandlers():  # Else the user's own format decides.
        message = dated_in_a_file(message, sys.stderr, time.time())
    tqdm = if_imported("tqdm", "tqdm")
    with tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():  # Above a progress bar, not in it.
        _log.warning(message)


def show_path_as(local_copy: object, url: str) -> None:
    """Messages name the URL that the user gave, and not the temporary folder that stands for it."""
    _shown_paths[str(local_copy)] = url


def as_shown(text: str) -> str:
    for path, url in list(_shown_paths.items()):
        text = text.replace(path, url)
    return text


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
