"""The points of one key."""

import bisect
import math
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ignite_trackers.storage.replacing import replaced_points
from ignite_trackers.storage.run_format import NOTHING, UNSTEPPED_KINDS


@dataclass(slots=True)
class Series:
    """Three columns, in the order of logging unless they come from `sorted_by`.

    Attributes:
        lines: for each point, the number of its line in the `History`.
        is_shuffled: whether a start has added a point before the curve's end.
        memo: where those who compute something from the points may keep it for their next look. Copies share it, so
            they have to check that the points are still the same.
    """

    values: Any
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    is_shuffled: bool = False
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    def copy(self) -> "Series":
        return Series(self.values[:], self.lines[:], self.steps[:], self.is_shuffled, self.memo)

    def append(self, line: int, step: int, value: Any) -> None:
        self.lines.append(line)
        self.steps.append(step)
        self.values.append(value)

    def sorted_by(self, column: "array[int]") -> "Series":
        ordered = self.copy()
        ordered._keep(slice(None), sorted(range(len(self.steps)), key=column.__getitem__))
        return ordered

    def extend(self, other: "Series", start: int = 0) -> None:
        self.lines += other.lines[start:]
        self.steps += other.steps[start:]
        self.values += other.values[start:]

    def without(self, indices: Collection[int]) -> "Series":
        """Itself if there are none, and else a copy."""
        rest = self.copy() if indices else self
        rest.drop(indices)
        return rest

    def drop(self, indices: Collection[int]) -> None:
        if indices:
            span = range(min(indices), max(indices) + 1)
            self._keep(slice(span.start, span.stop), sorted(set(span).difference(indices)))

    def _keep(self, span: slice, indices: list[int]) -> None:
        for column in (self.lines, self.steps, self.values):
            kept = column[:0]
            kept.extend([column[index] for index in indices])
            column[span] = kept

    def in_lines(self, lines: set[int], first: int, last: int) -> list[int]:
        """The indices of the points in `lines`, which lie from `first` to `last`."""
        span = range(bisect.bisect_left(self.lines, first), bisect.bisect(self.lines, last))
        return [index for index in span if self.lines[index] in lines]

    def replaced(self, start: int, rule: str, first_step: float) -> tuple[list[int], bool]:
        """The indices of the points that those after the line `start` replace, and whether the rest is shuffled."""
        end = bisect.bisect(self.lines, start)
        if end in (0, len(self.lines)) or self._is_unstepped():
            return [], self.is_shuffled
        import numpy as np  # Not at the top, so that `ls` needs it only for the few runs that come this far.

        new = np.asarray(self.steps[end:])
        lowest = int(new.min())
        first = 0 if self.is_shuffled else end
        while first and self.steps[first - 1] >= lowest:
            first -= 1
        stored = self.steps[first:end]
        # A long launch is looked at again and again, and only its first points can meet stored ones.
        early = new[new <= max(stored)].tolist() if stored else []
        replaced = set(replaced_points(rule, stored, early, min(first_step, *self.steps[max(first - 1, 0) : end])))
        highest = max((step for index, step in enumerate(stored) if index not in replaced), default=-math.inf)
        if rule == NOTHING:
            # A curve that has a step twice was trained twice, and stays in the order in which it was logged.
            return [], highest > lowest and set(early).isdisjoint(stored)
        return [first + index for index in replaced], highest > lowest or self.is_shuffled

    def repeated(self, starts: Iterable[int]) -> list[int]:
        """The indices of the points that were logged again after one of these lines, as by a validation at a start."""
        following = (bisect.bisect(self.lines, start) for start in starts)
        return [at - 1 for at in following if 0 < at < len(self.lines) and self.steps[at - 1] == self.steps[at]]

    def _is_unstepped(self) -> bool:
        return isinstance(self.values, list) and self.values[0]["kind"] in UNSTEPPED_KINDS
