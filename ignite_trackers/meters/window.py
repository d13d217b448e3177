"""The meters of one process since the window was opened."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.meters.tally import Meter, Tally, beside, combine, tally_rows
from ignite_trackers.values.device import HostCopy, gather, to_device

# An iteration only appends a row. Rows are folded into the statistics together, which is what makes feeding cheap.
_ROWS_PER_FOLD = 128

Weight = float | torch.Tensor


class Source(NamedTuple):
    """Where a group of numbers comes from. `how` overrules the reducer's own rules."""

    section: str
    view: str = ""
    share: bool = False
    how: str | None = None


Readings = Iterable[tuple[Source, Mapping[str, Any]]]

Names = tuple[tuple[Source, tuple[str, ...]], ...]


class _Rows:
    """Iterations that gave the same meters on the same device."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.weights: list[Weight] = []
        self.iterations: list[int] = []

    def tally(self, meters: tuple[Meter, ...]) -> Tally:
        on_host = not isinstance(self.values[0], torch.Tensor)
        rows: Any = np.fromiter(self.values, float, len(self.values)) if on_host else torch.stack(self.values)
        rows = rows.reshape(-1, len(meters))
        held = [weight for weight in self.weights if not isinstance(weight, (int, float))]
        if not held:
            weights = beside(rows, np.array(self.weights, float))
        else:
            # A weight that was counted on a device, such as a number of tokens, draws host values there.
            rows = to_device(rows, held[0].device) if on_host else rows
            each = [
                weight if isinstance(weight, torch.Tensor) else rows.new_full((), weight) for weight in self.weights
            ]
            weights = torch.stack([weight.to(rows.device) for weight in each])
        return tally_rows(meters, rows, weights, beside(rows, np.array(self.iterations, float)))


class Window:
    """Takes each iteration's numbers, in constant memory for each meter and without reading any from a device.

    Args:
        how: the reduction for a section and a key.
    """

    def __init__(self, how: Callable[[str, str], str] = lambda section, key: "mean") -> None:
        self._meters_of = functools.lru_cache(maxsize=64)(functools.partial(_name_meters, how))
        self._rows: dict[tuple[Any, ...], _Rows] = {}
        self._row_count = 0
        self._tallies: dict[torch.device | None, Tally] = {}

    def __bool__(self) -> bool:
        return bool(self._rows or self._tallies)

    def add(self, host: Readings, device: Readings, weight: Weight, iteration: int) -> None:
        """Feed one iteration: floats in `host`, and 0-d tensors in `device`, which are copied at once."""
        if not isinstance(weight, (int, float)):
            weight = gather({0: weight})[0][1][0]
        names, row = [], []  # type: ignore[var-annotated]
        for source, numbers in host:
            if numbers:
                names.append((source, tuple(numbers)))
                row += numbers.values()
        if row:
            self.add_row(tuple(names), row, weight, iteration)
        if device:
            tensors = {(source, (key,)): tensor for source, numbers in device for key, tensor in numbers.items()}
            for keys, vector in gather(tensors):
                self.add_row(keys, [vector], weight, iteration, vector.device)

    def add_row(self, names: Names, values: list[Any], weight: Weight, iteration: int, device: Any = None) -> None:
        """Feed floats in the order of `names`, or one vector of them that is on `device`. Neither is copied."""
        signature = (device, names)
        rows = self._rows.get(signature) or self._rows.setdefault(signature, _Rows())
        rows.values += values
        rows.weights.append(weight)
        rows.iterations.append(iteration)
        self._row_count += 1
        if self._row_count >= _ROWS_PER_FOLD:
            self.tallies()

    def tallies(self) -> list[Tally]:
        """The statistics so far, one tally for each device that holds some. Later feeding doesn't change them."""
        folded = [rows.tally(self._meters_of(names)) for (_, names), rows in self._rows.items()]
        self._rows, self._row_count = {}, 0
        self.include(folded)
        return list(self._tallies.values())

    def include(self, tallies: Iterable[Tally]) -> None:
        by_device = {device: [tally] for device, tally in self._tallies.items()}
        for tally in tallies:
            device = tally.stats.device if isinstance(tally.stats, torch.Tensor) else None
            by_device.setdefault(device, []).append(tally)
        self._tallies = {device: combine(group) for device, group in by_device.items()}

    def close(self) -> list[Tally]:
        tallies, self._tallies = self.tallies(), {}
        return tallies


def _name_meters(how: Callable[[str, str], str], names: Names) -> tuple[Meter, ...]:
    return tuple(
        Meter(source.section, key, source.how or how(source.section, key), source.view, source.share)
        for source, keys in names
        for key in keys
    )


def on_host(tally: Tally) -> Tally:
    """Waits for the device, if the tally is on one."""
    if isinstance(tally.stats, np.ndarray):
        return tally
    return Tally(tally.meters, HostCopy(tally.stats).read().astype(np.float64))
