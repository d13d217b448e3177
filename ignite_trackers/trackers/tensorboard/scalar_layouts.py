"""Reads an event of plain numbers by the layout of an earlier one, which is many times quicker than parsing it.

Such an event is a row of fixed pieces, which hold the tags, with the time, the step and the numbers between them. If
all pieces equal those of a known layout, the protobuf parser would find the same tags, and the numbers in those places.
"""

import functools
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ignite_trackers.trackers.tensorboard.event_file import Event, ScalarEvents

T = TypeVar("T")

_TIME_FIELD = b"\x09"
_STEP_FIELD = b"\x10"
_LONGEST_STEP = 10  # A step is a varint: seven bits in each byte, the eighth being set in all bytes but the last.
_MOST_CUTS = 8  # For one size of event, since they are tried in turn.

Pieces = tuple[bytes, ...]


class ScalarLayouts(Generic[T]):
    """Each layout has a label, which is whatever the caller wants to get back for its events."""

    def __init__(self) -> None:
        # By an event's size: the ways to cut it up, and for each the labels by the pieces that it then gives.
        self._cuts: dict[int, list[tuple[Callable[[bytes], tuple[Any, ...]], dict[Pieces, T]]]] = {}
        self._labels: dict[str, dict[Pieces, T]] = {}  # The same labels, by the cut's format.
        self._seen: Counter[tuple[int, tuple[str, ...]]] = Counter()
        self._step_bytes = b""
        self._step: int | None = None

    def read(self, data: bytes) -> tuple[T, tuple[float, ...], int, float] | None:
        """The label, the numbers, the step and the time. None if the event has no known layout."""
        for cut, labels in self._cuts.get(len(data), ()):
            fields = cut(data)
            label = labels.get(fields[::2])
            if label is not None:
                if fields[3] != self._step_bytes:  # Mostly several events in a row have one step.
                    self._step_bytes = fields[3]
                    self._step = _step_in(fields[3])
                return None if self._step is None else (label, fields[5::2], self._step, fields[1])
        return None

    def learn(self, size: int, tags: tuple[str, ...], label: T) -> None:
        """Take note of an event of `size` bytes that had a plain number for each of the tags."""
        self._seen[size, tags] += 1
        if self._seen[size, tags] != 2:  # One that never comes again isn't worth the time.
            return
        pieces = _pieces_before_numbers(tags)
        numbers = "".join(f"{len(piece)}sf" for piece in pieces)
        step_size = size - struct.calcsize(f"<sds{numbers}")
        if not 0 < step_size <= _LONGEST_STEP:
            return
        form = f"<sds{step_size}s{numbers}"
        cuts = self._cuts.setdefault(size, [])
        if form not in self._labels:
            if len(cuts) == _MOST_CUTS:
                return
            self._labels[form] = {}
            cuts.insert(0, (struct.Struct(form).unpack, self._labels[form]))
        self._labels[form][(_TIME_FIELD, _STEP_FIELD, *pieces)] = label


@functools.lru_cache(maxsize=1024)  # The runs of a sweep have the same tags.
def _pieces_before_numbers(tags: tuple[str, ...]) -> Pieces:
    return ScalarEvents(tags).pieces()


def _step_in(varint: bytes) -> int | None:
    """None if the bytes are more or less than one step."""
    if varint[-1] >= 0x80 or min(varint[:-1], default=0x80) < 0x80:
        return None
    return int(Event.FromString(_STEP_FIELD + varint).step)
