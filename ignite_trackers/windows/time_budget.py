"""Where a window's time went, worked out from its timers."""

import functools
from collections.abc import Iterable

import numpy as np

from ignite_trackers.core.device import Array
from ignite_trackers.windows.parser import COUNTS
from ignite_trackers.windows.stats import COUNT, MAX, TOTAL, MetricKey
from ignite_trackers.windows.window import Window

CLOCK = MetricKey("clock", reduction="sum")


def iterations_by_rank(window: Window) -> Array:
    return np.asarray(window.stats_by_rank(COUNTS.section, "samples")[COUNT])


def clock_by_rank(window: Window, key: str) -> Array:
    return np.asarray(window.stats_by_rank(CLOCK.section, key)[TOTAL])


def timer_by_rank(window: Window, key: str) -> tuple[Array, Array]:
    """Each rank's seconds in a timer or a `timed` part, and its longest single time there.

    On a GPU they are the device's. The host's would blame whichever call happens to wait for the queue.
    """
    host = window.stats_by_rank("timing", key)
    device = window.stats_by_rank("timing", f"device_secs_per_{key.removeprefix('secs_per_')}")
    if not device[COUNT].any():
        return host[TOTAL], np.maximum(host[MAX], 0)
    on_device = device[COUNT] > 0
    device_total = device[TOTAL] / np.maximum(device[COUNT], 1) * host[COUNT]
    longest = np.where(on_device, device[MAX], host[MAX])
    return np.where(on_device, device_total, host[TOTAL]), np.maximum(longest, 0)


@functools.lru_cache(maxsize=2)  # Both the findings and the time monitor ask.
def budget_by_rank(window: Window) -> dict[str, Array]:
    """Each rank's `wall` seconds, and the five parts that add up to them."""
    wall = clock_by_rank(window, "wall")
    known = {
        "data": timer_by_rank(window, "secs_per_get_batch")[0],
        "step": np.maximum(timer_by_rank(window, "secs_per_iter")[0] - clock_by_rank(window, "evaluation_in_step"), 0),
        "evaluation": clock_by_rank(window, "evaluation"),
        "logging": clock_by_rank(window, "logging"),
    }
    # The host works while the GPU does, so that together they can exceed the wall clock.
    scale = np.minimum(1, wall / np.maximum(sum(known.values()), 1e-12))
    known = {part: seconds * scale for part, seconds in known.items()}
    return {"wall": wall, **known, "handlers": np.maximum(wall - sum(known.values()), 0)}


def mean_budget(window: Window, timed_parts: Iterable[str]) -> dict[str, float]:
    """The mean over the ranks that took part."""
    by_rank = {**budget_by_rank(window), **{f"step/{name}": timer_by_rank(window, name)[0] for name in timed_parts}}
    present = np.count_nonzero(by_rank["wall"])
    return {part: sum(seconds.tolist()) / present for part, seconds in by_rank.items()} if present else {}
