"""One rank's share of a closed window, on its way from a device to the host."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import Array, HostCopies
from ignite_trackers.windows.stats import MetricKey, MetricStats, combine, empty_stats, stats_of_rows

NO_STATS = MetricStats((), empty_stats(0))
_BYTES_PER_KEY = empty_stats(1).nbytes


class MetricRows(NamedTuple):
    """A few rows that stay as they are, because folding them on their device would take some thirty operations."""

    keys: tuple[MetricKey, ...]
    values: Any
    weights: Any
    iterations: Any


Piece = MetricStats | MetricRows


def fold_pieces(pieces: Sequence[Piece]) -> MetricStats:
    """The statistics of pieces that are all on the host."""
    folded = [piece if isinstance(piece, MetricStats) else stats_of_rows(*piece) for piece in pieces]
    return combine(folded) if folded else NO_STATS


class RankPart:
    """The pieces of one rank's window. Those on a device reach the host in one copy."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.nbytes: int = _BYTES_PER_KEY * sum(len(piece.keys) for piece in pieces)
        self._tensors = [array for piece in pieces for array in piece[1:] if isinstance(array, torch.Tensor)]
        self.devices = {tensor.device for tensor in self._tensors}
        self._copies: HostCopies | None = None
        self._stats: MetricStats | None = None

    def start_copy(self) -> None:
        """Call it on the training thread, whose stream made the numbers."""
        if self._tensors and self._copies is None:
            self._copies = HostCopies(self._tensors)

    def ready(self) -> bool:
        return self._copies is None or self._copies.ready()

    def read(self) -> MetricStats:
        """Waits for the device."""
        if self._stats is None:
            self.start_copy()
            copied = dict(zip(map(id, self._tensors), self._copies.read(), strict=True)) if self._copies else {}
            self._stats = fold_pieces([_with_arrays(piece, copied) for piece in self.pieces] if copied else self.pieces)
        return self._stats

    def folded_on_host(self) -> list[Piece]:
        """One piece for all that is on the host, and the others as they are."""
        is_on_host = [all(isinstance(array, np.ndarray) for array in piece[1:]) for piece in self.pieces]
        others = [piece for piece, on_host in zip(self.pieces, is_on_host, strict=True) if not on_host]
        return [fold_pieces(list(itertools.compress(self.pieces, is_on_host))), *others]


def _with_arrays(piece: Piece, by_id: dict[int, Array]) -> Piece:
    return type(piece)(piece.keys, *(by_id.get(id(array), array) for array in piece[1:]))
