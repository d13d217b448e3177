import math

import numpy as np
import pytest
import torch

from ignite_trackers import Histogram


@pytest.mark.parametrize("size", [2, 100, 100_000])
def test_it_agrees_with_numpy(size):
    values = np.random.default_rng(size).normal(size=size)
    counts, edges = np.histogram(values, 64)
    bins = Histogram(values).bins
    assert bins.counts == counts.tolist()
    assert bins.edges == pytest.approx(edges)
    assert (bins.sum, bins.sum_squares) == pytest.approx((values.sum(), (values**2).sum()))


@pytest.mark.parametrize(
    ("values", "binned", "warning"),
    [
        ([math.nan] * 3, 0, "3 of its 3 values"),
        ([1, 2, math.inf], 2, "1 of its 3 values"),
        ([], 0, "no values"),
        ([7.0] * 5, 5, None),
        ([1e30] * 2, 2, None),
        ([-1.7e308, 1.7e308], 2, None),
        (torch.tensor([1, 1e5], dtype=torch.bfloat16), 2, None),
        (torch.tensor([True, False]), 2, None),
    ],
)
def test_awkward_values(values, binned, warning):
    histogram = Histogram(values)
    assert sum(histogram.bins.counts) == binned
    assert np.isfinite(histogram.bins.edges).all()
    assert (np.diff(histogram.bins.edges) > 0).all()
    assert warning in histogram.warning() if warning else histogram.warning() is None


def test_the_number_of_bins_is_bounded():
    with pytest.raises(ValueError, match="from 1 to 512"):
        Histogram([1, 2], bins=513)
