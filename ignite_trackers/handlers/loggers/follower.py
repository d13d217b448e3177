"""Follows the trainer for a logger: its position, for resumes, and its progress, for the console."""

import functools
import time
from enum import IntEnum

from ignite.engine import Engine, Events

from ignite_trackers.core.record import Progress
from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.handlers.context import context_of, new_attachment
from ignite_trackers.trackers.tensorboard.server import Server
from ignite_trackers.writer.run_writer import RunWriter

_SECONDS_BETWEEN_BAR_UPDATES = 0.25


class Confidence(IntEnum):
    """How much reason there is to take an engine for the trainer."""

    NONE = 0
    LOGS_BY_ITERATION = 1
    ON_ITS_OWN_AXIS = 2
    HAS_AN_OPTIMIZER = 3
    CERTAIN = 4


class TrainerFollower:
    """Chooses the trainer among the engines that a logger is attached to, and tells the run's writer where it is."""

    def __init__(self, writer: RunWriter) -> None:
        self.server: Server | None = None
        self._writer = writer
        self._engine: Engine | None = None
        self._phase = "train"
        self._confidence = Confidence.NONE
        self._attachments: list[Attachment] = []
        self._iteration = -1
        self._next_update = 0.0
        self._pace_origin: tuple[float, int] | None = None  # The time and the iteration from which the rate counts.

    def consider(self, engine: Engine, tag: str | None, confidence: Confidence) -> None:
        """Take `engine` for the trainer, unless there is better reason to think that of another."""
        if confidence > self._confidence:
            self._follow(engine, tag, confidence)
        elif confidence == self._confidence and self._engine not in (engine, None):
            # Of equals, the first to run is the outer one.
            for rival, its_tag in ((engine, tag), (self._engine, self._phase)):
                self._attachments.append(new_attachment(rival))
                claim = functools.partial(self._follow, tag=its_tag, confidence=Confidence.CERTAIN)
                self._attachments[-1].on(Events.STARTED, claim)

    def detach(self) -> None:
        while self._attachments:
            self._attachments.pop().remove()
        self._engine = self._pace_origin = None
        self._confidence = Confidence.NONE

    def progress(self, running_step: bool = False) -> Progress | None:
        """The rate counts all that has run since this process began to train, evaluation and data loading included."""
        if self._engine is None or self._pace_origin is None:
            return None
        state = self._engine.state
        done = state.iteration - running_step
        total = getattr(state, "max_iters", None)  # Older releases of Ignite have none.
        if not total and state.max_epochs and state.epoch_length:
            total = state.max_epochs * state.epoch_length
        began, done_before = self._pace_origin
        seconds = time.perf_counter() - began
        rate = (done - done_before) / seconds if done > done_before and seconds > 0 else None
        eta = max(total - done, 0) / rate if total and rate else None
        dashboard = self.server.url if self.server else None
        return Progress(self._phase, state.epoch, state.max_epochs, done, total or None, rate, eta, dashboard)

    def _follow(self, engine: Engine, tag: str | None, confidence: Confidence) -> None:
        self.detach()
        self._engine = engine
        self._phase = tag or "train"
        self._confidence = confidence
        self._writer.trainers_iteration = lambda: engine.state.iteration
        attachment = new_attachment(engine)
        attachment.on(Events.STARTED, self._begin_run, Order.STOP_CLOCKS)
        attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.START_CLOCKS)
        attachment.on(Events.ITERATION_STARTED, self._begin_iteration, Order.STOP_CLOCKS, tiny=True)
        attachment.on(RUN_ENDS, lambda _: self._writer.end_run(), Order.STOP_CLOCKS)
        self._attachments.append(attachment)

    def _begin_run(self, engine: Engine) -> None:
        self._pace_origin = None
        self._next_update = 0.0

    def _begin_epoch(self, engine: Engine) -> None:
        """The rate starts here and not with the run, where another handler may still load a checkpoint."""
        if self._pace_origin is None:
            self._iteration = engine.state.iteration
            self._pace_origin = (time.perf_counter(), self._iteration)

    def _begin_iteration(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        follows_on = iteration == self._iteration + 1
        self._iteration = iteration
        if follows_on and time.monotonic() < self._next_update:  # The usual case, which has to be quick.
            self._writer.launch.position = iteration
            return
        if self._pace_origin is None or not follows_on:
            self._pace_origin = (time.perf_counter(), iteration - 1)
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_BAR_UPDATES
        if self._writer.is_open():
            reducer = context_of(engine).reducer
            self._writer.begin_iteration(iteration, reducer is not None and reducer.reopens_window(engine))
            self._writer.show_progress(lambda: self.progress(running_step=True))
