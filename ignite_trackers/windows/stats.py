"""The statistics kept for each key, and the one `merge` that combines them over iterations, windows and ranks.

The same code runs on NumPy arrays, for numbers on the host, and on tensors, for numbers that stay on a device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import HostCopy, to_device

# The rows of all statistics, in the order that checkpoints store. Those that end in _AT are iterations, and BAD_AT is
# the first NaN or infinity. PRIOR is the highest value before MAX_AT, which tells a spike from a loss that is falling.
TOTAL, WEIGHT, COUNT, MIN, MAX, MAX_AT, LAST, LAST_AT, BAD_AT, PRIOR = range(10)
_EMPTY = np.array([0, 0, 0, math.inf, -math.inf, math.inf, 0, -math.inf, math.inf, -math.inf])
FIELDS = len(_EMPTY)


class MetricKey(NamedTuple):
    """What a number is. Ranks match their numbers by this. Checkpoints store its fields by position.

    Attributes:
        section: "loss", "metrics", "timing" and so on.
        name: its name within the section. Without one, the key stands for a group of numbers.
        reduction: "mean" over samples, "each" (a mean over iterations), "rate", "sum", "min", "max" or "last".
            A group without one leaves the choice to the reducer's `reductions`.
        view: the tag of the handler whose own `output_transform` produced it, if any.
        is_share: whether each rank holds only a part of the number, as of a partial DTensor.
    """

    section: str
    name: str = ""
    reduction: str = ""
    view: str = ""
    is_share: bool = False


class MetricStats(NamedTuple):
    """Sums and extremes for some keys. `array` is (FIELDS, keys), or (FIELDS, ranks, keys) after an exchange."""

    keys: tuple[MetricKey, ...]
    array: Any

    def on_host(self) -> "MetricStats":
        """Waits for the device, if the array is on one."""
        if isinstance(self.array, np.ndarray):
            return self
        return MetricStats(self.keys, HostCopy(self.array).read().astype(np.float64))

    def arranged(self, keys: tuple[MetricKey, ...]) -> Any:
        """The array in the order of `keys`, with empty statistics for those that it lacks."""
        if self.keys is keys or self.keys == keys:
            return self.array
        columns = {key: column for column, key in enumerate(self.keys)}
        order = np.array([columns.get(key, len(columns)) for key in keys], dtype=np.int64)
        empty_column = to_device_of(self.array, empty_stats(*self.array.shape[1:-1], 1))
        padded = _library_of(self.array).concatenate([self.array, empty_column], -1)
        if isinstance(padded, np.ndarray):
            return padded[..., order]
        return padded.index_select(-1, to_device_of(padded, order).long())


class MetricRows(NamedTuple):
    """A few rows that stay as they are, because folding them on their device would take some thirty operations."""

    keys: tuple[MetricKey, ...]
    values: Any
    weights: Any
    iterations: Any


Piece = MetricStats | MetricRows  # A rank's numbers of a window are a few of these, each on one device.


def _library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def to_device_of(reference: Any, array: Any) -> Any:
    """The host `array`, on the device where `reference` is."""
    return array if isinstance(reference, np.ndarray) else to_device(array, reference.device)


def empty_stats(*shape: int) -> Any:
    """The statistics of no values, which change nothing in a `merge`."""
    return _EMPTY.repeat(math.prod(shape)).reshape(FIELDS, *shape)


def merge(stats: Any) -> Any:
    """Combine the axis after the fields, (FIELDS, n, ...) to (FIELDS, ...). NaN wins everywhere but in LAST."""
    if stats.shape[1] == 1:
        return stats[:, 0]
    xp = _library_of(stats)
    take = np.take_along_axis if xp is np else torch.take_along_dim
    with np.errstate(all="ignore"):
        sums = [stats[field].sum(0) for field in (TOTAL, WEIGHT, COUNT)]
    highest = xp.amax(stats[MAX], 0)
    highest_at = xp.amin(xp.where(stats[MAX] == highest, stats[MAX_AT], math.inf), 0)
    extremes = [xp.amin(stats[MIN], 0), highest, highest_at]
    last = [take(stats[LAST], stats[LAST_AT].argmax(0)[None], 0)[0], xp.amax(stats[LAST_AT], 0)]
    own_prior = xp.where(stats[MAX_AT] == highest_at, stats[PRIOR], -math.inf)
    prior = xp.amax(xp.where(stats[MAX_AT] < highest_at, stats[MAX], own_prior), 0)
    return xp.stack([*sums, *extremes, *last, xp.amin(stats[BAD_AT], 0), prior])


@functools.lru_cache(maxsize=64)
def _masks(keys: tuple[MetricKey, ...]) -> Any:
    """Three rows: 1 for each mean over samples, for each rate, and for every key."""
    return np.array([(key.reduction == "mean", key.reduction == "rate", 1) for key in keys], float).T.copy()


def stats_of_rows(keys: tuple[MetricKey, ...], rows: Any, weights: Any, iterations: Any) -> MetricStats:
    """The statistics of `rows` (iterations, keys), given each iteration's weight and number, all on one device.

    It equals a `merge` of the statistics of each row, in half the operations.
    """
    xp = _library_of(rows)
    at = iterations[:, None]
    is_weighted, is_rate, ones = to_device_of(rows, _masks(keys))
    weight = xp.where(is_weighted > 0, weights[:, None], ones)
    # A mean of no samples, as of a batch with no token to score, counts for nothing, even if it is NaN.
    counts = weight != 0
    values = xp.where(counts, rows, 0)
    with np.errstate(all="ignore"):
        total = xp.where(is_rate > 0, 1 / rows, values * weight).sum(0)  # A rate is averaged as the time it stands for.
    sums = [total, weight.sum(0), ones * counts.sum(0)]
    counted = xp.where(counts, rows, -math.inf)
    highest = xp.amax(counted, 0)
    highest_at = xp.amin(xp.where(counts & (rows == highest), at, math.inf), 0)
    extremes = [xp.amin(xp.where(counts, rows, math.inf), 0), highest, highest_at]
    last = [values[-1], ones * at[-1]]
    bad_at = xp.amin(xp.where(xp.isfinite(values), math.inf, at), 0)
    prior = xp.amax(xp.where(at < highest_at, counted, -math.inf), 0)
    return MetricStats(keys, xp.concatenate([*sums, *extremes, *last, bad_at, prior]).reshape(FIELDS, -1))


def combine(parts: Sequence[MetricStats]) -> MetricStats:
    """One for several on the same device, with their keys matched."""
    if len(parts) == 1:
        return parts[0]
    xp = _library_of(parts[0].array)
    keys = tuple(dict.fromkeys(key for part in parts for key in part.keys))
    if len(keys) == sum(len(part.keys) for part in parts):  # No key is in two of them.
        return MetricStats(keys, xp.concatenate([part.array for part in parts], -1))
    return MetricStats(keys, merge(xp.stack([part.arranged(keys) for part in parts], 1)))


def fold_pieces(pieces: Sequence[Piece]) -> MetricStats:
    """The statistics of pieces that are all on the host."""
    folded = [piece if isinstance(piece, MetricStats) else stats_of_rows(*piece) for piece in pieces]
    return combine(folded) if folded else MetricStats((), empty_stats(0))
