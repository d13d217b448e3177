"""Each iteration's own numbers, for detectors that can't wait for the window or make do with its mean."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ignite_trackers.core.device import HostCopies

_MOST_ROWS = 2**16
_SECONDS_BETWEEN_COPIES = 1.0
_MOST_ROWS_PER_COPY = 1024

Row = tuple[Any, Any, Any, int]  # The layout, numbers, weight and iteration, as the accumulator has them.


class _Copy(NamedTuple):
    rows: list[Row]
    numbers: HostCopies


class RowTap:
    """The training thread adds rows, and one other at a time takes them. A device's are copied once a second."""

    def __init__(self, on_nonfinite: Callable[[list[Row], Any], object]) -> None:
        self.on_host: deque[Row] = deque(maxlen=_MOST_ROWS)
        self.on_device: list[Row] = []
        self.nonfinite: list[Row] = []
        self._on_nonfinite = on_nonfinite
        self._copies: deque[_Copy] = deque(maxlen=_MOST_ROWS // _MOST_ROWS_PER_COPY)
        self._next_copy = 0.0

    def __bool__(self) -> bool:
        return bool(self.on_host or self._copies)

    def add(self, row: Row) -> None:
        _, numbers, weight, _ = row
        if type(numbers) is not list or type(weight) not in (int, float):
            self.on_device.append(row)
        elif math.isfinite(sum(numbers)):
            self.on_host.append(row)
        else:
            self.nonfinite.append(row)

    def end_iteration(self, batch: Any) -> None:
        """So that its rows travel together. Those with a NaN are shown beside their batch, while that is there."""
        if rows := self.nonfinite:
            self.nonfinite = []
            self._on_nonfinite(rows, batch)
            self.on_host.extend(rows)
        is_due = time.monotonic() >= self._next_copy or len(self.on_device) >= _MOST_ROWS_PER_COPY
        if is_due and self.on_device:
            self.copy()

    def copy(self) -> None:
        rows = self.on_device
        self.on_device = []
        self._next_copy = time.monotonic() + _SECONDS_BETWEEN_COPIES
        alike: dict[Any, list[Row]] = {}
        for row in rows:
            alike.setdefault((row[0], getattr(row[1], "dtype", None)), []).append(row)
        if alike:
            stacked = [torch.stack([row[1] for row in group]) for (_, dtype), group in alike.items() if dtype]
            weights = [row[2] for group in alike.values() for row in group if isinstance(row[2], torch.Tensor)]
            stacked += [torch.stack([weight.to(weights[0].device) for weight in weights])] if weights else []
            self._copies.append(_Copy([row for group in alike.values() for row in group], HostCopies(stacked)))

    def take(self, up_to: float = math.inf, waits: bool = False) -> Iterator[Row]:
        """The host's rows up to that iteration, and then a device's that have arrived, or with `waits` all."""
        while self.on_host and self.on_host[0][3] <= up_to:
            yield self.on_host.popleft()
        while self._copies and (waits or self._copies[0].numbers.ready()):
            yield from sorted(_on_the_host(*self._copies.popleft()), key=lambda row: row[3])


def _on_the_host(rows: list[Row], copies: HostCopies) -> Iterator[Row]:
    """The copies hold the rows' numbers that were on a device, and then the weights that were."""
    copied = [each for array in copies.read() for each in array.tolist()]
    numbers = iter(copied)
    weights = iter(copied[sum(type(row[1]) is not list for row in rows) :])
    for layout, own, weight, iteration in rows:
        weight = next(weights) if isinstance(weight, torch.Tensor) else weight
        yield layout, own if type(own) is list else next(numbers), weight, iteration
