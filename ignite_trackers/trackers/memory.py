"""A destination for tests and notebooks."""

from ignite_trackers.core.record import Record
from ignite_trackers.trackers.base import BaseTracker


class MemoryTracker(BaseTracker):
    """Keeps every record in `records`. Read it after the logger's `flush` or `close`.

    Example:
        >>> memory = MemoryTracker()
        >>> with TrackerLogger("runs/a", [memory]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
        >>> memory.scalars("loss")
        [(1, 0.5)]
    """

    def __init__(self) -> None:
        self.records: list[Record] = []

    def scalars(self, key: str) -> list[tuple[int, float]]:
        """`(step, value)` for each record that has the key."""
        return [(record.step, record.scalars[key]) for record in self.records if key in record.scalars]

    def write(self, record: Record) -> None:
        """Add it to `records`."""
        self.records.append(record)
