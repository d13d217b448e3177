"""Finds the losses, metrics and timings in what a step returned, and touches nothing else there."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import widest_float
from ignite_trackers.core.errors import SEE_THE_TRACEBACK, ErrorReporter, describe
from ignite_trackers.core.flatten import PLAIN_TENSORS, as_scalar
from ignite_trackers.core.keys import words_of
from ignite_trackers.core.shapes import named_values
from ignite_trackers.windows.stats import MetricKey

OutputTransform = Callable[[Any], Any]
Group = tuple[MetricKey, Mapping[Any, Any]]

LOSS = MetricKey("loss")
METRICS = MetricKey("metrics")
TIMING = MetricKey("timing")
SECTIONS = {"loss_dict": LOSS, "metrics_dict": METRICS, "timings_dict": TIMING}
_SECTION_ITEMS = tuple(SECTIONS.items())
_LOSSES = re.compile(r"\bloss(es|\d*)\b(?!.* (masks?|weights?|scales?|index|indices|logits)$)")


def find_groups(
    state: Any, transform: OutputTransform | None, batch_keys: set[Any], errors: ErrorReporter
) -> list[Group]:
    """The sections of `state.output`, each only if it has one. `batch_keys` gains the keys that hold whole batches."""
    output = state.output
    if transform is not None and output is not None:
        try:
            output = transform(output)
        except Exception as error:
            errors.report(
                ("transform", transform), f"output_transform failed: {describe(error)}. {SEE_THE_TRACEBACK}", error
            )
            return []
    if type(output) is not dict:
        if _is_scalar(output):
            return [(LOSS, {"loss": output})]
        output = None if output is None else errors.attempt("Reading the step's output", _as_mapping, output)
        if output is None:
            return []
    groups: list[Group] = []
    sections = 0
    for name, group in _SECTION_ITEMS:
        if name in output:
            sections += 1
            values = output[name]
            if type(values) is dict or (values := named_values(values)) is not None:
                groups.append((group, values))
            elif output[name] is not None:
                errors.report_value(name, f"it must be a mapping, not a {type(output[name]).__name__}")
    if output is state.metrics or 0 < sections == len(output):
        return groups
    if not sections:
        return [(LOSS, _scalar_entries(output, batch_keys))]
    beside = _scalar_entries({key: output[key] for key in output if _names_a_loss(key)}, batch_keys)
    by_group = dict(groups)
    return list({**by_group, LOSS: {**beside, **by_group.get(LOSS, {})}}.items()) if beside else groups


def _as_mapping(output: Any) -> Mapping[Any, Any] | None:
    if (fields := named_values(output)) is not None:
        return fields
    if isinstance(output, (list, tuple)):
        return _merge_samples(output)
    return {"loss": output.loss} if "loss" in getattr(output, "__dict__", ()) else None


def _merge_samples(items: Any) -> Mapping[Any, Any] | None:
    """An output that has been split into a mapping for each sample, as MONAI's is. Its other numbers are labels."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return None
    merged = {}
    for key in filter(_names_a_loss, items[0]):
        scalars: list[Any] = [as_scalar(item.get(key)) for item in items]
        if not any(scalar is None for scalar in scalars):
            is_repeated = all(item[key] is items[0][key] for item in items)
            merged[key] = scalars[0] if is_repeated else sum(scalars) / len(scalars)
    return merged


def _names_a_loss(key: Any) -> bool:
    return isinstance(key, str) and "loss" in key.lower() and key not in SECTIONS


def _scalar_entries(output: Mapping[Any, Any], batch_keys: set[Any]) -> dict[Any, Any]:
    """A key that has held a whole batch is no loss, even when the last batch has one sample."""
    scalars = {}
    for key, value in output.items():
        if key in batch_keys:
            continue
        if _is_scalar(value):
            scalars[key] = value
        elif _names_a_loss(key) and (mean := _mean_of_losses(key, value)) is not None:
            scalars[key] = mean
        elif getattr(value, "shape", ()):
            batch_keys.add(key)
    return scalars


@functools.lru_cache(maxsize=256)
def _names_losses(key: str) -> bool:
    """Unlike `loss_mask` or `gloss`."""
    return _LOSSES.search(words_of(key)) is not None


def _mean_of_losses(key: str, value: Any) -> Any:
    """Of a loss for each sample, or for each device as `DataParallel` gives it. None for all else."""
    if not _names_losses(key):
        return None
    if type(value) in PLAIN_TENSORS and value.is_floating_point() and value.layout == torch.strided and value.numel():
        return value.detach().mean(dtype=widest_float(value.device))
    if type(value) is np.ndarray and value.dtype.kind == "f" and value.size:
        return float(value.mean(dtype=float))
    if type(value) in (list, tuple) and value and all(map(_is_scalar, value)):
        return sum(map(as_scalar, value)) / len(value)  # type: ignore[arg-type]
    return None


def _is_scalar(value: Any) -> bool:
    """The usual cases come first, because `as_scalar` takes microseconds."""
    if type(value) is float or (type(value) in PLAIN_TENSORS and not value.ndim and value.is_floating_point()):
        return True
    return value is not None and as_scalar(value) is not None
