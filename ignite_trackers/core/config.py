"""A run's settings as plain data, whatever object they came in."""

import dataclasses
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

_LARGEST_ARRAY = 1000


def as_mapping(config: Any) -> Mapping[Any, Any]:
    """A mapping, a dataclass, an `argparse.Namespace` or any object with attributes."""
    if isinstance(config, Mapping):
        return config
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(config, "_asdict"):
        return dict(config._asdict())
    if not hasattr(config, "__dict__") or isinstance(config, (Sequence, os.PathLike)):
        raise TypeError(f"config must be a mapping, a dataclass or a namespace, not {type(config).__name__}")
    settings = {**vars(type(config)), **vars(config)}
    return {k: v for k, v in settings.items() if not k.startswith("_") and not hasattr(v, "__get__")}


def plain_config(config: Any, errors: ErrorReporter) -> dict[str, Any]:
    """A copy made of dicts, lists, strings, finite numbers, booleans and None, which strict JSON can hold."""
    plain = _Converter(errors).plain(as_mapping(config), "config", ())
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
        if (dataclasses.is_dataclass(value) and not isinstance(value, type)) or "Namespace" in type(value).__name__:
            value = as_mapping(value)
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
