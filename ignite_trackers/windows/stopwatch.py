"""The one way time is measured: on the host's monotonic clock and, on a GPU, with events that nobody waits for."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ignite_trackers.core.device import training_gpu

# A host that runs further ahead of its GPU than this many laps forgets the oldest.
_MAX_UNFINISHED_LAPS = 1024

_spare_events: defaultdict[int, list[Any]] = defaultdict(list)  # By GPU.


def _mark(gpu: int) -> Any:
    """An event at this point of the GPU's queue. None while a CUDA graph is captured, whose events can't be timed."""
    if torch.cuda.is_current_stream_capturing():
        return None
    spares = _spare_events[gpu]
    event = spares.pop() if spares else torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


class Stopwatch:
    """Adds up the spans between `start` and `stop` until `lap` takes them."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._gpu = 0
        self._start_mark: Any = None
        self._seconds: float | None = None
        self._marks: list[tuple[Any, Any]] = []
        self._unfinished: deque[list[tuple[Any, Any]]] = deque(maxlen=_MAX_UNFINISHED_LAPS)

    @property
    def running(self) -> bool:
        return self._started is not None

    def seconds_so_far(self) -> float:
        """Of the span that is running, on the host."""
        return 0.0 if self._started is None else time.perf_counter() - self._started

    def start(self, _: object = None) -> None:
        if torch.cuda.is_initialized() and (gpu := training_gpu()) is not None:
            self._gpu = gpu
            self._start_mark = _mark(gpu)
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is None:
            return
        self._seconds = (self._seconds or 0.0) + time.perf_counter() - self._started
        self._started = None
        if self._start_mark is not None and (end := _mark(self._gpu)) is not None:
            self._marks.append((self._start_mark, end))

    def lap(self) -> tuple[float | None, float | None]:
        """Host seconds since the last lap, and device seconds per lap that the GPU has finished since then.

        Either is None if there is nothing new. Device time trails by as many laps as the host runs ahead.
        """
        seconds = self._seconds
        self._seconds = None
        if self._marks:
            self._unfinished.append(self._marks)
            self._marks = []
        if not self._unfinished or torch.cuda.is_current_stream_capturing():
            return seconds, None
        finished = []
        while self._unfinished and all(mark.query() for span in self._unfinished[0] for mark in span):
            spans = self._unfinished.popleft()
            finished.append(sum(start.elapsed_time(end) for start, end in spans) / 1000)
            _spare_events[self._gpu] += [mark for span in spans for mark in span]
        return seconds, sum(finished) / len(finished) if finished else None


class Spans:
    """A stopwatch for each name. Repeats add up until `take`."""

    def __init__(self) -> None:
        self._watches: dict[str, Stopwatch] = {}

    def __bool__(self) -> bool:
        return bool(self._watches)

    @property
    def names(self) -> list[str]:
        """In the order in which they first ran."""
        return list(self._watches)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        watch = self._watches.get(name) or self._watches.setdefault(name, Stopwatch())
        if watch.running:  # A recursive call, which the outer span covers.
            yield
            return
        watch.start()
        try:
            yield
        finally:
            watch.stop()

    def take(self) -> dict[str, float]:
        """Seconds under `{name}`, and a GPU's under `device_secs_per_{name}`, for what ran since the last call."""
        times = {}
        for name, watch in self._watches.items():
            seconds, device_seconds = watch.lap()
            if seconds is not None:
                times[name] = seconds
            if device_seconds is not None:
                times[f"device_secs_per_{name}"] = device_seconds
        return times
