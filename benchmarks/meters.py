"""50 meters fed at every iteration and read every 100."""

from functools import partial

import pytest
import torchmetrics
from ignite.engine import Events
from ignite.metrics import RunningAverage
from mmengine.logging import MessageHub

from benchmarks.harness import added_seconds, medians, show
from benchmarks.scalars import EVERY, losses
from ignite_trackers import DistributedReducer

WINDOW = Events.ITERATION_COMPLETED(every=100)
LOSSES = losses(50)


def ours(engine):
    reducer = DistributedReducer()
    reducer.attach(engine, WINDOW)
    return lambda: reducer.result.losses


def mmengine(engine):
    hub = MessageHub("benchmark")
    engine.add_event_handler(EVERY, lambda: hub.update_scalars(engine.state.output["loss_dict"]))
    return lambda: {key: hub.get_scalar(key).mean(100) for key in LOSSES}


def running_average(engine):
    for key in LOSSES:
        RunningAverage(output_transform=lambda output, key=key: output["loss_dict"][key]).attach(engine, key)
    return lambda: engine.state.metrics


def mean_metric(engine):
    meters = {key: torchmetrics.MeanMetric() for key in LOSSES}
    engine.add_event_handler(EVERY, lambda: [meters[key].update(loss) for key, loss in LOSSES.items()])
    return lambda: {key: (meter.compute().item(), meter.reset())[0] for key, meter in meters.items()}


def cost(attach_meters, iterations, folder):
    means = []

    def attach(engine):
        read = attach_meters(engine)
        engine.add_event_handler(WINDOW, lambda: means.append(read()))

    seconds = added_seconds({"loss_dict": LOSSES}, iterations, attach)
    assert means == [pytest.approx({key: loss.item() for key, loss in LOSSES.items()}, rel=1e-4)] * (iterations // 100)
    return seconds


def main():
    contenders = {
        "our reducer": partial(cost, ours, 5000),
        "mmengine's MessageHub": partial(cost, mmengine, 500),
        "Ignite's RunningAverage": partial(cost, running_average, 200),
        "torchmetrics' MeanMetric": partial(cost, mean_metric, 100),
    }
    show(__doc__, medians(contenders), "our reducer")
