"""What a detector gives."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ignite_trackers.metrics.result import WindowResult


class Finding(NamedTuple):
    """`step` is the trainer's iteration. `message` has the evidence and what to try next."""

    kind: str
    message: str
    step: int | None = None
    key: str | None = None
    rank: int | None = None


class Detector(Protocol):
    def see(self, result: WindowResult) -> Iterator[Finding]: ...


def on_rank(result: WindowResult, rank: int) -> str:
    return f" on rank {rank}" if len(result.ranks) > 1 else ""
