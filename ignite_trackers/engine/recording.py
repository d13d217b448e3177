"""Losses and metrics from anywhere inside a step."""

import sys
import traceback
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import is_capturing
from ignite_trackers.core.errors import describe
from ignite_trackers.engine import left_loops, running
from ignite_trackers.engine.context import EngineContext, context_of
from ignite_trackers.engine.reducer import ensure_reducer
from ignite_trackers.windows.observations import Observations
from ignite_trackers.windows.parser import REDUCTIONS
from ignite_trackers.windows.stats import MetricKey

_OPERATOR = "ignite_trackers::record"

# A mean leaves the choice to the reducer's `reductions`.
_GROUPS = {
    (section, reduction): MetricKey(section, reduction="" if reduction == "mean" else reduction)
    for section in ("loss", "metrics")
    for reduction in REDUCTIONS
}


def record_loss(key: str, value: Any, *, weight: Any = None) -> None:
    """Add an observation of `loss-{tag}/{key}` to the window of the tracked engine whose step is running.

    Call it at any depth, such as in a module's `forward`. Outside a step it does nothing. It never waits for the GPU.

    Args:
        key: the loss's name.
        value: a number, or a vector of as many observations.
        weight: its weight in the mean, such as a number of tokens. By default that is the batch's size, or 1 for each
            element of a vector. A vector may have a vector of weights.

    Example:
        >>> def step(engine, batch):
        ...     record_loss("mse", model(batch).square().mean())
        >>> trainer = Engine(step)
        >>> with setup_tracking("runs/a", trainer, trackers=["jsonl"]):
        ...     state = trainer.run(loader)
        >>> len(read_run("runs/a").scalars("loss-train/mse"))
        1
    """
    _record("loss", key, value, weight, "mean")


def record_metric(key: str, value: Any, *, weight: Any = None, reduction: str = "mean") -> None:
    """Like `record_loss`, for `metrics-{tag}/{key}`. The `reduction` is "mean", "sum", "min", "max" or "last".

    Example:
        >>> trainer = Engine(lambda engine, returns: record_metric("return", returns))
        >>> with setup_tracking("runs/a", trainer, trackers=["jsonl"]):
        ...     state = trainer.run([[10, 20, 30], [100]])
        >>> read_run("runs/a").scalars("metrics-train/return")
        [(2, 40.0)]
    """
    _record("metrics", key, value, weight, reduction)


def _record(section: str, key: str, value: Any, weight: Any, reduction: str) -> None:
    if not isinstance(key, str):
        raise TypeError(f"key must be a string, not {type(key).__name__}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if torch.compiler.is_compiling():
        _record_in_graph(section, key, value, weight, reduction)
    elif running.runs:
        _observe(section, key, value, weight, reduction)


def _observe(section: str, key: str, value: Any, weight: Any, reduction: str) -> None:
    if left_loops.waiting:  # Finishing them may change whose step is running.
        left_loops.finish(running.stepping_engine())
    engine = running.stepping_engine()
    if engine is None or value is None or is_replay():
        return
    context = context_of(engine)
    with context.lock:
        ensure_reducer(engine)
        if is_capturing():
            context.errors.report_value(key, "a CUDA graph replays no Python. Record its output after the replay")
            return
        observations = context.observations = context.observations or Observations()
        try:
            observations.add(_GROUPS[section, reduction], key, value, weight)
        except Exception as error:
            context.errors.report_value(key, error if isinstance(error, (TypeError, ValueError)) else describe(error))
            return
        if (section, key) not in context.recorded or (section, key) in observations.first_places:
            _check_closure(context, observations.first_places, section, key)
        context.recorded.add((section, key))


def _check_closure(context: EngineContext, places: dict[Any, list[int]], section: str, key: str) -> None:
    """In a key's first step, notice whether an optimizer calls its closure again, as L-BFGS and SAM do."""
    lines: list[int] = []
    place: list[int] = []
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_name == "step":
            lines.append(line)
        elif frame.f_globals.get("__name__") == "torch.optim.optimizer":  # It wraps each optimizer's `step`.
            place = lines[:]
    if places.setdefault((section, key), place) != place:
        context.errors.report(
            "closure",
            f"The optimizer runs its closure several times in a step, and {key!r} is recorded each time. So its curve "
            "is the mean over all those trial weights, and differs from the loss that `optimizer.step` returns. To "
            "log that loss and its parts, record them only in the closure's first call of each step.",
        )


def is_replay() -> bool:
    """Whether this forward pass is traced, or run again for activation checkpointing. A gradient's hook is neither."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    if torch._C._current_graph_task_id() == -1:  # Only this private call tells whether a backward pass is running.
        return False
    if torch.is_grad_enabled():
        return True
    frame: Any = sys._getframe()  # The module may have turned gradients off around its metrics.
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith("torch.autograd.graph"):
        if module.rpartition(".")[2].startswith("checkpoint"):
            return True
        frame = frame.f_back
    return False


# Under torch.compile the call becomes an operator in the graph, which runs `_observe` each time. So it breaks no graph.


def _record_in_graph(section: str, key: str, value: Any, weight: Any, reduction: str) -> None:
    is_exporting = hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()
    if isinstance(value, (torch.Tensor, int, float, list, tuple, np.ndarray)) and not is_exporting:
        weight = None if weight is None else _as_tensor(weight)
        torch.ops.ignite_trackers.record(section, key, _as_tensor(value), weight, reduction)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # By its name, since the compiler of torch 2.4 can't trace `hasattr` on a tensor.
        tensor: Any = value
        return (tensor.to_local() if type(tensor).__name__ == "DTensor" else tensor).detach()
    if isinstance(value, (list, tuple)):
        return torch.stack([_as_tensor(item) for item in value]) if value else torch.zeros(0)
    # Not `torch.tensor`: the compiler would take that for a constant, and run the operator on it while it traces.
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else torch.scalar_tensor(value, dtype=torch.float64)


def _while_compiling(*_: Any) -> None:
    """Keep the operator out of CUDA graphs, which replay no Python. Inductor misses the tag of one that has effects."""
    from torch._inductor import config

    listed = getattr(config, "custom_should_partition_ops", [_OPERATOR])
    if _OPERATOR not in listed:
        config.custom_should_partition_ops = [*listed, _OPERATOR]


def _define_operator() -> Any:
    # Only this private call keeps an operator without a result from being dropped as dead code.
    from torch._higher_order_ops import effects

    library: Any = torch.library.Library("ignite_trackers", "FRAGMENT")
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    library.define("record(str section, str key, Tensor value, Tensor? weight, str reduction) -> ()", tags=tags)
    library.impl("record", _observe, "CompositeExplicitAutograd")
    torch.library.register_fake(_OPERATOR, _while_compiling, lib=library)
    effects._register_effectful_op(torch.ops.ignite_trackers.record.default, effects._EffectType.ORDERED)
    return library


_library = _define_operator()
