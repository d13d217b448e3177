"""Small trainings whose every logged number is known, for checkpoints that a release wrote in the middle of them.

With a release on the path, `python -m tests.compatibility.training FOLDER` writes that release's files.
"""

import contextlib
import os
import pickle
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    DistributedReducer,
    GradientMonitor,
    LoopEngine,
    MetricLogger,
    MetricLoggingHandler,
    SmoothedValue,
    ThroughputMonitor,
    TrackerLogger,
    record_loss,
    setup_tracking,
)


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


def tracked_loop(folder):
    trainer = LoopEngine()
    return trainer, setup_tracking(folder, trainer, log_every_iters=4, trackers=["tensorboard", "jsonl"])


def run_loop(trainer, after_step=lambda number: None):
    """Two epochs of six batches. The loss is the batch's number within the run."""
    for epoch in trainer.epochs(2):
        for batch in trainer.batches(range(1, 7)):
            record_loss("loss", 6 * (epoch - 1) + batch)
            after_step(trainer.state.iteration)


def rarely_writing_trainer(folder):
    """Windows of two iterations, and a handler that writes three of them as one. The loss is the iteration."""
    trainer = Engine(lambda engine, batch: float(engine.state.iteration))
    DistributedReducer().attach(trainer, Events.ITERATION_COMPLETED(every=2))
    logger = TrackerLogger(folder, ["jsonl"])
    logger.attach(trainer, MetricLoggingHandler("train"), Events.ITERATION_COMPLETED(every=6))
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


def save(path, trainer, logger):
    torch.save({"trainer": trainer.state_dict(), "logger": logger.state_dict()}, path)


def write_interrupted_loop(folder):
    """Checkpointed inside step 7, and interrupted in step 11."""
    trainer, logger = tracked_loop(folder / "loop")

    def after_step(number):
        if number == 7:
            save(folder / "loop.pt", trainer, logger)
        if number == 11:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), logger:
        run_loop(trainer, after_step)


def write_engines(folder):
    """A tracked `LoopEngine` as a whole: inside step 5, and after its run of two epochs of three steps."""
    trainer = LoopEngine()
    with tempfile.TemporaryDirectory() as run, setup_tracking(run, trainer, trackers="jsonl"):
        for _ in trainer.epochs(2):
            for _ in trainer.batches("abc"):
                if trainer.state.iteration == 5:
                    trainer.state.metrics["best"] = 0.5
                    (folder / "engine_midway.pickle").write_bytes(pickle.dumps(trainer))
    (folder / "engine_done.pickle").write_bytes(pickle.dumps(trainer))


def write_unwritten_windows(folder):
    """Checkpointed at iteration 11, with two closed windows that the handler has yet to write."""
    trainer, logger = rarely_writing_trainer(folder / "rare")
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=11), lambda: save(folder / "rare.pt", trainer, logger))
    with logger:
        trainer.run([0] * 18)


def write_resumed_plain_loop(folder):
    """Steps 1 to 8 with the value 1, and then a second launch that logs steps 5 and 6 again with the value 2."""
    for value, steps in [(1, range(1, 9)), (2, range(5, 7))]:
        with TrackerLogger(folder / "plain_loop", config={"value": value}) as logger:
            for step in steps:
                logger.log({"loss": value}, step)


def write_killed_run(folder):
    """Checkpointed at iteration 6, in the middle of the second window, and killed at iteration 10."""
    trainer, logger = tracked_trainer(folder / "run")

    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=6), lambda: save(folder / "checkpoint.pt", trainer, logger)
    )

    @trainer.on(Events.ITERATION_COMPLETED(once=10))
    def die():
        logger.flush()
        os._exit(0)

    trainer.run([0] * 12)


if __name__ == "__main__":
    socket.gethostname = lambda: "host"
    for write in (
        write_meters,
        write_interrupted_loop,
        write_engines,
        write_unwritten_windows,
        write_resumed_plain_loop,
        write_killed_run,
    ):
        write(Path(sys.argv[1]))
