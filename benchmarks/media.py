"""A photo and a histogram: how long the training thread is held, and the total until the logger has closed."""

import statistics
from functools import partial

import torch
from sklearn.datasets import load_sample_image

from benchmarks.harness import in_turn, seconds_of, show, stock_logger
from ignite_trackers import TensorboardLogger
from tests.support.events import EventFiles

WRITES = 8


def cost(make_logger, method, value, folder, burst=False):
    """Each write is finished before the next, as when training runs between them; or all come in one `burst`."""
    logger, held, total = make_logger(folder), 0, 0
    for step in range(WRITES):
        held += seconds_of(partial(getattr(logger.writer, method), "value", value, step))
        total += 0 if burst else seconds_of(logger.writer.flush)
    total += held + seconds_of(logger.close)
    assert EventFiles(folder).steps("value") == list(range(WRITES))
    return held / WRITES, total / WRITES


def main():
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1).contiguous()
    loggers = {"ours": TensorboardLogger, **{name: partial(stock_logger, name) for name in ("torch", "tensorboardX")}}
    for title, method, value in [
        ("A 427x640 photo as float32", "add_image", photo / 255),
        ("A 427x640 photo as uint8", "add_image", photo),
        ("A histogram of 4 million values", "add_histogram", torch.randn(4_000_000)),
    ]:
        contenders = {name: partial(cost, make, method, value) for name, make in loggers.items()}
        figures = in_turn({**contenders, "ours, in a burst": partial(contenders["ours"], burst=True)}, 5)
        for index, part in enumerate(["held", "in total"]):
            seconds = {name: statistics.median(pair[index] for pair in pairs) for name, pairs in figures.items()}
            show(f"{title}, {part}.", seconds, "ours")
