"""When to close windows that last a number of seconds."""

import time

from ignite_trackers.distributed.exchange import Exchange

_ROUNDS_PER_WINDOW = 4  # A run that suddenly slows down is noticed at the next round.
_MOST_GROWTH = 4  # A few quick iterations say little about the rate.


class TimeSchedule:
    """The ranks' clocks would disagree, so they meet at agreed iterations and follow one rank's plan."""

    def __init__(self, seconds: float, iteration: int) -> None:
        self._seconds = seconds
        self._opened_at = self._met_at = time.perf_counter()
        self._last_round = iteration
        self._next_round = iteration + 1

    def is_due(self, iteration: int, exchange: Exchange | None) -> bool:
        """Whether a window closes at this iteration."""
        now = time.perf_counter()
        seconds_left = self._seconds - (now - self._opened_at)
        if exchange is None or exchange.is_out_of_step:
            if seconds_left > 0:
                return False
            # Ranks that each follow their own clock keep to a fixed beat, so that they close as many windows.
            self._opened_at = self._opened_at + self._seconds if exchange else now
            self._meet(iteration, 1)
            return True
        if iteration < self._next_round:
            return False
        closes, iterations = exchange.agree(self._plan(iteration, now, seconds_left)) or (True, 1)
        self._meet(iteration, iterations)
        if closes:
            self._opened_at = self._met_at
        return bool(closes)

    def _plan(self, iteration: int, now: float, seconds_left: float) -> tuple[bool, int]:
        """Whether to close a window now, and the number of iterations until the next round."""
        iterations = max(iteration - self._last_round, 1)
        seconds_each = max(now - self._met_at, 1e-9) / iterations
        closes = seconds_left < seconds_each / 2
        seconds_ahead = min(self._seconds / _ROUNDS_PER_WINDOW, self._seconds if closes else seconds_left)
        return closes, max(1, min(round(seconds_ahead / seconds_each), _MOST_GROWTH * iterations))

    def _meet(self, iteration: int, iterations_ahead: int) -> None:
        self._met_at = time.perf_counter()
        self._last_round = iteration
        self._next_round = iteration + iterations_ahead
