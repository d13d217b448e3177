"""A run's settings as plain data, whatever object they came in."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from typing import Any

import numpy as np

from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning, describe
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.keys import MAX_DEPTH, MAX_KEYS, key_text
from ignite_trackers.core.libraries import is_instance
from ignite_trackers.core.shapes import named_values, public_attributes

_LARGEST_ARRAY = 1000


def as_mapping(config: Any) -> Mapping[Any, Any]:
    """Named values of any shape, or an object's attributes. One that keeps them private may have a `to_dict`."""
    if (fields := named_values(config)) is not None:
        return fields
    if isinstance(config, type):
        return {name: getattr(config, name) for name in dir(config) if _is_setting(name, getattr(config, name))}
    if isinstance(config, (Sequence, os.PathLike)) or not (hasattr(config, "__dict__") or hasattr(config, "__slots__")):
        raise TypeError(f"config must be a mapping, a dataclass or a namespace, not {type(config).__name__}")
    for method in ("to_dict", "as_dict", "flag_values_dict"):
        if hasattr(type(config), method) and isinstance(fields := getattr(config, method)(), Mapping):
            return fields
    return public_attributes(config) or _Unreadable(type(config).__name__)


class _Unreadable(dict[str, Any]):
    def __init__(self, kind: str) -> None:
        self.kind = kind


def _is_setting(name: str, value: Any) -> bool:
    return not name.startswith("_") and not callable(value) and not hasattr(value, "__get__")


def plain_config(config: Any, errors: ErrorReporter, name: str = "config") -> dict[str, Any]:
    """A copy made of dicts, lists, strings, finite numbers, booleans and None, which strict JSON can hold."""
    fields = as_mapping(config)
    if isinstance(fields, _Unreadable):
        errors.report("config", f"No settings were found in the config, a {fields.kind}. Pass them as a dict.")
    plain = _Converter(errors).plain(fields, name, ())
    return plain if isinstance(plain, dict) else {}


class _Converter:
    def __init__(self, errors: ErrorReporter) -> None:
        self._errors = errors
        self._budget = MAX_KEYS

    def plain(self, value: Any, path: str, parents: tuple[int, ...]) -> Any:
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, (np.ndarray, np.generic)) or is_instance(value, "torch", "Tensor"):
            small = math.prod(value.shape) <= _LARGEST_ARRAY
            value = value.tolist() if small else f"{type(value).__name__} of shape {tuple(value.shape)}"
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        identity = id(value)
        if not isinstance(value, tuple) and (fields := named_values(value)) is not None:
            value = fields
        if isinstance(value, (str, bytes, range)) or not isinstance(value, (Mapping, Sequence, Set)):
            return storable(str(value))
        if identity in parents or len(parents) >= MAX_DEPTH:
            return self._refuse(path, f"it contains itself, or is nested more than {MAX_DEPTH} levels deep")
        self._budget -= len(value)
        if self._budget < 0:
            return self._refuse("config", f"a config has at most {MAX_KEYS:,} values, and the rest were left out")
        parents = (*parents, identity)
        if isinstance(value, Mapping):
            return {storable(key_text(key)): self._item(value, key, path, parents) for key in value}
        items = sorted(value, key=str) if isinstance(value, Set) else value
        return [self._item(items, index, path, parents) for index in range(len(items))]

    def _item(self, container: Any, key: Any, path: str, parents: tuple[int, ...]) -> Any:
        try:
            return self.plain(container[key], f"{path}/{key}", parents)  # OmegaConf interpolates here.
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            return self._refuse(f"{path}/{key}", describe(error).partition("\n")[0])

    def _refuse(self, path: str, reason: str) -> str:
        self._errors.report_value(path, reason)
        return "(not logged)"


def config_rows(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a plain config, under keys joined with `/`."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from config_rows(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def with_long_numbers_as_text(value: Any) -> Any:
    """For a destination that rounds a whole number which 64 bits with a sign can't hold, as many seeds are."""
    if isinstance(value, dict):
        return {key: with_long_numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_long_numbers_as_text, value))
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value
