"""1,024 simulated ranks with 600 meters, on a real TCPStore on loopback."""

import time

from benchmarks.harness import seconds_of
from tests.support.processes import in_process
from tests.support.simulation import Traffic, close_window, simulated_ranks

RANKS, METERS = 1024, 600


def simulate(backend):
    with simulated_ranks(RANKS, traffic := Traffic(), backend) as (exchanges, _):
        for name in ("the first window", "a later one", "with a late rank"):
            began = time.perf_counter()
            window = close_window(exchanges, traffic, METERS, late_rank="late " in name)
            seconds = time.perf_counter() - began
            merging = seconds_of(window.read)
            assert set(window.section("loss").values()) == {(RANKS - 1) / 2}
            calls = traffic.calls
            print(
                f"  {name:<18}{calls.total() / RANKS:.2f} calls for each rank (at most {max(calls.values())}), "
                f"{traffic.name_bytes / 1000:.0f} kB of names, {seconds:.1f} s for all ranks, "
                f"{merging * 1e3:.0f} ms to merge on the writer; {window.way}",
                flush=True,
            )


def main():
    for backend in (None, "gloo"):
        print(f"\n{__doc__} backend={backend}", flush=True)
        assert in_process(simulate, backend, deadline=600) == 0
