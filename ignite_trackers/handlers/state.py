"""What handlers read from an engine's state: the step at which they write, its metrics and its times."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning, describe
from ignite_trackers.engine.context import EPOCH_TIME, RUN_TIME, context_of
from ignite_trackers.engine.fresh_metrics import has_ignite_metrics
from ignite_trackers.windows.outputs import SECTIONS

StepTransform = Callable[[Engine, Any], Any]


class _OneIterationBack:
    """An engine as it was before its current iteration. Ignite counts an iteration as it begins."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.state = copy.copy(engine.state)
        self.state.iteration -= 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def step_for(engine: Any, event: Any, transform: StepTransform | None, errors: ErrorReporter) -> int:
    """If the transform gives no integer, a float is rounded down, and Ignite's counter stands in for all else."""
    if engine.state.iteration == context_of(engine).abandoned:
        engine = _OneIterationBack(engine)
    if transform is not None:
        step: Any = None
        try:
            step = transform(engine, event)
            return as_step(step, "the result of global_step_transform")
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            is_float = isinstance(step, float) and abs(step) < 2**63
            used = (
                "It is rounded down; use // to say so"
                if is_float
                else "Ignite's own counter is used; return an integer"
            )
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


def as_metric_names(metric_names: str | Iterable[str] | None) -> list[str] | None:
    """None stands for all."""
    if metric_names == "all":
        return None
    if metric_names is None:
        return []
    if isinstance(metric_names, str) or not isinstance(metric_names, Iterable):
        raise TypeError(f'metric_names must be a list of names or "all", not {metric_names!r}')
    return list(metric_names)


def check_metric_names(names: list[str], engine: Engine, tag: str, errors: ErrorReporter) -> None:
    known = list(engine.state.metrics)
    for name in names:
        if name not in known:
            message = f"The engine {tag!r} has no metric {name!r}. Attach it, or choose metric_names among {known}."
            errors.report(("metric_names", tag, name), message)


def check_for_loss(engine: Engine, tag: str, errors: ErrorReporter) -> None:
    """For an output without any number. A trainer from which none can be had is most likely a mistake."""
    output = engine.state.output
    has_section = isinstance(output, Mapping) and not SECTIONS.keys().isdisjoint(output)
    if not (has_section or engine.state.metrics or has_ignite_metrics(engine) or context_of(engine).recorded):
        errors.report(
            ("no loss", tag),
            f"No loss was found in the output of {tag!r}, a {type(output).__name__}. Pass "
            "output_transform=lambda output: ... to pick it out, or call record_loss in the step.",
        )
