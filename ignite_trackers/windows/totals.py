"""Running totals of samples and tokens, over all windows, ranks and resumes."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite_trackers.windows.result import WindowResult
from ignite_trackers.windows.stats import TOTAL, MetricKey, MetricStats

COUNTED = "counted"  # The section of the user's own counts. Checkpoints store the name.
# What a rank had counted in a window that it couldn't save. The mean stands in for ranks that loaded no state.
CARRIED = MetricKey("carried", reduction="each")
_UNITS = {("counts", "samples"): "weight", (COUNTED, "samples"): "samples", (COUNTED, "tokens"): "tokens"}

_Sums = dict[str, float] | None


class RunningTotals:
    """Adds up the counts of closed windows, each as soon as it can be read, and notes the sums in its `totals`."""

    def __init__(self, seen: Mapping[str, float] | None) -> None:
        """`seen` is None if training goes on from a point whose totals are unknown."""
        # It takes no lock, which a signal handler could wait for in vain. Only `add` replaces this one value.
        self._state: tuple[_Sums, tuple[WindowResult, ...]] = (None if seen is None else dict(seen), ())

    def add(self, result: WindowResult | None) -> None:
        """None stands for a window that this rank doesn't read, after which it no longer knows the totals."""
        seen, waiting = self._state
        self._state = _advance(seen, (*waiting, result), wait=False) if result else (None, ())

    def catch_up(self, wait: bool = False) -> _Sums:
        """The sums over the windows whose numbers are there, or with `wait`, over all.

        It doesn't wait for ranks that are out of step. In those windows they are taken to count as much as this one.
        """
        seen, late = _advance(*self._state, wait)
        if seen is None or not wait:
            return seen
        seen = dict(seen)
        for result in late:
            own = counts_in(source.own.read() for source in result.sources)
            estimate = {unit: count * len(result.ranks) for unit, count in own.items()}
            for unit, count in (_plus({}, result.read()) if result.has_arrived() else estimate).items():
                seen[unit] = seen.get(unit, 0) + count
        return seen


def _advance(seen: _Sums, waiting: tuple[WindowResult, ...], wait: bool) -> tuple[_Sums, tuple[WindowResult, ...]]:
    if seen is None:
        return None, ()
    for done, result in enumerate(waiting):
        if not (result.is_prompt() if wait else result.ready()):
            return seen, waiting[done:]
        if not result.totals:
            result.totals.update(_plus(seen, result.read()))
        seen = result.totals
    return dict(seen), ()


def _plus(seen: dict[str, float], result: WindowResult) -> dict[str, float]:
    sums = dict(seen)
    for (section, name), unit in _UNITS.items():
        if name in result.section(section):
            sums[unit] = sums.get(unit, 0) + result.section(section)[name]
    for unit, each in result.section(CARRIED.section).items():
        sums[unit] = sums.get(unit, 0) + round(each * len(result.ranks))
    return sums


def counts_in(stats: Iterable[MetricStats]) -> dict[str, float]:
    """What one rank's window adds to the totals."""
    counts: dict[Any, float] = {}
    for part in stats:
        for key, total in zip(part.keys, part.on_host().array[TOTAL].tolist(), strict=True):
            if unit := key.name if key.section == CARRIED.section else _UNITS.get((key.section, key.name)):
                counts[unit] = counts.get(unit, 0) + total
    return counts
