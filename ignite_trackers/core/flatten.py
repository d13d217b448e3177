"""Finds the single numbers in a user's mapping, without reading any from a device."""

import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import is_dtensor, is_masked, real_array
from ignite_trackers.core.keys import MAX_DEPTH, MAX_KEYS, key_text

PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
DUPLICATE = "it is a second value for that key in one write, and the first was kept. Rename one of them"

_MANY_VALUES = 8
_device_index = torch.Tensor.get_device  # The quickest test: it is -1 on the host.


def read_plain(values: Mapping[Any, Any], on_host: list[float], on_device: dict[int, torch.Tensor]) -> bool:
    """Add the values of a dict of plain numbers and tensors as floats or, by their position, as tensors on a device.

    It runs at every iteration, and is several times quicker than `FlatValues`. False, with nothing added, for all else.
    """
    if type(values) is not dict or len(values) > MAX_KEYS:
        return False
    items = values.values()
    host_before = len(on_host)
    device_before = len(on_device)
    try:
        if (
            len(items) > _MANY_VALUES
            and PLAIN_TENSORS.issuperset(map(type, items))
            and max(map(_device_index, items)) < 0
        ):
            on_host += map(float, map(torch.Tensor.item, items))
            return True
        for value in items:
            if type(value) is float:
                on_host.append(value)
            elif type(value) is int:
                on_host.append(float(value))
            elif type(value) not in PLAIN_TENSORS or value.is_sparse:
                break
            elif value.is_cpu:
                on_host.append(float(value.item()))
            elif value.ndim or value.is_complex() or value.is_meta or value.is_quantized:
                break
            else:
                on_device[len(on_host) + len(on_device)] = value
        else:
            return True
    except (RuntimeError, TypeError, OverflowError):  # Several elements, a complex number, or a huge integer.
        pass
    del on_host[host_before:]
    while len(on_device) > device_before:
        on_device.popitem()
    return False


def as_scalar(value: Any) -> float | torch.Tensor | None:
    """A float, or a detached 0-d tensor if reading it would wait for a device. None if `value` is no scalar."""
    try:
        if type(value) is float:
            return value
        if type(value) in PLAIN_TENSORS and value.is_cpu and not value.is_sparse:  # A loss, mostly.
            return float(value.item())
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            if is_masked(value):
                return None
            data = real_array(value)
            if any(length != 1 for length in (*value.shape, *data.shape)):
                return None
            if isinstance(data, torch.Tensor) and not data.is_cpu:
                return data.reshape(()) if data.ndim else data
            return float(data.item())
        return float(value) if isinstance(value, (numbers.Real, Decimal)) else None
    except (TypeError, RuntimeError, OverflowError, ValueError):
        return None  # The caller tries it as media next, which gives the better message.


class FlatValues:
    """The leaves of a nested mapping, under keys joined with `/`.

    Attributes:
        scalars: floats, and 0-d tensors on a device, which still belong to the caller.
        partial: for each scalar of which this rank holds only a part, its DTensor.
        non_scalars: everything else that is not None, unread.
        refused: keys that can't be taken, with the reason.
    """

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.scalars: dict[str, Any] = {}
        self.partial: dict[str, Any] = {}
        self.non_scalars: dict[str, Any] = {}
        self.refused: dict[str, str] = {}
        self._visited = 0
        self._add_mapping("", values, ())

    def _add_mapping(self, prefix: str, values: Mapping[Any, Any], parents: tuple[int, ...]) -> None:
        self._visited += len(values)
        if id(values) in parents:
            self.refused[prefix[:-1]] = "the mapping contains itself"
        elif len(parents) >= MAX_DEPTH:
            self.refused[prefix[:-1]] = f"it is nested more than {MAX_DEPTH} levels deep"
        elif self._visited > MAX_KEYS:
            self.refused[prefix[:-1]] = f"one record takes at most {MAX_KEYS:,} keys"
        else:
            for key, value in values.items():
                if type(value) in PLAIN_TENSORS or not isinstance(value, Mapping):  # The first is quicker.
                    self._add_leaf(prefix + key_text(key), value)
                elif self._visited <= MAX_KEYS:  # One refusal stands for all that follow.
                    self._add_mapping(f"{prefix}{key_text(key)}/", value, (*parents, id(values)))

    def _add_leaf(self, key: str, value: Any) -> None:
        if value is None or (type(value) not in PLAIN_TENSORS and is_masked(value) and value.mask.all()):
            return
        if key in self.scalars or key in self.non_scalars:
            self.refused[key] = DUPLICATE
            return
        scalar = as_scalar(value[0] if type(value) in (list, tuple) and len(value) == 1 else value)
        if scalar is None:
            self.non_scalars[key] = value
            return
        self.scalars[key] = scalar
        if is_dtensor(value) and any(placement.is_partial() for placement in value.placements):
            self.partial[key] = value
