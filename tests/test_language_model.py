"""The example's logged values, against the same training done here with no logger."""

import importlib.util
import math
from pathlib import Path

import pytest
import torch

from ignite_trackers import read_run
from tests.support.scripts import run_script, torchrun

SCRIPT = Path(__file__).parents[1] / "examples" / "language_model.py"
SIZE = 256


def expected_values(ranks, epochs):
    spec = importlib.util.spec_from_file_location("language_model", SCRIPT)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    model = example.CharacterModel()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def measure(tokens):
        count = sum(len([token for token in row if token]) - 1 for row in tokens.tolist())
        return model(tokens), count

    def mean(pairs):
        return sum(loss.item() * count for loss, count in pairs) / sum(count for _, count in pairs)

    values, window, seen, iteration = {"train": [], "val": [], "tokens": []}, [], 0, 0
    for _ in range(epochs):
        for batches in zip(*(example.make_loader(SIZE, 0, rank, ranks) for rank in range(ranks)), strict=True):
            iteration += 1
            window += map(measure, batches)
            (sum(loss for loss, _ in window[-ranks:]) / ranks / 2).backward()
            if iteration % 2 == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if iteration % 8 == 0:
                seen += sum(count for _, count in window)
                values["train"].append((iteration // 2, mean(window)))
                values["tokens"].append((iteration // 2, seen))
                window = []
        values["val"].append((iteration // 2, mean([*map(measure, example.make_loader(SIZE // 8 + 1, 1, 0, 1))])))
    return values


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_logs_the_true_values(tmp_path, ranks):
    for epochs in (1, 2):
        command = [SCRIPT, f"--out={tmp_path}", f"--epochs={epochs}", f"--size={SIZE}"]
        done = run_script(*command) if ranks == 1 else torchrun(*command, forks_ranks=True)
        assert (done.returncode, "TrackerWarning" in done.stderr) == (0, False), done.stderr
    run, expected = read_run(tmp_path), expected_values(ranks, 2)
    for tag in ("train", "val"):
        assert run.scalars(f"loss-{tag}/ce") == [(step, pytest.approx(ce, rel=1e-4)) for step, ce in expected[tag]]
        perplexities = [(step, pytest.approx(math.exp(ce), rel=1e-3)) for step, ce in expected[tag]]
        assert run.scalars(f"metrics-{tag}/perplexity") == perplexities
    assert run.scalars("throughput-train/tokens_seen") == expected["tokens"]
    assert run.scalars("throughput-train/samples_seen")[-1][1] == 2 * SIZE
