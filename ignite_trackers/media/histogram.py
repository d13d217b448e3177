"""The distribution of many numbers, in a bounded number of equal bins."""

import math
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import Array, HostCopy, real_array, widest_float
from ignite_trackers.core.formatting import encode_float
from ignite_trackers.core.media import Media, computed_once
from ignite_trackers.media.encoding import Bins

MAX_BINS = 512  # The most that W&B takes.
DEFAULT_BINS = 64
_HOST_CHUNK = 2**14  # Stays in the cache, and below the size at which torch would start its own threads.
_DEVICE_CHUNK = 2**24  # Bounds the temporary memory.


class Histogram(Media):
    """The distribution of the values in a tensor or array of any shape. NaN and infinity are counted apart.

    Values on a GPU are binned there, and only the counts travel.

    Example:
        >>> logger.log({"weights": Histogram(model.weight, bins=32)}, step=1)
    """

    kind = "histogram"
    suffix = None

    def __init__(self, data: Any, bins: int = DEFAULT_BINS) -> None:
        if not isinstance(bins, int) or not 1 <= bins <= MAX_BINS:
            raise ValueError(f"bins must be an integer from 1 to {MAX_BINS}, not {bins!r}")
        values = real_array(data)
        self._bin_count = bins
        self._size = math.prod(values.shape)
        self._binned = isinstance(values, torch.Tensor) and not values.is_cpu and self._size > 0
        if self._binned:
            values = _count(torch.as_tensor(values), bins, _DEVICE_CHUNK)
        self._copy = HostCopy(values)
        super().__init__(self._copy.nbytes)

    def metadata(self) -> dict[str, Any]:
        bins = self.bins
        return {**bins._asdict(), "sum": encode_float(bins.sum), "sum_squares": encode_float(bins.sum_squares)}

    def warning(self) -> str | None:
        if not self._size:
            return "it has no values"
        nonfinite = self.bins.nonfinite
        return f"{nonfinite:,} of its {self._size:,} values are NaN or infinite and in no bin" if nonfinite else None

    @computed_once
    def bins(self) -> Bins:
        packed = self._copy.read()
        if not self._binned and self._size:
            packed = _count_on_host(packed.ravel(order="K"), self._bin_count)
        del self._copy  # So that the next copy can have the same memory, which is several times quicker than new.
        if not self._size or not packed[4:].sum():
            return Bins([], [], 0.0, 0.0, 0.0, 0.0, self._size)
        low, high, total, squares = packed[:4].tolist()
        counts = packed[4:].astype(np.int64).tolist()
        if low == high:
            margin = max(0.5, abs(low) * 1e-6)
            counts = [sum(counts)]
            edges = [low - margin, high + margin]
        else:
            edges = [*(2 * np.linspace(low / 2, high / 2, len(counts) + 1)[:-1]).tolist(), high]
        return Bins(edges, counts, low, high, total, squares, self._size - sum(counts))


class EdgedHistogram(Histogram):
    """With the user's own `edges`. Neighbouring bins are joined if there are more than `most_bins`."""

    def __init__(self, data: Any, edges: Any, most_bins: int) -> None:
        self._edges = np.asarray(edges.tolist() if hasattr(edges, "tolist") else edges, float)
        if self._edges.ndim != 1 or len(self._edges) < 2 or not (np.diff(self._edges) > 0).all():
            raise ValueError("bins must be a number, or at least two edges in rising order")
        values = real_array(data)
        self._bin_count = most_bins
        self._size = math.prod(values.shape)
        self._copy = HostCopy(values)
        Media.__init__(self, self._copy.nbytes)

    def metadata(self) -> dict[str, Any]:
        return {**super().metadata(), "given_edges": True}

    @computed_once
    def bins(self) -> Bins:
        values = self._copy.read().astype(np.float64).ravel()
        finite = values[np.isfinite(values)]
        if not len(finite):
            return Bins([], [], 0.0, 0.0, 0.0, 0.0, self._size)
        low = float(finite.min())
        high = float(finite.max())
        counts, edges = np.histogram(finite, self._edges)
        # An infinite edge can't be stored or drawn, so it becomes the furthest value.
        edges = np.nan_to_num(edges, neginf=min(low, edges[1]), posinf=max(high, edges[-2]))
        if len(counts) > self._bin_count:
            used = np.flatnonzero(counts) if counts.any() else np.arange(len(counts))
            starts = np.arange(used[0], used[-1] + 1, math.ceil((used[-1] + 1 - used[0]) / self._bin_count))
            counts = np.add.reduceat(counts, starts)
            edges = edges[[*starts, used[-1] + 1]]
        with np.errstate(over="ignore"):
            sums = (float(finite.sum()), float(np.square(finite).sum()))
        return Bins(edges.tolist(), counts.tolist(), low, high, *sums, self._size - len(finite))


def _count_on_host(values: Array, bins: int) -> Array:
    """The same result as `_count`, in fewer passes. Values that are all equal, or not all finite, go to `_count`."""
    low = float(values.min())
    high = float(values.max())
    if not 1e-300 < high - low < 1e150:
        return _count(torch.from_numpy(values.astype(np.float64)), bins, _HOST_CHUNK).numpy()
    counts = np.zeros(bins + 1)
    total = 0.0
    squares = 0.0
    for start in range(0, len(values), _HOST_CHUNK):
        piece = values[start : start + _HOST_CHUNK].astype(np.float64)
        total = total + piece.sum()
        squares = squares + np.einsum("i,i", piece, piece)
        piece -= low
        piece *= bins / (high - low)
        counts += np.bincount(piece.astype(np.intp), minlength=bins + 1)
    counts[bins - 1] += counts[bins]  # The highest value.
    return np.concatenate([[low, high, total, squares], counts[:bins]])


def _count(values: torch.Tensor, bins: int, chunk: int) -> torch.Tensor:
    """`[min, max, sum, sum of squares, *counts]` of the finite values, computed without reading any of them.

    `histc` and `bincount` would read the range back from the device.
    """
    wide = widest_float(values.device)
    pieces = values.reshape(-1).split(chunk)
    lows = []
    highs = []
    for piece in pieces:
        piece = piece.to(wide)
        lows.append(piece.nan_to_num(math.inf, math.inf, math.inf).amin())
        highs.append(piece.nan_to_num(-math.inf, -math.inf, -math.inf).amax())
    low = torch.stack(lows).amin()
    high = torch.stack(highs).amax()
    half_span = (high / 2 - low / 2).clamp(min=torch.finfo(wide).tiny)  # Halves, so that the span can't overflow.
    counts = low.new_zeros(bins + 1, dtype=torch.int64)
    total = low.new_zeros(())
    squares = low.new_zeros(())
    for piece in pieces:
        piece = piece.to(wide)
        place = ((piece / 2 - low / 2) / half_span * bins).nan_to_num_(bins, bins, bins)
        index = torch.where(piece.isfinite(), place.clamp_(0, bins - 1), bins).long()  # One extra bin for the rest.
        counts.index_add_(0, index, counts.new_ones(()).expand(len(index)))
        finite = piece.nan_to_num(0, 0, 0)
        total = total + finite.sum()
        squares = squares + finite.square_().sum()
    return torch.cat([torch.stack([low, high, total, squares]), counts[:bins].to(wide)])
