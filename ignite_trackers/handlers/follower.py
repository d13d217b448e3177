"""Follows the trainer for a logger: where it is, for resumes and the console, and its open window, for checkpoints."""

import time
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.handlers.observer import observe
from ignite_trackers.handlers.progress import ProgressClock
from ignite_trackers.trackers.outlet import Outlet
from ignite_trackers.values.record import Progress

_SECONDS_BETWEEN_BAR_UPDATES = 0.25


class Follower:
    """`sureness` says how much reason there is to take this engine for the trainer."""

    def __init__(self, engine: Engine, phase: str, sureness: int, outlet: Outlet) -> None:
        self.engine, self.phase, self.sureness = engine, phase, sureness
        self.saved_window: dict[str, Any] | None = None
        self._outlet = outlet
        self._clock: ProgressClock | None = None
        self._iteration = -1
        self._next_bar_update = 0.0
        self.attachment = Attachment(engine)
        self.attachment.on(Events.STARTED, self._begin_run, Order.STOP_CLOCKS)
        self.attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.START_CLOCKS)
        self.attachment.on(Events.ITERATION_STARTED, self._begin_iteration, Order.STOP_CLOCKS)
        self.attachment.on(RUN_ENDS, self._end_run, Order.STOP_CLOCKS)

    def progress(self, running_step: bool = False) -> Progress | None:
        done, server = self.engine.state.iteration - running_step, self._outlet.server
        return self._clock.read(self.engine, self.phase, done, server.url if server else None) if self._clock else None

    def window_state(self) -> dict[str, Any] | None:
        reducer = observe(self.engine).reducer
        return self.saved_window or (reducer.state_dict() if reducer else None)

    def _begin_run(self, engine: Engine) -> None:
        self._clock = None

    def _begin_epoch(self, engine: Engine) -> None:
        """Not at the run's start, where another handler may still load a checkpoint."""
        if self._clock is None:
            self._clock, self._iteration = ProgressClock(engine.state.iteration), engine.state.iteration

    def _begin_iteration(self, engine: Engine) -> None:
        iteration, restored = engine.state.iteration, False
        if self.saved_window:
            saved, self.saved_window = self.saved_window, None
            if reducer := observe(engine).reducer:
                reducer.load_state_dict(saved)
                restored = bool(saved["window"]) and saved["iteration"] == iteration - 1
        if self._clock is None or iteration != self._iteration + 1:
            self._clock = ProgressClock(iteration - 1)
        self._iteration = iteration
        if session := self._outlet.session(quietly=True):
            session.begin_iteration(iteration, restored)
            if session.wants_progress and (now := time.monotonic()) > self._next_bar_update:
                self._next_bar_update = now + _SECONDS_BETWEEN_BAR_UPDATES
                session.show_progress(self.progress(running_step=True))

    def _end_run(self, engine: Engine) -> None:
        if session := self._outlet.session(quietly=True):
            session.timeline.end_run()
