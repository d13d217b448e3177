"""Named parts of a step, timed with `with`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ignite_trackers.metrics.stopwatch import Stopwatch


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
