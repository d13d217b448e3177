"""A closed window, with every rank's numbers in it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import Array, HostCopies
from ignite_trackers.windows.stats import (
    BAD_AT,
    COUNT,
    LAST,
    MAX,
    MIN,
    TOTAL,
    WEIGHT,
    MetricKey,
    MetricStats,
    Piece,
    combine,
    empty_stats,
    fold_pieces,
    merge,
)

RUN = MetricKey("run", reduction="max")


class Occurrence(NamedTuple):
    key: str
    iteration: int
    rank: int


class Window:
    """The numbers of the iterations since the last reduction. Call `read` before using them.

    This class has only this rank's `pieces`. Its subclass `SharedWindow` also waits for those of the other `ranks`.

    Attributes:
        iteration: where it closed. A run's last window moves on to where the rank with the most batches ended.
        own_keys: how many keys this rank has added. Without any, the window may turn out to be empty.
        keys, stats, rank_stats: after `read`, its keys, with statistics as (FIELDS, keys) and (FIELDS, ranks, keys).
        missing_ranks: after `read`, those whose numbers it lacks.
        totals: the running totals of samples and tokens at its end, if the pipeline knows them.
        way: how it is combined over several ranks: "nccl", "gloo", or "store, since" and the reason.
        monitor_values: what the monitors have returned for it, by their ids.
        is_read, is_processed: whether `read` has been called, and whether the monitors have seen it too.
    """

    def __init__(self, pieces: Sequence[Piece], iteration: int, ranks: Sequence[int], own_rank: int) -> None:
        self.pieces = pieces
        self.iteration = iteration
        self.ranks = ranks
        self.own_rank = own_rank
        self.own_keys = sum(len(piece.keys) for piece in pieces)
        self.tensors = [array for piece in pieces for array in piece[1:] if isinstance(array, torch.Tensor)]
        self.totals: dict[str, float] | None = None
        self.monitor_values: dict[int, dict[str, Any]] = {}
        self.way = ""
        self.is_processed = False
        self.is_read = False
        self._copies: HostCopies | None = None
        self._own_stats: MetricStats | None = None
        self._columns: dict[tuple[str, str], int] = {}

    @staticmethod
    def of_several(windows: Sequence["Window"]) -> "Window":
        """One for consecutive ones, for which it waits. Of a monitor's two values for a key, the later stays."""
        last = windows[-1].read()
        if len(windows) == 1:
            return last
        filled = [window for window in windows if window.read().keys] or [last]
        merged = Window([], last.iteration, last.ranks, last.own_rank)
        merged.own_keys = max(window.own_keys for window in windows)
        merged.totals = last.totals
        merged.way = last.way
        merged.is_processed = last.is_processed
        for window in windows:
            for monitor, values in window.monitor_values.items():
                merged.monitor_values.setdefault(monitor, {}).update(values)
        merged._set(
            combine([MetricStats(window.keys, window.rank_stats) for window in filled]),
            sorted({rank for window in filled for rank in window.missing_ranks}),
        )
        return merged

    def start_copy(self) -> None:
        """Have a device's numbers come to the host in one copy. Call it on the thread whose stream made them."""
        if self.tensors and self._copies is None:
            self._copies = HostCopies(self.tensors)

    def own_stats(self) -> MetricStats:
        """This rank's numbers. It waits for the device."""
        if self._own_stats is None:
            self.start_copy()
            copies = self._copies
            copied = dict(zip(map(id, self.tensors), copies.read(), strict=True)) if copies else {}
            self._own_stats = fold_pieces(
                [_with_arrays(piece, copied) for piece in self.pieces] if copied else self.pieces
            )
        return self._own_stats

    def has_arrived(self) -> bool:
        """Whether no other rank is waited for any more."""
        return True

    def ready(self) -> bool:
        """Whether `read` would return without waiting for a rank or a device."""
        return self.is_read or self._copies is None or self._copies.ready()

    def turns_out_late(self) -> bool:
        """Whether the ranks are out of step, so that it may take long. Finding out takes about a second at most."""
        return False

    def want(self) -> None:
        """Have the other ranks' numbers fetched, although this rank isn't one that always reads them."""

    def wait(self) -> None:
        """For its arrival."""

    def settle(self) -> None:
        """Wait for it and the earlier ones as the logger closes, when a rank that is absent gets less time."""

    def read(self) -> "Window":
        """Wait for the numbers. It takes no lock: threads that call it at once work out the same values."""
        if not self.is_read:
            by_rank = self._stats_of_each_rank()
            missing = [rank for rank, stats in zip(self.ranks, by_rank, strict=True) if stats is None]
            self._set(_side_by_side(by_rank), missing)
        return self

    def _stats_of_each_rank(self) -> Sequence[MetricStats | None]:
        return [self.own_stats() if rank == self.own_rank else None for rank in self.ranks]

    def _set(self, by_rank: MetricStats, missing_ranks: list[int]) -> None:
        self.keys, self.rank_stats = by_rank
        self.missing_ranks = missing_ranks
        self.stats: Array = merge(self.rank_stats)
        self._sections = self._reduce_sections()
        self.is_read = True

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

    def batch_number(self, iteration: int, rank: int) -> int:
        """Within that rank's run. A `LoopEngine` counts its iterations on from one evaluation to the next."""
        return iteration - int(self.by_rank(RUN.section, "began_at").get(rank, 0))


def _with_arrays(piece: Piece, by_id: dict[int, Array]) -> Piece:
    return type(piece)(piece.keys, *(by_id.get(id(array), array) for array in piece[1:]))


def _side_by_side(by_rank: Sequence[MetricStats | None]) -> MetricStats:
    """The ranks' statistics as (FIELDS, ranks, keys), matched by key."""
    if len(by_rank) == 1 and by_rank[0]:
        return MetricStats(by_rank[0].keys, by_rank[0].array[:, None])
    nothing = fold_pieces([])
    parts = [stats or nothing for stats in by_rank]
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
