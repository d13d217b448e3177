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


class Rows:
    """The iterations that gave the same meters on the same device, and are not yet folded."""

    def __init__(self, meters: tuple[Meter, ...], device: torch.device | None) -> None:
        self.meters, self._device = meters, device
        self._clear()

    def _clear(self) -> None:
        self.values: list[Any] = []
        self.weights: list[Weight] = []
        self.iterations: list[int] = []

    def fold(self) -> Tally:
        on_host, meters = self._device is None, self.meters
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
        iterations = beside(rows, np.array(self.iterations, float))
        self._clear()
        return tally_rows(meters, rows, weights, iterations)


class Window:
    """Takes each iteration's numbers, in constant memory for each meter and without reading any from a device.

    Args:
        how: the reduction for a section and a key.
    """

    def __init__(self, how: Callable[[str, str], str] = lambda section, key: "mean") -> None:
        self._rows_for = functools.lru_cache(maxsize=64)(functools.partial(_new_rows, how))
        self._rows: list[Rows] = []
        self._row_count = 0
        self._tallies: dict[torch.device | None, Tally] = {}

    def __bool__(self) -> bool:
        return bool(self._rows or self._tallies)

    def add(self, host: Readings, device: Readings, weight: Weight, iteration: int) -> Rows | None:
        """Feed one iteration: floats in `host`, and 0-d tensors in `device`, which are copied at once.

        Gives the rows that took the host's numbers, so that the next ones can go straight to `add_row`.
        """
        if not isinstance(weight, (int, float)):
            weight = gather({0: weight})[0][1][0]
        if device:
            tensors = {(source, (key,)): tensor for source, numbers in device for key, tensor in numbers.items()}
            for keys, vector in gather(tensors):
                self.add_row(self._rows_for(keys, vector.device), [vector], weight, iteration)
        names, row = [], []  # type: ignore[var-annotated]
        for source, numbers in host:
            if numbers:
                names.append((source, tuple(numbers)))
                row += numbers.values()
        if not row:
            return None
        rows = self._rows_for(tuple(names), None)
        self.add_row(rows, row, weight, iteration)
        return rows

    def add_row(self, rows: Rows, values: list[Any], weight: Weight, iteration: int) -> None:
        """Feed numbers in the order of the rows' meters, or one vector of them on their device, which is kept."""
        rows.values += values
        if not rows.iterations:
            self._rows.append(rows)
        rows.weights.append(weight)
        rows.iterations.append(iteration)
        self._row_count += 1
        if self._row_count >= _ROWS_PER_FOLD:
            self.tallies()

    def tallies(self) -> list[Tally]:
        """The statistics so far, one tally for each device that holds some. Later feeding doesn't change them."""
        if self._rows:
            unfolded, self._rows, self._row_count = self._rows, [], 0
            self.include([rows.fold() for rows in unfolded])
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


def _new_rows(how: Callable[[str, str], str], names: Names, device: torch.device | None) -> Rows:
    meters = (
        Meter(source.section, key, source.how or how(source.section, key), source.view, source.share)
        for source, keys in names
        for key in keys
    )
    return Rows(tuple(meters), device)


def on_host(tally: Tally) -> Tally:
    """Waits for the device, if the tally is on one."""
    if isinstance(tally.stats, np.ndarray):
        return tally
    return Tally(tally.meters, HostCopy(tally.stats).read().astype(np.float64))
