"""The meters of one process since the window was opened."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import HostCopy, gather, to_device
from ignite_trackers.metrics.stats import MetricKey, MetricStats, combine, stats_of_rows, to_device_of

# An iteration only appends a row. Rows are folded into the statistics together, which is what makes feeding cheap.
_ROWS_PER_FOLD = 128

Weight = float | torch.Tensor


class Source(NamedTuple):
    """Where a group of numbers comes from. `how` overrules the reducer's own rules."""

    section: str
    view: str = ""
    share: bool = False
    how: str | None = None


Readings = Iterable[tuple[Source, Mapping[str, Any]]]

Names = tuple[tuple[Source, tuple[str, ...]], ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """The meters of a row, and where its numbers are. It is compared by identity, which costs nothing."""

    meters: tuple[MetricKey, ...]
    device: torch.device | None


# The layout, its numbers or one vector of them on its device, the weight and the iteration.
Row = tuple[Layout, Any, Weight, int]


def _fold(same_layout: list[Row]) -> MetricStats:
    (layout, *_), values, weights, iterations = zip(*same_layout, strict=True)
    rows: Any
    if layout.device is None:
        shape = len(values), len(layout.meters)
        rows = np.fromiter(itertools.chain.from_iterable(values), float, math.prod(shape)).reshape(shape)
    else:
        rows = torch.stack(values)
    if held := [weight for weight in weights if not isinstance(weight, (int, float))]:
        # A weight that was counted on a device, such as a number of tokens, draws host values there.
        rows = to_device(rows, held[0].device) if layout.device is None else rows
        each = [weight if isinstance(weight, torch.Tensor) else rows.new_full((), weight) for weight in weights]
        all_weights = torch.stack([weight.to(rows.device) for weight in each])
    else:
        all_weights = to_device_of(rows, np.array(weights, float))
    return stats_of_rows(layout.meters, rows, all_weights, to_device_of(rows, np.array(iterations, float)))


class MetricAccumulator:
    """Takes each iteration's numbers, in constant memory for each meter and without reading any from a device.

    Args:
        how: the reduction for a section and a key.
    """

    def __init__(self, how: Callable[[str, str], str] = lambda section, key: "mean") -> None:
        self._layout_of = functools.lru_cache(maxsize=64)(functools.partial(_new_layout, how))
        self._rows: list[Row] = []
        self._tallies: list[MetricStats] = []

    def __bool__(self) -> bool:
        return bool(self._rows or self._tallies)

    def add(self, host: Readings, device: Readings, weight: Weight, iteration: int) -> Layout | None:
        """Feed one iteration: floats in `host`, and 0-d tensors in `device`, which are copied at once.

        Gives the layout of the host's numbers, so that the next ones can go straight to `add_row`.
        """
        if not isinstance(weight, (int, float)):
            weight = gather({0: weight})[0][1][0]
        if device:
            tensors = {(source, (key,)): tensor for source, numbers in device for key, tensor in numbers.items()}
            for keys, vector in gather(tensors):
                self.add_row((self._layout_of(keys, vector.device), vector, weight, iteration))
        names, values = [], []  # type: ignore[var-annotated]
        for source, numbers in host:
            if numbers:
                names.append((source, tuple(numbers)))
                values += numbers.values()
        if not values:
            return None
        layout = self._layout_of(tuple(names), None)
        self.add_row((layout, values, weight, iteration))
        return layout

    def add_row(self, row: Row) -> None:
        """Nothing in it is copied."""
        self._rows.append(row)
        if len(self._rows) >= _ROWS_PER_FOLD:
            self.tallies()

    def tallies(self) -> list[MetricStats]:
        """The statistics so far, one tally for each device that holds some. Later feeding doesn't change them."""
        if self._rows:
            by_layout = defaultdict(list)
            for row in self._rows:
                by_layout[row[0]].append(row)
            # In one statement, so that Ctrl-C leaves each row counted once.
            self._tallies, self._rows = _by_device([*self._tallies, *map(_fold, by_layout.values())]), []
        return self._tallies

    def include(self, tallies: Iterable[MetricStats]) -> None:
        self._tallies = _by_device([*self._tallies, *tallies])

    def close(self) -> list[MetricStats]:
        tallies, self._tallies = self.tallies(), []
        return tallies


def _by_device(tallies: list[MetricStats]) -> list[MetricStats]:
    groups = defaultdict(list)
    for tally in tallies:
        groups[tally.stats.device if isinstance(tally.stats, torch.Tensor) else None].append(tally)
    return [combine(group) for group in groups.values()]


def _new_layout(how: Callable[[str, str], str], names: Names, device: torch.device | None) -> Layout:
    meters = (
        MetricKey(source.section, key, source.how or how(source.section, key), source.view, source.share)
        for source, keys in names
        for key in keys
    )
    return Layout(tuple(meters), device)


def on_host(tally: MetricStats) -> MetricStats:
    """Waits for the device, if the tally is on one."""
    if isinstance(tally.stats, np.ndarray):
        return tally
    return MetricStats(tally.meters, HostCopy(tally.stats).read().astype(np.float64))
