"""Each iteration's own numbers, for detectors that can't wait for the window or make do with its mean."""

import math
import time
from collections import deque
from collections.abc import Iterator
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

    def __init__(self) -> None:
        self.on_host: deque[Row] = deque(maxlen=_MOST_ROWS)
        self.on_device: list[Row] = []
        self._copies: deque[_Copy] = deque(maxlen=_MOST_ROWS // _MOST_ROWS_PER_COPY)
        self._next_copy = 0.0

    def __bool__(self) -> bool:
        return bool(self.on_host or self._copies)

    def copy_if_due(self) -> None:
        """Called between iterations, so that the rows of one travel together."""
        if time.monotonic() >= self._next_copy or len(self.on_device) >= _MOST_ROWS_PER_COPY:
            self.copy()

    def copy(self) -> None:
        rows = self.on_device
        self.on_device = []
        self._next_copy = time.monotonic() + _SECONDS_BETWEEN_COPIES
        alike: dict[Any, list[Row]] = {}
        for row in rows:
            alike.setdefault((row[0], row[1].dtype), []).append(row)
        if alike:
            stacked = [torch.stack([row[1] for row in group]) for group in alike.values()]
            self._copies.append(_Copy([row for group in alike.values() for row in group], HostCopies(stacked)))

    def take(self, up_to: float = math.inf, waits: bool = False) -> Iterator[Row]:
        """The host's rows up to that iteration, and then a device's that have arrived, or with `waits` all."""
        while self.on_host and self.on_host[0][3] <= up_to:
            yield self.on_host.popleft()
        while self._copies and (waits or self._copies[0].numbers.ready()):
            rows, copies = self._copies.popleft()
            numbers = [each for array in copies.read() for each in array.tolist()]
            copied = [(row[0], each, row[2], row[3]) for row, each in zip(rows, numbers, strict=True)]
            yield from sorted(copied, key=lambda row: row[3])
