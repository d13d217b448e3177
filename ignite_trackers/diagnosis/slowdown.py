"""Iterations that have come to take longer than they did."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import short_time
from ignite_trackers.windows.parser import COUNTS
from ignite_trackers.windows.time_budget import iterations_by_rank, mean_budget
from ignite_trackers.windows.window import Window

_SHORTEST_STRETCH = 10
_FEWEST_BEFORE = 3
_FEWEST_SLOW = 3
_MOST_KEPT = 200
_LEAST_LOST_EACH = 0.002
# How much slower, and for how many lost seconds. A small factor has to last, since a shared machine has its moods.
_LIMITS = ((2.0, 1.0), (1.3, 60.0))


class _Stretch(NamedTuple):
    """Sums over some consecutive windows."""

    iterations: int = 0
    samples: float = 0
    data: float = 0
    step: float = 0

    @property
    def seconds_each(self) -> float:
        return (self.data + self.step) / self.iterations


class Slowdown:
    """It counts the step and the wait for data. Evaluation and checkpoints come in bursts, and are left out."""

    def __init__(self) -> None:
        self._open = _Stretch()
        self._usual: list[_Stretch] = []
        self._slow: list[_Stretch] = []
        self._slow_from = 0
        self._found = False

    def see(self, window: Window) -> Iterator[Finding]:
        budget = {} if self._found or window.missing_ranks else mean_budget(window, ())
        if not budget:
            return
        samples = window.section(COUNTS.section).get("samples", 0)
        added = (int(iterations_by_rank(window).max()), samples, budget["data"], budget["step"])
        self._open = _Stretch(*(before + more for before, more in zip(self._open, added, strict=True)))  # type: ignore[arg-type]
        if self._open.iterations >= _SHORTEST_STRETCH:
            stretch = self._open
            self._open = _Stretch()
            if finding := self._judge(stretch, window.iteration):
                self._found = True
                yield finding

    def _judge(self, stretch: _Stretch, iteration: int) -> Finding | None:
        usual = self._usual
        pace = median(each.seconds_each for each in usual) if len(usual) >= _FEWEST_BEFORE else 0
        growth = stretch.samples / stretch.iterations / (usual[-1].samples / usual[-1].iterations or 1) if pace else 1
        expected = pace * max(growth, 1)  # Larger batches may take longer.
        if not pace or stretch.seconds_each < max(_LIMITS[-1][0] * expected, expected + _LEAST_LOST_EACH):
            self._usual = [*(usual if len(usual) < _MOST_KEPT else usual[::2]), stretch]
            self._slow = []
            return None
        self._slow_from = self._slow_from if self._slow else iteration - stretch.iterations + 1
        self._slow = [*self._slow[-_MOST_KEPT:], stretch]
        now = min(each.seconds_each for each in self._slow[-_FEWEST_SLOW:])
        lost = sum((each.seconds_each - expected) * each.iterations for each in self._slow)
        if len(self._slow) < _FEWEST_SLOW or not any(
            now >= factor * expected and lost >= least for factor, least in _LIMITS
        ):
            return None
        more_for_data = stretch.data / stretch.iterations - median(each.data / each.iterations for each in usual)
        cause = (
            "The time goes to waiting for data: check the disk or network, and the loader's workers."
            if more_for_data > (stretch.seconds_each - pace) / 2
            else "The time goes to the step: look for a list or a graph that grows, repeated compiling, a throttled "
            "GPU and other jobs on the machine."
        )
        message = (
            f"Since about iteration {self._slow_from} an iteration takes {short_time(now)}, and before it took "
            f"{short_time(pace)}. {cause}"
        )
        return Finding("slowdown", message, self._slow_from)
