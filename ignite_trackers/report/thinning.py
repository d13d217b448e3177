"""Fewer points for a chart. A curve is cut into stretches, whose extremes keep its spikes and means its level."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_MOST_POINTS = 1000


def thin(values: Any, most: int = _MOST_POINTS) -> Array:
    """The indices of about `most` points that show the curve's outline."""
    values = np.asarray(values)
    return np.arange(len(values)) if len(values) <= most else extremes(values, math.ceil(2 * len(values) / most))


def extremes(values: Array, width: int) -> Array:
    """The indices of the first, the last, and of each stretch the lowest, the highest and one that isn't finite."""
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    is_finite = np.isfinite(stretches)
    lowest = np.where(is_finite, stretches, np.inf).argmin(1)
    highest = np.where(is_finite, stretches, -np.inf).argmax(1)
    starts = np.arange(len(stretches)) * width
    bad = (starts + is_finite.argmin(1))[~is_finite.all(1)]
    return np.unique(np.concatenate([[0, len(values) - 1], starts + lowest, starts + highest, bad]))


def stretch_means(values: Array, width: int) -> tuple[Array, Array, Array]:
    """For each stretch: the index of its middle, and the count and the mean of its finite values."""
    starts = np.arange(0, len(values), width)
    is_finite = np.isfinite(values)
    counts = np.add.reduceat(is_finite, starts, dtype=int)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.where(is_finite, values, 0), starts) / counts
    return (starts + np.append(starts[1:], len(values)) - 1) // 2, counts, means
