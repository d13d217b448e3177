"""A closed window, with every rank's part in it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ignite_trackers.core.device import Array, HostCopy
from ignite_trackers.metrics.stats import (
    BAD_AT,
    COUNT,
    LAST,
    MAX,
    MIN,
    TOTAL,
    WEIGHT,
    MetricKey,
    MetricStats,
    combine,
    empty_stats,
    merge,
)


class RankStats(NamedTuple):
    """Statistics of shape (members, FIELDS, keys), perhaps still on their way from a device.

    `members` are positions in the group. A member whose part never came has a negative count.
    """

    keys: tuple[MetricKey, ...]
    members: Sequence[int]
    copy: HostCopy


class Occurrence(NamedTuple):
    key: str
    iteration: int
    rank: int


class WindowResult:
    """The numbers of one window, combined over its iterations and ranks. Call `read` before anything but `ready`.

    Attributes:
        iteration: where the window closed.
        ranks, own_rank: the global ranks of the group, and this process's.
        keys, stats, rank_stats: its keys, with statistics as (FIELDS, keys) and as (FIELDS, ranks, keys).
        missing_ranks: those whose parts it lacks.
        totals: the running totals of samples and tokens at its end, once `RunningTotals` has got to it.
        lost_in_flight: whether one of them took part in the collective, which then failed.
    """

    def __init__(
        self, parts: Sequence["RankStats | WindowResult"], ranks: Sequence[int], own_rank: int, iteration: int
    ) -> None:
        self.ranks = ranks
        self.own_rank = own_rank
        self.iteration = iteration
        self.lost_in_flight = False
        self.totals: dict[str, float] = {}
        # Eight times the statistics, for the names and floats that are made from them.
        self.nbytes: int = max(8 * part.copy.nbytes if isinstance(part, RankStats) else part.nbytes for part in parts)
        self._unread = parts
        self._columns: dict[tuple[str, str], int] = {}

    @classmethod
    def of_one_rank(
        cls, stats: Sequence[MetricStats], ranks: Sequence[int], own_rank: int, iteration: int
    ) -> "WindowResult | None":
        """It is partial if the group has other ranks, and None if there are no numbers."""
        parts = [RankStats(part.keys, [ranks.index(own_rank)], HostCopy(part.array[None])) for part in stats]
        return cls(parts, ranks, own_rank, iteration) if parts else None

    @classmethod
    def of_several(cls, results: Sequence["WindowResult"]) -> "WindowResult":
        """One window that covers consecutive ones."""
        last = results[-1]
        if len(results) == 1:
            return last
        merged = cls(results, last.ranks, last.own_rank, last.iteration)
        merged.totals = last.totals
        return merged

    def ready(self) -> bool:
        """Whether `read` would return without waiting for a device."""
        return all(part.copy.ready() if isinstance(part, RankStats) else part.ready() for part in self._unread)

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
        self._unread = ()
        return self

    def _read_part(self, part: "RankStats | WindowResult", missing: set[int]) -> MetricStats:
        if isinstance(part, WindowResult):
            missing.update(part.read().missing_ranks)
            self.lost_in_flight |= part.lost_in_flight
            return MetricStats(part.keys, part.rank_stats)
        stats = part.copy.read().transpose(1, 0, 2).astype(np.float64, copy=False)
        arrived = stats[COUNT].min(1) >= 0
        self.lost_in_flight |= not arrived.all()
        if len(part.members) == len(self.ranks) and not self.lost_in_flight:
            return MetricStats(part.keys, stats)
        present = np.array(part.members)[arrived]
        everyone = empty_stats(len(self.ranks), len(part.keys))
        everyone[:, present] = stats[:, arrived]
        missing.update(set(self.ranks) - {self.ranks[member] for member in present})
        return MetricStats(part.keys, everyone)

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
        """The first NaN or infinity of each loss and metric that had one, the earliest first."""
        found = []
        for column in np.flatnonzero(self.stats[BAD_AT] < math.inf).tolist():
            if self.keys[column].section in ("loss", "metrics"):
                rank = self.ranks[self.rank_stats[BAD_AT, :, column].argmin()]
                found.append(Occurrence(self.keys[column].name, int(self.stats[BAD_AT, column]), rank))
        return sorted(found, key=lambda occurrence: occurrence.iteration)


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
