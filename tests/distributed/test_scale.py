"""The store's load, with few enough ranks to be quick. The benchmark runs 1,024."""

import pytest
import torch.distributed as dist

from tests.support.processes import in_process
from tests.support.simulation import Traffic, close_window, simulated_ranks

RANKS, METERS = 64, 600


def simulate():
    with simulated_ranks(RANKS, traffic := Traffic()) as exchanges:
        for window in ("first", "later", "out of step"):
            result, _ = close_window(exchanges, traffic, METERS, in_step="out of step" not in window)
            assert list(result.read().section("loss").values()) == [(RANKS - 1) / 2] * METERS
            assert traffic.calls.total() <= (8 if window == "out of step" else 6) * RANKS
            assert (traffic.name_bytes > 0) == (window == "first")
            assert traffic.name_bytes < 100 * METERS


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="on a shared connection the ranks have to poll")
def test_a_window_takes_few_calls_and_equal_names_travel_once():
    assert in_process(simulate) == 0
