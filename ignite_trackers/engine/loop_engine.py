"""An Ignite engine for a loop that the user writes.

A loop that is left early is finished later. If its generator is closed, `left_loops` sees to that. If a wrapper such as
`enumerate` still holds it, it is finished when its engine begins another loop, when the engine around it goes on, or
when the logger closes. Should the program come back to it after all, it goes on with the next batch.
"""

import functools
import itertools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ignite.engine import State

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import announce
from ignite_trackers.engine import left_loops, running
from ignite_trackers.engine.context import context_of
from ignite_trackers.engine.fresh_metrics import has_ignite_metrics
from ignite_trackers.engine.left_loops import FinishingAttribute
from ignite_trackers.engine.step_engine import Place, StepEngine

T = TypeVar("T")


@dataclass(eq=False)
class _Loop:
    """One `for` over `epochs` or `batches`.

    Attributes:
        owns_run: whether the run ends with it.
        earlier_error: the error that was being handled when it began, which can't be one that has left it.
        undo: puts the engine back as it was before. It is dropped once the loop is known to be more than a peek.
    """

    owns_run: bool = True
    steps: int = 0
    had_body: bool = False
    had_output: bool = False
    thread: int = field(default_factory=threading.get_ident)
    line: left_loops.Line = field(default_factory=left_loops.line_of_the_loop)
    earlier_error: BaseException | None = field(default_factory=lambda: sys.exc_info()[1])
    undo: Callable[[], object] | None = None


class _LoopState(State):
    """For a program that keeps the state in a variable, and reads the metrics after a `break`."""

    metrics: Any = FinishingAttribute()


class LoopEngine(StepEngine):
    """An engine whose loop is yours. It fires Ignite's events, so handlers, metrics and `Checkpoint` work on it.

    The body of the loop over `batches` is the step. Log there with `record_loss` and `record_metric`, or set
    `state.output`, which Ignite's metrics read. After `break`, the iteration and the epoch are completed at the next
    use of the engine or its logger. After an error, as in Ignite, nothing is fired.

    Where another framework has the loop, its hooks call `begin_run`, `begin_epoch`, `begin_step` and their `end_…`.

    Example:
        >>> trainer = LoopEngine()
        >>> with setup_tracking("runs/a", trainer, log_every_iters=4, trackers=["jsonl"]):
        ...     for epoch in trainer.epochs(2):
        ...         for batch in trainer.batches(loader):
        ...             record_loss("mse", model(batch).square().mean())
        >>> [step for step, _ in read_run("runs/a").scalars("loss-train/mse")]
        [4, 8]
    """

    state: Any = FinishingAttribute()
    should_terminate: Any = FinishingAttribute()
    should_terminate_single_epoch: Any = FinishingAttribute()

    def __init__(self) -> None:
        self._over_epochs: _Loop | None = None
        self._over_batches: _Loop | None = None
        self._lone_passes = 0  # Those outside `epochs` since its last call. It doesn't count them as its own.
        super().__init__()
        self.state = _LoopState()

    def epochs(self, max_epochs: int) -> Iterable[int]:
        """One run, which gives the epochs' numbers from 1 to `max_epochs`, or from where a loaded state stands."""
        if as_step(max_epochs, "max_epochs") < 0:
            raise ValueError(f"max_epochs can't be negative, but is {max_epochs}")
        return left_loops.LoopIterable(lambda: self._epochs(max_epochs), lambda: self._epochs_left(max_epochs))

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """One iteration for each batch. Outside `epochs` it is a run of one pass, and the counters carry on.

        After a resume in the middle of an epoch, the batches that were done are loaded and skipped. An iterator, and a
        loader with a `load_state_dict` or of another length than before, go on from where they are.
        """
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches takes a loader or another iterable, not a {type(loader).__name__}")
        return left_loops.LoopIterable(lambda: self._batches(loader), lambda: len(loader))  # type: ignore[arg-type]

    def begin_run(self, max_epochs: int | None = None, epoch_length: int | None = None) -> None:
        """Fire `STARTED`. The counters go on, unless they have reached `max_epochs` without being loaded."""
        self._end_all_loops()
        super().begin_run(max_epochs, epoch_length)

    def end_run(self) -> None:
        """Fire `COMPLETED`, after `TERMINATE` if `terminate` was called. It also ends a loop that has been left."""
        self._end_all_loops()
        super().end_run()

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Ignite's keys, and the place in the epochs, which may differ in length."""
        saved = super().state_dict()
        saved["lone_passes"] = max(self._lone_passes - (self.state.epoch - saved["epochs_done"]), 0)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It also takes the state of an ordinary engine."""
        super().load_state_dict(state_dict)
        self._lone_passes = state_dict.get("lone_passes", 0)
        if self._over_batches:
            self._over_batches.undo = None

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """One that release 0.2.0 pickled inside an epoch goes on as from a checkpoint."""
        if "_done_in_epoch" not in saved:
            vars(self).update(saved)
            return
        vars(self).update({**vars(LoopEngine()), **saved, "state": _LoopState(**vars(saved["state"]))})
        del vars(self)["_done_in_epoch"]
        self._to_skip = Place()
        self._resume_at = Place(0, saved["_to_skip"])
        if saved["_epoch_is_open"] and saved["_done_in_epoch"] != self.state.epoch_length:
            self.state.epoch -= 1
            self._resume_at = Place(0, saved["_done_in_epoch"])
            self._was_loaded = True

    def _epochs_left(self, max_epochs: int) -> int:
        """As in Ignite, a run that has finished starts over. One that was loaded as finished has nothing left."""
        done: int = self.state.epoch - self._lone_passes
        return max(max_epochs - done, 0) if self._was_loaded or done < max_epochs else max_epochs

    def _epochs(self, max_epochs: int) -> Iterator[int]:
        if self._over_batches:  # Right before `epochs`, one step without a result is a peek however it was written.
            self._over_batches.had_body = False
        self._end_all_loops()
        epoch = max(self.state.epoch - self._lone_passes, 0)
        loop = _Loop()
        try:
            self._begin_epochs(loop, epoch, max_epochs)
            while self.state.epoch < max_epochs and not self.should_terminate:
                self._begin_epoch()
                epoch = self.state.epoch
                if not self.should_terminate:
                    yield epoch
                if self._over_epochs is loop:
                    self._end_loop_over_batches()
                    self.end_epoch()
                elif self.should_terminate or epoch == max_epochs:
                    return
                else:  # It was finished early, but the program has come back to it.
                    self._end_all_loops()
                    self._begin_epochs(loop, epoch, max_epochs)
        except BaseException as error:
            self._on_leaving(loop, error)
            raise
        self._end_all_loops()

    def _batches(self, loader: Any) -> Iterator[Any]:
        self._end_loop_over_batches()
        if self._is_in_epoch and self._is_in_run:
            self._take_up_checkpoint()
            if self._to_skip.passes:  # This one was done before the checkpoint.
                self._to_skip = self._to_skip._replace(passes=self._to_skip.passes - 1)
                context_of(self).is_between_passes = True
                return
        loop = _Loop()
        try:
            iterator = self._begin_pass(loop, loader, None)
            while self._begin_next_step(iterator):
                loop.steps += 1
                yield self.state.batch
                loop.undo = None
                state = self.state
                if self._over_batches is loop:
                    loop.had_output = state.output is not None
                    self._end_step()
                elif self.should_terminate:
                    return
                else:  # It was finished early, but the program has come back to it.
                    if loop.owns_run and not self._is_in_run:
                        message = (
                            "A loop over `batches` goes on after the trainer's step, or a logger's close, had ended it."
                        )
                        context_of(self).errors.announce_once("came back", f"{message} It goes on as a new run.")
                    self._end_loop_over_batches()
                    loop = _Loop()
                    self._begin_pass(loop, loader, iterator)
        except BaseException as error:
            self._on_leaving(loop, error)
            raise
        loop.undo = None
        self._end_loop_over_batches()

    def _begin_epochs(self, loop: _Loop, done: int, max_epochs: int) -> None:
        self.state.epoch = done
        self._lone_passes = 0
        self._over_epochs = loop
        super().begin_run(max_epochs)

    def _begin_pass(self, loop: _Loop, loader: Any, iterator: Iterator[Any] | None) -> Iterator[Any]:
        state = self.state
        state.dataloader = loader
        loop.owns_run = not self._is_in_run
        self._over_batches = loop
        if loop.owns_run:
            super().begin_run(state.epoch + 1)
            loop.undo = self._snapshot() if iterator is None else None
        else:
            self._end_step()  # One that an error cut short, which the user has caught.
        length_before = self.state.epoch_length
        self._pass_length = self._get_data_length(loader) if iterator is None else None
        self.state.epoch_length = self._pass_length
        if not self._is_in_epoch:
            self._lone_passes += loop.owns_run
            self._begin_epoch()
        elif self._was_saved_as_done:
            context_of(self).errors.report(
                "second pass",
                "A checkpoint has taken this epoch for done, and now another loop over `batches` begins in it. A "
                "resume from that checkpoint would leave this loop out. Don't save at the end of the earlier loop.",
            )
        context_of(self).is_between_passes = False
        skipped = self._to_skip.batches
        self._to_skip = Place()
        if iterator is not None:
            return iterator
        fresh: Iterator[Any] = iter(loader)
        # Accelerate's loaders all have that method, but keep their place only if they were asked to.
        keeps_its_place = hasattr(loader, "load_state_dict") and getattr(loader, "use_stateful_dataloader", True)
        if skipped and (fresh is loader or keeps_its_place or self._pass_length not in (length_before, None)):
            announce(f"The epoch resumes after {skipped:,} batches. This loader goes on from where it is.")
            self._pass_length = self.state.epoch_length = length_before
            return fresh
        return itertools.islice(fresh, skipped, None)

    def _snapshot(self) -> Callable[[], None]:
        """Gives a function that puts the counters back, should this pass be only a peek at one batch."""
        state = self.state
        counters = (state.iteration, state.epoch, state.epoch_length, self._lone_passes, self._resume_at)

        def undo() -> None:
            state.iteration, state.epoch, state.epoch_length, self._lone_passes, self._resume_at = counters
            self._was_loaded = self._began_loaded
            self._is_in_epoch = False

        return undo

    def _begin_next_step(self, iterator: Iterator[Any]) -> bool:
        if self.should_terminate or self.should_terminate_single_epoch:
            return False
        self.state.batch = None
        self._await_batch()
        try:
            batch = next(iterator)
        except StopIteration:
            return False
        self._begin_step(batch)
        self._is_in_step = not (self.should_terminate or self.should_terminate_single_epoch)
        return self._is_in_step

    def _on_leaving(self, loop: _Loop, error: BaseException) -> None:
        if not isinstance(error, GeneratorExit):  # A handler or the loader has raised.
            self._finish_loop(loop, error)
        elif loop in (self._over_batches, self._over_epochs):
            line = left_loops.line_of_the_loop()
            loop.had_body = line != loop.line  # Unlike `next(iter(engine.batches(loader)))`.
            finish = functools.partial(self._finish_loop, loop)
            # The garbage collector may close a trainer's loop in the middle of a later evaluation.
            must_wait = functools.partial(running.is_looping_inside, self)
            owners = (self, vars(self)["state"])
            is_tracked = bool(context_of(self).writers)
            left_loops.waiting[loop] = left_loops.LeftLoop(finish, must_wait, owners, line, loop.thread, is_tracked)

    def _finish_held_loop(self, error: BaseException | None) -> None:
        loop = self._over_epochs or self._over_batches
        if loop is None:
            super()._finish_held_loop(error)
        elif loop.thread == threading.get_ident():  # Else it may be in the middle of a step.
            self._finish_loop(loop, None if error is loop.earlier_error else error)

    def _finish_loop(self, loop: _Loop, error: BaseException | None) -> None:
        """`error` is the one that has left it, if any."""
        if loop not in (self._over_batches, self._over_epochs):
            return
        if error is None:
            (self._end_loop_over_batches if loop is self._over_batches else self._end_all_loops)()
        elif loop.owns_run:
            self._drop_run(running.status_after(error))
        else:
            self._over_batches = context_of(self).observations = None

    def _end_loop_over_batches(self) -> None:
        has_output = self.state.output is not None  # This use of the state may itself end the loop.
        loop = self._over_batches
        if loop is None:
            return
        self._over_batches = None
        # `zip` may fetch a batch that the body never sees, and a caught error may have come before the output was set.
        if self._is_in_step and not has_output and (loop.had_output or has_ignite_metrics(self)):
            self._is_in_step = False
        looks_like_a_peek = not loop.had_body and not has_output and context_of(self).observations is None
        if loop.undo and looks_like_a_peek:
            loop.undo()
            self._drop_run(None)
        elif loop.owns_run and loop.steps == 1 and not self._is_in_step and not has_output and has_ignite_metrics(self):
            self._drop_run(None)  # They would raise, having seen nothing.
        elif loop.owns_run:
            self._end_run_of_the_loop()
        else:
            self._end_pass()

    def _end_all_loops(self) -> None:
        self._end_loop_over_batches()
        if self._over_epochs:
            self._end_run_of_the_loop()

    def _end_run_of_the_loop(self) -> None:
        left_loops.waiting.pop(self._over_epochs, None)
        self._over_epochs = None
        try:
            super().end_run()
        except BaseException as error:
            self._drop_run(running.status_after(error))
            raise

    def _drop_run(self, status: str | None) -> None:
        for loop in (self._over_epochs, self._over_batches):
            left_loops.waiting.pop(loop, None)
        self._over_epochs = self._over_batches = None
        super()._drop_run(status)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no loop."""
        left_loops.finish(self)
        return {**vars(self), "_over_epochs": None, "_over_batches": None, "_is_in_run": False}
