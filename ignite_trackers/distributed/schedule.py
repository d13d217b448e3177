"""Closes windows by the clock. Ranks can't each read their own, so they meet at agreed iterations and share a plan."""

import time

from ignite_trackers.distributed.exchange import Plan

_ROUNDS_PER_WINDOW = 4  # A run that suddenly slows down is noticed at the next round.
_MOST_GROWTH = 4  # A few quick iterations say little about the rate.


class TimeSchedule:
    def __init__(self, seconds: float, iteration: int) -> None:
        self._seconds = seconds
        self._opened = self._met = time.perf_counter()
        self._met_at = iteration
        self._next_round = iteration + 1

    def proposal(self, iteration: int, alone: bool) -> Plan | None:
        """This rank's plan, or None if there is no round at this iteration."""
        now = time.perf_counter()
        left = self._seconds - (now - self._opened)
        if alone:
            return (True, 0) if left <= 0 else None
        if iteration < self._next_round:
            return None
        iterations = max(iteration - self._met_at, 1)
        each = max(now - self._met, 1e-9) / iterations
        close = left < each / 2
        ahead = min(self._seconds / _ROUNDS_PER_WINDOW, self._seconds if close else left)
        return close, iteration + max(1, min(round(ahead / each), _MOST_GROWTH * iterations))

    def adopt(self, plan: Plan, iteration: int, closed: bool) -> None:
        self._met, self._met_at, self._next_round = time.perf_counter(), iteration, plan[1]
        if closed:
            self._opened = self._met
