"""The manual's loop for Accelerate. Its other programs are tested with the recipes."""

import os

import pytest

from ignite_trackers import read_run
from tests.distributed.training import set_patience
from tests.support.manual import FRAMEWORKS, snippets_in
from tests.support.processes import run_ranks

*_, LOOP = snippets_in(FRAMEWORKS.read_text(encoding="utf-8"))


def test_the_loop_gives_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(LOOP, {"__name__": "__main__"})
    run = read_run("runs/loop")
    assert (run.status, [step for step, _ in run.scalars("grad-train/norm")]) == ("finished", [4, 8, 12, 16])


def loop_on_a_rank(rank, tmp_path):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    os.chdir(tmp_path)
    set_patience()
    losses = []
    noting = LOOP.replace('record_loss("mse", loss)', 'record_loss("mse", loss) or losses.append(loss.item())')
    exec(noting, {"losses": losses})
    return losses


def test_the_loop_on_two_ranks(tmp_path):
    first, second = (outcome.value for outcome in run_ranks(loop_on_a_rank, 2, tmp_path, deadline=170))
    means = [(end, pytest.approx(sum(first[end - 4 : end] + second[end - 4 : end]) / 8)) for end in (4, 8)]
    assert read_run(tmp_path / "runs/loop").scalars("loss-train/mse") == means


def test_the_loop_resumes_from_accelerates_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = 'record_loss("mse", loss) or (engine.state.iteration == 10 and accelerator.save_state("saved"))'
    exec(LOOP.replace('record_loss("mse", loss)', saving), {})
    unbroken = read_run("runs/loop").scalars("loss-train/mse")
    exec(LOOP.replace("  # For save_state and load_state.", ' or accelerator.load_state("saved")'), {})
    run = read_run("runs/loop")
    assert (run.scalars("loss-train/mse"), run.resumes) == (unbroken, [10])
