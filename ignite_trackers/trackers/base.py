"""What a destination has to do, and what else it may ask to be told."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Progress, Record
from ignite_trackers.core.secrets import SecretMasker


@runtime_checkable
class Tracker(Protocol):
    """A destination. Its methods are called in order from one background thread, so they may block.

    A `write` that raises is tried again later with the same record. Any object with these three methods will do, and
    it may also have the `open_run` and `flush_secs` of `BaseTracker`.

    Example:
        >>> class Printer:
        ...     def write(self, record):
        ...         print(record.step, record.scalars)
        ...     def flush(self):
        ...         pass
        ...     def close(self):
        ...         pass
        >>> with TrackerLogger("runs/a", [Printer()]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        1 {'loss': 0.5}
    """

    def write(self, record: Record) -> None:
        """Take one record, which other trackers share. It may be buffered until `flush`."""

    def flush(self) -> None:
        """Pass on all that is buffered."""

    def close(self) -> None:
        """Called last, after a `flush`."""


@dataclass(frozen=True)
class RunInfo:
    """The run that the following records belong to.

    Attributes:
        folder: where it is stored. It differs from `requested` if another job was writing there.
        run_id: stays the same over resumes.
        name: the logger's `name`.
        resume_after: if not None, earlier records with a later position have been replaced.
        replaces: what each new point replaces on its own curve: "tails", "points" (at its step) or "nothing". It is
            None if a trainer says where training stands.
        time: when this start was made.
        part, is_provisional: for the built-in file trackers. They write a part of this name beside the run's main
            files if another job holds those, or provisionally, until it is known what the records replace.
        masker: masks secrets by the logger's options. Records are masked already.
        errors: `errors.report(subject, message)` warns once for each subject, or raises under `strict`.

    Example:
        >>> RunInfo(Path("runs/a"), Path("runs/a"), "3f2a9c1b7d04").folder_for(None).name
        'a'
    """

    folder: Path
    requested: Path
    run_id: str
    name: str | None = None
    resume_after: float | None = None
    errors: ErrorReporter = field(default_factory=ErrorReporter)
    masker: SecretMasker = field(default_factory=SecretMasker)
    replaces: str | None = None
    time: float = field(default_factory=time.time)
    part: str | None = None
    is_provisional: bool = False

    def folder_for(self, log_dir: Path | None) -> Path:
        """The folder of a tracker that may have been given one of its own."""
        return self.folder if log_dir is None or log_dir == self.requested else log_dir


class BaseTracker:
    """A destination with a default for every hook. A subclass needs only `write`.

    All hooks but `state_dict`, `wants_progress` and `unsaved` are called in order from the tracker's own thread.

    Attributes:
        flush_secs: the least time between flushes that nobody asked for.
        close_secs: how long `close` may take, if that is more than the logger's `tracker_timeout`.
        stores_run: whether it writes into the run's folder. A checkpoint waits for such a tracker.
        secrets: its own, such as a URL with a token. The logger masks them wherever they turn up.
        run_name: the logger's `name`, or else its folder's. The logger sets it.

    Example:
        >>> class Printer(BaseTracker):
        ...     def write(self, record):
        ...         print(record.step, record.scalars)
        ...     def set_outcome(self, status, error):
        ...         print(status)
        >>> with TrackerLogger("runs/a", [Printer()]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        1 {'loss': 0.5}
        finished
    """

    flush_secs: float = 5
    close_secs: float = 0
    stores_run = False
    secrets: Sequence[str] = ()
    run_name = ""

    def open_run(self, run: RunInfo) -> None:
        """Called before the first record, and again whenever training goes back. If it raises, it is tried again."""

    def write(self, record: Record) -> None:
        """Take one record, which other trackers share. It may be buffered until `flush`."""
        raise NotImplementedError(f"{type(self).__name__} needs a write method")

    def flush(self) -> None:
        """Pass on all that is buffered."""

    def has_backlog(self) -> bool:
        """Whether to call `flush` again in a second or after `flush_secs`, even if no record comes."""
        return False

    def set_outcome(self, status: str, error: BaseException | None) -> None:
        """Called just before `close`, with "finished", "failed", "interrupted", "pruned" or "unknown"."""

    def close(self) -> None:
        """Called last, after a `flush`."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values for the checkpoint, such as a server's run id. Called after a `flush`, by whoever saves."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the result of `state_dict`. The `open_run` of the resume follows."""

    def show_start(self, message: str) -> None:
        """Gets a sentence on where the run is and whether it is resumed, and another if that changes."""

    def wants_progress(self) -> bool:
        """Whether to call `show_progress`."""
        return overrides(self, "show_progress")

    def show_progress(self, progress: Progress) -> None:
        """Called a few times a second while the trainer runs and no record is waiting."""

    def is_record_error(self, error: BaseException) -> bool | None:
        """True skips the record whose `write` raised `error`. False holds all records until the destination is back.

        With None, the record is skipped only once the tracker has taken a later one and still refuses this one.
        """
        return None if isinstance(error, Exception) and not isinstance(error, OSError) else False

    def unsaved(self) -> int:
        """How many records it took but could not pass on. After `close`, they count as missed."""
        return 0


class PlainTracker(BaseTracker):
    """Gives the defaults to an object that has only the methods of `Tracker`."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        for hook in ("write", "flush", "close", "open_run", "flush_secs"):
            if hasattr(tracker, hook):
                setattr(self, hook, getattr(tracker, hook))


def overrides(tracker: BaseTracker, hook: str) -> bool:
    return hook in vars(tracker) or getattr(type(tracker), hook) is not getattr(BaseTracker, hook)


def class_of(tracker: BaseTracker) -> type:
    return type(tracker.tracker if isinstance(tracker, PlainTracker) else tracker)
