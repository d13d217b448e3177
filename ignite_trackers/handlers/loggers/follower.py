"""Follows the trainer for a logger: its position, for resumes, and its progress, for the console."""

import functools
import time
from enum import IntEnum
from typing import NamedTuple

from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder

from ignite_trackers.core.errors import announce
from ignite_trackers.core.record import Progress
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order, attached_handlers
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.reducer import reducer_of
from ignite_trackers.storage.epochs import EpochMarks, add_mark
from ignite_trackers.trackers.tensorboard.server import Server
from ignite_trackers.writer.run_writer import RunWriter

_SECONDS_BETWEEN_BAR_UPDATES = 0.25


class Confidence(IntEnum):
    """How much reason there is to take an engine for the trainer."""

    NONE = 0
    AN_EVALUATOR = 1  # Its progress is shown, but its iterations say nothing about the stored run.
    LOGS_BY_ITERATION = 2
    ON_ITS_OWN_AXIS = 3
    HAS_AN_OPTIMIZER = 4
    CERTAIN = 5


class _Trainer(NamedTuple):
    """The engine as the run's writer asks about it."""

    engine: Engine
    epoch_starts: EpochMarks

    def epochs(self) -> EpochMarks:
        """Up to the expected end of the current epoch."""
        length = self.engine.state.epoch_length
        return [*self.epoch_starts, *([start + length, done + 1] for start, done in self.epoch_starts[-1:] if length)]

    def iteration(self) -> int:
        return self.engine.state.iteration

    def is_in_step(self) -> bool:
        return bool(self.engine.last_event_name == Events.ITERATION_STARTED)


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
        self._has_run = self._has_ended = False
        self._epoch_start = 0  # The iterations before the current epoch.
        self._epoch_starts: EpochMarks = []
        self._last_epoch_length = 0
        self._leads = False  # Whether the engine's iteration is the run's position.
        self._next_update = 0.0
        self._pace_origin: tuple[float, int] | None = None  # The time and the iteration from which the rate counts.

    def consider(self, engine: Engine, tag: str | None, confidence: Confidence) -> None:
        """Take `engine` for the trainer, unless there is better reason to think that of another."""
        if confidence > self._confidence:
            self._follow(engine, tag, confidence)
        elif Confidence.AN_EVALUATOR < confidence == self._confidence and self._engine not in (engine, None):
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

    def iteration(self) -> int | None:
        engine = self._engine
        return None if engine is None or not self._leads else engine.state.iteration

    def exchange_name(self) -> str:
        """That of the trainer's reducer, if it has met a process group."""
        exchange = context_of(self._engine).exchange if self._engine is not None else None
        return exchange.name if exchange else ""

    def status(self) -> str | None:
        """How the trainer's last run ended, or None if no run of a trainer has been seen."""
        engine = self._engine
        return (running.status_of(engine) or "finished") if engine is not None and self._has_run else None

    def progress(self, running_step: bool = False) -> Progress | None:
        """The rate counts all that has run since this process began to train, evaluation and data loading included."""
        engine = self._engine  # A signal handler or another thread may detach it at any time.
        origin = self._pace_origin
        if engine is None or origin is None:
            return None
        state = engine.state
        is_unfinished = running_step or state.iteration == context_of(engine).abandoned
        done = state.iteration - 1 if is_unfinished else state.iteration
        total = self._expected_total(engine, done)
        began, done_before = origin
        seconds = time.perf_counter() - began
        rate = (done - done_before) / seconds if done > done_before and seconds > 0 else None
        eta = max(total - done, 0) / rate if total and rate else None
        if eta and (self._has_ended or engine.should_terminate):
            eta = 0
        dashboard = self.server.url if self.server else None
        return Progress(self._phase, state.epoch, state.max_epochs, done, total or None, rate, eta, dashboard)

    def _expected_total(self, engine: Engine, done: int) -> int | None:
        """Epochs may be cut short, as by `terminate_epoch`. The coming ones are taken to be as long as the last."""
        state = engine.state
        most: int | None = getattr(state, "max_iters", None)  # Older releases of Ignite have none.
        if self._has_ended and not engine.should_terminate:
            return done
        if not (state.max_epochs and state.epoch_length):
            return most
        length = self._last_epoch_length or state.epoch_length
        in_epoch = done - self._epoch_start
        if engine.should_terminate_single_epoch:
            length = in_epoch
        elif in_epoch > length:
            length = max(state.epoch_length, in_epoch)
        return most or self._epoch_start + (state.max_epochs - state.epoch + 1) * length

    def _follow(self, engine: Engine, tag: str | None, confidence: Confidence) -> None:
        self.detach()
        self._engine = engine
        self._phase = tag or "train"
        self._confidence = confidence
        self._epoch_starts = []
        self._writer.trainer = _Trainer(engine, self._epoch_starts) if confidence > Confidence.AN_EVALUATOR else None
        self._leads = self._writer.trainer is not None
        attachment = new_attachment(engine)
        attachment.on(Events.STARTED, self._begin_run, Order.STOP_CLOCKS)
        attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.START_CLOCKS)
        attachment.on(Events.ITERATION_STARTED, self._begin_iteration, Order.STOP_CLOCKS, tiny=True)
        attachment.on(RUN_ENDS, self._end_run, Order.STOP_CLOCKS)
        self._attachments.append(attachment)

    def _begin_run(self, engine: Engine) -> None:
        running.finish_held_loops(running.enclosing_engines(engine), beside=engine)  # An evaluation before training.
        self._has_run = True
        self._has_ended = False
        self._pace_origin = None
        self._next_update = 0.0
        is_trial = _searches_learning_rate(engine)
        self._writer.is_muted = functools.partial(_searches_learning_rate, engine) if is_trial else lambda: False
        self._leads = self._writer.trainer is not None and not is_trial
        if is_trial and self._writer.is_open():
            announce("The trainer is searching for a learning rate. That is no part of the run, and isn't logged.")

    def _end_run(self, engine: Engine) -> None:
        self._has_ended = True
        if self._leads:
            self._writer.end_run()

    def _begin_epoch(self, engine: Engine) -> None:
        """The rate starts here and not with the run, where another handler may still load a checkpoint."""
        state = engine.state
        if self._pace_origin is None:
            self._iteration = state.iteration
            self._pace_origin = (time.perf_counter(), state.iteration)
            self._last_epoch_length = 0
            # A resume may begin in the middle of an epoch.
            self._epoch_start = min(state.iteration, (state.epoch - 1) * (state.epoch_length or state.iteration))
        else:
            self._last_epoch_length = state.iteration - self._epoch_start
            self._epoch_start = state.iteration
        add_mark(self._epoch_starts, self._epoch_start, state.epoch - 1)

    def _begin_iteration(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        follows_on = iteration == self._iteration + 1
        self._iteration = iteration
        if follows_on and time.monotonic() < self._next_update:  # The usual case, which has to be quick.
            if self._leads:
                self._writer.launch.position = iteration
            return
        if self._pace_origin is None or not follows_on:
            self._pace_origin = (time.perf_counter(), iteration - 1)
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_BAR_UPDATES
        if self._writer.is_open():
            reducer = reducer_of(context_of(engine))
            if self._leads:
                self._writer.begin_iteration(iteration, reducer is not None and reducer.reopens_window(engine))
            self._writer.show_progress(lambda: self.progress(running_step=True))


def _searches_learning_rate(engine: Engine) -> bool:
    handlers = [handler for _, handler, _ in attached_handlers(engine)]
    return any(isinstance(getattr(handler, "__self__", None), FastaiLRFinder) for handler in handlers)
