"""50 scalars at every iteration, to MLflow on SQLite."""

import os
import tempfile
import time
from functools import partial

import ignite.handlers
from ignite.engine import Engine

from benchmarks.harness import in_turn, show
from benchmarks.scalars import EVERY, losses
from ignite_trackers import MetricLoggingHandler, MLflowTracker, TrackerLogger

ITERATIONS = 100


def ours(uri, folder, engine):
    logger = TrackerLogger(folder, [tracker := MLflowTracker(tracking_uri=uri)], config={}, tracker_timeout=120)
    logger.attach(engine, MetricLoggingHandler("train"), EVERY)
    logger.flush()  # Ignite's logger also has its run before training begins.
    return logger, lambda: tracker.run_id, "loss-train/loss_0"


def ignites(uri, folder, engine):
    logger = ignite.handlers.MLflowLogger(uri)
    logger.attach_output_handler(engine, EVERY, tag="train", output_transform=lambda output: output["loss_dict"])
    return logger, lambda: logger.active_run.info.run_id, "train loss_0"


def seconds(attach, client, folder):
    """For each iteration: how long training is held, and how long until all is in the store."""
    output = {"loss_dict": losses(50)}
    engine = Engine(lambda engine, batch: output)
    logger, run_id, key = attach(client.tracking_uri, folder, engine)
    began = time.perf_counter()
    engine.run(range(ITERATIONS))
    held = time.perf_counter() - began
    logger.close()
    stored = time.perf_counter() - began
    assert len(client.get_metric_history(run_id(), key)) == ITERATIONS
    return held / ITERATIONS, stored / ITERATIONS


def main():
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    with tempfile.TemporaryDirectory() as folder:
        client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
        contenders = {"our MLflowTracker": ours, "Ignite's MLflowLogger": ignites}
        figures = in_turn({name: partial(seconds, attach, client) for name, attach in contenders.items()}, 3)
    for index, title in enumerate(["Training is held:", "Until the records are in the store:"]):
        medians = {name: sorted(each[index] for each in values)[1] for name, values in figures.items()}
        show(f"{__doc__} {title}", medians, "our MLflowTracker")
