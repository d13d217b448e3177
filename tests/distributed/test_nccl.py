import os
import signal

import pytest
import torch
from ignite.engine import Events

from tests.distributed.training import ddp_engine, summary
from tests.support.engines import echo, reduced
from tests.support.processes import run_ranks

pytestmark = pytest.mark.gpu


def mixed_devices(rank):
    engine = ddp_engine("cuda")
    windows = reduced(engine, Events.ITERATION_COMPLETED(every=2))
    on_gpu = torch.tensor(rank + 1.0, device="cuda")
    losses = {"gpu": on_gpu, "bf16": on_gpu.bfloat16(), "cpu": on_gpu.cpu(), "float": rank + 1.0, f"only {rank}": 7}
    engine.run([{"loss_dict": losses}] * 3)
    return summary(windows)


def test_cpu_and_gpu_values_are_reduced_together_beside_ddp():
    losses = {"gpu": 1.5, "bf16": 1.5, "cpu": 1.5, "float": 1.5, "only 0": 7, "only 1": 7}
    assert run_ranks(mixed_devices, 2, backend="nccl", deadline=150) == [([(2, losses, []), (3, losses, [])], [])] * 2


def one_dies(rank):
    engine = echo()
    windows = reduced(engine, Events.ITERATION_COMPLETED, timeout=20)
    if rank == 1:
        engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: os.kill(os.getpid(), signal.SIGKILL))
    engine.run([torch.tensor(float(rank), device="cuda")] * 3)
    return summary(windows)


def test_a_dead_rank_does_not_end_the_others():
    survivor, _ = run_ranks(one_dies, 2, backend="nccl", killed=[1], deadline=150)
    assert survivor.value == [(1, {"loss": 0.5}, []), (2, {"loss": 0}, [1]), (3, {"loss": 0}, [1])]
