"""Finds the values to log in what a step returned and in the engine's state, and touches nothing else there."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import as_scalar

OutputTransform = Callable[[Any], Any]

SECTIONS = {"loss_dict": "loss", "metrics_dict": "metrics", "timings_dict": "timing"}


def output_sections(
    engine: Engine, transform: OutputTransform | None, errors: ErrorReporter
) -> dict[str, Mapping[Any, Any]]:
    """The step's "loss", "metrics" and "timing" values, each only if it has them."""
    output: Any = engine.state.output
    if output is None:
        return {}
    if transform is not None:
        try:
            output = transform(output)
        except Exception as error:
            errors.report(("transform", transform), f"output_transform failed: {describe(error)}")
            return {}
    if type(output) is not dict and not isinstance(output, Mapping):
        return {} if as_scalar(output) is None else {"loss": {"loss": output}}
    sections, sectioned = {}, False
    for name, section in SECTIONS.items():
        if name in output:
            values, sectioned = output[name], True
            if type(values) is dict or isinstance(values, Mapping):
                sections[section] = values
            elif values is not None:
                errors.report_value(name, f"it must be a mapping, not a {type(values).__name__}")
    if sectioned or output is engine.state.metrics:
        return sections
    return {"loss": _scalar_entries(output, vars(engine).setdefault("_trackers_batch_keys", set()))}


def _scalar_entries(output: Mapping[Any, Any], batch_keys: set[Any]) -> dict[Any, Any]:
    """A key that has held a whole batch is no loss, even when the last batch has one sample."""
    scalars = {}
    for key, value in output.items():
        if key in batch_keys:
            continue
        if as_scalar(value) is not None:
            scalars[key] = value
        elif hasattr(value, "shape"):
            batch_keys.add(key)
    return scalars


def state_metrics(engine: Engine, chosen: Mapping[Any, Any]) -> dict[Any, Any]:
    """The `chosen` of `state.metrics`, where Ignite stores a mapping both flattened and whole, with each entry once."""
    metrics = engine.state.metrics
    return {
        name: (
            {key: item for key, item in value.items() if metrics.get(key) is not item or item is value}
            if isinstance(value, Mapping)
            else value
        )
        for name, value in chosen.items()
        if not (name in SECTIONS and metrics is engine.state.output)  # type: ignore[comparison-overlap]
    }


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
