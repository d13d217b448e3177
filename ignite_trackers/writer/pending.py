"""The training thread's half of making a record: naming the values and taking quick copies of them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ignite_trackers.core.device import HostCopy, gather, real_array
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import DUPLICATE, MAX_KEYS, Entries, as_scalar
from ignite_trackers.core.media import Media, Text, storable
from ignite_trackers.core.once import computed_once
from ignite_trackers.core.patterns import matches
from ignite_trackers.core.record import Record
from ignite_trackers.media.heat_map import HeatMap
from ignite_trackers.media.histogram import Histogram
from ignite_trackers.media.image import Figure, Image, is_figure
from ignite_trackers.media.pixels import is_pil_image
from ignite_trackers.writer.parcel import Parcel

MAX_KEY_LENGTH = 1000
_BYTES_PER_KEY = 120
_BYTES_PER_RECORD = 1000


@functools.lru_cache(maxsize=256)
def _full_keys(prefix: str, keys: tuple[str, ...], exclude: tuple[str, ...]) -> tuple[str, ...] | None:
    """The names of the keys in the record, or None if one is excluded or too long."""
    names = tuple(_full_key(prefix, key, exclude) for key in keys)
    return names if all(0 < len(name) <= MAX_KEY_LENGTH for name in names) else None


@functools.lru_cache(maxsize=4096)
def _full_key(prefix: str, key: str, exclude: tuple[str, ...]) -> str:
    if matches(prefix + key, exclude) or matches(key, exclude):
        return ""
    return storable(prefix + key) or "unnamed"


class PendingRecord:
    """Collects the values of one write. After `seal`, nothing in it refers to the caller's data."""

    def __init__(
        self,
        step: int,
        errors: ErrorReporter,
        phase: str | None = None,
        exclude: tuple[str, ...] = (),
        class_names: Sequence[str] = (),
    ) -> None:
        self.head = Record(step, phase=phase)
        """The record so far. Numbers that are still on a device hold NaN in it."""
        self.errors = errors
        self._exclude = exclude
        self._class_names = class_names
        self._on_device: dict[str, torch.Tensor] = {}
        self._copies: list[tuple[tuple[str, ...], HostCopy]] = []
        self._later: list[Callable[[PendingRecord], None]] = []
        self._later_bytes = 0

    def __bool__(self) -> bool:
        return bool(self.head.scalars or self.head.media or self._later or self.head.config or self.head.notes)

    def add(self, prefix: str, values: Mapping[Any, Any], scalars: bool = True) -> None:
        """Take every value that can be logged, and report the others. A reducer has the `scalars` if not we."""
        if not values:
            return
        try:
            entries = Entries(values)
        except Exception as error:  # A mapping of the user's own can fail in any way.
            self.errors.report_value(prefix + "*", describe(error))
            return
        if not scalars:
            entries.host, entries.device, entries.shares = {}, {}, {}
        self.add_numbers(prefix, entries.host)
        for key, tensor in entries.device.items():
            if name := self._claim(prefix, key):
                self.head.scalars[name] = math.nan
                self._on_device[name] = tensor
        for key, value in entries.other.items():
            if name := self._claim(prefix, key):
                self._add_other(name, value)
        for key, reason in entries.refused.items():
            if name := _full_key(prefix, key or "*", self._exclude):
                self.errors.report_value(name, reason)
        for key in entries.shares:
            if name := _full_key(prefix, key, self._exclude):
                self.errors.report(
                    ("share", name),
                    f"{name!r} is a partial DTensor, so this rank's share was logged. "
                    "A DistributedReducer on every rank gives the whole.",
                )

    def add_numbers(self, prefix: str, numbers: Mapping[str, float]) -> None:
        scalars, names = self.head.scalars, _full_keys(prefix, tuple(numbers), self._exclude)
        if names is not None and not self.head.media and (not scalars or scalars.keys().isdisjoint(names)):
            scalars.update(zip(names, numbers.values(), strict=True))
            return
        for key, number in numbers.items():
            if name := self._claim(prefix, key):
                scalars[name] = number

    def add_later(self, fill: Callable[["PendingRecord"], None], nbytes: int) -> None:
        """Call `fill` when the record is read, in the background. It may wait, and adds only numbers and notes."""
        self._later.append(fill)
        self._later_bytes += nbytes

    def excludes(self, prefix: str, key: str) -> bool:
        return bool(self._exclude) and not _full_key(prefix, key, self._exclude)

    def seal(self) -> "Parcel":
        """Start one copy for each device of all the numbers that are on it."""
        if self._on_device:
            self._copies = [(keys, HostCopy(vector)) for keys, vector in gather(self._on_device)]
            self._on_device = {}
        media, self.head.media = self.head.media, {}
        size = _BYTES_PER_RECORD + _BYTES_PER_KEY * len(self.head.scalars) + self._later_bytes
        finish = (lambda: self._finished) if self._copies or self._later else None
        return Parcel(self.head, media, size, self.errors, finish)

    @computed_once
    def _finished(self) -> None:
        for keys, copy in self._copies:
            self.head.scalars.update(zip(keys, copy.read().tolist(), strict=True))
        for fill in self._later:
            fill(self)
        self._copies, self._later = [], []

    def _claim(self, prefix: str, key: str) -> str:
        name = _full_key(prefix, key, self._exclude)
        return name if name and self._is_free(name) else ""

    def _is_free(self, name: str) -> bool:
        if len(name) > MAX_KEY_LENGTH:
            self.errors.report_value(name[:80] + "...", f"a key has at most {MAX_KEY_LENGTH:,} characters")
        elif name in self.head.scalars or name in self.head.media:
            self.errors.report_value(name, DUPLICATE)
        else:
            return True
        return False

    def _add_other(self, name: str, value: Any) -> None:
        try:
            if callable(value) and not isinstance(value, (torch.nn.Module, type)):
                value = value()
            value = self._interpret(value)
        except Exception as error:
            plain = isinstance(error, (TypeError, ValueError)) and not callable(value)
            self.errors.report_value(name, error if plain else describe(error))
            return
        if isinstance(value, Media):
            self.head.media[name] = value
        else:
            self.add("", {name: value})

    def _interpret(self, value: Any) -> Any:
        """Media, or something that `add` takes without coming back here with the same value."""
        if value is None or isinstance(value, (Media, Mapping)) or as_scalar(value) is not None:
            return value
        if isinstance(value, str):
            return Text(value)
        if is_pil_image(value):
            return Image(value)
        if is_figure(value):
            return Figure(value)
        if isinstance(value, (list, tuple)) and value and all(isinstance(item, (Media, str)) for item in value):
            return dict(enumerate(value[: MAX_KEYS + 1]))
        array, names = real_array(value), self._class_names
        if math.prod(array.shape) == 1 and as_scalar(array) is not None:
            return array
        if names and array.shape == (len(names),):
            return dict(zip(names, array, strict=True))
        if names and array.shape == (len(names), len(names)):
            return HeatMap(array, names)
        return Histogram(array)
