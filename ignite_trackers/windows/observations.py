"""Numbers that are given in the middle of a step, and wait for its end, when the batch's size is known."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import is_dtensor, is_masked, real_array, to_device, widest_float
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.windows.stats import MetricKey


class Row(NamedTuple):
    """Numbers of one weight, by group and name. A weight of None is the batch's size."""

    weight: Any
    groups: dict[MetricKey, dict[str, Any]]


class Vector(NamedTuple):
    """Many observations of one key, with a weight for each, as arrays on one device."""

    key: MetricKey
    values: Any
    weights: Any


class Observations:
    """Packs them into few rows, since a row costs about the same however many numbers it has."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.vectors: list[Vector] = []
        self.first_places: dict[Any, list[int]] = {}  # For keys that are new: from where in an optimizer they came.
        self._next_row: dict[tuple[MetricKey, str], int] = {}

    def add(self, group: MetricKey, name: str, value: Any, weight: Any) -> None:
        """Takes a copy. It raises if the value or the weight is no real number or vector."""
        scalar = _copy_scalar(value)
        if group.reduction == "last":  # Only one can count, and its weight doesn't matter.
            self._next_row.pop((group, name), None)
            for row in self.rows:
                row.groups.get(group, {}).pop(name, None)
            values = [scalar] if scalar is not None else _copy_vector(value)[-1:]
            for last in values:
                self._add_scalar(group, name, last, None)
        elif scalar is not None:
            self._add_scalar(group, name, scalar, None if weight is None else _copy_weight(weight))
        elif len(values := _copy_vector(value)):
            self.vectors.append(Vector(group._replace(name=name), *_with_weights(values, weight)))

    def end_batch(self, weight: Any) -> None:
        """Those so far that have no weight of their own get this one, that of their batch."""
        self.first_places = {}  # Lightning runs only a step's last batch inside the optimizer.
        self.rows = [row._replace(weight=weight) if row.weight is None else row for row in self.rows]

    def as_output(self) -> list[tuple[MetricKey, Any]]:
        """Its groups, if a step could have returned them: each key once, at the batch's weight. Else none."""
        is_one_row = len(self.rows) == 1 and self.rows[0].weight is None and not self.vectors
        return list(self.rows[0].groups.items()) if is_one_row else []

    def _add_scalar(self, group: MetricKey, name: str, scalar: Any, weight: Any) -> None:
        index = self._next_row.get((group, name), 0)
        while index < len(self.rows) and not _is_same_weight(self.rows[index].weight, weight):
            index += 1
        if index == len(self.rows):
            self.rows.append(Row(weight, {}))
        self.rows[index].groups.setdefault(group, {})[name] = scalar
        self._next_row[group, name] = index + 1


class EarlierBatches:
    """Those of a step that adds up the gradients of several, before its last."""

    def __init__(self) -> None:
        self.weights: list[Any] = []
        self._waited = 0.0

    def add(self, weight: Any, observations: Observations | None, waited: float) -> None:
        self.weights.append(weight)
        self._waited += waited
        if observations:
            observations.end_batch(weight)

    def add_up(self, last_weight: Any, observations: Observations | None, times: dict[str, float]) -> Any:
        """Gives the step's weight. In `times`, its waits for data move from the step's time to that for data."""
        self.add(last_weight, observations, 0)
        total = sum(self.weights)
        if self._waited and times.get("secs_per_iter", 0) > self._waited:
            times["secs_per_iter"] -= self._waited
            times["num_iter_per_sec"] = 1 / times["secs_per_iter"]
            times["secs_per_get_batch"] = times.get("secs_per_get_batch", 0) + self._waited
        self.weights = []
        self._waited = 0.0
        return total


def _is_same_weight(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) is float and first == second)


def _copy_scalar(value: Any) -> Any:
    """None for all else. A vector of length one is a vector: its observation has the weight 1."""
    if type(value) is float:
        return value
    if getattr(value, "ndim", 0) or isinstance(value, (list, tuple)):
        return None
    if is_dtensor(value):  # The parser knows what a rank's share of it means.
        return value.detach().clone()
    scalar = as_scalar(value)
    return scalar.clone() if isinstance(scalar, torch.Tensor) else scalar


def _copy_weight(weight: Any) -> Any:
    scalar = as_scalar(weight)
    if isinstance(scalar, torch.Tensor):
        return scalar.to(widest_float(scalar.device), copy=True)
    if scalar is None or not 0 <= scalar < math.inf:
        raise ValueError(f"its weight must be one number from 0 up, not {weight!r:.60}")
    return scalar


def _copy_vector(value: Any) -> Any:
    array = real_array(value.compressed() if is_masked(value) else value)
    if isinstance(array, np.ndarray):
        return array.astype(float).reshape(-1)
    vector = array.to(widest_float(array.device), copy=True).reshape(-1)
    return vector.numpy() if vector.is_cpu else vector


def _with_weights(values: Any, weight: Any) -> tuple[Any, Any]:
    weights = np.ones(1) if weight is None else _copy_vector(weight)
    if len(weights) not in (1, len(values)):
        raise ValueError(f"it has {len(values)} values and {len(weights)} weights")
    if isinstance(weights, np.ndarray) and not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("its weights must be numbers from 0 up")
    if isinstance(values, np.ndarray) and isinstance(weights, np.ndarray):
        return values, np.broadcast_to(weights, values.shape)
    device: Any = (values if isinstance(values, torch.Tensor) else weights).device
    values, weights = (to_device(each, device) if isinstance(each, np.ndarray) else each for each in (values, weights))
    return values, weights.to(device).expand(len(values))
