"""The learning rate at each step, which tells a rise that the schedule causes from one that nothing explains."""

import bisect
import re
from collections.abc import Sequence

from ignite_trackers.core.keys import words_of

_MOST_KEPT = 2**16
_RATE = re.compile(r"\b(lr\d*|learning rate)\b")


def is_a_rate(key: str) -> bool:
    return _RATE.search(words_of(key)) is not None


class RateLog:
    """One thread may note rates while another asks for them."""

    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []

    def note(self, step: int, rate: float) -> None:
        points = self._points
        if points and step < points[-1][0]:  # Training has gone back.
            self._points = [(step, rate)]
        elif len(points) >= 2 * _MOST_KEPT:
            self._points = [*points[_MOST_KEPT:], (step, rate)]
        elif not points or rate != points[-1][1]:
            points.append((step, rate))

    def at(self, steps: Sequence[int]) -> list[float]:
        """The latest rate up to each of the steps. All are 0 if none is known."""
        points = self._points
        if len(points) < 2:
            return [points[0][1] if points else 0.0] * len(steps)
        return [points[max(bisect.bisect(points, (step + 1,)) - 1, 0)][1] for step in steps]
