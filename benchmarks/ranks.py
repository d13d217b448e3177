"""100 meters reduced over gloo ranks on loopback."""

import os
import socket
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from ignite.engine import Engine

from benchmarks.harness import added_seconds, medians, show
from benchmarks.scalars import EVERY
from ignite_trackers import DistributedReducer
from tests.support.processes import run_ranks


def ours(engine):
    reducer = DistributedReducer(strict=True)
    reducer.attach(engine, EVERY)
    return lambda: reducer.result.losses


def per_meter(engine):
    def reduce(value):
        sums = torch.tensor([value, 1], dtype=torch.float64)
        dist.all_reduce(sums)
        total, count = sums.tolist()
        return total / count

    return lambda: {key: reduce(value) for key, value in engine.state.output["loss_dict"].items()}


def cost(attach_reduction, iterations, folder):
    losses, means = {f"loss_{index}": float(dist.get_rank()) for index in range(100)}, []

    def attach(engine):
        read = attach_reduction(engine)
        engine.add_event_handler(EVERY, lambda: means.append(read()))
        dist.barrier()

    seconds = added_seconds({"loss_dict": losses}, iterations, attach)
    assert means == [dict.fromkeys(losses, (dist.get_world_size() - 1) / 2)] * iterations
    return seconds


def compare(rank):
    torch.set_num_threads(1)
    return medians({"our reducer": partial(cost, ours, 500), "an all-reduce per meter": partial(cost, per_meter, 4)}, 5)


def held(rank, backend):
    """The median time in the handlers of an iteration that ends a window, beyond that of a bare engine."""
    torch.set_num_threads(1)
    losses = {f"loss_{index}": float(rank) for index in range(100)}
    seconds = []
    for is_reduced in (False, True):
        marks = []

        def step(engine, batch, marks=marks):
            dist.barrier()
            time.sleep(0.05 * (rank == 3))
            marks.append(time.perf_counter())
            return {"loss_dict": losses}

        engine, reducer = Engine(step), DistributedReducer(backend=backend)
        if is_reduced:
            reducer.attach(engine, EVERY)
        engine.add_event_handler(EVERY, lambda _, marks=marks: marks.append(time.perf_counter() - marks.pop()))
        engine.run(range(60))
        seconds.append(statistics.median(marks))
    assert reducer.result.losses == dict.fromkeys(losses, 1.5)
    return seconds[1] - seconds[0]


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    print("\nWith one of 4 ranks 50 ms late, a window holds training for:")
    for backend in (None, "gloo"):
        outcomes = run_ranks(held, 4, backend)
        others, late = max(outcome.value for outcome in outcomes[:3]), outcomes[3].value
        print(f"  backend={backend!s:<6}{late * 1e3:6.2f} ms on that rank, and {others * 1e3:.2f} ms on the others")
    for world in (2, 4, 8):
        show(f"{__doc__} {world} ranks:", run_ranks(compare, world, deadline=300)[0].value, "our reducer")
