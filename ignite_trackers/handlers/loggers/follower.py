"""Follows the trainer for a logger: its position, for resumes, and its progress, for the console."""

import functools
import time

from ignite.engine import Engine, Events

from ignite_trackers.core.record import Progress
from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.loggers.progress import ProgressClock
from ignite_trackers.writer.outlet import Outlet
from ignite_trackers.writer.resume import Timeline

_SECONDS_BETWEEN_BAR_UPDATES = 0.25


class Follower:
    """`sureness` says how much reason there is to take this engine for the trainer."""

    def __init__(self, engine: Engine, phase: str, sureness: int, outlet: Outlet) -> None:
        self.engine, self.phase, self.sureness = engine, phase, sureness
        self._outlet = outlet
        self._clock: ProgressClock | None = None
        self._iteration = -1
        self._next_look = 0.0
        self._steady: Timeline | None = None  # While iterations just follow each other, only its position moves.
        self.attachment = Attachment(engine)
        self.attachment.on(Events.STARTED, self._begin_run, Order.STOP_CLOCKS)
        self.attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.START_CLOCKS)
        self.attachment.on(Events.ITERATION_STARTED, self._begin_iteration, Order.STOP_CLOCKS, tiny=True)
        self.attachment.on(RUN_ENDS, self._end_run, Order.STOP_CLOCKS)

    def progress(self, running_step: bool = False) -> Progress | None:
        done, server = self.engine.state.iteration - running_step, self._outlet.server
        return self._clock.read(self.engine, self.phase, done, server.url if server else None) if self._clock else None

    def _begin_run(self, engine: Engine) -> None:
        self._clock = self._steady = None

    def _begin_epoch(self, engine: Engine) -> None:
        """Not at the run's start, where another handler may still load a checkpoint."""
        if self._clock is None:
            self._clock, self._iteration = ProgressClock(engine.state.iteration), engine.state.iteration

    def _begin_iteration(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        if self._steady and iteration == self._iteration + 1 and time.monotonic() < self._next_look:
            self._iteration = self._steady.position = iteration
            return
        if self._clock is None or iteration != self._iteration + 1:
            self._clock = ProgressClock(iteration - 1)
        self._iteration, self._next_look = iteration, time.monotonic() + _SECONDS_BETWEEN_BAR_UPDATES
        if session := self._outlet.session(quietly=True):
            keeper = context_of(engine).keeper
            session.begin_iteration(iteration, keeper is not None and keeper.reopens_window(engine))
            self._steady = session.timeline
            session.show_progress(functools.partial(self.progress, running_step=True))

    def _end_run(self, engine: Engine) -> None:
        if session := self._outlet.session(quietly=True):
            session.timeline.end_run()
