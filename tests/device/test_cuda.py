"""The GPU path on a real GPU."""

import contextlib

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import read_run, record_loss, setup_tracking, timed
from tests.device.scenarios import EveryPath
from tests.support.processes import run_ranks

pytestmark = pytest.mark.gpu

LONG_KERNEL_CYCLES = 200_000_000  # About a tenth of a second.


@contextlib.contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def every_path(rank, folder):
    scenario = EveryPath(lambda data, **options: torch.as_tensor(data, **options).cuda(), folder, rank)
    torch.distributed.all_reduce(scenario.loss.clone())  # Until the job has used its group, we don't.
    with scenario.attach(strict=True), waiting_is_an_error():
        scenario.run()
    if rank == 0:
        scenario.check(offset=(torch.distributed.get_world_size() - 1) / 2)


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_nothing_waits_for_the_device(tmp_path, world):
    assert run_ranks(every_path, world, tmp_path, backend="nccl", deadline=150) == [(None, [])] * world


def test_the_host_runs_ahead_of_a_long_kernel(tmp_path):
    loss, behind = torch.ones((), device="cuda"), torch.cuda.Event()

    def step(engine, batch):
        if engine.state.iteration == 5:  # By now every kernel has been loaded, which does wait.
            torch.cuda._sleep(30 * LONG_KERNEL_CYCLES)
            behind.record()
        return loss

    trainer = Engine(step)
    with setup_tracking(tmp_path, trainer, log_every_iters=1):
        trainer.run([0] * 8)
        assert not behind.query()
    assert read_run(tmp_path).scalars("loss-train/loss") == [(step, 1) for step in range(1, 9)]


def test_a_loader_that_waits_for_the_device_is_not_blamed(tmp_path):
    def loader():
        for _ in range(30):
            yield torch.ones(4).cuda()  # A blocking copy, which waits for the step before.

    trainer = Engine(lambda engine, batch: torch.cuda._sleep(LONG_KERNEL_CYCLES))
    with setup_tracking(tmp_path, trainer, log_every_iters=30):
        trainer.run(loader())
    run = read_run(tmp_path)
    data, step = (run.scalars(f"timing-train/device_secs_per_{name}")[0][1] for name in ("get_batch", "iter"))
    assert data < step / 2
    assert not run.findings


@pytest.mark.parametrize("how", ["compile", "graph"])
def test_outputs_that_the_next_step_overwrites(tmp_path, how):
    value, graph, result = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph(), []
    double = torch.compile(lambda x: x * 2, mode="reduce-overhead")

    def step(engine, batch):
        value.add_(1)
        if how == "compile":
            with timed(engine, "part"):
                return double(value)
        if not result:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"), timed(engine, "part"):
                result.append(value * 2)
        graph.replay()
        return result[0]

    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_STARTED, torch.compiler.cudagraph_mark_step_begin)
    with setup_tracking(tmp_path, trainer, log_every_iters=3):
        trainer.run([0] * 6)
    assert read_run(tmp_path).scalars("loss-train/loss") == [(3, 4), (6, 10)]


def test_a_value_that_is_recorded_under_cuda_graphs_is_logged_at_every_step(tmp_path):
    @torch.compile(mode="reduce-overhead")
    def forward(value):
        record_loss("double", value * 2)
        return value + 1

    def step(engine, batch):
        torch.compiler.cudagraph_mark_step_begin()
        forward(batch)

    trainer = Engine(step)
    with setup_tracking(tmp_path, trainer, log_every_iters=1):
        trainer.run([torch.tensor(float(n), device="cuda") for n in range(1, 9)])
    assert read_run(tmp_path).scalars("loss-train/double") == [(n, 2 * n) for n in range(1, 9)]


def test_a_whole_step_in_a_cuda_graph_gives_no_finding(tmp_path):
    model, graph, losses = torch.nn.Linear(4, 1).cuda(), torch.cuda.CUDAGraph(), []
    optimizer, batch = torch.optim.Adam(model.parameters(), capturable=True), torch.ones(4, device="cuda")

    def train():
        optimizer.zero_grad()
        losses[:] = [model(batch).square().sum()]
        losses[0].backward()
        optimizer.step()
        losses[0] = losses[0].detach()

    def step(engine, _):
        graph.replay()
        return losses[0]

    trainer = Engine(step)
    with setup_tracking(tmp_path, trainer, optimizer, model=model):
        with torch.cuda.stream(torch.cuda.Stream()):
            train()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):  # Before the run, so in the default mode.
            train()
        trainer.run([0] * 200)
    run = read_run(tmp_path)
    assert ([step for step, _ in run.scalars("loss-train/loss")], run.findings) == ([100, 200], [])
