"""Seeded runs, healthy and with one planted fault each, and whether the findings are right.

For the whole trial: python -m tests.monitors.trials
"""

import functools
import importlib.metadata
import logging
import math
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ignite_trackers import read_run, setup_tracking, timed
from tests.distributed.training import ddp_engine
from tests.support.engines import our_warnings
from tests.support.processes import run_ranks

NOISES = {
    "normal": lambda rng: rng.gauss(1, 0.15),
    "lognormal": lambda rng: rng.lognormvariate(0, 0.8),
    "exponential": lambda rng: rng.expovariate(1),
    "two kinds of batch": lambda rng: rng.gauss(1, 0.1) * rng.choice([1, 1, 1, 3]),
    "negative": lambda rng: rng.gauss(-1, 0.3),
}


def findings_of(trainer, data, every, **run_options):
    with tempfile.TemporaryDirectory() as folder:
        with our_warnings(), setup_tracking(folder, trainer, log_every_iters=every, trackers=["jsonl"]):
            trainer.run(data, **run_options)
        return [(finding["kind"], finding["step"]) for finding in read_run(folder).findings]


def made_up(seed, fault=None):
    """A loss that falls, with restarts in some runs, under one of several kinds of noise."""
    rng = random.Random(seed)
    noise, at = list(NOISES.values())[seed % len(NOISES)], rng.randint(60, 1400)
    start, floor, pace, cycle = 10 ** rng.uniform(0, 1), rng.uniform(0.1, 1), rng.uniform(30, 600), rng.choice([0, 500])

    def step(engine, iteration):
        trend = floor + start * math.exp(-iteration / pace) + (floor * (1 - iteration % cycle / cycle) if cycle else 0)
        planted = {"spike": 300 * trend, "smaller spike": 30 * trend, "nonfinite": rng.choice([math.nan, math.inf])}
        if fault in ("diverged", "collapsed"):
            factor = 1 + min(iteration - 900, 200) / 40 if fault == "diverged" else 0
            return abs(trend * noise(rng)) * (factor if iteration > 900 else 1)
        return planted[fault] if fault and iteration == at else trend * noise(rng)

    every = rng.choice([1, 10, 50, 100])
    found = findings_of(Engine(step), range(1, 1501), every)
    if fault in ("diverged", "collapsed"):
        return [kind for kind, _ in found], [fault]
    return found, [(fault.split()[-1], at)] if fault else []


@functools.cache
def digits_data():
    """scikit-learn's digits, without its import, which takes a second in each process."""
    path = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = torch.tensor(np.loadtxt(path, delimiter=","))
    return TensorDataset(table[:, :-1].float() / 16, table[:, -1].long())


def digits(seed, fault=None):
    """Real training, with a batch size, optimizer and learning rate drawn from the usual ones."""
    rng, kept = random.Random(seed), []
    torch.manual_seed(seed)
    model, at = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), rng.randint(300, 550)
    adam = torch.optim.Adam(model.parameters(), rng.choice([0.001, 0.003, 0.01]))
    optimizer = rng.choice([adam, torch.optim.SGD(model.parameters(), rng.choice([0.03, 0.1]), momentum=0.9)])
    loader = DataLoader(list(digits_data()), rng.choice([16, 32, 64]), shuffle=True)

    def step(engine, batch):
        x, y = batch
        if engine.state.iteration == at:
            x = {"spike": 16 - 16 * x, "nonfinite": x / 0}.get(fault, x)
        if fault == "memory_growth":
            time.sleep(0.002)
            kept.append(b"x" * 2**19)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    trainer = Engine(step)
    if fault == "data_bound":
        loader.collate_fn = lambda samples, collate=loader.collate_fn: time.sleep(0.003) or collate(samples)
    found = findings_of(trainer, loader, rng.choice([10, 25, 50]), max_epochs=1, epoch_length=600)
    if fault in ("data_bound", "memory_growth"):
        return [kind for kind, _ in found], [fault]
    return found, [(fault, at)] if fault else []


def _one_of_several(rank, folder, slow_rank, where):
    def loader():
        for _ in range(60):
            time.sleep(0.03 * (rank == slow_rank and where == "data"))
            yield 1.0

    trainer = ddp_engine()

    def step(engine, batch, with_gradients=trainer._process_function):
        with timed(engine, "augment"):
            time.sleep(0.002 + 0.03 * (rank == slow_rank and where == "augment"))
        with timed(engine, "train"):
            return with_gradients(engine, batch)

    trainer._process_function = step
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: time.sleep(0.03 * (rank == slow_rank and where == "handler"))
    )
    with setup_tracking(folder, trainer, log_every_iters=20, trackers=["jsonl"]):
        trainer.run(loader())


def ranks(seed, fault=None, where=None):
    """Two or four real ranks under DDP, which makes their step times equal."""
    world, slow_rank = (2, 4)[seed % 2], random.Random(seed).randrange(2)
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(
            _one_of_several, world, Path(folder), slow_rank, where or (fault and ("data", "augment")[seed // 2 % 2])
        )
        found = [(finding["kind"], finding["rank"]) for finding in read_run(folder).findings]
    return found, [(fault, slow_rank)] if fault else []


def main():
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    plan = [(made_up, None, 100), (digits, None, 100), (ranks, None, 8), (ranks, "straggler", 8)]
    plan += [(trial, fault, 25) for trial in (made_up, digits) for fault in ("spike", "nonfinite")]
    plan += [(digits, fault, 8) for fault in ("data_bound", "memory_growth")]
    for trial, fault, count in [*plan, *((made_up, fault, 25) for fault in ("smaller spike", "diverged", "collapsed"))]:
        outcomes = Counter()
        for seed in range(count):
            found, expected = trial(seed, fault)
            outcomes["right" if found == expected else f"seed {seed} gave {found}, not {expected}"] += 1
        print(f"{trial.__name__}, {fault or 'healthy'}: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    from tests.monitors.trials import main  # The ranks must find their function under this module's name.

    main()
