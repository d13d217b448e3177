"""Runs contenders in turn, so that the machine's moods fall on all of them alike."""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import ignite.handlers
import tensorboardX
import torch.utils.tensorboard  # noqa: F401
from ignite.engine import Engine


def in_turn(contenders, repeats=7):
    """Each contender takes a fresh folder and gives its figure. The first round only warms up."""
    figures = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, contender in contenders.items():
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                figures[name].append(contender(Path(folder)))
    return {name: values[1:] for name, values in figures.items()}


def medians(contenders, repeats=7):
    return {name: statistics.median(values) for name, values in in_turn(contenders, repeats).items()}


def seconds_of(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def added_seconds(output, iterations, attach):
    """What `attach(engine)`, which may give a logger to close, adds to each iteration of a bare engine."""
    bare, engine = (Engine(lambda engine, batch: output) for _ in range(2))
    logger = attach(engine)

    def run():
        engine.run(range(iterations))
        if logger is not None:
            logger.close()

    return (seconds_of(run) - seconds_of(lambda: bare.run(range(iterations)))) / iterations


def stock_logger(writer, folder):
    hidden = None if writer == "torch" else tensorboardX  # Ignite takes it wherever it can be imported.
    with mock.patch.dict(sys.modules, {"tensorboardX": hidden}):
        return ignite.handlers.TensorboardLogger(str(folder))


def show(title, seconds, ours):
    print(f"\n{title}")
    for name, figure in seconds.items():
        print(f"  {name:<44}{figure * 1e6:>12,.1f} µs{figure / seconds[ours]:>9.1f}x")
