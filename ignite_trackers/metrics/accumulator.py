"""The numbers of one process since the window was opened."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import to_device
from ignite_trackers.metrics.stats import MetricKey, MetricStats, combine, stats_of_rows, to_device_of

_ROWS_PER_FOLD = 128

Weight = float | torch.Tensor


class Layout:
    """The keys of a row of numbers. Rows share one object, and comparing that by identity costs nothing."""

    def __init__(self, keys: tuple[MetricKey, ...]) -> None:
        self.keys = keys
        self.names = {(key.section, key.name) for key in keys if not key.view}
        self._parts: dict[Any, Layout] = {}

    def part(self, positions: tuple[int, ...], device: torch.device | None) -> "Layout":
        """The layout of those of its numbers that are on one device, or on the host."""
        if (positions, device) not in self._parts:
            self._parts[positions, device] = Layout(tuple(self.keys[position] for position in positions))
        return self._parts[positions, device]


class MetricAccumulator:
    """Adds up each iteration's numbers, in constant memory for each key and without reading any from a device.

    An iteration only appends a row. Many rows are folded into the statistics at once, which is what makes it cheap.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[Layout, Any, Weight, int]] = []
        self._stats: list[MetricStats] = []

    def __bool__(self) -> bool:
        return bool(self._rows or self._stats)

    def add(self, layout: Layout, numbers: list[float] | torch.Tensor, weight: Weight, iteration: int) -> None:
        """Nothing is copied, so a tensor must not change afterwards."""
        self._rows.append((layout, numbers, weight, iteration))
        if len(self._rows) >= _ROWS_PER_FOLD:
            self.stats()

    def add_many(self, layout: Layout, values: Any, weights: Any, iteration: int) -> None:
        """Many observations of the layout's one key, as vectors on one device."""
        at = (np if isinstance(values, np.ndarray) else torch).full_like(values, iteration)
        self._stats = [*self._stats, stats_of_rows(layout.keys, values[:, None], weights, at)]
        if len(self._stats) >= _ROWS_PER_FOLD:
            self.stats()

    def stats(self) -> list[MetricStats]:
        """The statistics so far, apart for each device that holds some. Later rows don't change them."""
        if self._rows or len(self._stats) > 1:
            rows, before = self._rows[:], self._stats  # A signal handler may fold them too, in the middle of this.
            by_layout = defaultdict(list)
            for row in rows:
                by_layout[row[0]].append(row)
            folded = _by_device([*before, *map(_fold, by_layout.values())])
            self._stats, self._rows = folded, []  # In one statement, so that Ctrl-C leaves each row counted once.
        return self._stats

    def include(self, stats: Iterable[MetricStats]) -> None:
        self._stats = _by_device([*self._stats, *stats])

    def take(self) -> list[MetricStats]:
        """The statistics so far. It starts again from nothing."""
        stats = self.stats()
        self._stats = []
        return stats


def _fold(same_layout: list[tuple[Layout, Any, Weight, int]]) -> MetricStats:
    layouts, numbers, weights, iterations = zip(*same_layout, strict=True)
    keys = layouts[0].keys
    rows: Any
    if isinstance(numbers[0], torch.Tensor):
        rows = torch.stack(numbers)
    else:
        shape = (len(numbers), len(keys))
        rows = np.fromiter(itertools.chain.from_iterable(numbers), float, math.prod(shape)).reshape(shape)
    if on_device := [weight for weight in weights if not isinstance(weight, (int, float))]:
        # A weight that was counted on a device, such as a number of tokens, can't be read. The rows go to it.
        if isinstance(rows, np.ndarray):
            rows = to_device(rows, on_device[0].device)
        each = [weight if isinstance(weight, torch.Tensor) else rows.new_full((), weight) for weight in weights]
        all_weights = torch.stack([weight.to(rows.device) for weight in each])
    else:
        all_weights = to_device_of(rows, np.array(weights, float))
    return stats_of_rows(keys, rows, all_weights, to_device_of(rows, np.array(iterations, float)))


def _by_device(parts: list[MetricStats]) -> list[MetricStats]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.array.device if isinstance(part.array, torch.Tensor) else None].append(part)
    return [combine(group) for group in groups.values()]
