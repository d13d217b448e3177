"""What a detector gives."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ignite_trackers.metrics.result import WindowResult


class Finding(NamedTuple):
    """Something that was wrong with a run. Monitors make one with `report`.

    Attributes:
        kind: a short name, such as "spike".
        message: the evidence, and what to try next.
        step: the trainer's iteration.
        key, rank: the value and the rank that it is about, if any.

    Example:
        >>> Finding("spike", "'loss' jumped to 12.", step=40, key="loss").rank is None
        True
    """

    kind: str
    message: str
    step: int | None = None
    key: str | None = None
    rank: int | None = None


class Detector(Protocol):
    def see(self, result: WindowResult) -> Iterator[Finding]: ...


def on_rank(result: WindowResult, rank: int) -> str:
    return f" on rank {rank}" if len(result.ranks) > 1 else ""
