"""How far a trainer is, and how long it will take."""

import time

from ignite.engine import Engine

from ignite_trackers.core.record import Progress


class ProgressClock:
    """Counts only what has run since it was made, evaluation and data loading included."""

    def __init__(self, done: int) -> None:
        self._began, self._done_before = time.perf_counter(), done

    def read(self, engine: Engine, phase: str, done: int, dashboard: str | None) -> Progress:
        state = engine.state
        limit = getattr(state, "max_iters", None)  # Older releases of Ignite have none.
        total = limit or (state.max_epochs and state.epoch_length and state.max_epochs * state.epoch_length)
        seconds, iterations = time.perf_counter() - self._began, done - self._done_before
        rate = iterations / seconds if iterations > 0 and seconds > 0 else None
        eta = max(total - done, 0) / rate if total and rate else None
        return Progress(phase, state.epoch, state.max_epochs, done, total or None, rate, eta, dashboard)
