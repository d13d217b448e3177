"""Which tracked engines are in a run, and whose step is running."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core import at_exit
from ignite_trackers.core.errors import announce
from ignite_trackers.engine.context import context_of

# Engines may fire events of their own within the step, as MONAI's do.
_OUTSIDE_THE_STEP = {event.name for event in Events} - {Events.ITERATION_STARTED.name}

_BETWEEN_EPOCHS = (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)

LOADING = "loading a batch"

# The thread and the engine of each run, the innermost last.
runs: list[tuple[int, "weakref.ref[Engine]"]] = []

# The loops of `LoopEngine`s that were left, the innermost first, each with its thread and with what finishes it.
left_loops: dict[object, tuple[int, Callable[[BaseException | None], object]]] = {}


_finishing: set[int] = set()  # The threads that are at it. The handlers of an inner loop must not finish the outer.


def finish_left_loops() -> None:
    """Those of this thread. If an error is being handled, that is what has left them."""
    error = sys.exc_info()[1]
    if not isinstance(error, GeneratorExit):  # Else Python would swallow a handler's error, and Ctrl-C.
        finish_left_loops_after(None if isinstance(error, StopIteration) else error)


def finish_left_loops_after(error: BaseException | None) -> None:
    thread = threading.get_ident()
    if thread in _finishing:
        return
    try:
        _finishing.add(thread)
        for loop, (its_thread, finish) in list(left_loops.items()):
            if its_thread == thread and loop in left_loops:
                del left_loops[loop]
                finish(error)
    finally:
        _finishing.discard(thread)


def begin_run(engine: Engine) -> None:
    if left_loops:
        finish_left_loops()
    end_run(engine)
    runs.append((threading.get_ident(), weakref.ref(engine)))
    context_of(engine).status = "interrupted"


def ensure_run(engine: Engine) -> None:
    if not any(reference() is engine for _, reference in runs[:]):
        begin_run(engine)


def end_run(engine: Engine | None) -> None:
    for entry in runs[:]:
        if entry[1]() in (engine, None) and entry in runs:
            runs.remove(entry)
    if engine is not None:
        context_of(engine).status = None


def abort_run(engine: Engine, error: BaseException) -> None:
    """For a `LoopEngine`, which knows the error that has ended its run."""
    end_run(engine)
    context_of(engine).status = "failed" if isinstance(error, Exception) else "interrupted"


def engines_in(thread: int) -> list[Engine]:
    """Those that are in a run in that thread, the innermost first."""
    engines = [reference() for owner, reference in reversed(runs[:]) if owner == thread]
    return [engine for engine in engines if engine is not None and _is_alive(engine)]


def enclosing_engines(engine: Engine) -> list[Engine]:
    return [other for other in engines_in(threading.get_ident()) if other is not engine]


def place_of_enclosing_run(engine: Engine) -> str:
    """Where the trainer stands that runs this engine, in terms that hold on all ranks, however uneven the shards."""
    for outer in enclosing_engines(engine):
        if exchange := context_of(outer).exchange:
            event = outer.last_event_name
            # On another rank the same iteration may lie in another epoch.
            if event == Events.ITERATION_COMPLETED and not context_of(outer).is_between_passes:
                return f"{exchange.run}/iteration {outer.state.iteration}"
            return f"{exchange.run}/{outer.state.epoch}/{event.name if event in _BETWEEN_EPOCHS else 'within'}"
    return ""


def phase_of(engine: Any) -> tuple[str, bool]:
    """What it is doing, and whether that is the user's own business between the steps, which can take any time."""
    if is_in_step(engine):
        return "in the step", False
    # After a pass of a LoopEngine, the last event is still that of the batch that didn't come.
    if engine.last_event_name == Events.GET_BATCH_STARTED and not context_of(engine).is_between_passes:
        return LOADING, False
    return "between the steps", True


def status_of(engine: Any) -> str | None:
    """How its run stands if it hasn't come to its end: "failed" after an error, and else "interrupted"."""
    generator = getattr(engine, "_internal_run_generator", None)
    status = context_of(engine).status
    return "failed" if status and generator is not None and generator.gi_frame is None else status


def pulse() -> list[int]:
    """Changes whenever a tracked engine of this process gets on."""
    return [engine.state.iteration for _, reference in runs[:] if (engine := reference()) is not None]


def stepping_engine() -> Engine | None:
    """The innermost of this thread. A thread without a run, such as `DataParallel` starts, works for the only other."""
    thread = threading.get_ident()
    current = runs[:]
    threads = {owner for owner, _ in current}
    if thread in threads or len(threads) == 1:
        for owner, reference in reversed(current):
            engine = reference()
            if engine is not None and (owner == thread or thread not in threads) and is_in_step(engine):
                return engine
    return None


def is_in_step(engine: Any) -> bool:
    if getattr(engine.last_event_name, "name", None) in _OUTSIDE_THE_STEP or not _is_alive(engine):
        return False
    # The step's timer also knows whether the handlers of ITERATION_STARTED are over.
    timer = context_of(engine).step_timer()
    return timer is None or bool(timer.running)


def _is_alive(engine: Any) -> bool:
    """An error fires no event, but it ends the generator in which Ignite keeps its run."""
    generator = getattr(engine, "_internal_run_generator", None)
    return generator is None or bool(generator.gi_running)


@at_exit.before_the_loggers
def _finish_the_last_loops() -> None:
    error = at_exit.scripts_error()
    if error is None and left_loops and runs:
        announce(
            "The program ended right after it had left a loop, which counts as finished. To tell `break` from "
            "`sys.exit`, use the logger in a `with` block."
        )
    finish_left_loops_after(error)
