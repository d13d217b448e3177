"""A record on its way: named and copied on the training thread, and finished in the background."""

import copy
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ignite_trackers.core.callers import SourceLine, users_line
from ignite_trackers.core.device import HostCopies, HostCopy, gather, latest_copies
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import DUPLICATE, FlatValues, read_plain
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.keys import matches
from ignite_trackers.core.media import Media
from ignite_trackers.core.record import Record
from ignite_trackers.core.threads import Latch
from ignite_trackers.media.convert import to_loggable
from ignite_trackers.windows.pipeline import Pipeline

MAX_KEY_LENGTH = 1000
_BYTES_PER_KEY = 120
_BYTES_PER_RECORD = 1000

_numbers = itertools.count()


@functools.lru_cache(maxsize=4096)
def _full_key(prefix: str, key: str, exclude: tuple[str, ...]) -> str:
    """The key's name in the record, or "" if it is excluded."""
    if matches(prefix + key, exclude) or matches(key, exclude):
        return ""
    return storable(prefix + key) or "unnamed"


@functools.lru_cache(maxsize=256)
def _full_keys(prefix: str, keys: tuple[Any, ...], exclude: tuple[str, ...]) -> tuple[str, ...] | None:
    """The names of all the keys, or None if one needs a closer look."""
    if not all(type(key) is str for key in keys):
        return None
    names = tuple(_full_key(prefix, key, exclude) for key in keys)
    return names if all(0 < len(name) <= MAX_KEY_LENGTH for name in names) else None


class PendingRecord:
    """Collects the values of one write. If some have yet to come, a pipeline adds them and calls `finish`.

    Attributes:
        record: the record so far. Numbers that are still on a device hold NaN in it.
        media: after `seal`, the media. They are apart so that a failed tracker's queue can let go of them alone.
        pipeline: the one that finishes it, if it needs one.
        number: tells it from all others. After Ctrl-C it is submitted again, and must still be written once.
    """

    def __init__(
        self,
        step: int,
        errors: ErrorReporter,
        phase: str | None = None,
        exclude: tuple[str, ...] = (),
        class_names: Sequence[str] = (),
    ) -> None:
        self.record = Record(step, phase=phase)
        self.media: dict[str, Media] = {}
        self.errors = errors
        self.nbytes = _BYTES_PER_RECORD
        self._exclude = exclude
        self._class_names = class_names
        self._on_device: dict[str, torch.Tensor] = {}
        self.pipeline: Pipeline | None = None
        self.number = next(_numbers)
        # Tuples, since every list of every queued record is work for the garbage collector.
        self._copies: tuple[tuple[Sequence[tuple[str, ...]], HostCopies], ...] = ()
        self._copies_of_media: Sequence[HostCopy] = ()
        self._finished: Latch | None = None
        self._is_sealed = False
        self._logged_at: SourceLine | None = None  # For warnings about its media, which come from the background.

    def __bool__(self) -> bool:
        record = self.record
        return bool(record.scalars or record.media or self.media or self.pipeline or record.config or record.notes)

    def add(self, prefix: str, values: Mapping[Any, Any], skip_scalars: bool = False) -> None:
        """Take every value that can be logged, and report the others."""
        if not values or self._add_plain(prefix, values, skip_scalars):
            return
        try:
            flat = FlatValues(values)
        except Exception as error:  # A mapping of the user's own can fail in any way.
            self.errors.report_value(prefix + "*", describe(error))
            return
        if not skip_scalars:
            for key, scalar in flat.scalars.items():
                if name := self._claim(prefix, key):
                    self._add_scalar(name, scalar, is_partial=key in flat.partial)
        for key, value in flat.non_scalars.items():
            if name := self._claim(prefix, key):
                self._add_non_scalar(name, value)
        for key, reason in flat.refused.items():
            if name := _full_key(prefix, key or "*", self._exclude):
                self.errors.report_value(name, reason)

    def excludes(self, prefix: str, key: str) -> bool:
        return bool(self._exclude) and not _full_key(prefix, key, self._exclude)

    def seal(self) -> None:
        """Start to copy the numbers that are on a device. After this, the caller may change its data."""
        if self._is_sealed:
            return
        self._start_copies()
        self.nbytes += _BYTES_PER_KEY * len(self.record.scalars)
        if self.record.media:
            self.media, self.record.media = self.record.media, {}
            self._logged_at = users_line()
            self._copies_of_media = latest_copies()
            self.nbytes += sum(media.nbytes for media in self.media.values())
        self._is_sealed = True

    def waits_for_device(self) -> bool:
        return bool(self._copies or self._copies_of_media)

    def leave_to(self, pipeline: Pipeline, more_keys: int = 0) -> None:
        """No tracker gets it until that pipeline has called `finish`."""
        self.seal()
        self.nbytes += _BYTES_PER_KEY * more_keys
        self._finished = Latch()
        self.pipeline = pipeline

    def is_finished(self) -> bool:
        return self._finished is None or self._finished.is_open

    def read_device(self) -> None:
        """Wait for the numbers and media that are on a device."""
        self._start_copies()
        started = self._copies
        self._copies = ()
        for names, copies in started:
            try:
                for its_names, numbers in zip(names, copies.read(), strict=True):
                    self.record.scalars.update(zip(its_names, numbers.tolist(), strict=True))
            except RuntimeError:  # After an error of the device, their NaN would pass for the values.
                for name in itertools.chain(*names):
                    self.record.scalars.pop(name, None)
                raise
        for media_copy in self._copies_of_media:
            media_copy.wait()
        self._copies_of_media = ()

    def finish(self) -> None:
        try:
            self.read_device()
        finally:
            if self._finished:
                self._finished.open()

    def without_media(self) -> "PendingRecord":
        smaller = copy.copy(self)
        smaller.media = {}
        smaller.nbytes -= sum(media.nbytes for media in self.media.values())
        return smaller

    def to_record(self) -> Record:
        """Encodes the media. That is done once, by whichever thread asks first."""
        if not self.media and not self.record.media:
            return self.record
        media = {key: value for key, value in {**self.record.media, **self.media}.items() if self._encode(key, value)}
        return dataclasses.replace(self.record, media=media)

    def _add_plain(self, prefix: str, values: Mapping[Any, Any], skip_scalars: bool) -> bool:
        """The quick way for a flat dict of plain numbers with free names. False, with nothing done, for all else."""
        on_host: list[float] = []
        on_device: dict[int, torch.Tensor] = {}
        if not read_plain(values, on_host, on_device):
            return False
        if skip_scalars:
            return True
        scalars = self.record.scalars
        names = _full_keys(prefix, tuple(values), self._exclude)
        if names is None or self.record.media or (scalars and not scalars.keys().isdisjoint(names)):
            return False
        for position, tensor in on_device.items():
            on_host.insert(position, math.nan)
            self._on_device[names[position]] = tensor
        scalars.update(zip(names, on_host, strict=True))
        return True

    def _claim(self, prefix: str, key: str) -> str:
        """The key's name in the record, or "" if it is excluded, too long or taken."""
        name = _full_key(prefix, key, self._exclude)
        if len(name) > MAX_KEY_LENGTH:
            self.errors.report_value(name[:80] + "...", f"a key has at most {MAX_KEY_LENGTH:,} characters")
            return ""
        if name in self.record.scalars or name in self.record.media:
            self.errors.report_value(name, DUPLICATE)
            return ""
        return name

    def _add_scalar(self, name: str, scalar: float | torch.Tensor, is_partial: bool) -> None:
        if isinstance(scalar, torch.Tensor):
            self._on_device[name] = scalar
            scalar = math.nan
        self.record.scalars[name] = scalar
        if is_partial:
            self.errors.report(
                ("share", name),
                f"{name!r} is a partial DTensor, so this rank's share was logged. "
                "A DistributedReducer on every rank gives the whole.",
            )

    def _add_non_scalar(self, name: str, value: Any) -> None:
        try:
            if callable(value) and not isinstance(value, (torch.nn.Module, type)):
                value = value()
            value = to_loggable(value, self._class_names)
        except Exception as error:
            # Our own refusals are sentences. Any other error needs its type to be understood.
            is_refusal = isinstance(error, (TypeError, ValueError)) and not callable(value)
            self.errors.report_value(name, error if is_refusal else describe(error))
            return
        if isinstance(value, Media):
            self.record.media[name] = value
        else:
            self.add("", {name: value})

    def _start_copies(self) -> None:
        """One copy for each device."""
        if self._on_device:
            names, vectors = zip(*gather(self._on_device), strict=True)
            self._copies += ((names, HostCopies(vectors)),)
            self._on_device.clear()

    def _encode(self, key: str, media: Media) -> bool:
        """Do the work that can fail here, so that a bad value is left out of every destination alike."""
        try:
            if media.suffix is not None:
                _ = media.data
            if media.kind != "text":
                json.dumps(media.metadata(), allow_nan=False)
            warning = media.warning()
        except Exception as error:
            self.errors.report_value(key, describe(error), self._logged_at)
            return False
        if warning:
            self.errors.report(
                ("incomplete", key), f"The {media.kind} {key!r} was logged, but {warning}", at=self._logged_at
            )
        return True
