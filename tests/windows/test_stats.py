import math

import numpy as np
import pytest
import torch

from ignite_trackers.windows.stats import MetricKey, combine, stats_of_rows

KEYS = tuple(MetricKey("loss", how, how) for how in ("mean", "each", "rate", "sum", "max"))


@pytest.mark.parametrize("on", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("seed", range(20))
def test_rows_folded_together_or_merged_from_any_split_are_the_same(seed, on):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 4, 8, math.inf, math.nan], (12, len(KEYS)), p=[0.24] * 4 + [0.02] * 2)
    weights, iterations = rng.integers(1, 5, 12).astype(float), np.arange(1.0, 13)

    def stats(part):
        return stats_of_rows(KEYS, on(rows[part]), on(weights[part]), on(iterations[part]))

    whole, finite = np.asarray(stats(slice(None)).array), np.isfinite(rows).all(0)
    merged = np.asarray(combine([stats(part) for part in np.array_split(range(12), rng.integers(2, 13))]).array)
    np.testing.assert_array_equal(merged[:-1], whole[:-1])
    np.testing.assert_array_equal(merged[-1, finite], whole[-1, finite])  # What came before a NaN is never asked.
