"""A small training whose every logged number is known, for checkpoints that a release wrote in the middle of it.

With a release on the path, `python -m tests.compatibility.training FOLDER` writes that release's files.
"""

import os
import pickle
import sys
import warnings
from pathlib import Path

import torch
from ignite.engine import Engine, Events

from ignite_trackers import GradientMonitor, MetricLogger, SmoothedValue, ThroughputMonitor, setup_tracking


def tracked_trainer(folder):
    """At iteration n the batch has n samples, the loss is n, and the gradient's norm is 3 n."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(engine, batch):
        number = engine.state.iteration
        optimizer.zero_grad()
        (number * model(torch.tensor([2.0, 2.0]))).backward()
        optimizer.step()
        return {"loss_dict": {"loss": float(number)}, "metrics_dict": {"num_seen": 1}}

    trainer = Engine(step)
    logger = setup_tracking(
        folder,
        trainer,
        optimizer,
        log_every_iters=4,
        trackers=["tensorboard", "jsonl"],
        monitors=[GradientMonitor(model, optimizer, per_layer=True), ThroughputMonitor(tokens=lambda batch: 10)],
        batch_size=lambda batch: trainer.state.iteration,
        reductions={"num_*": "sum"},
    )
    return trainer, logger


def write_meters(folder):
    meter = SmoothedValue(window_size=2, fmt="{avg:.1f} ({global_avg:.1f})")
    for value, samples in [(1, 1), (2, 1), (6, 2)]:
        meter.update(value, samples)
    metrics = MetricLogger(delimiter=" | ")
    metrics.update(loss=1.0, accuracy=torch.tensor(0.5))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metrics.update(loss=3.0, name="no number")  # The pickle then holds a warning that was given.
    (folder / "meters.pickle").write_bytes(pickle.dumps({"meter": meter, "metrics": metrics}))
    torch.save({"meter": meter, "metrics": metrics}, folder / "meters.pt")


def write_killed_run(folder):
    """Checkpointed at iteration 6, in the middle of the second window, and killed at iteration 10."""
    trainer, logger = tracked_trainer(folder / "run")

    @trainer.on(Events.ITERATION_COMPLETED(once=6))
    def save():
        torch.save({"trainer": trainer.state_dict(), "logger": logger.state_dict()}, folder / "checkpoint.pt")

    @trainer.on(Events.ITERATION_COMPLETED(once=10))
    def die():
        logger.flush()
        os._exit(0)

    trainer.run([0] * 12)


if __name__ == "__main__":
    write_meters(Path(sys.argv[1]))
    write_killed_run(Path(sys.argv[1]))
