"""Training that must not wait for its device. The same code runs on the stand-in and on a real GPU."""

import numpy as np
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    Audio,
    Histogram,
    Image,
    MetricLoggingHandler,
    PointCloud,
    Video,
    read_run,
    record_metric,
    setup_tracking,
)
from tests.support.events import EventFiles


class EveryPath:
    """All tensors are made before the run, and each is overwritten right after it has been logged."""

    def __init__(self, put, folder, rank=0):
        self.folder = folder
        self.loss, self.count = put(float(rank)), put(2**40 + 1)
        self.half, self.picture = put(1.0, dtype=torch.bfloat16), put(torch.zeros(3, 4, 4))
        self.values, self.tokens = put([1.0, 2.0, 3.0] * 10), put(2)
        self.weight = torch.nn.Parameter(put([3.0, 4.0]))
        self.model = torch.nn.ParameterList([self.weight])
        self.weight.grad = put([6.0, 8.0])

    def step(self, engine, batch):
        self.loss += 1
        self.picture += 0.2
        self.optimizer.step()
        record_metric("recorded", self.loss, weight=self.tokens)
        losses = {"a": self.loss, "half": self.half, "host": 2.0}
        return {"loss_dict": losses, "metrics_dict": {"count": self.count, "per_class": self.values[:3]}}

    def media(self, engine, logger, step, tag):
        picture = self.picture
        flat = {"audio": Audio(self.values), "cloud": PointCloud(self.values.view(-1, 3))}
        return {"image": Image(picture), "video": Video(picture[None]), "histogram": Histogram(self.values, 3), **flat}

    def attach(self, **options):
        self.trainer, evaluator = Engine(self.step), Engine(lambda engine, batch: self.loss)
        self.optimizer = torch.optim.SGD([self.weight], 0, foreach=False)
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: evaluator.run([0]))
        self.trainer.add_event_handler(Events.COMPLETED, lambda: self.picture.zero_() is None)
        options.update(
            batch_size=lambda batch: self.tokens, class_names=["x", "y", "z"], visualizers={"val": self.media}
        )
        logger = setup_tracking(self.folder, self.trainer, self.optimizer, evaluator, 2, model=self.model, **options)
        logger.attach(evaluator, MetricLoggingHandler("plain"), Events.COMPLETED)
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: logger.log({"direct": self.loss}, 1))
        return logger

    def run(self):
        self.trainer.run([0] * 5)

    def check(self, offset=0):
        run, events = read_run(self.folder), EventFiles(self.folder)
        assert run.scalars("loss-train/a") == [(2, 1.5 + offset), (4, 3.5 + offset), (5, 5 + offset)]
        assert run.scalars("range-train/a/max")[0] == (2, 2 + 2 * offset)
        assert run.scalars("loss-val/loss") == [(3, 3 + offset)]
        assert run.scalars("metrics-train/recorded") == run.scalars("loss-train/a")
        assert run.scalars("direct") == [(1, 1)]
        last = {key: run.scalars(key)[-1][1] for key in run.keys()}  # noqa: SIM118
        assert (last["loss-train/half"], last["loss-train/host"], last["metrics-train/count"]) == (1, 2, 2**40 + 1)
        assert last["metrics-train/per_class/z"] == 3
        assert (last["grad-train/norm"], last["grad-train/weight_norm"]) == (10, 5)
        assert last["system/gpu_peak_memory_gib"] > 0
        assert np.unique(events.image("val/image")).tolist() == [153]
        assert list(events.histogram("val/histogram").bucket) == [10, 10, 10]
        return last
