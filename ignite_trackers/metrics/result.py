"""A closed window, with every rank's part in it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.device import Array, HostCopy
from ignite_trackers.core.once import computed_once
from ignite_trackers.metrics import stats as fields
from ignite_trackers.metrics.stats import MetricKey, MetricStats, combine, empty_stats, merge


class Arrival(NamedTuple):
    """Statistics of shape (members, FIELDS, meters), perhaps still on their way from a device.

    `members` are positions in the group. A member whose part never came has a negative count.
    """

    meters: tuple[MetricKey, ...]
    members: Sequence[int]
    stats: HostCopy


class Occurrence(NamedTuple):
    key: str
    iteration: int
    rank: int


class WindowResult:
    """The numbers of one window, combined over its iterations and ranks. Reading one waits for the GPU.

    Attributes:
        iteration: where the window closed.
        ranks: the global ranks of the group.
    """

    def __init__(self, arrivals: Sequence[Arrival], ranks: Sequence[int], iteration: int) -> None:
        self.ranks, self.iteration = ranks, iteration
        self.on_read: Callable[[WindowResult], None] | None = None
        self.findings: list[dict[str, Any]] = []
        self.lost_in_flight = False
        # Several times the statistics, for the keys and floats that are made from them.
        self.nbytes = 8 * sum(arrival.stats.nbytes for arrival in arrivals)
        self._arrivals = arrivals
        self._earlier: Sequence[WindowResult] = ()

    @classmethod
    def of_several(cls, results: Sequence["WindowResult"]) -> "WindowResult":
        """One window that covers consecutive ones."""
        if len(results) == 1:
            return results[0]
        joined = cls((), results[-1].ranks, results[-1].iteration)
        joined._earlier, joined.nbytes = results, max(result.nbytes for result in results)
        return joined

    def ready(self) -> bool:
        """Whether reading would return without waiting for a device."""
        return all(arrival.stats.ready() for arrival in self._arrivals) and all(r.ready() for r in self._earlier)

    def read(self) -> "WindowResult":
        """Wait for the numbers, and let go of the parts that they came in."""
        _ = self._by_rank, self._seen
        return self

    @computed_once
    def _seen(self) -> None:
        on_read, self.on_read = self.on_read, None
        if on_read:
            on_read(self)

    @computed_once
    def _by_rank(self) -> tuple[MetricStats, frozenset[int]]:
        tallies = [result.read()._by_rank[0] for result in self._earlier]
        missing = {position for result in self._earlier for position in result._by_rank[1]}
        for meters, members, copy in self._arrivals:
            stats = copy.read().transpose(1, 0, 2).astype(np.float64, copy=False)
            came = stats[fields.COUNT].min(1) >= 0
            self.lost_in_flight |= not came.all()
            if len(members) < len(self.ranks) or self.lost_in_flight:
                present, everyone = np.array(members)[came], empty_stats(len(self.ranks), len(meters))
                everyone[:, present], stats = stats[:, came], everyone
                missing |= set(range(len(self.ranks))) - set(present.tolist())
            tallies.append(MetricStats(meters, stats))
        self.findings += [finding for result in self._earlier for finding in result.findings]
        self._arrivals = self._earlier = ()
        return combine(tallies), frozenset(missing)

    def tally(self) -> MetricStats:
        """All ranks' statistics as one."""
        return MetricStats(self.meters, self.stats)

    @property
    def meters(self) -> tuple[MetricKey, ...]:
        return self._by_rank[0].meters

    @computed_once
    def stats(self) -> Array:
        """(FIELDS, meters) over all ranks."""
        return np.asarray(merge(self._by_rank[0].stats))

    @computed_once
    def _sections(self) -> dict[tuple[str, str], dict[str, float]]:
        sections: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        sums = zip(self.meters, *self.stats[: fields.COUNT + 1].tolist(), strict=True)
        for column, ((section, key, how, view, share), total, weight, count) in enumerate(sums):
            if share and count:  # Shares are scaled so that the plain mean of the ranks is the whole.
                by_rank = self._values_by_rank(column)
                sections[section, view][key] = sum(by_rank.values()) / len(by_rank)
            elif how == "mean" and weight:
                sections[section, view][key] = total / weight
            elif count:
                sections[section, view][key] = _value(how, self.stats[:, column].tolist())
        return sections

    def section(self, section: str, view: str = "") -> dict[str, float]:
        return self._sections.get((section, view), {})

    @property
    def missing_ranks(self) -> list[int]:
        return [self.ranks[position] for position in sorted(self._by_rank[1])]

    @property
    def partial(self) -> bool:
        return bool(self._by_rank[1])

    def by_rank(self, section: str, key: str) -> dict[int, float]:
        """Each rank's own value, for the ranks that have one."""
        column = self._columns.get((section, key))
        return {} if column is None else self._values_by_rank(column)

    def stats_by_rank(self, section: str, key: str) -> Array:
        """One meter's statistics as (FIELDS, ranks); those of no values if there is no such meter."""
        column = self._columns.get((section, key))
        return np.asarray(empty_stats(len(self.ranks)) if column is None else self._by_rank[0].stats[:, :, column])

    @computed_once
    def _columns(self) -> dict[tuple[str, str], int]:
        counted = reversed(np.flatnonzero(self.stats[fields.COUNT]).tolist())
        return {self.meters[column][:2]: column for column in counted}

    def _values_by_rank(self, column: int) -> dict[int, float]:
        by_rank = zip(self.ranks, self._by_rank[0].stats[:, :, column].T.tolist(), strict=True)
        return {rank: _value(self.meters[column].how, stats) for rank, stats in by_rank if stats[fields.COUNT]}

    def of_other_ranks(self, rank: int, summed: list[int]) -> dict[str, Array]:
        """The sums of the `summed` fields over all ranks but one, for each key that some rank has."""
        others = np.delete(self._by_rank[0].stats[summed], self.ranks.index(rank), axis=1).sum(1)
        counted = zip(self.meters, others.T, self.stats[fields.COUNT], strict=True)
        return {meter.key: sums for meter, sums, count in counted if count}

    def has_view_of_only_some_ranks(self) -> bool:
        counts = self._by_rank[0].stats[fields.COUNT]
        in_view = counts[:, [bool(meter.view) for meter in self.meters]].any(1)
        return bool(in_view.any() and (counts.any(1) & ~in_view).any())

    def ranges(self, view: str = "") -> dict[str, tuple[float, float]]:
        """The smallest and largest value of each loss that had more than one."""
        columns = zip(self.meters, *self.stats[[fields.COUNT, fields.MIN, fields.MAX]].tolist(), strict=True)
        return {
            meter.key: (low, high)
            for meter, count, low, high in columns
            if count > 1 and meter.section == "loss" and meter.view == view and not meter.share
        }

    def nonfinite(self) -> list[Occurrence]:
        """The first NaN or infinity of each loss and metric that had one, the earliest first."""
        found = []
        for column in np.flatnonzero(self.stats[fields.BAD_AT] < math.inf).tolist():
            if self.meters[column].section in ("loss", "metrics"):
                position = self._by_rank[0].stats[fields.BAD_AT, :, column].argmin()
                iteration = int(self.stats[fields.BAD_AT, column])
                found.append(Occurrence(self.meters[column].key, iteration, self.ranks[position]))
        return sorted(found, key=lambda occurrence: occurrence.iteration)


def _value(how: str, stats: list[float]) -> float:
    total = stats[fields.TOTAL]
    if how in ("mean", "each"):
        return total / stats[fields.WEIGHT] if stats[fields.WEIGHT] else math.nan
    if how == "rate":
        return stats[fields.WEIGHT] / total if total else math.inf
    if how == "sum":
        return total
    if how == "last":
        return math.nan if math.isnan(stats[fields.MAX]) else stats[fields.LAST]  # An earlier NaN still shows.
    return stats[fields.MIN if how == "min" else fields.MAX]
