"""What handlers read from an engine's state."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning, describe
from ignite_trackers.metrics.outputs import SECTIONS

StepTransform = Callable[[Engine, Any], Any]

RUN_TIME = Events.COMPLETED.name
EPOCH_TIME = Events.EPOCH_COMPLETED.name


def step_for(engine: Engine, event: Any, transform: StepTransform | None, errors: ErrorReporter) -> int:
    """If the transform gives no integer, a float is rounded down, and Ignite's counter stands in for all else."""
    if transform is not None:
        step: Any = None
        try:
            step = transform(engine, event)
            return as_step(step, "the result of global_step_transform")
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            is_float = isinstance(step, float) and abs(step) < 2**63
            used = "It is rounded down; use // to say so" if is_float else "Ignite's own counter is used"
            errors.report("global_step_transform", f"global_step_transform failed: {describe(error)}. {used}.", error)
            if is_float:
                return int(step // 1)
    return as_step(engine.state.get_event_attrib_value(event))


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
