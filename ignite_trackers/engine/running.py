"""Which tracked engines are in a run, and whose step is running."""

import threading
import weakref
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine.context import context_of

# Engines may fire events of their own within the step, as MONAI's do.
_OUTSIDE_THE_STEP = {event.name for event in Events} - {Events.ITERATION_STARTED.name}

LOADING = "loading a batch"

# The thread and the engine of each run, the innermost last.
runs: list[tuple[int, "weakref.ref[Engine]"]] = []


def begin_run(engine: Engine) -> None:
    end_run(engine)
    runs.append((threading.get_ident(), weakref.ref(engine)))


def ensure_run(engine: Engine) -> None:
    for _, reference in runs[:]:
        if reference() is engine:
            return
    begin_run(engine)


def end_run(engine: Engine | None) -> None:
    for entry in runs[:]:
        if entry[1]() in (engine, None) and entry in runs:
            runs.remove(entry)


def engines_in(thread: int) -> list[Engine]:
    """Those that are in a run in that thread, the innermost first."""
    engines = [reference() for owner, reference in reversed(runs[:]) if owner == thread]
    return [engine for engine in engines if engine is not None and _is_alive(engine)]


def enclosing_engines(engine: Engine) -> list[Engine]:
    return [other for other in engines_in(threading.get_ident()) if other is not engine]


def phase_of(engine: Any) -> tuple[str, bool]:
    """What it is doing, and whether that is the user's own business between the steps, which can take any time."""
    if is_in_step(engine):
        return "in the step", False
    # After a pass of a LoopEngine, the last event is still that of the batch that didn't come.
    if engine.last_event_name == Events.GET_BATCH_STARTED and getattr(engine, "_epoch_is_open", True):
        return LOADING, False
    return "between the steps", True


def status_of(engine: Any) -> str | None:
    """How its run stands if it hasn't come to its end: "failed" after an error, and else "interrupted"."""
    if not any(reference() is engine for _, reference in runs[:]):
        return None
    generator = getattr(engine, "_internal_run_generator", None)
    return "failed" if generator is not None and generator.gi_frame is None else "interrupted"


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
