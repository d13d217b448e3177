"""A meter for loops without an engine, and how such meters are combined over the ranks."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import Array, HostCopy, gather
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.ranks import resolve_group
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.windows.accumulator import Layout, MetricAccumulator
from ignite_trackers.windows.stats import COUNT, TOTAL, WEIGHT, MetricKey, MetricStats, Piece
from ignite_trackers.windows.window import Window

SECTION = "smoothed"
_KEY = MetricKey(SECTION, reduction="mean")
_LAYOUT = Layout((_KEY,))
_SUMS = [TOTAL, WEIGHT]
_INTEGER_FIELD = re.compile(r"({\w+:[^{}]*)d}")


class SmoothedValue:
    """A series of numbers: `median`, `avg`, `max` and `value` of the latest ones, and `global_avg` of all.

    Values on a GPU are read only when a statistic is asked for. An empty meter gives NaN.

    Example:
        >>> loss = SmoothedValue(window_size=2, fmt="{avg:.1f} ({global_avg:.1f})")
        >>> for value in (1, 2, 6):
        ...     loss.update(value)
        >>> str(loss)
        '4.0 (3.0)'
    """

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        if window_size < 1:
            raise ValueError(f"window_size must be at least 1, not {window_size}")
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt
        self._latest: deque[float | HostCopy] = deque(maxlen=window_size)
        self._window = MetricAccumulator()
        self._sent: list[MetricStats] = []  # What `MetricLogger.log_to` has taken out of the window.
        self._other_ranks = np.zeros(len(_SUMS))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_latest": self.deque, "_tallies": [part.on_host() for part in self._stats()]}
        return type(self), (self._latest.maxlen, self.fmt), {**state, "_other_ranks": self._other_ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._window.include(state.pop("_tallies"))
        vars(self).update(state)

    def update(self, value: Any, n: Any = 1, *, num: Any = None) -> None:
        """Add a value that is the mean of `n` samples. `num` is DINOv2's word for `n`."""
        n = n if num is None else num
        scalar = as_scalar(value)
        weight = as_scalar(n)
        if scalar is None or weight is None:
            raise TypeError(f"a meter takes single numbers, not a {type(value if scalar is None else n).__name__}")
        if isinstance(weight, torch.Tensor):
            weight = _copy_as_row(weight)[0]
        elif not weight:  # The mean of no samples is often NaN, and says nothing.
            return
        if isinstance(scalar, torch.Tensor):
            self._window.add(_LAYOUT.part((0,), scalar.device), _copy_as_row(scalar), weight, 0)
            self._latest.append(HostCopy(scalar))
        else:
            self._window.add(_LAYOUT, [scalar], weight, 0)
            self._latest.append(scalar)

    def synchronize_between_processes(self, *, timeout: float = 60.0) -> None:
        """Make `total`, `count` and `global_avg` cover all ranks. Call it on every rank, as often as you like."""
        synchronize(defaultdict(SmoothedValue, {"": self}), timeout)

    def _stats(self) -> list[MetricStats]:
        return [*self._sent, *self._window.stats()]

    def _take_unsent(self) -> list[MetricStats]:
        unsent = self._window.take()
        sent = MetricAccumulator()
        sent.include([*self._sent, *unsent])
        self._sent = sent.stats()
        return unsent

    def _own_sums(self) -> Array:
        return sum((part.on_host().array[_SUMS, 0] for part in self._stats()), np.zeros(len(_SUMS)))

    @property
    def deque(self) -> "deque[float]":
        """This process's latest values, the oldest first."""
        numbers = (item if isinstance(item, float) else float(item.read()) for item in self._latest)
        return deque(numbers, self._latest.maxlen)

    @property
    def total(self) -> float:
        """The sum of all values, each times its `n`."""
        return float((self._own_sums() + self._other_ranks)[0])

    @property
    def count(self) -> float:
        """The sum of all `n`."""
        count = float((self._own_sums() + self._other_ranks)[1])
        return int(count) if count.is_integer() else count

    @property
    def global_avg(self) -> float:
        """`total` over `count`."""
        count = self.count
        return self.total / count if count else math.nan

    @property
    def median(self) -> float:
        """The lower of the two middle values, as `torch.median` has it."""
        return float(torch.tensor(self.deque or [math.nan], dtype=torch.float64).median())

    @property
    def avg(self) -> float:
        """The unweighted mean of the latest values."""
        latest = self.deque
        return sum(latest) / len(latest) if latest else math.nan

    @property
    def max(self) -> float:
        """The highest of the latest values."""
        return float(np.max(self.deque or math.nan))

    @property
    def value(self) -> float:
        """The last value."""
        return self.deque[-1] if self._latest else math.nan

    def __str__(self) -> str:
        # All values are floats here, also those that were given as integers.
        fmt = _INTEGER_FIELD.sub(r"\1.0f}", self.fmt)
        return fmt.format(median=self.median, avg=self.avg, global_avg=self.global_avg, max=self.max, value=self.value)


def _copy_as_row(scalar: torch.Tensor) -> torch.Tensor:
    return gather({0: scalar})[0][1]


_exchanges: list[Exchange] = []


def combine(stats: Mapping[str, list[MetricStats]], timeout: float) -> Window | None:
    """One window for all of the named meters."""
    window = MetricAccumulator()
    window.include(MetricStats((_KEY._replace(name=name),), part.array) for name in stats for part in stats[name])
    pieces: list[Piece] = [*window.stats()]
    group = resolve_group(None)
    if group is None:
        return Window(pieces, 0, [0], 0) if pieces else None
    if not _exchanges or _exchanges[0].group() is not group:
        _exchanges[:] = [Exchange("synchronize", group, timeout, ErrorReporter())]
    exchange = _exchanges[0]
    exchange.timeout = timeout
    exchange.begin_run()
    shared = exchange.next_window(pieces, 0, is_last=True, is_wanted=True)
    exchange.send(shared)
    shared.read()
    exchange.channel.flush()
    return shared


def synchronize(meters: Mapping[str, Any], timeout: float) -> None:
    """`meters` is a defaultdict, which gains those that only other ranks have."""
    own = {name: meter._stats() for name, meter in meters.items() if isinstance(meter, SmoothedValue)}
    if resolve_group(None) is not None and (result := combine(own, timeout)):
        others = np.delete(result.read().rank_stats[_SUMS], result.ranks.index(result.own_rank), axis=1).sum(1)
        for key, sums, count in zip(result.keys, others.T, result.stats[COUNT], strict=True):
            if count:
                meters[key.name]._other_ranks = sums
