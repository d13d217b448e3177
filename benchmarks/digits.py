"""The digits example's training with `setup_tracking`'s defaults, beside no logging."""

import contextlib
import io
import statistics
import time

import torch
from ignite.engine import Engine, Events
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import in_turn
from ignite_trackers import read_run, setup_tracking

BLOCK, WARM_UP, BLOCKS = 10, 20, 120


def digits_training():
    digits = load_digits()
    samples = TensorDataset(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target))
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=10**6)

    def step(engine, batch):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return {"loss_dict": {"cross_entropy": loss}}

    return step, optimizer, DataLoader(samples, batch_size=32, shuffle=True, drop_last=True)


def slowdown(folder, step, optimizer, loader, attach):
    """Two engines take turns of a few iterations on one model, since the machine drifts by more than the difference.

    The processor time of the logger's own threads is added, as if they always ran in place of training.
    """
    bare, logged, seconds = Engine(step), Engine(step), {}
    logger = attach(folder, logged, optimizer)
    for engine in (bare, logged):
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=BLOCK), engine.interrupt)
    for turn in range(WARM_UP + BLOCKS + 1):
        if turn == WARM_UP:  # By now the one-off work is done, such as opening files and asking git.
            seconds, background = {}, time.process_time() - time.thread_time()
        for engine in (bare, logged)[:: 1 if turn % 2 else -1]:
            began = time.thread_time()
            engine.run(loader, max_epochs=1, epoch_length=BLOCK * (WARM_UP + BLOCKS))
            seconds[engine] = seconds.get(engine, 0) + time.thread_time() - began
    if logger:
        logger.close()
        assert len(read_run(folder).scalars("loss-train/cross_entropy")) == BLOCK * (WARM_UP + BLOCKS) // 100
    background = time.process_time() - time.thread_time() - background
    return (seconds[logged] + background) / seconds[bare] - 1, seconds[bare] / (BLOCK * BLOCKS)


def main():
    parts = digits_training()
    contenders = {
        "setup_tracking": lambda folder: slowdown(folder, *parts, setup_tracking),
        "nothing, as a control": lambda folder: slowdown(folder, *parts, lambda *_: None),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        figures = in_turn(contenders, 5)
    print(f"\n{__doc__}")
    for name, pairs in figures.items():
        ratios, steps = zip(*pairs, strict=True)
        spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
        print(f"  {name:<24}{statistics.median(ratios):+.1%} ({spread}) on {statistics.median(steps) * 1e3:.2f} ms")
