"""A closed window, with every rank's part in it."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ignite_trackers.core.device import Array
from ignite_trackers.windows.parts import NO_STATS, RankPart
from ignite_trackers.windows.stats import (
    BAD_AT,
    COUNT,
    LAST,
    MAX,
    MIN,
    TOTAL,
    WEIGHT,
    MetricStats,
    combine,
    empty_stats,
    merge,
)

_BYTES_MADE_PER_BYTE = 8  # For the names and floats that are made from the statistics.


class Source(Protocol):
    """Where a window's numbers come from. They pass two stages: arriving from other ranks, and coming off a device.

    Attributes:
        iteration: where the window closed. On arrival it becomes that of the rank with the most batches.
        own: this rank's part.
        arrived_at: when the last part came, by `time.monotonic`.
    """

    iteration: int
    own: RankPart
    arrived_at: float

    def has_arrived(self) -> bool: ...

    def is_prompt(self) -> bool:
        """Whether it has arrived, after a wait of about a second at most. If not, the ranks are out of step."""

    def ready(self) -> bool:
        """Whether `read` would return without waiting for a rank or a device."""

    def want(self) -> None:
        """Have it fetched, if the ranks are out of step."""

    def settle(self) -> None:
        """Wait for its arrival, as the logger closes."""

    def read(self) -> Sequence[MetricStats | None]:
        """The part of each rank of the group, or None for one that is missing."""


class OwnPartOnly:
    """The source of a window that no other rank adds to."""

    def __init__(self, own: RankPart, member: int, size: int, iteration: int) -> None:
        own.start_copy()
        self.own = own
        self.iteration = iteration
        self.arrived_at = time.monotonic()
        self._member = member
        self._size = size

    def has_arrived(self) -> bool:
        return True

    is_prompt = has_arrived

    def ready(self) -> bool:
        return self.own.ready()

    def want(self) -> None:
        pass

    settle = want

    def read(self) -> Sequence[MetricStats | None]:
        return [self.own.read() if member == self._member else None for member in range(self._size)]


class Occurrence(NamedTuple):
    key: str
    iteration: int
    rank: int


class WindowResult:
    """The numbers of one window, combined over its iterations and ranks. Call `read` before using them.

    Attributes:
        ranks, own_rank: the global ranks of the group, and this process's.
        keys, stats, rank_stats: its keys, with statistics as (FIELDS, keys) and as (FIELDS, ranks, keys).
        missing_ranks, arrived_at: those whose parts it lacks, and when the last of the others came.
        has_own_values: whether this rank has added anything. If not, the window may turn out to have no keys.
        totals: the running totals of samples and tokens at its end, once `RunningTotals` has got to it.
        sources: those that it has yet to read.
    """

    def __init__(self, parts: Sequence["Source | WindowResult"], ranks: Sequence[int], own_rank: int) -> None:
        self.ranks = ranks
        self.own_rank = own_rank
        self.totals: dict[str, float] = {}
        self.sources: Sequence[Source] = [each for part in parts for each in getattr(part, "sources", [part])]
        self.nbytes: int = max(
            part.nbytes if isinstance(part, WindowResult) else _BYTES_MADE_PER_BYTE * len(ranks) * part.own.nbytes
            for part in parts
        )
        self.has_own_values: bool = self.nbytes > 0
        self._unread = parts
        self._iteration = 0
        self._columns: dict[tuple[str, str], int] = {}

    @classmethod
    def of_one_rank(cls, own: RankPart, ranks: Sequence[int], own_rank: int, iteration: int) -> "WindowResult | None":
        """It is partial if the group has other ranks, and None if there are no numbers."""
        if not own.pieces:
            return None
        return cls([OwnPartOnly(own, ranks.index(own_rank), len(ranks), iteration)], ranks, own_rank)

    @classmethod
    def of_several(cls, results: Sequence["WindowResult"]) -> "WindowResult":
        """One window that covers consecutive ones."""
        last = results[-1]
        if len(results) == 1:
            return last
        merged = cls(results, last.ranks, last.own_rank)
        merged.totals = last.totals
        return merged

    @property
    def iteration(self) -> int:
        """Where the window closed."""
        parts = self._unread
        return parts[-1].iteration if parts else self._iteration

    def has_arrived(self) -> bool:
        return all(source.has_arrived() for source in self.sources)

    def is_prompt(self) -> bool:
        return all(source.is_prompt() for source in self.sources)

    def ready(self) -> bool:
        return all(source.ready() for source in self.sources)

    def want(self) -> None:
        for source in self.sources:
            source.want()

    def settle(self) -> None:
        for source in self.sources:
            source.settle()

    def read(self) -> "WindowResult":
        """Wait for the numbers. It takes no lock: threads that call it at once work out the same values."""
        parts = self._unread
        if not parts:
            return self
        missing: set[int] = set()
        self.keys, self.rank_stats = combine([self._read_part(part, missing) for part in parts])
        self.missing_ranks = sorted(missing)
        self.stats: Array = merge(self.rank_stats)
        self._sections = self._reduce_sections()
        self._iteration = parts[-1].iteration
        self.arrived_at: float = parts[-1].arrived_at
        self._unread = self.sources = ()
        return self

    def _read_part(self, part: "Source | WindowResult", missing: set[int]) -> MetricStats:
        if isinstance(part, WindowResult):
            missing.update(part.read().missing_ranks if part.read().keys else ())
            return MetricStats(part.keys, part.rank_stats)
        by_member = part.read()
        missing.update(rank for rank, stats in zip(self.ranks, by_member, strict=True) if stats is None)
        return _side_by_side(by_member)

    def _reduce_sections(self) -> dict[tuple[str, str], dict[str, float]]:
        sections: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        sums = zip(self.keys, *self.stats[: COUNT + 1].tolist(), strict=True)
        for column, ((section, name, reduction, view, is_share), total, weight, count) in enumerate(sums):
            if is_share and count:  # Shares are scaled so that the plain mean of the ranks is the whole.
                by_rank = self._values_by_rank(column)
                sections[section, view][name] = sum(by_rank.values()) / len(by_rank)
            elif reduction == "mean" and weight:  # Most keys, for which a call would double the time.
                sections[section, view][name] = total / weight
            elif count:
                sections[section, view][name] = _reduce(reduction, self.stats[:, column].tolist())
        return sections

    def section(self, section: str, view: str = "") -> dict[str, float]:
        return self._sections.get((section, view), {})

    @property
    def is_reporting_rank(self) -> bool:
        """What all ranks know is said by the first of them that took part."""
        return self.own_rank == next((rank for rank in self.ranks if rank not in self.missing_ranks), self.own_rank)

    def by_rank(self, section: str, name: str) -> dict[int, float]:
        """Each rank's own value, for the ranks that have one."""
        column = self._column(section, name)
        return {} if column is None else self._values_by_rank(column)

    def stats_by_rank(self, section: str, name: str) -> Array:
        """One key's statistics as (FIELDS, ranks). They are empty if there is no such key."""
        column = self._column(section, name)
        return np.asarray(empty_stats(len(self.ranks)) if column is None else self.rank_stats[:, :, column])

    def _column(self, section: str, name: str) -> int | None:
        if not self._columns:
            counted = reversed(np.flatnonzero(self.stats[COUNT]).tolist())
            self._columns = {self.keys[column][:2]: column for column in counted}
        return self._columns.get((section, name))

    def _values_by_rank(self, column: int) -> dict[int, float]:
        by_rank = zip(self.ranks, self.rank_stats[:, :, column].T.tolist(), strict=True)
        return {rank: _reduce(self.keys[column].reduction, stats) for rank, stats in by_rank if stats[COUNT]}

    def ranges(self, view: str = "") -> dict[str, tuple[float, float]]:
        """The smallest and largest value of each loss that had more than one."""
        columns = zip(self.keys, *self.stats[[COUNT, MIN, MAX]].tolist(), strict=True)
        return {
            key.name: (low, high)
            for key, count, low, high in columns
            if count > 1 and key.section == "loss" and key.view == view and not key.is_share
        }

    def nonfinite(self) -> list[Occurrence]:
        """The first NaN or infinity of each loss and metric that had one: the earliest first, then losses first."""
        found = []
        columns = np.flatnonzero(self.stats[BAD_AT] < math.inf).tolist()
        for column in sorted(columns, key=lambda column: self.keys[column].section != "loss"):
            if self.keys[column].section in ("loss", "metrics"):
                rank = self.ranks[self.rank_stats[BAD_AT, :, column].argmin()]
                found.append(Occurrence(self.keys[column].name, int(self.stats[BAD_AT, column]), rank))
        return sorted(found, key=lambda occurrence: occurrence.iteration)


def _side_by_side(by_member: Sequence[MetricStats | None]) -> MetricStats:
    """The ranks' statistics as (FIELDS, ranks, keys), matched by key."""
    if len(by_member) == 1 and by_member[0]:
        return MetricStats(by_member[0].keys, by_member[0].array[:, None])
    parts = [stats or NO_STATS for stats in by_member]
    # Ranks with equal keys nearly always share one tuple, so that the keys are gone through once.
    layouts = list({id(part.keys): part.keys for part in parts}.values())
    keys = layouts[0] if len(layouts) == 1 else tuple(dict.fromkeys(key for layout in layouts for key in layout))
    return MetricStats(keys, np.stack([part.arranged(keys) for part in parts], 1))


def _reduce(reduction: str, stats: list[float]) -> float:
    if reduction in ("mean", "each"):
        return stats[TOTAL] / stats[WEIGHT] if stats[WEIGHT] else math.nan
    if reduction == "rate":
        return stats[WEIGHT] / stats[TOTAL] if stats[TOTAL] else math.inf
    if reduction == "sum":
        return stats[TOTAL]
    if reduction == "last":
        return math.nan if math.isnan(stats[MAX]) else stats[LAST]  # An earlier NaN still shows.
    return stats[MIN if reduction == "min" else MAX]
