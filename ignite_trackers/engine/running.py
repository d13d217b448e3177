"""Which tracked engines are in a run, and whose step is running."""

import threading
import weakref
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine import left_loops
from ignite_trackers.engine.attachment import RUN_ENDS, Order
from ignite_trackers.engine.context import context_of, new_attachment

# Engines may fire events of their own within the step, as MONAI's do.
_OUTSIDE_THE_STEP = {event.name for event in Events if event is not Events.ITERATION_STARTED}

_BETWEEN_EPOCHS = (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)

_HAS_HANDLERS_THAT_EVALUATE = (
    Events.STARTED | Events.EPOCH_STARTED | Events.EPOCH_COMPLETED | Events.ITERATION_COMPLETED
)
_GOES_ON = (
    Events.ITERATION_COMPLETED
    | Events.EPOCH_COMPLETED
    | Events.GET_BATCH_STARTED
    | Events.GET_BATCH_COMPLETED
    | Events.TERMINATE
    | Events.COMPLETED
)

LOADING = "loading a batch"

# The thread and the engine of each run, the innermost last.
runs: list[tuple[int, "weakref.ref[Engine]"]] = []


def begin_run(engine: Engine) -> None:
    left_loops.finish()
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
    if engine is not None and context_of(engine).status:
        context_of(engine).status = None
        for outer in enclosing_engines(engine)[:1]:  # An evaluation between two steps is no wait for data.
            if (timer := context_of(outer).data_timer()) and timer.running:
                timer.start()


def status_after(error: BaseException | None) -> str:
    return "failed" if isinstance(error, Exception) else "interrupted"


def watch_engines_around(inner: Engine) -> None:
    """So that a `LoopEngine`'s run that was left is finished before one of those goes on, and so at its own step."""
    for outer in enclosing_engines(inner):
        if "inner loops" not in context_of(outer).attachments:
            watching = new_attachment(outer, "inner loops")
            # This one comes first, so that it still joins the handlers of the event that is being fired.
            watching.on(_HAS_HANDLERS_THAT_EVALUATE, _finish_loops_inside, Order.LAST_MEASURE)
            watching.on(_GOES_ON, _finish_loops_inside, Order.FINISH_INNER_LOOPS)
            watching.on(RUN_ENDS, lambda engine: context_of(engine).detach("inner loops"), Order.START_CLOCKS)


def _finish_loops_inside(outer: Engine) -> None:
    left_loops.finish()
    finish_held_loops(_engines_inside(outer), beside=outer)


def finish_held_loops(engines: list[Engine], beside: Engine) -> None:
    for engine in engines:
        finish = context_of(engine).finish_held_loop
        if finish and _share_a_logger(engine, beside):
            finish(None)


def is_looping_inside(outer: Engine, used: object) -> bool:
    """Whether `used` is an engine, or its state, that began within this run and is in a loop that hasn't been left."""
    left = [loop.owners[0] for loop in list(left_loops.waiting.values())]
    for engine in _engines_inside(outer):
        if engine not in left and (used is engine or used is vars(engine)["state"]):
            return context_of(engine).finish_held_loop is not None and _share_a_logger(engine, outer)
    return False


def _share_a_logger(engine: Engine, other: Engine) -> bool:
    """Two that don't may be taking turns, as in a `zip`, so neither ends the other's loop."""
    return not set(context_of(engine).writers).isdisjoint(context_of(other).writers)


def _engines_inside(outer: Engine) -> list[Engine]:
    engines = engines_in(threading.get_ident())
    return engines[: engines.index(outer)] if outer in engines else []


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
    event = engine.last_event_name
    # The usual event is told by identity, since reading an enum's name is slow.
    is_outside = event is not Events.ITERATION_STARTED and getattr(event, "name", None) in _OUTSIDE_THE_STEP
    if is_outside or not _is_alive(engine):
        return False
    # The step's timer also knows whether the handlers of ITERATION_STARTED are over.
    timer = context_of(engine).step_timer()
    return timer is None or bool(timer.running)


def _is_alive(engine: Any) -> bool:
    """An error fires no event, but it ends the generator in which Ignite keeps its run."""
    generator = getattr(engine, "_internal_run_generator", None)
    return generator is None or bool(generator.gi_running)
