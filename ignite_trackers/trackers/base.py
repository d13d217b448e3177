"""What a destination has to do, and what it may be told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Record


@runtime_checkable
class Tracker(Protocol):
    """A destination. Its methods are called in order from one background thread, so they may block.

    A `write` that raises is tried again later with the same record. A tracker may also have:

    - `open_run(run)`, called before the first record and again at each resume, with the run's `folder`, `run_id`,
      `name` and `resume_after`;
    - `flush_secs`, the least time between flushes that nobody asked for (5 s by default).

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
        resume_after: if not None, earlier records with a later position have been replaced.
    """

    folder: Path
    requested: Path
    run_id: str
    name: str | None = None
    resume_after: float | None = None
    errors: ErrorReporter = field(default_factory=ErrorReporter)

    def folder_for(self, log_dir: Path | None) -> Path:
        """The folder of a tracker that may have been given one of its own."""
        return self.folder if log_dir in (None, self.requested) else Path(log_dir or "")


def report_unshown(errors: ErrorReporter, destination: str, key: str, kind: str) -> None:
    errors.report((destination, kind), f"{destination} can't show a {kind}, so it leaves out {key!r} and its like.")
