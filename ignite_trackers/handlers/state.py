"""What handlers read from an engine's state and from optimizers."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import as_step
from ignite_trackers.metrics.parser import SECTIONS

StepTransform = Callable[[Engine, Any], Any]

RUN_TIME = Events.COMPLETED.name
EPOCH_TIME = Events.EPOCH_COMPLETED.name


def step_for(engine: Engine, event: Any, transform: StepTransform | None) -> int:
    if transform is None:
        return as_step(engine.state.get_event_attrib_value(event))
    return as_step(transform(engine, event), "the result of global_step_transform")


def state_times(engine: Engine, only_epoch: bool) -> dict[str, Any]:
    """`state.times` without the whole run's, and without the 0.0 that stands for an epoch that has not ended."""
    times = engine.state.times
    chosen = {EPOCH_TIME: times[EPOCH_TIME]} if times.get(EPOCH_TIME) else {}
    if not only_epoch:
        chosen.update(
            {key: times[key] for key in times if times[key] is not None and key not in (RUN_TIME, EPOCH_TIME)}
        )
    return chosen


def state_metrics(engine: Engine, chosen: Mapping[Any, Any]) -> dict[Any, Any]:
    """The `chosen` of `state.metrics`, each once. Ignite stores a metric that is a mapping both whole and flattened."""
    metrics = engine.state.metrics
    once = {}
    for name, value in chosen.items():
        if name in SECTIONS and metrics is engine.state.output:  # type: ignore[comparison-overlap]
            continue
        if isinstance(value, Mapping):
            value = {key: item for key, item in value.items() if metrics.get(key) is not item or item is value}
        once[name] = value
    return once


def as_optimizers(optimizer: Any) -> dict[str, Any]:
    """Optimizers by the prefix of their keys: "" for a single one, and "{name}/" for those in a mapping."""
    if optimizer is None:
        return {}
    named = optimizer if isinstance(optimizer, Mapping) else {None: optimizer}
    for candidate in named.values():
        if not hasattr(candidate, "param_groups"):
            raise TypeError(f"expected an optimizer or a dict of optimizers, not {type(candidate).__name__}")
    return {"" if name is None else f"{name}/": candidate for name, candidate in named.items()}


def learning_rates(optimizers: Mapping[str, Any]) -> dict[str, Any]:
    rates = {}
    for prefix, optimizer in optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            name = group.get("name")
            key = f"{prefix}{index if name is None else name}"
            rates[f"{key}-{index}" if key in rates else key] = group.get("lr")
    return rates
