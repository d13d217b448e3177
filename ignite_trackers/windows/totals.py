"""Running totals of samples and tokens, over all windows, ranks and resumes."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite_trackers.windows.stats import TOTAL, MetricKey, MetricStats
from ignite_trackers.windows.window import Window

COUNTED = "counted"  # The section of the user's own counts. Checkpoints store the name.
# What the saving rank had counted in the window that was open at a checkpoint. It stands in for each rank that has not
# got its own numbers back. One that has them back gives it as RESTORED.
CARRIED = MetricKey("carried", reduction="each")
RESTORED = MetricKey("restored", reduction="each")
_UNITS = {("counts", "samples"): "weight", (COUNTED, "samples"): "samples", (COUNTED, "tokens"): "tokens"}


class RunningTotals:
    """Adds up the counts of closed windows, and notes the sums in each. A signal may call it: it takes no lock."""

    def __init__(self, seen: Mapping[str, float] | None) -> None:
        """`seen` is None if training goes on from a point whose totals are unknown."""
        self._waiting: dict[Window, None] = {}
        self._seen = None if seen is None else dict(seen)

    def expect(self, window: Window) -> None:
        if window.totals is None and self._seen is not None:
            self._waiting[window] = None

    def add(self, window: Window) -> None:
        """For the pipeline, once it has tried to read the window."""
        if self._seen is not None and window.is_read:
            window.totals = _plus(self._seen, _counts_of(window))
            self._seen = window.totals
        self._waiting.pop(window, None)

    def so_far(self) -> dict[str, float] | None:
        """Over all closed windows. In those that are late, each rank is taken to count as much as this one."""
        waiting = list(self._waiting)
        seen = self._seen
        if seen is None:
            return None
        for window in waiting:
            if window.totals is not None:  # The pipeline has added it since the list was made.
                seen = window.totals
            elif window.turns_out_late():
                own = counts_in([window.own_stats()])
                seen = _plus(seen, {unit: count * len(window.ranks) for unit, count in own.items()})
            else:
                seen = _plus(seen, _counts_of(window.read()))
        return dict(seen)


def _plus(seen: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    return {unit: seen.get(unit, 0) + counts.get(unit, 0) for unit in {**seen, **counts}}


def _counts_of(window: Window) -> dict[str, float]:
    counted = {
        unit: window.section(section)[name]
        for (section, name), unit in _UNITS.items()
        if name in window.section(section)
    }
    each = {**window.section(RESTORED.section), **window.section(CARRIED.section)}
    return _plus(counted, {unit: round(count * ranks_without_their_numbers(window)) for unit, count in each.items()})


def ranks_without_their_numbers(window: Window) -> int:
    """How many ranks have only their iterations since a resume in this window."""
    if restored := window.section(RESTORED.section):
        return len(window.ranks) - len(window.by_rank(RESTORED.section, next(iter(restored))))
    return len(window.ranks) if window.section(CARRIED.section) else 0


def counts_in(stats: Iterable[MetricStats]) -> dict[str, float]:
    """What one rank's window adds to the totals."""
    counts: dict[Any, float] = {}
    for part in stats:
        for key, total in zip(part.keys, part.on_host().array[TOTAL].tolist(), strict=True):
            if unit := key.name if key.section == CARRIED.section else _UNITS.get((key.section, key.name)):
                counts[unit] = counts.get(unit, 0) + total
    return counts
