"""An Ignite engine for a loop that the user writes.

Python doesn't tell a generator whether its loop was left by `break` or by an error, and tells it nothing at all while a
wrapper such as `enumerate` holds on to it. So a loop that was left is finished later, by what the program does next:

- If its generator was closed: at the next use of a tracked engine, of its state or of a logger. If an error is being
  handled then, that error has left the loop, and nothing is fired.
- If not: when the engine around it goes on, when its own engine begins another loop, or when the logger closes.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ignite.engine import Events, State

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import announce
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import Attachment, Order
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.step_engine import Place, StepEngine

T = TypeVar("T")

# The events by which an engine shows that it has gone on, so that a loop which ran inside it is over.
_GOES_ON = (
    Events.TERMINATE
    | Events.COMPLETED
    | Events.EPOCH_STARTED
    | Events.EPOCH_COMPLETED
    | Events.GET_BATCH_STARTED
    | Events.ITERATION_COMPLETED
)


@dataclass(eq=False)
class _Loop:
    """One `for` over `epochs` or `batches`.

    Attributes:
        owns_run: whether the run ends with it.
        takes_turns: whether it went on after it seemed to be left, as in a `zip` with another engine's loop.
        earlier_error: the error that was being handled when it began, which is not one that can have left it.
    """

    owns_run: bool = True
    takes_turns: bool = False
    steps: int = 0
    had_results: bool = False
    thread: int = field(default_factory=threading.get_ident)
    earlier_error: BaseException | None = field(default_factory=lambda: sys.exc_info()[1])


class _LoopState(State):
    """For a program that keeps the state in a variable, and reads the metrics after a `break`."""

    @property
    def metrics(self) -> dict[str, Any]:
        if running.left_loops:
            running.finish_left_loops()
        return vars(self)["metrics"]  # type: ignore[no-any-return]

    @metrics.setter
    def metrics(self, metrics: dict[str, Any]) -> None:
        vars(self)["metrics"] = metrics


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

    def __init__(self) -> None:
        self._over_epochs: _Loop | None = None
        self._over_batches: _Loop | None = None
        self._watching: Attachment | None = None
        self._lone_passes = 0  # Those outside `epochs` since its last call. It doesn't count them as its own.
        self._before_peek: tuple[int, int | None, Place, bool] | None = None
        super().__init__()
        self.state = _LoopState()

    @property
    def state(self) -> State:
        """Ignite's state."""
        if running.left_loops:
            running.finish_left_loops()
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    def epochs(self, max_epochs: int) -> Iterable[int]:
        """One run, which gives the epochs' numbers from 1 to `max_epochs`, or from where a loaded state stands."""
        if as_step(max_epochs, "max_epochs") < 0:
            raise ValueError(f"max_epochs can't be negative, but is {max_epochs}")
        return _Iterable(lambda: self._epochs(max_epochs), lambda: self._epochs_left(max_epochs))

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """One iteration for each batch. Outside `epochs` it is a run of one pass, and the counters carry on.

        After a resume in the middle of an epoch, the batches that were done are loaded and skipped. An iterator, and a
        loader with a `load_state_dict` or of another length than before, go on from where they are.
        """
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches takes a loader or another iterable, not a {type(loader).__name__}")
        return _Iterable(lambda: self._batches(loader), lambda: len(loader))  # type: ignore[arg-type]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It also takes the state of an ordinary engine."""
        if self._over_batches in running.left_loops:
            self._undo_peek()
        self._before_peek = None
        super().load_state_dict(state_dict)
        self._lone_passes = 0

    def _epochs_left(self, max_epochs: int) -> int:
        """As in Ignite, a run that has finished starts over. One that was loaded as finished has nothing left."""
        done = self._state.epoch - self._lone_passes
        return max(max_epochs - done, 0) if self._was_loaded or done < max_epochs else max_epochs

    def _epochs(self, max_epochs: int) -> Iterator[int]:
        self._undo_peek()
        self._finish_loops()
        self.state.epoch = max(self.state.epoch - self._lone_passes, 0)
        self._lone_passes = 0
        loop = self._over_epochs = _Loop()
        try:
            self._begin_run_of(loop, max_epochs)
            while self.state.epoch < max_epochs and not self.should_terminate:
                self._begin_epoch()
                epoch = self.state.epoch
                if not self.should_terminate:
                    yield epoch
                if self._over_epochs is loop:
                    self._finish_batches()
                    self.end_epoch()
                elif self.should_terminate or epoch == max_epochs:
                    return
                else:  # It was taken for left, which must not change what is trained.
                    self._finish_loops()
                    self.state.epoch = epoch
                    self._lone_passes = 0
                    loop = self._over_epochs = _Loop(takes_turns=True)
                    self._begin_run_of(loop, max_epochs)
        except BaseException as error:
            self._on_leaving(loop, error)
            raise
        self._finish_loops()

    def _batches(self, loader: Any) -> Iterator[Any]:
        running.finish_left_loops()
        self._finish_batches()
        if self._is_in_epoch and self._is_in_run and self._to_skip.passes:  # It was done before the checkpoint.
            self._to_skip = self._to_skip._replace(passes=self._to_skip.passes - 1)
            context_of(self).is_between_passes = True
            return
        loop = _Loop()
        try:
            iterator = self._begin_pass(loop, loader, None)
            while self._begin_next_step(iterator):
                loop.steps += 1
                yield self._state.batch
                if running.left_loops:
                    running.finish_left_loops()
                if self._over_batches is loop:
                    loop.had_results = self._step_has_results()
                    self._end_step()
                elif self.should_terminate:
                    return
                else:  # It was taken for left, which must not change what is trained.
                    self._finish_batches()
                    loop = _Loop(takes_turns=True)
                    self._begin_pass(loop, loader, iterator)
        except BaseException as error:
            self._on_leaving(loop, error)
            raise
        self._before_peek = None
        self._finish_batches()

    def _begin_run_of(self, loop: _Loop, max_epochs: int) -> None:
        self.begin_run(max_epochs)
        context_of(self).finish_loops = self._finish_unless_in_use
        for outer in running.enclosing_engines(self)[:1] if not loop.takes_turns else ():
            self._watching = new_attachment(outer)
            self._watching.on(_GOES_ON, lambda _: self._finish_loops(), Order.FINISH_INNER_LOOPS)

    def _begin_pass(self, loop: _Loop, loader: Any, iterator: Iterator[Any] | None) -> Iterator[Any]:
        state = self.state
        state.dataloader = loader
        loop.owns_run = not self._is_in_run
        self._over_batches = loop
        if loop.owns_run:
            self._before_peek = (state.iteration, state.epoch_length, self._resume_at, self._was_loaded)
            self._begin_run_of(loop, state.epoch + 1)
        else:
            self._end_step()  # One that an error cut short, which the user has caught.
        length_before = self.state.epoch_length
        self.state.epoch_length = self._get_data_length(loader) if iterator is None else length_before
        if not self._is_in_epoch:
            self._lone_passes += loop.owns_run
            self._begin_epoch()
        elif self._was_saved_as_done:
            context_of(self).errors.report(
                "second pass",
                "A checkpoint has taken this epoch for done, and now another loop over `batches` begins in it. A "
                "resume from that checkpoint would leave this loop out. In the first epoch, save after the last loop.",
            )
        context_of(self).is_between_passes = False
        skipped = self._to_skip.batches
        self._to_skip = Place()
        if iterator is not None:
            return iterator
        fresh: Iterator[Any] = iter(loader)
        has_changed = self.state.epoch_length not in (length_before, None)
        if skipped and (fresh is loader or hasattr(loader, "load_state_dict") or has_changed):
            announce(f"The epoch resumes after {skipped:,} batches. This loader goes on from where it is.")
            self.state.epoch_length = length_before
            return fresh
        return itertools.islice(fresh, skipped, None)

    def _begin_next_step(self, iterator: Iterator[Any]) -> bool:
        if self.should_terminate or self.should_terminate_single_epoch:
            return False
        self._state.batch = None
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
            self._finish(loop, error)
        elif loop in (self._over_batches, self._over_epochs):
            running.left_loops[loop] = (loop.thread, lambda error: self._finish(loop, error))

    def _finish(self, loop: _Loop, error: BaseException | None) -> None:
        """`error` is the one that is being handled, if any."""
        if loop not in (self._over_batches, self._over_epochs):
            return
        if error is None or error is loop.earlier_error:
            (self._finish_batches if loop is self._over_batches else self._finish_loops)()
            return
        context_of(self).observations = None
        if loop.owns_run:
            self._let_go_of_run()
            running.abort_run(self, error)
        self._over_batches = None

    def _finish_unless_in_use(self, error: BaseException | None) -> None:
        """For the logger's close, which another thread may call while this one trains."""
        loop = self._over_epochs or self._over_batches
        if loop and (loop.thread == threading.get_ident() or loop in running.left_loops):
            self._finish(loop, error)

    def _finish_batches(self) -> None:
        loop = self._over_batches
        if loop is None:
            return
        self._over_batches = None
        running.left_loops.pop(loop, None)
        has_results = self._step_has_results() or context_of(self).fed_early == self._state.iteration
        if loop.steps > 1 or has_results:
            self._before_peek = None
        # `zip` and `takewhile` fetch a batch that the body never sees. Without an output, Ignite's metrics would fail.
        if loop.had_results and not has_results:
            self._is_in_step = False
        if loop.owns_run:
            self._finish_loops(has_run=True)
        else:
            self._end_pass()

    def _finish_loops(self, has_run: bool = False) -> None:
        if self._over_epochs is None and not has_run:
            self._finish_batches()
            return
        try:
            self._finish_batches()
            self.end_run()
        except BaseException as error:
            running.abort_run(self, error)
            raise
        finally:
            self._let_go_of_run()

    def _let_go_of_run(self) -> None:
        running.left_loops.pop(self._over_epochs, None)
        running.left_loops.pop(self._over_batches, None)
        self._over_epochs = self._over_batches = context_of(self).finish_loops = None
        self._is_in_run = self._is_in_step = False
        if self._watching:
            self._watching.remove()
            self._watching = None

    def _undo_peek(self) -> None:
        """`next(iter(engine.batches(loader)))` is a look at one batch, and no training."""
        loop = self._over_batches
        if loop and (loop.steps != 1 or context_of(self).observations is not None or self._state.output is not None):
            return
        if self._before_peek and self._over_epochs is None and (loop or not self._is_in_run):
            self._let_go_of_run()
            running.end_run(self)
            self._is_in_epoch = False
            state = self._state
            state.iteration, state.epoch_length, self._resume_at, self._was_loaded = self._before_peek
        self._before_peek = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no loop."""
        return {**vars(self), "_over_epochs": None, "_over_batches": None, "_watching": None, "_is_in_run": False}


class _Iterable(Generic[T]):
    """Each `for` gets a generator of its own, which ends with that loop even if a progress bar holds on to this."""

    def __init__(self, start: Callable[[], Iterator[T]], length: Callable[[], int]) -> None:
        self._start = start
        self._length = length
        self._for_next: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._for_next or self._start()

    def __next__(self) -> T:
        self._for_next = self._for_next or self._start()
        return next(self._for_next)

    def __len__(self) -> int:
        return self._length()
