"""What handlers read from an engine's state."""

from collections.abc import Collection, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.windows.outputs import SECTIONS

RUN_TIME = Events.COMPLETED.name
EPOCH_TIME = Events.EPOCH_COMPLETED.name


def state_times(engine: Engine, only_epoch: bool) -> dict[str, Any]:
    """`state.times` without the whole run's, and without the 0.0 that stands for an epoch that has not ended."""
    times = engine.state.times
    chosen = {EPOCH_TIME: times[EPOCH_TIME]} if times.get(EPOCH_TIME) else {}
    if not only_epoch:
        chosen.update(
            {key: times[key] for key in times if times[key] is not None and key not in (RUN_TIME, EPOCH_TIME)}
        )
    return chosen


def state_metrics(engine: Engine, chosen: Mapping[Any, Any], names: Collection[str] | None) -> dict[Any, Any]:
    """The `chosen` of `state.metrics` that have one of the `names`, if any are given.

    Each comes once, although Ignite stores a metric that is a mapping both whole and flattened.
    """
    metrics = engine.state.metrics
    if names is not None:
        metrics = {name: metrics[name] for name in names if name in metrics}
    once = {}
    for name, value in chosen.items():
        if name not in metrics or (name in SECTIONS and engine.state.metrics is engine.state.output):  # type: ignore[comparison-overlap]
            continue
        if isinstance(value, Mapping):
            value = {key: item for key, item in value.items() if metrics.get(key) is not item or item is value}
        once[name] = value
    return once
