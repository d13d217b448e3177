"""The manual's whole programs as they are printed, and what they log.

Slurm's is also among the tests of signals. The loop under Accelerate is in `integrations/test_manual.py`.
"""

import math
import os
import shlex

import numpy as np
import PIL.Image
import pytest
import torch

import ignite_trackers
from ignite_trackers import Image, read_run
from ignite_trackers.cli import main
from tests.support.manual import FRAMEWORKS, recipes, snippets_in
from tests.support.scripts import torchrun


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Runs a recipe, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(heading):
        torch.manual_seed(0)
        exec(recipes()[heading], variables := {"__name__": "recipe"})
        return variables

    return run


@pytest.fixture
def run_with_framework(tmp_path, monkeypatch):
    """Runs the program of frameworks.md that imports one of our integrations, and gives its variables."""
    if torch.__version__ < "2.5":
        pytest.skip("today's transformers refuses such a torch")
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)

    def run(integration):
        programs = snippets_in(FRAMEWORKS.read_text(encoding="utf-8"))
        [program] = [program for program in programs if f"integrations.{integration} import" in program]
        torch.manual_seed(0)
        exec(program, variables := {"__name__": "__main__"})
        return variables

    yield run
    AcceleratorState._reset_state(reset_partial_state=True)  # It is kept for the whole process.


@pytest.fixture
def trained_on(monkeypatch):
    """The losses on which `backward` is called, in their order."""
    losses, backward = [], torch.Tensor.backward

    def listen(loss, *args, **options):
        losses.append(loss.item())
        backward(loss, *args, **options)

    monkeypatch.setattr(torch.Tensor, "backward", listen)
    return losses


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


def means_of(values, window):
    """The curve of equally weighted values, one from each iteration."""
    ends = range(window, len(values) + 1, window)
    return [(end, pytest.approx(np.mean(values[end - window : end]), rel=1e-5, abs=1e-7)) for end in ends]


def last_picture(run, key):
    return run.file(run.media[key][-1][1]["path"])


def test_there_is_no_recipe_without_a_test():
    assert len(recipes()) == 6
    assert len(snippets_in(FRAMEWORKS.read_text(encoding="utf-8"))) == 4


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


def test_a_gan(cook, trained_on):
    made = cook("A GAN")
    run = read_run("runs/gan")
    assert run.scalars("loss-train/critic") == means_of(trained_on[0::2], 10)
    assert run.scalars("loss-train/generator") == means_of(trained_on[1::2], 10)
    for name, model in made["models"].items():
        norm = torch.nn.utils.parameters_to_vector(model.parameters()).norm().item()
        assert values_of(run, f"grad-train/{name}/weight_norm")[-1] == pytest.approx(norm, rel=1e-5)
        assert values_of(run, f"lr-train/{name}/0") == [0.01] * 3
        assert len(run.scalars(f"grad-train/{name}/norm")) == 3
    assert [step for step, _ in run.media["train/samples"]] == [10, 20, 30]
    first_sample = made["generator"](made["fixed_noise"])[0, 0].detach().numpy()
    with PIL.Image.open(last_picture(run, "train/samples")) as grid:
        assert np.asarray(grid)[:8, :8] == pytest.approx(255 * first_sample, abs=1)
    assert run.findings == []


def test_reinforcement_learning(cook, monkeypatch, trained_on):
    returns = overhear(monkeypatch, "record_metric", "return")
    cook("Reinforcement learning")
    run = read_run("runs/rl")
    assert {0, 1, 2} <= set(map(len, returns))
    means = [pytest.approx(torch.cat(window).mean().item()) for window in (returns[:100], returns[100:])]
    assert run.scalars("metrics-train/return") == list(zip([3200, 6400], means, strict=True))
    assert run.scalars("loss-train/policy") == [(32 * end, mean) for end, mean in means_of(trained_on, 100)]
    assert run.findings == []


def test_segmentation(cook, trained_on):
    made = cook("Segmentation")
    metrics = made["evaluator"].state.metrics
    run = read_run("runs/segmentation")
    assert run.scalars("loss-train/loss") == means_of(trained_on, 10)
    logged = [run.scalars(f"metrics-val/iou/{name}") for name in ("road", "tree", "sky")]
    assert logged == [[(30, pytest.approx(value))] for value in metrics["iou"].tolist()]
    assert values_of(run, "metrics-val/miou")[0] > 0.7
    pictures = {key for key, points in run.media.items() if points[0][1]["kind"] == "image"}
    assert pictures == {"metrics-val/confusion", "val/predicted", "val/true"}
    images, truth = made["loader"][-1]
    for key, masks in {"val/predicted": made["model"](images).argmax(1), "val/true": truth}.items():
        assert last_picture(run, key).read_bytes() == Image(images, masks=masks, class_names=made["CLASSES"]).data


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


def test_hugging_faces_trainer(run_with_framework, trained_on, monkeypatch):
    from transformers import Trainer

    scores, evaluate = [], Trainer.evaluate

    def listen(*args, **options):
        scores.append(evaluate(*args, **options))
        return scores[-1]

    monkeypatch.setattr(Trainer, "evaluate", listen)
    run_with_framework("huggingface")
    run = read_run("runs/hf")
    assert run.scalars("loss-train/loss") == means_of(trained_on, 12)
    evaluations = [pytest.approx(each["eval_loss"]) for each in scores]
    assert run.scalars("loss-val/loss") == list(zip([4, 8, 12], evaluations, strict=True))
    assert (run.status, run.config["model"]["n_embd"], run.findings) == ("finished", 16, [])


def test_lightning(run_with_framework, trained_on):
    trainer = run_with_framework("lightning")["trainer"]
    run = read_run("runs/lightning")
    assert run.scalars("loss-train/loss") == means_of(trained_on, 8)
    largest = [batch.max().item() for batch in trainer.train_dataloader]
    assert run.scalars("metrics-train/largest") == means_of(2 * largest, 8)
    assert (run.status, run.config["width"], run.findings) == ("finished", 4, [])


def test_accelerates_tracker(run_with_framework):
    run_with_framework("accelerate")
    run = read_run("runs/accelerate")
    assert (run.status, run.config, run.scalars("loss")) == ("finished", {"lr": 0.1}, [(1, 0.5)])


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
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "PREEMPTED_AT": str(preempted_at)}
        variables["SLURM_LOCALID"] = "0"  # Ignite reads it.
        return torchrun("train.py", cwd=tmp_path, variables=variables)

    done = launch(27)
    assert (tmp_path / "asked").read_text() == "requeue 7\n", done.stderr
    assert torch.load(tmp_path / "runs/a/last.pt", weights_only=False)["trainer"]["iteration"] == 27
    assert "DataLoader worker" not in done.stderr
    done = launch(0)  # Nothing ends this one but itself, though its workers ignore SIGTERM.
    assert done.returncode == 0, done.stderr
    assert read_run(tmp_path / "runs/a").scalars("loss-train/loss") == [(60, 30.5)]
