"""What `make test-gpu` shows about NCCL. Each test also runs over gloo on the CPU, which checks the test itself."""

import time

import pytest
import torch
from ignite.engine import Engine, Events
from torch.nn.parallel import DistributedDataParallel

from ignite_trackers import read_run, record_loss, setup_tracking
from tests.distributed.training import ddp_engine, set_patience, summary
from tests.support.engines import reduced
from tests.support.processes import run_ranks
from tests.support.scripts import torchrun

BACKENDS = pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.two_gpus])]
)
DEVICES = {"gloo": "cpu", "nccl": "cuda"}


def mixed_devices(rank, backend):
    set_patience()
    engine = ddp_engine(DEVICES[backend])
    windows = reduced(engine, Events.ITERATION_COMPLETED(every=2))
    value = torch.tensor(rank + 1.0, device=DEVICES[backend])
    losses = {"device": value, "bf16": value.bfloat16(), "cpu": value.cpu(), "float": rank + 1.0, f"only {rank}": 7}
    engine.run([{"loss_dict": losses}] * 3)
    return summary(windows), [means.window.way for means in windows]


@BACKENDS
def test_means_and_gradients_are_right_beside_ddp(backend):
    losses = {"device": 1.5, "bf16": 1.5, "cpu": 1.5, "float": 1.5, "only 0": 7, "only 1": 7}
    expected = ([(2, losses, []), (3, losses, [])], [backend] * 2)
    assert run_ranks(mixed_devices, 2, backend, backend=backend, deadline=150) == [(expected, [])] * 2


def with_amp(rank, backend, folder):
    """Gives the losses and the weights, which must not depend on whether there is a `folder` to log to."""
    device = DEVICES[backend]
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer, scaler, losses = torch.optim.SGD(model.parameters(), 0.01, fused=True), torch.amp.GradScaler(device), []

    def step(engine, batch):
        with torch.autocast(device, torch.float16):
            loss = model(batch).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        record_loss("mse", loss)
        losses.append(loss.detach())

    trainer, batches = Engine(step), [torch.randn(4, 8, device=device) * (rank + 1) for _ in range(40)]
    logger = folder and setup_tracking(folder, trainer, optimizer, None, 10, model=model, trackers="jsonl")
    trainer.run(batches)
    logger and logger.close()
    return torch.stack(losses).tolist(), model.module.weight.tolist()


@BACKENDS
def test_amp_trains_as_without_logging_and_the_means_are_right(backend, folder):
    plain, logged = (run_ranks(with_amp, 2, backend, path, backend=backend, deadline=150) for path in (None, folder))
    assert plain == logged
    means = torch.tensor([outcome.value[0] for outcome in logged]).view(2, 4, 10).mean((0, 2)).tolist()
    run = read_run(folder)
    assert [value for _, value in run.scalars("loss-train/mse")] == pytest.approx(means, rel=1e-5)
    assert (run.findings, run.scalars("grad-train/norm")[-1][1] < 1000) == ([], True)  # It isn't scaled.


CRASH = """
import os, sys, time
import torch
import torch.distributed as dist
from ignite.engine import Engine
from ignite_trackers import setup_tracking

folder, backend = sys.argv[1:]
rank, device = int(os.environ["RANK"]), "cuda" if backend == "nccl" else "cpu"
if backend == "nccl":
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))

def step(engine, n):
    if (rank, n) == (1, 7):
        print("crashing at", time.time(), flush=True)
        raise KeyError
    (loss := model(torch.ones(1, device=device)).sum()).backward()
    return loss

trainer = Engine(step)
with setup_tracking(folder, trainer, log_every_iters=2, trackers="jsonl"):
    trainer.run(range(1, 100))
"""


@BACKENDS
def test_a_rank_that_raises_while_its_peer_waits_in_ddp_ends_the_job(backend, folder, tmp_path):
    (tmp_path / "train.py").write_text(CRASH)
    done = torchrun(tmp_path / "train.py", folder, backend, deadline=150)  # NCCL waits for 600.
    print(f"torchrun ended {time.time() - float(done.stdout.split()[-1]):.1f} s after the crash.")
    run = read_run(folder)
    assert (done.returncode, run.status, run.error["type"], run.error["rank"]) == (1, "failed", "KeyError", 1)
    assert [step for step, _ in run.scalars("loss-train/loss")][:2] == [2, 4]
