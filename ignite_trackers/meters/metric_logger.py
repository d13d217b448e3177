"""Named meters and progress lines, with the interface that the DETR family of training scripts made common."""

import functools
import itertools
import json
import logging
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.device import is_masked, peak_gpu_bytes
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.formatting import clock_time, encodable, printable
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.meters.smoothed_value import SECTION, SmoothedValue, combine, synchronize

T = TypeVar("T")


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
        if weight is not None and as_scalar(weight) is None:
            raise TypeError(f"update takes a weight first, not a {type(weight).__name__}. Pass a dict as **values")
        # A meter of the user's own class may take no weight.
        weights = () if weight is None else (weight,)
        for name, value in values.items():
            if (scalar := as_scalar(value)) is not None:
                self.meters[name].update(scalar, *weights)
            elif value is not None and not is_masked(value):
                self._errors.report_value(
                    name, f"a meter takes single numbers, not a {type(value).__name__}. Pass its mean"
                )

    def add_meter(self, name: str, meter: SmoothedValue | None = None, **options: Any) -> None:
        """Give a name a meter of its own, or a new `SmoothedValue` with those `options`."""
        if meter is not None and options:
            raise TypeError("add_meter takes a meter, or the options for a new one, but not both")
        self.meters[name] = SmoothedValue(**options) if meter is None else meter

    def synchronize_between_processes(self, *, timeout: float = 60.0) -> None:
        """Synchronize all meters, matched by name, all at once."""
        synchronize(self.meters, timeout)

    def log_to(self, logger: Any, step: int, prefix: str = "", *, timeout: float = 60.0) -> None:
        """Log each meter's weighted mean since the last call, over all ranks. Call it on every rank."""
        step = as_step(step)
        meters = {name: meter for name, meter in self.meters.items() if isinstance(meter, SmoothedValue)}
        result = combine({name: meter._take_unsent() for name, meter in meters.items()}, timeout)
        if result is not None:
            logger.log({prefix + name: mean for name, mean in result.read().section(SECTION).items()}, step)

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
        print_freq: int | None = 5,
        iter_len: int | str | None = None,
        header: Any = None,
        start_iteration: int | None = None,
        *,
        n_iterations: int | None = None,
        logger: logging.Logger | None = None,
    ) -> Iterator[T]:
        """Go through `iterable`, with a line on rank 0 for every `print_freq` items and the last, and a total.

        Args:
            print_freq: None prints only the total.
            iter_len, header: the length, if the iterable has none, and what each line begins with. They may come in
                either order, so `log_every(loader, 10, "Epoch 1")` works.
            start_iteration, n_iterations: as in DINOv2, the count begins at the first and the loop ends at the second.
                After the header, or beside `start_iteration`, a length counts as `n_iterations`.
            logger: one of `logging`, which gets the lines in place of standard output.
        """
        if print_freq is not None and print_freq < 1:
            raise ValueError(f"print_freq must be at least 1, not {print_freq}")
        if isinstance(iter_len, str):  # The order of the DETR family.
            n_iterations = n_iterations if header is None else header
            header = iter_len
            iter_len = None
        length = None if iter_len is None else as_step(iter_len, "iter_len")
        first = 0 if start_iteration is None else as_step(start_iteration, "start_iteration")
        if n_iterations is not None:
            length = as_step(n_iterations, "n_iterations")
        if length is None:
            length = _length(iterable)
        elif n_iterations is not None or start_iteration is not None:
            iterable = itertools.islice(iterable, max(length - first, 0))
        return self._iterate(iterable, print_freq, first, length, functools.partial(self._print, logger, header or ""))

    def _iterate(
        self, iterable: Iterable[T], print_freq: int | None, first: int, length: int | None, show: Callable[..., None]
    ) -> Iterator[T]:
        step = SmoothedValue(fmt="{avg:.4f}")
        data = SmoothedValue(fmt="{avg:.4f}")
        began = last = time.perf_counter()
        for index, item in enumerate(iterable, first):
            data.update(time.perf_counter() - last)
            yield item
            step.update(time.perf_counter() - last)
            if print_freq and (index % print_freq == 0 or index + 1 == length):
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


def _length(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # A DataLoader over an iterable dataset has a __len__ that raises.
        return None
