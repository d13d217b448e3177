"""The manual's recipes as they are printed, and what they log. Slurm's is also among the tests of signals."""

import math
import os
import shlex
import subprocess
import sys

import pytest
import torch

import ignite_trackers
from ignite_trackers import read_run
from ignite_trackers.cli import main
from tests.support.manual import recipes
from tests.support.processes import free_port


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Runs a recipe, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(heading):
        torch.manual_seed(0)
        exec(recipes()[heading], variables := {"__name__": "recipe"})
        return variables

    return run


def overhear(monkeypatch, name, wanted):
    """The values that are recorded under one key."""
    heard, record = [], getattr(ignite_trackers, name)

    def listen(key, value, **options):
        if key == wanted:
            heard.append(value.detach().clone())
        record(key, value, **options)

    monkeypatch.setattr(ignite_trackers, name, listen)
    return heard


def values_of(run, key):
    return [value for _, value in run.scalars(key)]


def test_there_is_no_recipe_without_a_test():
    assert len(recipes()) == 6


def test_a_language_model(cook, monkeypatch):
    losses = overhear(monkeypatch, "record_loss", "ce")
    cook("A language model")
    run = read_run("runs/language")
    means = (torch.stack(losses).view(5, 3) @ torch.tensor([12.0, 28, 60]) / 100).tolist()
    assert values_of(run, "loss-train/ce") == pytest.approx(means, rel=1e-5)
    assert values_of(run, "metrics-train/perplexity") == pytest.approx([*map(math.exp, means)], rel=1e-5)
    assert values_of(run, "throughput-train/tokens_seen") == [100, 200, 300, 400, 500]
    assert max(values_of(run, "metrics-train/grad_norm")) > 1
    assert run.findings == []


def test_a_gan(cook):
    models = cook("A GAN")["models"]
    run = read_run("runs/gan")
    for name, model in models.items():
        norm = torch.nn.utils.parameters_to_vector(model.parameters()).norm().item()
        assert values_of(run, f"grad-train/{name}/weight_norm")[-1] == pytest.approx(norm, rel=1e-5)
        assert values_of(run, f"lr-train/{name}/0") == [0.01] * 3
        assert len(run.scalars(f"loss-train/{name}")) == len(run.scalars(f"grad-train/{name}/norm")) == 3
    assert [step for step, _ in run.media["train/samples"]] == [10, 20, 30]
    assert run.findings == []


def test_reinforcement_learning(cook, monkeypatch):
    returns = overhear(monkeypatch, "record_metric", "return")
    cook("Reinforcement learning")
    run = read_run("runs/rl")
    assert {0, 1, 2} <= set(map(len, returns))
    means = [pytest.approx(torch.cat(window).mean().item()) for window in (returns[:100], returns[100:])]
    assert run.scalars("metrics-train/return") == list(zip([3200, 6400], means, strict=True))
    assert run.findings == []


def test_segmentation(cook):
    metrics = cook("Segmentation")["evaluator"].state.metrics
    run = read_run("runs/segmentation")
    logged = [run.scalars(f"metrics-val/iou/{name}") for name in ("road", "tree", "sky")]
    assert logged == [[(30, pytest.approx(value))] for value in metrics["iou"].tolist()]
    assert values_of(run, "metrics-val/miou")[0] > 0.7
    pictures = {key for key, points in run.media.items() if points[0][1]["kind"] == "image"}
    assert pictures == {"metrics-val/confusion", "val/predicted", "val/true"}


def test_a_sweep(cook, capsys, tmp_path):
    summary = cook("A sweep")["summary"]
    starts = [torch.randn(8, generator=torch.Generator().manual_seed(seed)).square().mean() for seed in range(3)]
    for lr, mean, count in summary.reset_index()[["lr", "mean", "count"]].to_numpy():
        shrunk = sum((1 - lr / 4) ** (2 * step) for step in range(20, 30)) / 10
        assert (mean, count) == (pytest.approx(sum(starts).item() / 3 * shrunk, rel=1e-4), 3)
    assert (tmp_path / "sweep.pdf").read_bytes().startswith(b"%PDF")
    capsys.readouterr()
    assert main(shlex.split("compare runs/sweep --by mse --over seed")) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["lr", "0.1", "0.001"]


JOB = """
import os, signal, time, torch
from pathlib import Path
from ignite.engine import Engine, Events

def step(engine, batch):
    model(torch.ones(1)).backward()
    if engine.state.iteration == int(os.environ["PREEMPTED_AT"]):
        torch.distributed.barrier()  # By now each worker has started, and has given a batch.
        if rank == 0:
            os.kill(os.getppid(), signal.SIGTERM)  # Slurm's task is torchrun.
        while not signals:
            time.sleep(0.01)
    return float(engine.state.iteration)

torch.distributed.init_process_group("gloo")
rank, trainer = torch.distributed.get_rank(), Engine(step)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(range(20), num_workers=1, persistent_workers=True)
"""


def test_slurms_under_torchrun_with_loader_workers(tmp_path):
    (tmp_path / "train.py").write_text(
        JOB + recipes()["Slurm"] + "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()\n"
    )
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    scontrol.chmod(0o755)

    def launch(preempted_at):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "PREEMPTED_AT": str(preempted_at)}
        variables["SLURM_LOCALID"] = "0"  # Ignite reads it.
        command += [f"--master-port={free_port()}", "train.py"]
        return subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)

    done = launch(27)
    assert (tmp_path / "asked").read_text() == "requeue 7\n", done.stderr
    assert torch.load(tmp_path / "runs/a/last.pt", weights_only=False)["trainer"]["iteration"] == 27
    assert "DataLoader worker" not in done.stderr
    done = launch(0)  # Nothing ends this one but itself, though its workers ignore SIGTERM.
    assert done.returncode == 0, done.stderr
    assert read_run(tmp_path / "runs/a").scalars("loss-train/loss") == [(60, 30.5)]
