"""Flattens a user's mapping and sorts its entries into host numbers, device numbers and the rest."""

import numbers
import operator
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import is_dtensor, real_array

MAX_DEPTH = 32
MAX_KEYS = 100_000
PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
DUPLICATE = "it is a second value for that key in one write, and the first was kept"


def as_step(step: Any, source: str = "step") -> int:
    """Any integer type as an `int`. A float or a bool is a mistake, and is never rounded."""
    if type(step) is not int:
        is_bool = isinstance(step, (bool, np.bool_)) or getattr(step, "dtype", None) is torch.bool
        try:
            step = operator.index(None if is_bool else step)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{source} must be an integer, but is {step!r} ({type(step).__name__})") from None
    if not -(2**63) <= step < 2**63:
        raise ValueError(f"{source} must fit in 64 bits, but is {step}")
    return int(step)


def as_scalar(value: Any) -> float | torch.Tensor | None:
    """A float, or a detached 0-d tensor if reading it would wait for a device. None if `value` is no scalar."""
    try:
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            data = real_array(value)
            if any(length != 1 for length in (*value.shape, *data.shape)):
                return None
            if isinstance(data, torch.Tensor) and not data.is_cpu:
                return data.reshape(()) if data.ndim else data
            return float(data.item())
        return float(value) if isinstance(value, (numbers.Real, Decimal)) else None
    except (TypeError, RuntimeError, OverflowError, ValueError):
        return None  # Whoever tries it as media says what is wrong with it.


def key_text(key: object) -> str:
    return key.name if isinstance(key, Enum) and not isinstance(key, str) else str(getattr(key, "_value_", key))


class Entries:
    """The leaves of a nested mapping, under keys joined with `/`.

    Attributes:
        host: numbers that cost nothing to read.
        device: 0-d tensors on an accelerator. They still belong to the caller.
        shares: for each scalar DTensor of which this rank holds only a part, that DTensor.
        other: everything else that is not None, unread.
        refused: keys that can't be taken, with the reason.
    """

    __slots__ = ("_visited", "device", "host", "other", "refused", "shares")

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.host: dict[str, float] = {}
        self.device: dict[str, torch.Tensor] = {}
        self.shares: dict[str, Any] = {}
        self.other: dict[str, Any] = {}
        self.refused: dict[str, str] = {}
        self._visited = 0
        if not self._take_usual(values):
            self.host, self.device = {}, {}
            self._take("", values, ())

    def _take_usual(self, values: Mapping[Any, Any]) -> bool:
        """A flat dict of strings to numbers and 0-d tensors, in a tenth of the time. False for anything else."""
        if type(values) is not dict or len(values) > MAX_KEYS:
            return False
        host = self.host
        for key, value in values.items():
            if type(key) is not str:
                return False
            if type(value) in PLAIN_TENSORS:
                if value.ndim or value.is_sparse:
                    return False
                if value.is_cpu:
                    try:
                        value = value.item()
                    except RuntimeError:
                        return False
                elif not (value.is_complex() or value.is_meta or value.is_quantized):
                    self.device[key] = value
                    continue
            if type(value) is not float:
                if type(value) is not int or value.bit_length() > 64:
                    return False
                value = float(value)
            host[key] = value
        return True

    def _take(self, prefix: str, values: Mapping[Any, Any], parents: tuple[int, ...]) -> None:
        self._visited += len(values)
        if id(values) in parents:
            self.refused[prefix[:-1]] = "the mapping contains itself"
        elif len(parents) >= MAX_DEPTH:
            self.refused[prefix[:-1]] = f"it is nested more than {MAX_DEPTH} levels deep"
        elif self._visited > MAX_KEYS:
            self.refused[prefix[:-1]] = f"one record takes at most {MAX_KEYS:,} keys"
        else:
            for key, value in values.items():
                if self._visited > MAX_KEYS and isinstance(value, Mapping):
                    continue  # Said once already.
                self._take_one(prefix + key_text(key), value, (*parents, id(values)))

    def _take_one(self, key: str, value: Any, parents: tuple[int, ...]) -> None:
        if value is None:
            return
        if isinstance(value, Mapping):
            self._take(key + "/", value, parents)
            return
        if key in self.host or key in self.device or key in self.other:
            self.refused[key] = DUPLICATE
            return
        scalar = as_scalar(value[0] if type(value) in (list, tuple) and len(value) == 1 else value)
        if scalar is None:
            self.other[key] = value
            return
        if isinstance(scalar, float):
            self.host[key] = scalar
        else:
            self.device[key] = scalar
        if is_dtensor(value) and any(placement.is_partial() for placement in value.placements):
            self.shares[key] = value
