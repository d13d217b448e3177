"""When to close windows that last a number of seconds."""

import time

from ignite_trackers.distributed.rendezvous import Plan

_ROUNDS_PER_WINDOW = 4  # A run that suddenly slows down is noticed at the next round.
_MOST_GROWTH = 4  # A few quick iterations say little about the rate.


class TimeSchedule:
    """The ranks' clocks would disagree, so they meet at agreed iterations and follow one rank's plan."""

    def __init__(self, seconds: float, iteration: int) -> None:
        self._seconds = seconds
        self._opened_at = self._met_at = time.perf_counter()
        self._last_round = iteration
        self._next_round = iteration + 1

    def propose(self, iteration: int, is_alone: bool) -> Plan | None:
        """This rank's plan, or None if there is no round at this iteration."""
        now = time.perf_counter()
        seconds_left = self._seconds - (now - self._opened_at)
        if is_alone:
            return Plan(True, 0) if seconds_left <= 0 else None
        if iteration < self._next_round:
            return None
        iterations = max(iteration - self._last_round, 1)
        seconds_each = max(now - self._met_at, 1e-9) / iterations
        closes = seconds_left < seconds_each / 2
        seconds_ahead = min(self._seconds / _ROUNDS_PER_WINDOW, self._seconds if closes else seconds_left)
        return Plan(closes, iteration + max(1, min(round(seconds_ahead / seconds_each), _MOST_GROWTH * iterations)))

    def adopt(self, plan: Plan, iteration: int, closed: bool) -> None:
        self._met_at = time.perf_counter()
        self._last_round = iteration
        self._next_round = plan.next_round
        if closed:
            self._opened_at = self._met_at
