"""The statistics kept for each meter, and the one `merge` that combines them over iterations, windows and ranks.

The same code runs on NumPy arrays, for numbers on the host, and on tensors, for numbers that stay on a device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import to_device

# The first axis of all statistics. Those that end in _AT are iterations; BAD_AT is the first NaN or infinity.
# PRIOR is the highest value before MAX_AT, which tells a spike from a loss that is merely falling.
TOTAL, WEIGHT, COUNT, MIN, MAX, MAX_AT, LAST, LAST_AT, BAD_AT, PRIOR = range(10)
_NOTHING = np.array([0, 0, 0, math.inf, -math.inf, math.inf, 0, -math.inf, math.inf, -math.inf])
FIELDS = len(_NOTHING)


class MetricKey(NamedTuple):
    """What a number is. Ranks match their meters by this, never by position.

    Attributes:
        section: "loss", "metrics", "timing" and so on.
        key: its name within the section.
        how: "mean" over samples, "each" (a mean over iterations), "rate", "sum", "min", "max" or "last".
        view: the tag of the handler whose own `output_transform` produced it, if any.
        share: whether each rank holds only a part of the number, as of a partial DTensor.
    """

    section: str
    key: str
    how: str = "mean"
    view: str = ""
    share: bool = False


class MetricStats(NamedTuple):
    """`stats` has the shape (FIELDS, meters), or (FIELDS, ranks, meters) once ranks have exchanged theirs."""

    meters: tuple[MetricKey, ...]
    stats: Any


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def to_device_of(reference: Any, array: Any) -> Any:
    """The host `array`, on the device where `reference` is."""
    return array if isinstance(reference, np.ndarray) else to_device(array, reference.device)


def empty_stats(*shape: int) -> Any:
    """The statistics of no values, which change nothing in a `merge`."""
    return _NOTHING.repeat(math.prod(shape)).reshape(FIELDS, *shape)


def merge(stats: Any) -> Any:
    """Combine the axis after the fields, (FIELDS, n, ...) to (FIELDS, ...). NaN wins everywhere but in LAST."""
    xp = library_of(stats)
    if stats.shape[1] == 1:
        return stats[:, 0]
    take = np.take_along_axis if xp is np else torch.take_along_dim
    highest = xp.amax(stats[MAX], 0)
    with np.errstate(all="ignore"):
        fields = [stats[TOTAL].sum(0), stats[WEIGHT].sum(0), stats[COUNT].sum(0), xp.amin(stats[MIN], 0), highest]
    highest_at = xp.amin(xp.where(stats[MAX] == highest, stats[MAX_AT], math.inf), 0)
    prior = xp.where(stats[MAX_AT] == highest_at, stats[PRIOR], -math.inf)
    fields += [
        highest_at,
        take(stats[LAST], stats[LAST_AT].argmax(0)[None], 0)[0],
        xp.amax(stats[LAST_AT], 0),
        xp.amin(stats[BAD_AT], 0),
        xp.amax(xp.where(stats[MAX_AT] < highest_at, stats[MAX], prior), 0),
    ]
    return xp.stack(fields)


@functools.lru_cache(maxsize=64)
def _kinds(meters: tuple[MetricKey, ...]) -> Any:
    """Three rows: 1 for each mean over samples, for each rate, and for every meter."""
    return np.array([(meter.how == "mean", meter.how == "rate", 1) for meter in meters], float).T.copy()


def stats_of_rows(meters: tuple[MetricKey, ...], rows: Any, weights: Any, iterations: Any) -> MetricStats:
    """The statistics of `rows` (iterations, meters), given each iteration's weight and number, all on one device."""
    xp, at = library_of(rows), iterations[:, None]
    weighted, inverted, one = to_device_of(rows, _kinds(meters))
    weight = xp.where(weighted > 0, weights[:, None], one)
    with np.errstate(all="ignore"):
        total = xp.where(inverted > 0, 1 / rows, rows * weight).sum(0)  # A rate is averaged as the time it stands for.
    # What `merge` makes of one tally for each row, in half the operations.
    highest = xp.amax(rows, 0)
    highest_at = xp.amin(xp.where(rows == highest, at, math.inf), 0)
    bad_at = xp.amin(xp.where(xp.isfinite(rows), math.inf, at), 0)
    prior = xp.amax(xp.where(at < highest_at, rows, -math.inf), 0)
    sums, last = [total, weight.sum(0), one * len(rows)], [rows[-1], one * at[-1]]
    stats = xp.concatenate([*sums, xp.amin(rows, 0), highest, highest_at, *last, bad_at, prior]).reshape(FIELDS, -1)
    return MetricStats(meters, stats)


def arrange(tally: MetricStats, meters: tuple[MetricKey, ...]) -> Any:
    """The tally's statistics in the order of `meters`, with nothing for those that it lacks."""
    if tally.meters == meters:
        return tally.stats
    stats, columns = tally.stats, {meter: column for column, meter in enumerate(tally.meters)}
    padded = library_of(stats).concatenate([stats, to_device_of(stats, empty_stats(*stats.shape[1:-1], 1))], -1)
    order = np.array([columns.get(meter, len(columns)) for meter in meters], dtype=np.int64)
    return (
        padded[..., order]
        if isinstance(stats, np.ndarray)
        else padded.index_select(-1, to_device_of(stats, order).long())
    )


def combine(tallies: Sequence[MetricStats]) -> MetricStats:
    """One tally for several on the same device, with their meters matched by name."""
    if len(tallies) == 1:
        return tallies[0]
    meters = tuple(dict.fromkeys(meter for tally in tallies for meter in tally.meters))
    if len(meters) == sum(len(tally.meters) for tally in tallies):  # No meter is in two of them.
        return MetricStats(meters, library_of(tallies[0].stats).concatenate([tally.stats for tally in tallies], -1))
    arranged = [arrange(tally, meters) for tally in tallies]
    return MetricStats(meters, merge(library_of(arranged[0]).stack(arranged, 1)))
