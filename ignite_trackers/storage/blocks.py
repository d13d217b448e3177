"""Sorts records of numbers into a series for each key, many records at a time."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ignite_trackers.storage.series import Series

_MOST_ROWS = 256  # More would gain nothing, and no longer fit into the processor's cache.

# The lines and steps of records that have the same keys, and their numbers row after row.
_Block = tuple[list[int], list[int], list[float]]


class Blocks:
    """Records wait in a block for each set of keys, since moving a column costs little more than moving one point."""

    def __init__(self) -> None:
        self._by_key: dict[str, Series] = defaultdict(lambda: Series(array("d")))
        self._waiting: dict[tuple[str, ...], _Block] = {}
        self._waiting_keys: set[str] = set()

    def add(self, keys: tuple[str, ...], numbers: Iterable[float], line: int, step: int) -> None:
        lines, steps, values = self._waiting.get(keys) or self._begin(keys)
        lines.append(line)
        steps.append(step)
        values += numbers
        if len(lines) == _MOST_ROWS:
            self.series()

    def series(self) -> dict[str, Series]:
        """With all that was added."""
        if self._waiting:
            for keys, block in self._waiting.items():
                self._move(keys, *block)
            self._waiting.clear()
            self._waiting_keys.clear()
        return self._by_key

    def copy(self) -> "Blocks":
        twin = Blocks()
        twin._by_key.update({key: series.copy() for key, series in self.series().items()})
        return twin

    def _begin(self, keys: tuple[str, ...]) -> _Block:
        if not self._waiting_keys.isdisjoint(keys):  # A key's points would get out of order in two blocks.
            self.series()
        self._waiting_keys.update(keys)
        block = self._waiting[keys] = ([], [], [])
        return block

    def _move(self, keys: tuple[str, ...], lines: list[int], steps: list[int], values: list[float]) -> None:
        if len(lines) == 1:  # As when the keys change with each record. Slices of one would only cost time.
            for key, value in zip(keys, values, strict=True):
                self._by_key[key].append(lines[0], steps[0], value)
            return
        line_column = _packed("q", lines)
        step_column = _packed("q", steps)
        rows = _packed("d", values)
        for index, key in enumerate(keys):
            series = self._by_key[key]
            series.lines += line_column
            series.steps += step_column
            series.values += rows[index :: len(keys)]


def _packed(code: str, numbers: Sequence[float]) -> "array[Any]":
    """The same as `array(code, numbers)`, in less than half of the time."""
    return array(code, struct.pack(f"{len(numbers)}{code}", *numbers))
