import warnings
from contextlib import contextmanager

import torch
from ignite.engine import Engine, Events

from ignite_trackers import DistributedReducer, MemoryTracker, MetricLoggingHandler, TrackerLogger, TrackerWarning


def echo():
    """An engine whose output is its batch."""
    return Engine(lambda engine, batch: batch)


@contextmanager
def our_warnings():
    """Gives a list that holds the text of each of our warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is TrackerWarning]


def reduced(engine, event, every_secs=None, reads=False, **options):
    """Attach a reducer, and give a list that fills with its windows. If it `reads` them, training waits for each."""
    reducer, windows = DistributedReducer(**options), []
    reducer.attach(engine, event, every_secs=every_secs)

    @engine.on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.COMPLETED)
    def collect():
        if reducer.result is not None and reducer.result not in windows:
            windows.append(reducer.result)
            reads and repr(reducer.result)

    return windows


def weighed():
    """An engine for batches of (samples, output)."""
    return Engine(lambda engine, batch: batch[1])


def batch(samples, **losses):
    return torch.zeros(samples), {"loss_dict": losses}


def one_window(folder, outputs, reduce=True, prepare=lambda engine: None, **options):
    """The logged numbers, and the warnings, for one window over the outputs."""
    engine, every = echo(), Events.ITERATION_COMPLETED(every=len(outputs))
    prepare(engine)
    if reduce:
        DistributedReducer().attach(engine, every)
    with our_warnings() as warned, TrackerLogger(folder, [memory := MemoryTracker()]) as logger:
        logger.attach(engine, MetricLoggingHandler("t", **options), every)
        engine.run(outputs)
    return {key: value for record in memory.records for key, value in record.scalars.items()}, warned
