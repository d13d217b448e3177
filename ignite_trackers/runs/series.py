"""The points of one key, and the rules by which later starts replace some."""

import bisect
import math
from array import array
from collections.abc import Iterable
from typing import Any

from ignite_trackers.storage.run_format import NOTHING, TAILS


class Series:
    """Points in the order of the lines that they came from, until `sort_by_step`.

    Attributes:
        is_shuffled: whether a start has added a point before the curve's end.
    """

    __slots__ = ("is_shuffled", "lines", "steps", "values")

    def __init__(self, values: Any) -> None:
        self.lines = array("q")
        self.steps = array("q")
        self.values = values
        self.is_shuffled = False

    def drop(self, first_line: int, end_line: int) -> None:
        span = slice(bisect.bisect_left(self.lines, first_line), bisect.bisect_left(self.lines, end_line))
        del self.lines[span], self.steps[span], self.values[span]

    def replace_stored(self, start_line: int, rule: str) -> None:
        """Let the points after that line replace those before it."""
        end = bisect.bisect(self.lines, start_line)
        new_steps = self.steps[end:]
        if not end or not new_steps:
            return
        lowest_new = min(new_steps)
        first = 0 if self.is_shuffled else end
        while first and self.steps[first - 1] >= lowest_new:
            first -= 1
        stored_steps = self.steps[first:end]
        replaced = set(new_steps)
        if rule == NOTHING:
            # A curve that has a step twice was trained twice, and stays in the order in which it was logged.
            self.is_shuffled = replaced.isdisjoint(stored_steps) and max(stored_steps, default=-math.inf) > lowest_new
            return
        cut = _first_step_after_another(self.steps[max(first - 1, 0) : end], new_steps) if rule == TAILS else math.inf
        kept = [index for index, step in enumerate(stored_steps, first) if step < cut and step not in replaced]
        self.is_shuffled |= any(self.steps[index] > lowest_new for index in kept)
        self._keep(slice(first, end), kept)

    def replace_repeated_point(self, start_line: int) -> None:
        """A point that a resumed trainer logs again, as when it validates at its start, replaces the old one."""
        after = bisect.bisect(self.lines, start_line)
        if 0 < after < len(self.lines) and self.steps[after - 1] == self.steps[after]:
            self.drop(self.lines[after - 1], start_line)

    def sort_by_step(self) -> None:
        self._keep(slice(None), sorted(range(len(self.steps)), key=self.steps.__getitem__))

    def _keep(self, span: slice, indices: list[int]) -> None:
        for column in (self.lines, self.steps, self.values):
            kept = column[:0]
            kept.extend([column[index] for index in indices])
            column[span] = kept


def _first_step_after_another(stored_steps: Iterable[int], new_steps: Iterable[int]) -> float:
    lowest = min(stored_steps)
    for step in new_steps:
        if step > lowest:
            return step
        lowest = step
    return math.inf
