"""The numbers of one process since the window was opened."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import to_device, widest_float
from ignite_trackers.windows.stats import FIELDS, MetricKey, MetricRows, MetricStats, Piece, combine, stats_of_rows
from ignite_trackers.windows.tap import RowTap

_ROWS_PER_FOLD = 128

Weight = float | torch.Tensor
_Row = tuple["Layout", Any, Weight, int]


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

    Attributes:
        tap: if set, it gets each row too.
    """

    tap: RowTap | None = None

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._stats: list[MetricStats] = []

    def __bool__(self) -> bool:
        return bool(self._rows or self._stats)

    def add(self, layout: Layout, numbers: list[float] | torch.Tensor, weight: Weight, iteration: int) -> None:
        """Nothing is copied, so a tensor must not change afterwards."""
        row = (layout, numbers, weight, iteration)
        self._rows.append(row)
        if self.tap is not None:
            self.tap.add(row)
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
            folded = _by_device([*before, *(_fold(_stack(alike)) for alike in _by_layout(rows))])
            self._stats, self._rows = folded, []  # In one statement, so that Ctrl-C leaves each row counted once.
        return self._stats

    def pieces(self) -> list[Piece]:
        """All that it holds, with as few operations on a device as can be. Later rows don't change them."""
        # From that many rows on, their statistics are smaller than they are.
        stacked = [_stack(alike) for alike in _by_layout(self._rows)]
        return [*self._stats, *(_fold(rows) if len(rows.iterations) > FIELDS else rows for rows in stacked)]

    def clear(self) -> None:
        self._stats, self._rows = [], []

    def include(self, stats: Iterable[MetricStats]) -> None:
        self._stats = _by_device([*self._stats, *stats])

    def take(self) -> list[MetricStats]:
        """The statistics so far. It starts again from nothing."""
        stats = self.stats()
        self._stats = []
        return stats


def _by_layout(rows: list[_Row]) -> list[list[_Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row)
    return list(groups.values())


def _stack(same_layout: list[_Row]) -> MetricRows:
    layouts, numbers, weights, iterations = zip(*same_layout, strict=True)
    keys = layouts[0].keys
    values: Any
    if isinstance(numbers[0], torch.Tensor):
        values = _stack_tensors(numbers)
    else:
        # Packing takes a third of the time that NumPy needs to read the lists.
        packed = b"".join(itertools.starmap(struct.Struct(f"{len(keys)}d").pack, numbers))
        values = np.frombuffer(packed).reshape(len(numbers), len(keys))
    return MetricRows(keys, values, _stack_weights(weights), np.array(iterations, float))


def _stack_weights(weights: Sequence[Weight]) -> Any:
    """A weight that was counted on a device, such as a number of tokens, can't be read, so the others go to it."""
    on_device = [weight for weight in weights if not isinstance(weight, (int, float))]
    if not on_device:
        return np.array(weights, float)
    device = on_device[0].device
    dtype = widest_float(device)
    each = [
        weight if isinstance(weight, torch.Tensor) else on_device[0].new_full((), weight, dtype=dtype)
        for weight in weights
    ]
    return _stack_tensors([weight.to(device) for weight in each])


def _stack_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0][None]
    if len({tensor.dtype for tensor in tensors}) > 1:  # Promotion would round an int64 count to a bfloat16.
        tensors = [tensor.to(widest_float(tensor.device)) for tensor in tensors]
    return torch.stack(list(tensors))


def _fold(rows: MetricRows) -> MetricStats:
    """On the device of the values or of the weights, if either is on one."""
    devices = [array.device for array in rows[1:] if isinstance(array, torch.Tensor)]
    if not devices:
        return stats_of_rows(*rows)
    return stats_of_rows(rows.keys, *(to_device(array, devices[0]) for array in rows[1:]))


def _by_device(parts: list[MetricStats]) -> list[MetricStats]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.array.device if isinstance(part.array, torch.Tensor) else None].append(part)
    return [combine(group) for group in groups.values()]
