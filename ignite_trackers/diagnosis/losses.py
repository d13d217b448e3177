"""NaN and spikes."""

import functools
import math
import operator
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ignite_trackers.core.formatting import number
from ignite_trackers.diagnosis.finding import Finding, on_rank
from ignite_trackers.metrics import stats as fields
from ignite_trackers.metrics.result import WindowResult

_RECENT_ITERATIONS = 200
_FEWEST_BEFORE = 8
_ENOUGH_BEFORE = 50
_MOST_SPIKES = 5
_ONE_INCIDENT = 100


class Nonfinite:
    """The first NaN. If that was in a metric or an evaluation, where it can be harmless, also the first in a loss."""

    def __init__(self) -> None:
        self._first_at: int | None = None
        self._in_loss = False

    def see(self, result: WindowResult) -> Iterator[Finding]:
        for key, iteration, rank in result.nonfinite():
            is_loss = key in result.section("loss")
            if self._first_at is None or (is_loss and not self._in_loss and iteration != self._first_at):
                yield self._finding(key, iteration, rank, f"at iteration {iteration}{on_rank(result, rank)}")
            self._in_loss |= is_loss

    def see_evaluation(self, result: WindowResult, tag: str, iteration: int) -> Iterator[Finding]:
        if self._first_at is None and (occurrences := result.nonfinite()):
            key, batch, rank = occurrences[0]
            where = f"in batch {batch} of {tag!r}{on_rank(result, rank)}, after iteration {iteration}"
            yield self._finding(key, iteration, rank, where)

    def _finding(self, key: str, iteration: int, rank: int, where: str) -> Finding:
        self._first_at = iteration
        message = (
            f"{key!r} first became NaN or infinite {where}. Look at that batch, and at divisions and logarithms in the "
            "loss; then try a lower learning rate or clipping."
        )
        return Finding("nonfinite", message, iteration, key, rank)


class _Stretch(NamedTuple):
    iterations: int
    low: float
    high: float
    mean: float

    def __or__(self, other: "_Stretch") -> "_Stretch":
        iterations = self.iterations + other.iterations
        mean = (self.mean * self.iterations + other.mean * other.iterations) / iterations
        return _Stretch(iterations, min(self.low, other.low), max(self.high, other.high), mean)


class _History:
    """One loss: its first iterations, and its latest in a few stretches, however short the windows are."""

    def __init__(self) -> None:
        self.first: _Stretch | None = None
        self.recent: deque[_Stretch] = deque()

    def add(self, stretch: _Stretch) -> None:
        if self.first is None or self.first.iterations < _ENOUGH_BEFORE:
            self.first = stretch | self.first if self.first else stretch
        if self.recent and self.recent[-1].iterations < _RECENT_ITERATIONS // 4:
            stretch |= self.recent.pop()
        self.recent.append(stretch)
        while sum(part.iterations for part in self.recent) - self.recent[0].iterations >= _RECENT_ITERATIONS:
            self.recent.popleft()

    def outgrown(self, before: list[_Stretch], value: float) -> _Stretch | None:
        """The recent range that `value` lies far above, if it does."""
        if not before or value <= min(stretch.high for stretch in before):
            return None
        # A spike that climbs for a few iterations is part of the latest stretches, so those before them count too.
        for end, fewest, caution in ((None, _FEWEST_BEFORE, 1), (-1, _ENOUGH_BEFORE, 3), (-2, _ENOUGH_BEFORE, 3)):
            if before[:end]:
                recent = functools.reduce(operator.or_, before[:end])
                if recent.iterations >= fewest and value > self._limit(recent, caution):
                    return recent
        return None

    def _limit(self, recent: _Stretch, caution: int) -> float:
        """The most that a healthy value could be after `recent`."""
        spread = recent.high - recent.low
        # A loss whose highs lie far above its mean has a heavy tail, and will top them by a lot now and then.
        tail = (recent.high - min(recent.low, 0)) / (recent.mean - min(recent.low, 0) or math.inf)
        margin = max(2 * spread, abs(recent.high)) * max(1, tail**0.5) * max(1, _ENOUGH_BEFORE / recent.iterations)
        # A loss that has all but vanished jumps by large factors that mean nothing.
        matters = abs(self.first.mean) / 4 if self.first else 0
        return recent.high + caution * max(margin, matters) if margin else math.inf


class Spikes:
    """Finds a window's highest value if it lies far above all that came shortly before it."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], _History] = {}
        self._found: set[int] = set()

    def see(self, result: WindowResult) -> Iterator[Finding]:
        if len(self._found) >= _MOST_SPIKES:
            return
        for key, stats in zip(result.keys, result.stats.T.tolist(), strict=True):
            watched = key.section == "loss" and key.reduction == "mean" and not key.is_share
            if watched and stats[fields.WEIGHT] and math.isfinite(stats[fields.TOTAL]):
                history = self._histories.setdefault((key.view, key.name), _History())
                yield from self._check(result, key.name, stats, history)

    def _check(self, result: WindowResult, key: str, stats: list[float], history: _History) -> Iterator[Finding]:
        by_rank = result.stats_by_rank("loss", key)
        low = stats[fields.MIN]
        high = stats[fields.MAX]
        at = int(stats[fields.MAX_AT])
        count = stats[fields.COUNT]
        whole = _Stretch(int(by_rank[fields.COUNT].max()), low, high, stats[fields.TOTAL] / stats[fields.WEIGHT])
        before = list(history.recent)
        if (earlier := whole.iterations - 1 - int(stats[fields.LAST_AT] - at)) > 0 and stats[fields.PRIOR] > -math.inf:
            others = (whole.mean * count - high) / (count - 1)
            before.append(_Stretch(earlier, low, stats[fields.PRIOR], min(max(others, low), stats[fields.PRIOR])))
        recent = history.outgrown(before, high)
        if recent:
            history.recent.clear()  # What follows is judged by the spike's height, so that one incident is one finding.
        if recent and all(abs(at - found) > _ONE_INCIDENT for found in self._found):
            self._found.add(at)
            rank = result.ranks[by_rank[fields.MAX].argmax()]
            message = (
                f"{key!r} jumped to {number(high)} at iteration {at}{on_rank(result, rank)}; in "
                f"{recent.iterations} iterations before, it was at most {number(recent.high)}. Look at that batch. "
                "If it happens again, try clipping the gradients or a lower learning rate."
            )
            yield Finding("spike", message, at, key, rank)
        history.add(whole)
