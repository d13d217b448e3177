"""An Ignite engine for a loop that the user writes."""

import dis
import inspect
import itertools
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NoReturn, TypeVar

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import announce
from ignite_trackers.engine import running
from ignite_trackers.engine.context import context_of

T = TypeVar("T")

# The instructions with which Python lets go of an iterator, none of which can raise.
_LEAVES_A_LOOP = ("POP_TOP", "POP_ITER", "END_FOR", "STORE_FAST", "STORE_NAME", "DELETE_")


class LoopEngine(Engine):
    """An engine whose loop is yours. It fires Ignite's events, so handlers, metrics and `Checkpoint` work on it.

    The body of the loop over `batches` is the step. Log there with `record_loss` and `record_metric`, or set
    `state.output`, which Ignite's metrics read. After `break`, the iteration and the epoch count as completed. After an
    error, as in Ignite, nothing is fired.

    Example:
        >>> trainer = LoopEngine()
        >>> with setup_tracking("runs/a", trainer, log_every_iters=4, trackers=["jsonl"]):
        ...     for epoch in trainer.epochs(2):
        ...         for batch in trainer.batches(loader):
        ...             record_loss("mse", model(batch).square().mean())
        >>> [step for step, _ in read_run("runs/a").scalars("loss-train/mse")]
        [4, 8]
    """

    interrupt_resume_enabled = False

    def __init__(self) -> None:
        super().__init__(_the_loops_body)
        self._in_epochs = False
        self._in_step = False
        self._was_loaded = False
        self._epoch_is_open = False
        self._done_in_epoch = 0
        self._to_skip = 0
        self._run_began = self._epoch_began = 0.0
        self._failure: BaseException | None = None

    def epochs(self, max_epochs: int) -> Iterable[int]:
        """One run, which gives the epochs' numbers from 1 to `max_epochs`, or from where a loaded state stands."""
        if as_step(max_epochs, "max_epochs") < 0:
            raise ValueError(f"max_epochs can't be negative, but is {max_epochs}")
        return _Loop(lambda: self._epochs(max_epochs), lambda: max_epochs - self._first_epoch(max_epochs))

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """One iteration for each batch. Outside `epochs` it is a run of one pass, and the counters carry on.

        After a resume in the middle of an epoch, the batches that were done are loaded and skipped. An iterator, and a
        loader with a `load_state_dict` or of another length than before, go on from where they are.
        """
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches takes a loader or another iterable, not a {type(loader).__name__}")
        return _Loop(lambda: self._batches(loader), lambda: len(loader))  # type: ignore[arg-type]

    def run(self, *args: Any, **kwargs: Any) -> NoReturn:
        """A `LoopEngine` has no step function to run."""
        raise TypeError("A LoopEngine is run by your own loop: `for batch in engine.batches(loader): ...`")

    def state_dict(self) -> "OrderedDict[str, Any]":
        """Ignite's keys, and the place in the epochs, which may differ in length."""
        is_midway = self._epoch_is_open and self._done_in_epoch != self.state.epoch_length
        done = self._done_in_epoch if is_midway else self._to_skip
        place = {"epochs_done": self.state.epoch - is_midway, "batches_done": done}
        return OrderedDict({**super().state_dict(), **place})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It also takes the state of an ordinary engine."""
        state = self.state
        if "epochs_done" in state_dict:
            for key in ("iteration", "epoch_length", "max_epochs", *self.state_dict_user_keys):
                setattr(state, key, state_dict[key])
            state.epoch = state_dict["epochs_done"]
            self._to_skip = state_dict["batches_done"]
        else:
            super().load_state_dict(state_dict)
            self._to_skip = state.iteration % (state.epoch_length or 1)
        self._epoch_is_open = False
        self._was_loaded = True

    def _first_epoch(self, max_epochs: int) -> int:
        """As in Ignite, a run that has finished starts over. One that was loaded as finished has nothing left."""
        is_done = self.state.epoch >= max_epochs
        return min(self.state.epoch, max_epochs) if self._was_loaded or not is_done else 0

    def _epochs(self, max_epochs: int) -> Iterator[int]:
        driver = _driver()
        state = self.state
        if not self._was_loaded and state.epoch >= max_epochs:
            state.epoch = state.iteration = 0
        state.max_epochs = max_epochs
        self._begin_run()
        self._in_epochs = True
        try:
            while state.epoch < max_epochs and not self.should_terminate:
                self._begin_epoch()
                if not self.should_terminate:
                    yield state.epoch
                self._end_epoch()
        except GeneratorExit:
            self._after_leaving(driver, self._end_epoch, self._end_run)
            return
        finally:
            self._in_epochs = False
        self._end_run()

    def _batches(self, loader: Any) -> Iterator[Any]:
        driver = _driver()
        is_own_run = not self._in_epochs
        state = self.state
        state.dataloader = loader
        if is_own_run:
            state.max_epochs = state.epoch + 1
            self._begin_run()
        else:
            self._complete_step()  # One that an error cut short, which the user has caught.
        iterator = self._resumed(loader)
        if is_own_run:
            self._begin_epoch()
        endings = [self._end_pass, self._end_epoch, self._end_run] if is_own_run else [self._end_pass]
        try:
            while self._begin_step(iterator):
                yield state.batch
                self._complete_step()
        except GeneratorExit:
            self._after_leaving(driver, *endings)
            return
        for end in endings:
            end()

    def _resumed(self, loader: Any) -> Iterator[Any]:
        length = self._get_data_length(loader)
        iterator: Iterator[Any] = iter(loader)
        is_as_before = length == self.state.epoch_length or length is None
        skipped = self._to_skip
        if skipped and (iterator is loader or hasattr(loader, "load_state_dict") or not is_as_before):
            announce(f"The epoch resumes after {skipped:,} batches. This loader goes on from where it is.")
            return iterator
        self.state.epoch_length = length
        return itertools.islice(iterator, skipped, None)

    def _begin_run(self) -> None:
        self._raise_failure()
        self._in_step = False
        self.should_terminate = self.should_terminate_single_epoch = False
        self._init_timers(self.state)
        self._run_began = time.time()
        max_epochs = self.state.max_epochs
        self._fire_event(Events.STARTED)
        self.state.max_epochs = max_epochs  # A handler may have loaded a checkpoint.
        self._was_loaded = False

    def _begin_epoch(self) -> None:
        self.state.epoch += 1
        self._epoch_is_open = True
        self._done_in_epoch = self._to_skip
        self._epoch_began = time.time()
        self._fire_event(Events.EPOCH_STARTED)

    def _begin_step(self, iterator: Iterator[Any]) -> bool:
        state = self.state
        if self.should_terminate or self.should_terminate_single_epoch:
            return False
        state.batch = None
        self._fire_event(Events.GET_BATCH_STARTED)
        try:
            state.batch = next(iterator)
        except StopIteration:
            return False
        state.output = None
        self._fire_event(Events.GET_BATCH_COMPLETED)
        state.iteration += 1
        self._to_skip = 0
        self._done_in_epoch += 1
        self._fire_event(Events.ITERATION_STARTED)
        self._in_step = not (self.should_terminate or self.should_terminate_single_epoch)
        return self._in_step

    def _complete_step(self) -> None:
        self._raise_failure()
        if self._in_step:
            self._in_step = False
            self._fire_event(Events.ITERATION_COMPLETED)

    def _end_pass(self) -> None:
        self._complete_step()
        if self.should_terminate_single_epoch:
            self._fire_event(Events.TERMINATE_SINGLE_EPOCH, iter_counter=self._done_in_epoch)
        if not self.should_terminate:  # A checkpoint that is saved from here on resumes with the next epoch.
            self.state.epoch_length = self.state.epoch_length or self._done_in_epoch or None
            self._epoch_is_open = False
            self._to_skip = 0

    def _end_epoch(self) -> None:
        self._complete_step()
        skips_event = self.should_terminate_single_epoch == "skip_epoch_completed"
        self.should_terminate_single_epoch = False
        if self.should_terminate and self._epoch_is_open:
            return
        self._epoch_is_open = False
        self.state.times[Events.EPOCH_COMPLETED.name] = time.time() - self._epoch_began
        if not skips_event:
            self._fire_event(Events.EPOCH_COMPLETED)

    def _end_run(self) -> None:
        if self.should_terminate:
            self._fire_event(Events.TERMINATE)
        self.state.times[Events.COMPLETED.name] = time.time() - self._run_began
        if self.should_terminate != "skip_completed":
            self._fire_event(Events.COMPLETED)

    def _after_leaving(self, driver: tuple[int, int], *endings: Callable[[], None]) -> None:
        """The loop was left early. Python only prints an error from here, so the run or the logger raises it."""
        if not _was_left_on_purpose(driver):
            context_of(self).observations = None
            if self._end_run in endings:
                running.end_run(self)
            return
        try:
            for ending in endings:
                ending()
        except Exception as error:
            if self._end_run not in endings:
                self._failure = error
            elif context_of(self).loggers:
                context_of(self).errors.hold(error)
            else:
                raise

    def _raise_failure(self) -> None:
        failure = self._failure
        self._failure = None
        if failure:
            raise failure


def _the_loops_body(engine: Engine, batch: Any) -> None:
    """Ignite needs a step function, though this one is never called."""


def _driver() -> tuple[int, int]:
    """The frame and the instruction of the `for` that is asking one of our generators for its next item."""
    frame = sys._getframe(2)
    return id(frame), frame.f_lasti


def _was_left_on_purpose(driver: tuple[int, int]) -> bool:
    """`break`, `return` and an error all just close the loop's generator. Only the caller's instruction differs."""
    frame: Any = sys._getframe(3)
    while frame:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        # At the loop's own FOR_ITER, a wrapper such as `zip` or `islice` has come to its own end.
        if instruction.startswith(_LEAVES_A_LOOP) or (
            instruction == "FOR_ITER" and driver == (id(frame), frame.f_lasti)
        ):
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # A generator may be a wrapper, such as tqdm's.
            return False
        frame = frame.f_back
    return False


class _Loop(Generic[T]):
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
