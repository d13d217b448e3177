"""The store's load, with few enough ranks to be quick. The benchmark runs 1,024."""

import pytest
import torch.distributed as dist

from tests.support.processes import in_process
from tests.support.simulation import Traffic, close_window, simulated_ranks

RANKS, METERS = 64, 600


def simulate(backend):
    with simulated_ranks(RANKS, traffic := Traffic(), backend) as (exchanges, server):
        for name in ("first", "later", "with a late rank"):
            keys_before = server.num_keys()
            window = close_window(exchanges, traffic, METERS, late_rank="late " in name)
            assert list(window.read().section("loss").values()) == [(RANKS - 1) / 2] * METERS
            assert window.way.startswith("store" if backend or "late " in name else "gloo")
            # How often the first rank looks for a late one depends on the machine.
            assert traffic.calls.total() - traffic.calls[0] <= (9 if "late " in name else 6.5) * RANKS
            assert (traffic.name_bytes > 0) == (name == "first")
            assert traffic.name_bytes < 100 * METERS
            assert name != "later" or server.num_keys() == keys_before


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="on a shared connection the ranks have to poll")
@pytest.mark.parametrize("backend", [None, "gloo"])
def test_a_window_takes_few_calls_and_equal_names_travel_once(backend):
    assert in_process(simulate, backend) == 0
