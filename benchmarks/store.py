"""1,024 simulated ranks with 600 meters, on a real TCPStore on loopback."""

from benchmarks.harness import seconds_of
from tests.support.processes import in_process
from tests.support.simulation import Traffic, close_window, simulated_ranks

RANKS, METERS = 1024, 600


def simulate():
    with simulated_ranks(RANKS, traffic := Traffic()) as exchanges:
        for window in ("the first window", "a later one", "one out of step"):
            result, _ = close_window(exchanges, traffic, METERS, in_step="out of step" not in window)
            merging = seconds_of(result.read)
            assert set(result.section("loss").values()) == {(RANKS - 1) / 2}
            calls = traffic.calls
            print(
                f"  {window:<18}{calls.total() / RANKS:.2f} calls for each rank (at most {max(calls.values())}), "
                f"{traffic.name_bytes / 1000:.0f} kB of names, {merging * 1e3:.0f} ms to merge on the writer",
                flush=True,
            )


def main():
    print(f"\n{__doc__}", flush=True)
    assert in_process(simulate, deadline=600) == 0
