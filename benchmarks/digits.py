"""The digits example's training with `setup_tracking`'s defaults, beside no logging."""

import contextlib
import functools
import io
import statistics
import tempfile
import time

import torch
from ignite.engine import Engine, Events
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import in_turn
from ignite_trackers import read_run, setup_tracking

TURN, WINDOW, WARM_UP, WINDOWS = 10, 100, 2, 120
ITERATIONS = 20_000
CHECKS = [
    "no_update",
    "stale_gradients",
    "wrong_mode",
    "double_softmax",
    "same_order",
    "same_data",
    "replicas_differ",
    "slow_handler",
]


def digits_training():
    digits = load_digits()
    samples = TensorDataset(
        torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target).long()
    )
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

    return step, model, optimizer, DataLoader(samples, batch_size=32, shuffle=True, drop_last=True)


def slowdown(folder, step, optimizer, loader, attach):
    """Two engines take turns of a few iterations on one model, since the machine drifts by more than the difference.

    The processor time of the logger's own threads is added, as if they always ran in place of training.
    """
    bare, logged, windows = Engine(step), Engine(step), []
    logger = attach(folder, logged, optimizer)
    for engine in (bare, logged):
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=TURN), engine.interrupt)
    for window in range(WARM_UP + WINDOWS):
        if window == WARM_UP:  # By now the one-off work is done, such as opening files and asking git.
            windows, background = [], time.process_time() - time.thread_time()
        windows.append(seconds := {bare: 0, logged: 0})
        for turn in range(WINDOW // TURN):
            for engine in (bare, logged)[:: 1 if (window + turn) % 2 else -1]:
                began = time.thread_time()
                engine.run(loader, max_epochs=1, epoch_length=WINDOW * (WARM_UP + WINDOWS))
                seconds[engine] += time.thread_time() - began
    bare.run(loader)
    began = time.thread_time()
    logged.run(loader)  # Only the run's end is left.
    if logger:
        logger.close()
    rest = (time.process_time() - began - background) / WINDOWS
    assert not logger or len(read_run(folder).scalars("loss-train/cross_entropy")) == WARM_UP + WINDOWS
    # Without the tenth at each end, where something else took the processor from one engine or the other.
    ratios = sorted((seconds[logged] + rest) / seconds[bare] - 1 for seconds in windows)[WINDOWS // 10 : -WINDOWS // 10]
    return statistics.mean(ratios), statistics.median(seconds[bare] for seconds in windows) / WINDOW


def cost_of_the_checks():
    """The seconds that `SetupMonitor` adds to an iteration. Beside a real step they would be lost in the noise."""

    def seconds(folder, ignored=()):
        step, model, optimizer, loader = digits_training()
        batch = next(iter(loader))
        # The first steps are real, so that the checks end as they do in training.
        engine = Engine(lambda engine, _: step(engine, batch) if engine.state.iteration <= 5 else 1.0)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: None)  # Each handler of the user's is timed.
        ignored = ["skipped_steps", *ignored]
        with setup_tracking(folder, engine, optimizer, model=model, trackers="jsonl", ignore_findings=ignored):
            began = time.process_time()
            engine.run(range(ITERATIONS))
        return (time.process_time() - began) / ITERATIONS

    figures = in_turn({"with": seconds, "without": functools.partial(seconds, ignored=CHECKS)})
    return min(figures["with"]) - min(figures["without"])


def main():
    print(f"\n{__doc__}")
    for name, attach in {"setup_tracking": setup_tracking, "nothing, as a control": lambda *_: None}.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            step, _, optimizer, loader = digits_training()
            ratio, seconds = slowdown(folder, step, optimizer, loader, attach)
        print(f"  {name:<24}{ratio:+.1%} on {seconds * 1e3:.2f} ms")
    added = cost_of_the_checks()
    print(f"  {'SetupMonitor alone':<24}{added / seconds:+.2%}, or {added * 1e6:.1f} µs")
