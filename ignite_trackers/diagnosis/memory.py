"""Memory that keeps growing."""

from collections.abc import Iterator

import numpy as np

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import number
from ignite_trackers.windows.window import Window

_WATCHED = {"gpu_memory_gib": "GPU memory", "process_memory_gib": "The process's memory"}
_MOST_POINTS = 128
_FEWEST_POINTS = 4
_STRETCHES = 4
_LEAST_RISE_GIB = 50 / 1024
_LEAST_RISE_SHARE = 0.05


class MemoryGrowth:
    """Finds a rise in each of several consecutive stretches. A single jump, or a rise that levels off, is none."""

    def __init__(self) -> None:
        self._points: dict[str, list[tuple[int, float]]] = {key: [] for key in _WATCHED}
        self._windows = 0
        self._stride = 1
        self._found = False

    def see(self, window: Window) -> Iterator[Finding]:
        self._windows += 1
        if self._found or self._windows % self._stride or window.missing_ranks:
            return
        sizes = window.section("system")
        for key, points in self._points.items():
            if key in sizes:
                points.append((window.iteration, sizes[key]))
            # The first quarter is warming up. The last third finds a leak that starts late.
            for start in (len(points) // 4 + 1, 2 * len(points) // 3):
                if not self._found and _rises_steadily([size for _, size in points[start:]]):
                    self._found = True
                    yield _describe(window, key, points[start:])
        if any(len(points) >= _MOST_POINTS for points in self._points.values()):
            self._points = {key: points[1::2] for key, points in self._points.items()}
            self._stride = 2 * self._stride


def _rises_steadily(sizes: list[float]) -> bool:
    if len(sizes) < _FEWEST_POINTS or sizes[-1] - sizes[0] < max(_LEAST_RISE_GIB, _LEAST_RISE_SHARE * sizes[0]):
        return False
    # The lowest of each stretch, since temporary buffers only ever add to what is held.
    rises = np.diff([stretch.min() for stretch in np.array_split(np.array(sizes), _STRETCHES)])
    return bool(rises.min() > rises.mean() / 2 > 0 and rises.sum() >= _LEAST_RISE_GIB / 2)


def _describe(window: Window, key: str, points: list[tuple[int, float]]) -> Finding:
    (first, low) = points[0]
    (last, high) = points[-1]
    by_rank = window.by_rank("system", key)
    rank = max(by_rank, key=by_rank.__getitem__, default=window.ranks[0])
    on_rank = f" on rank {rank}" if len(window.ranks) > 1 else ""
    message = (
        f"{_WATCHED[key]}{on_rank} has grown steadily from {low:.2f} to {high:.2f} GiB since iteration "
        f"{first}, by {number((high - low) * 1024 * 1000 / max(last - first, 1))} MiB every 1,000 iterations. Unless a "
        "cache is filling, look for tensors that are kept in a list or summed without detach()."
    )
    return Finding("memory_growth", message, window.iteration, f"system/{key}", rank)
