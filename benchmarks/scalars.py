"""50 tensor scalars written at every iteration."""

from functools import partial

import torch
from ignite.engine import Events

from benchmarks.harness import added_seconds, medians, show, stock_logger
from ignite_trackers import MetricLoggingHandler, TensorboardLogger
from tests.support.events import EventFiles

EVERY = Events.ITERATION_COMPLETED


def losses(count):
    return {f"loss_{index}": torch.rand(()) for index in range(count)}


def cost(attach, iterations, folder, keys=50):
    seconds = added_seconds({"loss_dict": losses(keys)}, iterations, partial(attach, folder))
    written = sum(len(event.summary.value) for event in EventFiles(folder).events)
    assert written == keys * iterations, written
    return seconds


def our_handler(make_logger, folder, engine):
    logger = make_logger(folder)
    logger.attach(engine, MetricLoggingHandler("train"), EVERY)
    return logger


def stock_handler(writer, folder, engine):
    logger = stock_logger(writer, folder)
    logger.attach_output_handler(engine, EVERY, tag="train", output_transform=lambda output: output["loss_dict"])
    return logger


def lightning(folder, engine):
    from lightning.fabric.loggers import TensorBoardLogger  # Here, since the GPU's benchmark needs no Lightning.

    logger = TensorBoardLogger(folder, name="", version="")
    engine.add_event_handler(
        EVERY, lambda: logger.log_metrics(engine.state.output["loss_dict"], engine.state.iteration)
    )
    return logger.experiment


def main():
    contenders = {"our TensorboardLogger": partial(cost, partial(our_handler, TensorboardLogger), 2000)}
    for writer in ("torch", "tensorboardX"):
        contenders[f"OutputHandler, {writer}"] = partial(cost, partial(stock_handler, writer), 100)
        contenders[f"our handler, {writer}"] = partial(cost, partial(our_handler, partial(stock_logger, writer)), 500)
    contenders["Lightning"] = partial(cost, lightning, 100)
    seconds = medians(contenders, 5)
    show(__doc__, seconds, "our TensorboardLogger")
    for writer in ("torch", "tensorboardX"):
        ratio = seconds[f"OutputHandler, {writer}"] / seconds[f"our handler, {writer}"]
        print(f"  On Ignite's logger with {writer}, OutputHandler costs {ratio:.1f}x our handler.")
