"""Meters for loops without an engine, with the interface that the DETR family of training scripts made common."""

import functools
import itertools
import json
import logging
import math
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.device import Array, HostCopy, gather, is_masked
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.formatting import clock_time, encodable, printable
from ignite_trackers.core.gpu import peak_gpu_bytes
from ignite_trackers.core.ranks import global_rank, resolve_group
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.metrics.accumulator import Layout, MetricAccumulator
from ignite_trackers.metrics.parts import RankPart
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.metrics.stats import COUNT, TOTAL, WEIGHT, MetricKey, MetricStats

T = TypeVar("T")

_KEY = MetricKey("smoothed", reduction="mean")
_LAYOUT = Layout((_KEY,))
_SUMS = [TOTAL, WEIGHT]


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

    def update(self, value: Any, n: Any = 1) -> None:
        """Add a value that is the mean of `n` samples."""
        scalar = as_scalar(value)
        weight = as_scalar(n)
        if scalar is None or weight is None:
            raise TypeError(f"a meter takes single numbers, not a {type(value if scalar is None else n).__name__}")
        if isinstance(weight, torch.Tensor):
            weight = _copy_as_row(weight)[0]
        if isinstance(scalar, torch.Tensor):
            self._window.add(_LAYOUT.part((0,), scalar.device), _copy_as_row(scalar), weight, 0)
            self._latest.append(HostCopy(scalar))
        else:
            self._window.add(_LAYOUT, [scalar], weight, 0)
            self._latest.append(scalar)

    def synchronize_between_processes(self, *, timeout: float = 60.0) -> None:
        """Make `total`, `count` and `global_avg` cover all ranks. Call it on every rank, as often as you like."""
        _synchronize(defaultdict(SmoothedValue, {"": self}), timeout)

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
        return self.fmt.format(
            median=self.median, avg=self.avg, global_avg=self.global_avg, max=self.max, value=self.value
        )


def _copy_as_row(scalar: torch.Tensor) -> torch.Tensor:
    return gather({0: scalar})[0][1]


_exchanges: list[Exchange] = []


def _combine(stats: Mapping[str, list[MetricStats]], timeout: float) -> WindowResult | None:
    """One collective for all of the named meters."""
    window = MetricAccumulator()
    window.include(MetricStats((_KEY._replace(name=name),), part.array) for name in stats for part in stats[name])
    part = RankPart(window.stats())
    group = resolve_group(None)
    if group is None:
        return WindowResult.of_one_rank(part, [0], 0, 0)
    if not _exchanges or _exchanges[0].group() is not group:
        _exchanges[:] = [Exchange("synchronize", group, timeout, ErrorReporter())]
    exchange = _exchanges[0]
    exchange.timeout = timeout
    exchange.begin_run()
    result = exchange.close(part, 0, is_last=True, is_wanted=True, waits=True).read()
    exchange.rest()
    return result


def _synchronize(meters: Mapping[str, Any], timeout: float) -> None:
    """`meters` is a defaultdict, which gains those that only other ranks have."""
    own = {name: meter._stats() for name, meter in meters.items() if isinstance(meter, SmoothedValue)}
    if resolve_group(None) is not None and (result := _combine(own, timeout)):
        others = np.delete(result.read().rank_stats[_SUMS], result.ranks.index(result.own_rank), axis=1).sum(1)
        for key, sums, count in zip(result.keys, others.T, result.stats[COUNT], strict=True):
            if count:
                meters[key.name]._other_ranks = sums


class MetricLogger:
    """Named `SmoothedValue` meters, and progress lines for a plain loop.

    Args:
        delimiter: goes between the parts of a line.
        output_file: gains a line of JSON for each printed one, with the iteration, the times and each meter's median.

    Example:
        >>> metrics = MetricLogger(delimiter="  ")
        >>> for batch in metrics.log_every([1.0, 3.0], print_freq=10, header="Epoch 1"):
        ...     metrics.update(loss=batch)
        Epoch 1  [0/2]  eta: 0:00:00  loss: 1.0000 (1.0000)  time: ...
        >>> metrics.synchronize_between_processes()
        >>> metrics.loss.global_avg
        2.0
    """

    output_file: str | os.PathLike[str] | None = None  # For pickles of release 0.1.0.

    def __init__(self, delimiter: str = "\t", output_file: str | os.PathLike[str] | None = None) -> None:
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.delimiter = delimiter
        self.output_file = output_file
        self._errors = ErrorReporter()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _errors=ErrorReporter())
        vars(self).pop("_problems", None)  # From release 0.1.0.

    def update(self, weight: Any = None, /, **values: Any) -> None:
        """Add a value to each named meter, which is made if it is new. None is skipped.

        The `weight`, such as the batch's size, comes first and has no keyword, so that any name can be a meter's.
        """
        for name, value in values.items():
            if (scalar := as_scalar(value)) is not None:
                self.meters[name].update(scalar, *[] if weight is None else [weight])
            elif value is not None and not is_masked(value):
                self._errors.report_value(
                    name, f"a meter takes single numbers, not a {type(value).__name__}. Pass its mean"
                )

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Give a name a meter with a window or a format of its own."""
        self.meters[name] = meter

    def synchronize_between_processes(self, *, timeout: float = 60.0) -> None:
        """Synchronize all meters, matched by name, in one collective."""
        _synchronize(self.meters, timeout)

    def log_to(self, logger: Any, step: int, prefix: str = "", *, timeout: float = 60.0) -> None:
        """Log each meter's weighted mean since the last call, over all ranks. Call it on every rank."""
        step = as_step(step)
        meters = {name: meter for name, meter in self.meters.items() if isinstance(meter, SmoothedValue)}
        result = _combine({name: meter._take_unsent() for name, meter in meters.items()}, timeout)
        if result is not None:
            logger.log({prefix + name: mean for name, mean in result.read().section(_KEY.section).items()}, step)

    def __getattr__(self, name: str) -> SmoothedValue:
        meters: dict[str, SmoothedValue] = vars(self).get("meters", {})
        if name not in meters:
            raise AttributeError(f"{type(self).__name__} has no attribute or meter {name!r}")
        return meters[name]

    def __str__(self) -> str:
        return self.delimiter.join(f"{printable(name)}: {meter}" for name, meter in self.meters.items())

    def global_avg(self) -> str:
        """Each meter's `global_avg`, in one line."""
        return self.delimiter.join(f"{printable(name)}: {meter.global_avg:.4f}" for name, meter in self.meters.items())

    def log_every(
        self,
        iterable: Iterable[T],
        print_freq: int,
        iter_len: int | str | None = None,
        header: str | int | None = None,
        start_iteration: int | None = None,
        *,
        n_iterations: int | None = None,
        logger: logging.Logger | None = None,
    ) -> Iterator[T]:
        """Go through `iterable`, with a line on rank 0 for every `print_freq` items and the last, and a total.

        Args:
            iter_len, header: the length, if the iterable has none, and what each line begins with. They may come in
                either order, so `log_every(loader, 10, "Epoch 1")` works.
            start_iteration, n_iterations: as in DINOv2, the count begins at the first and the loop ends at the second.
                Beside `start_iteration`, a length counts as `n_iterations`.
            logger: one of `logging`, which gets the lines in place of standard output.
        """
        if print_freq < 1:
            raise ValueError(f"print_freq must be at least 1, not {print_freq}")
        title, length = _header_and_length(iter_len, header)
        first = 0 if start_iteration is None else as_step(start_iteration, "start_iteration")
        if n_iterations is not None:
            length = as_step(n_iterations, "n_iterations")
        if length is None:
            length = _length(iterable)
        elif n_iterations is not None or start_iteration is not None:
            iterable = itertools.islice(iterable, max(length - first, 0))
        return self._iterate(iterable, print_freq, first, length, functools.partial(self._print, logger, title))

    def _iterate(
        self, iterable: Iterable[T], print_freq: int, first: int, length: int | None, show: Callable[..., None]
    ) -> Iterator[T]:
        step = SmoothedValue(fmt="{avg:.4f}")
        data = SmoothedValue(fmt="{avg:.4f}")
        began = last = time.perf_counter()
        for index, item in enumerate(iterable, first):
            data.update(time.perf_counter() - last)
            yield item
            step.update(time.perf_counter() - last)
            if index % print_freq == 0 or index + 1 == length:
                left = step.global_avg * max(length - index - 1, 0) if length else math.inf
                position = f"[{index:{len(str(length))}}/{length}]" if length else f"[{index}]"
                memory = peak_gpu_bytes()
                peak = f"max mem: {memory / 2**20:.0f} MiB" if memory else ""
                show(position, f"eta: {clock_time(left)}", self, f"time: {step}", f"data: {data}", peak)
                if self.output_file is not None and global_rank() == 0:
                    self._errors.attempt("Writing output_file", self._store_line, self.output_file, index, step, data)
            last = time.perf_counter()
        total = time.perf_counter() - began
        show(f"Total time: {clock_time(total)} ({total / max(step.count, 1):.4f} s / it)")

    def _print(self, logger: logging.Logger | None, *parts: object) -> None:
        if global_rank() != 0:
            return
        line = self.delimiter.join(filter(None, map(str, parts)))
        if logger is None:
            print(encodable(line, sys.stdout), flush=True)
        else:
            logger.info(line)

    def _store_line(self, path: Any, index: int, step: SmoothedValue, data: SmoothedValue) -> None:
        medians = {name: meter.median for name, meter in self.meters.items()}
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps({"iteration": index, "iter_time": step.avg, "data_time": data.avg, **medians}), file=file)


def _header_and_length(*given: object) -> tuple[str, int | None]:
    headers = [each for each in given if isinstance(each, str)]
    lengths = [as_step(each, "iter_len") for each in given if not isinstance(each, str) and each is not None]
    if len(headers) > 1 or len(lengths) > 1:
        raise TypeError(f"log_every takes one header and one length, not {given[0]!r} and {given[1]!r}")
    return "".join(headers), next(iter(lengths), None)


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # A DataLoader over an iterable dataset has a __len__ that raises.
        return None
