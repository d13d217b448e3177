"""How a fault in logging reaches the user without ending the run."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext

from ignite_trackers.core.libraries import if_imported

# Keys that change on every step would otherwise warn, and be remembered, without end.
MAX_WARNINGS = 1000


class TrackerWarning(UserWarning):
    """Something could not be logged, and training went on.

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
        'model' was not logged: a value of type object can't be logged
    """


class BackgroundThread(threading.Thread):
    """A thread of ours. An error in it would reach nobody, so it is held for the training thread."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=f"ignite_trackers {name}", daemon=True)


class ErrorReporter:
    """Gives one warning for each subject, or an error if `strict`."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._reported: dict[Hashable, object] = {}
        self._held: list[Exception] = []
        self._holding = False

    def report(self, subject: Hashable, message: str) -> None:
        background = self._holding or isinstance(threading.current_thread(), BackgroundThread)
        if self.strict and not background:
            raise TrackerError(message)
        mine = object()  # setdefault is atomic, so of two threads only one reports.
        if len(self._reported) >= MAX_WARNINGS or self._reported.setdefault(subject, mine) is not mine:
            return
        if self.strict:
            self._held.append(TrackerError(message))
            return
        try:
            warnings.warn(message, TrackerWarning, stacklevel=2)
        except TrackerWarning as error:  # The user's warning filter asked for an error.
            if not background:
                raise
            self._held.append(error)

    def report_value(self, key: str, reason: object) -> None:
        self.report(("value", key), f"{key!r} was not logged: {reason}")

    def attempt(self, what: str, action: Callable[..., object], *args: object) -> None:
        """Call something of which a failure must cost a warning and nothing else."""
        try:
            action(*args)
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            self.report(what, f"{what} failed, and training goes on: {describe(error)}")

    def raise_held(self) -> None:
        """Raise, on the caller's thread, what a background thread could not."""
        if self._held and not self._holding:
            held, self._held = self._held, []
            raise type(held[0])("\n".join(map(str, held)))

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold errors on every thread, for work such as closing that must not stop halfway."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False


def announce(message: str) -> None:
    """Tell the user something that is no fault of logging. Without a logging set-up, it goes to standard error."""
    tqdm = if_imported("tqdm", "tqdm")
    with tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():  # Above a progress bar, not in it.
        logging.getLogger("ignite_trackers").warning(message)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
