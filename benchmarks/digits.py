"""The digits example's training with `setup_tracking`'s defaults, beside no logging."""

import contextlib
import functools
import io
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import in_turn
from ignite_trackers import read_run, record_loss, setup_tracking

TURN, WINDOW, WARM_UP, WINDOWS = 10, 100, 2, 60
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


FORMS = {
    "a flat dict": lambda loss: {"loss_dict": {"head/ce": loss}},
    "a nested dict": lambda loss: {"loss_dict": {"head": {"ce": loss}}},
    "record_loss": lambda loss: record_loss("head/ce", loss),
}


def digits_training(model=None, form=FORMS["a flat dict"]):
    digits = load_digits()
    samples = TensorDataset(
        torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target).long()
    )
    model = model or nn.Sequential(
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
        return form(loss)

    return step, model, optimizer, DataLoader(samples, batch_size=32, shuffle=True, drop_last=True)


def take_turns(folder, forms):
    """Engines take turns of a few iterations on one model, since the machine drifts by more than their difference.

    Each has its own optimizer, so that a bare one runs none of our hooks. A form of None stands for a bare engine.
    Gives each one's processor seconds in each window, and those of all other threads for one window.
    """
    model = None
    engines = {}
    loggers = {}
    for name, form in forms.items():
        step, model, optimizer, loader = digits_training(model, form or FORMS["a flat dict"])
        engines[name] = engine = Engine(step)
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=TURN), engine.interrupt)
        if form:
            loggers[name] = setup_tracking(folder / name, engine, optimizer)
    seconds = {name: [0] * (WARM_UP + WINDOWS) for name in forms}
    order = random.Random(0)
    for window in range(WARM_UP + WINDOWS):
        if window == WARM_UP:  # By now the one-off work is done, such as opening files and asking git.
            background = time.process_time() - time.thread_time()
        for _ in range(WINDOW // TURN):
            for name in order.sample(list(forms), len(forms)):
                began = time.thread_time()
                engines[name].run(loader, max_epochs=1, epoch_length=WINDOW * (WARM_UP + WINDOWS))
                seconds[name][window] += time.thread_time() - began
    background = time.process_time() - time.thread_time() - background
    for engine in engines.values():
        engine.run(loader)  # Only the run's end is left.
    for name, logger in loggers.items():
        logger.close()
        assert len(read_run(folder / name).scalars("loss-train/head/ce")) == WARM_UP + WINDOWS
    return {name: each[WARM_UP:] for name, each in seconds.items()}, background / WINDOWS


def added(seconds, name):
    """To each iteration. Without the tenth of the windows at each end, where something else took the processor."""
    differences = sorted(own - bare for own, bare in zip(seconds[name], seconds["bare"], strict=True))
    return statistics.mean(differences[WINDOWS // 10 : -WINDOWS // 10]) / WINDOW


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
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        pair, background = take_turns(Path(folder, "pair"), {"bare": None, "logged": FORMS["a flat dict"]})
        seconds, _ = take_turns(Path(folder, "forms"), {"bare": None, "another bare engine": None, **FORMS})
    step = statistics.median(pair["bare"]) / WINDOW
    background /= WINDOW
    print(f"  {'setup_tracking':<28}{(added(pair, 'logged') + background) / step:+.1%} on {step * 1e3:.2f} ms")
    print(f"  {'of that, in the background':<28}{background / step:+.1%}")
    checks = cost_of_the_checks()
    print(f"  {'SetupMonitor alone':<28}{checks / step:+.2%}, or {checks * 1e6:.1f} µs")
    print(f"  {'a second bare engine':<28}{added(seconds, 'another bare engine') / step:+.1%}")
    for name in list(FORMS)[1:]:
        ratio = (added(seconds, name) + background) / (added(seconds, "a flat dict") + background)
        print(f"  {name:<28}costs {ratio:.2f}x a flat dict")
