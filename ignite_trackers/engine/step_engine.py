"""The explicit steps of a `LoopEngine`, and its place in a checkpoint."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import as_step
from ignite_trackers.engine import left_loops, running
from ignite_trackers.engine.attachment import call_early
from ignite_trackers.engine.context import context_of
from ignite_trackers.engine.reducer import reducer_of


class Place(NamedTuple):
    """Where in an epoch: after that many whole passes over a loader, and that many batches of the next."""

    passes: int = 0
    batches: int = 0


class StepEngine(Engine):
    """An engine that is told when a run, an epoch and a step begin and end, and fires Ignite's events then.

    A `begin_…` call first begins what it lies in, and an `end_…` call first ends what lies in it. Ending what isn't
    open does nothing. After an error, call none: as in Ignite, nothing is fired then.
    """

    interrupt_resume_enabled = False

    def __init__(self) -> None:
        self._is_in_run = self._is_in_epoch = self._is_in_step = self._is_awaiting_batch = False
        self._was_loaded = self._began_loaded = False
        self._began_unasked = False  # Whether the run began without `begin_run`, and so may get no `end_run`.
        self._place = Place()
        self._resume_at = Place()  # From a checkpoint, until the next epoch or pass begins.
        self._to_skip = Place()  # What is left of that in the open epoch.
        self._pass_length: int | None = None  # If it is known, and not only inferred from an earlier epoch.
        self._was_saved_as_done = False  # Whether a checkpoint has taken the open epoch for done.
        self._run_began = self._epoch_began = 0.0
        super().__init__(_the_loops_body)

    def begin_run(self, max_epochs: int | None = None, epoch_length: int | None = None) -> None:
        """Fire `STARTED`. The counters go on, unless they have reached `max_epochs` without being loaded."""
        for name, count in {"max_epochs": max_epochs, "epoch_length": epoch_length}.items():
            if count is not None and as_step(count, name) < 0:
                raise ValueError(f"{name} can't be negative, but is {count}")
        state = self.state
        if max_epochs is not None and state.epoch >= max_epochs and not self._was_loaded:
            state.epoch = state.iteration = 0
        state.max_epochs = max_epochs
        state.epoch_length = epoch_length or state.epoch_length
        self._pass_length = epoch_length
        self._is_in_run = True
        self._began_unasked = False
        self._is_in_epoch = self._is_in_step = self._is_awaiting_batch = False
        self.should_terminate = self.should_terminate_single_epoch = False
        self._init_timers(state)
        self._run_began = time.time()
        self._fire_event(Events.STARTED)
        self.state.max_epochs = max_epochs  # A handler may have loaded a checkpoint.
        self._began_loaded = self._was_loaded
        self._was_loaded = False
        context_of(self).finish_held_loop = self._finish_held_loop
        running.watch_engines_around(self)

    def begin_epoch(self) -> None:
        """Fire `EPOCH_STARTED`. The wait for the first batch begins."""
        self._begin_epoch()
        self._await_batch()

    def begin_step(self, batch: Any = None) -> None:
        """Fire `ITERATION_STARTED`. The time since the last step's end counts as waiting for data."""
        left_loops.finish(self)
        if not self._is_in_epoch:
            self.begin_epoch()
        self.end_step()
        self._await_batch()
        self._begin_step(batch)

    def add_batch(self, batch: Any, *, waited: float = 0.0) -> None:
        """Go on with a further batch in the open step, as in gradient accumulation. It fires nothing.

        The step's samples are those of all its batches, and a recorded value has the weight of its own batch. The
        seconds that the step has `waited` for this one count as waiting for data.
        """
        if not self._is_in_step:
            raise RuntimeError("add_batch needs an open step. Give the first batch to begin_step")
        if reducer := reducer_of(context_of(self)):
            reducer.end_batch(self, waited)
        self.state.batch = batch

    def skip_wait(self) -> None:
        """Don't count the time until the next step as waiting for data, as when a checkpoint is being saved."""
        if self._is_awaiting_batch:
            self._is_awaiting_batch = False
            self.last_event_name = Events.ITERATION_COMPLETED

    def end_step(self, output: Any = None) -> None:
        """Fire `ITERATION_COMPLETED`, with `output` as `state.output` unless it is None."""
        left_loops.finish(self)
        if self._is_in_step:
            if output is not None:
                self.state.output = output
            self._end_step()
            self._await_batch()

    def end_epoch(self) -> None:
        """Fire `EPOCH_COMPLETED`, unless `terminate` has cut the epoch short."""
        left_loops.finish(self)
        if not self._is_in_epoch:
            return
        self._end_pass()
        skips_event = self.should_terminate_single_epoch == "skip_epoch_completed"
        self.should_terminate_single_epoch = False
        if context_of(self).is_between_passes:
            self._is_in_epoch = False
            self.state.times[Events.EPOCH_COMPLETED.name] = time.time() - self._epoch_began
            if not skips_event:
                self._fire_event(Events.EPOCH_COMPLETED)

    def end_run(self) -> None:
        """Fire `COMPLETED`, after `TERMINATE` if `terminate` was called."""
        if not self._is_in_run:
            return
        self.end_epoch()
        self._is_in_run = False
        context_of(self).finish_held_loop = None
        if self.should_terminate:
            self._fire_event(Events.TERMINATE)
        self.state.times[Events.COMPLETED.name] = time.time() - self._run_began
        if self.should_terminate != "skip_completed":
            self._fire_event(Events.COMPLETED)

    def run(self, *args: Any, **kwargs: Any) -> NoReturn:
        """A `LoopEngine` has no step function to run."""
        raise TypeError("A LoopEngine is run by your own loop: `for batch in engine.batches(loader): ...`")

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Ignite's keys, and the place in the epochs, which may differ in length."""
        state = self.state
        place = self._resume_at
        is_midway = False
        if self._is_in_epoch and not self._was_loaded:
            is_midway = self._place.batches != self._pass_length and not context_of(self).is_between_passes
            place = self._place if is_midway else Place()
            self._was_saved_as_done |= not is_midway
        done = {"epochs_done": state.epoch - is_midway, "passes_done": place.passes, "batches_done": place.batches}
        return OrderedDict({**super().state_dict(), **done})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It also takes the state of an ordinary engine."""
        state = self.state
        if "epochs_done" in state_dict:
            for key in ("iteration", "epoch_length", "max_epochs", *self.state_dict_user_keys):
                setattr(state, key, state_dict[key])
            state.epoch = state_dict["epochs_done"]
            self._resume_at = Place(state_dict.get("passes_done", 0), state_dict["batches_done"])
        else:
            super().load_state_dict(state_dict)
            self._resume_at = Place(0, state.iteration % (state.epoch_length or 1))
        self._was_loaded = True

    def _begin_epoch(self) -> None:
        left_loops.finish(self)
        if not self._is_in_run:
            self.begin_run()
            self._began_unasked = True
        self.end_epoch()
        self.state.epoch += 1
        self._is_in_epoch = True
        self._place = self._to_skip = Place()
        self._take_up_checkpoint()
        self._was_saved_as_done = context_of(self).is_between_passes = False
        self._epoch_began = time.time()
        self._fire_event(Events.EPOCH_STARTED)

    def _take_up_checkpoint(self) -> None:
        if any(self._resume_at):
            self._place = self._to_skip = self._resume_at
        self._resume_at = Place()
        self._was_loaded = False

    def _await_batch(self) -> None:
        if not self._is_awaiting_batch:
            self._is_awaiting_batch = True
            self._fire_event(Events.GET_BATCH_STARTED)

    def _begin_step(self, batch: Any) -> None:
        state = self.state
        state.batch = batch
        state.output = None
        self._is_awaiting_batch = False
        self._fire_event(Events.GET_BATCH_COMPLETED)
        state.iteration += 1
        if self._was_loaded:  # In the middle of a pass, which goes on as it is.
            self._resume_at = Place()
            self._was_loaded = False
        self._place = Place(self._place.passes, self._place.batches + 1)
        self._fire_event(Events.ITERATION_STARTED)
        self._is_in_step = True

    def _end_step(self) -> None:
        if self._is_in_step:
            self._is_in_step = False
            self._fire_event(Events.ITERATION_COMPLETED)

    def _end_pass(self) -> None:
        """After `terminate` it stays open, so that a checkpoint resumes in the middle of it."""
        self._end_step()
        self._is_awaiting_batch = False
        context = context_of(self)
        if context.is_between_passes or self.should_terminate:
            return
        if self.should_terminate_single_epoch:
            self._fire_event(Events.TERMINATE_SINGLE_EPOCH, iter_counter=self._place.batches)
        self.state.epoch_length = self.state.epoch_length or self._place.batches or None
        self._place = Place(self._place.passes + 1)
        context.is_between_passes = True

    def _finish_held_loop(self, error: BaseException | None) -> None:
        """The engine around this one goes on, or the logger closes. A step that is still open was ended by an error."""
        if self._is_in_step:
            self._drop_run(running.status_after(error))
        elif self._began_unasked and error is None:
            self.end_run()

    def _drop_run(self, status: str | None) -> None:
        """Fire nothing more. The `status` is what the logger stores if it closes before the next run."""
        context = context_of(self)
        self._is_in_run = self._is_in_step = False
        running.end_run(self)
        context.observations = context.finish_held_loop = None
        context.status = status


@contextlib.contextmanager
def step_counted_as_done(engine: StepEngine) -> Iterator[None]:
    """A plain loop saves inside its step, which the checkpoint counts as done. So the window must have it too."""
    context = context_of(engine)
    last_event = engine.last_event_name
    engine.last_event_name = Events.ITERATION_COMPLETED
    has_results = context.observations is not None or engine.state.output is not None
    try:
        if has_results:
            call_early(engine, Events.ITERATION_COMPLETED)
            context.fed_early = engine.state.iteration
        yield
    finally:
        engine.last_event_name = last_event
        if has_results and (timer := context.step_timer()):
            timer.start()


def _the_loops_body(engine: Engine, batch: Any) -> None:
    """Ignite needs a step function, though this one is never called."""
