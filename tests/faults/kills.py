"""Kills a run at random points, resumes it from its checkpoint, and compares it with an unbroken one.

For a long trial: python -m tests.faults.kills 200
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine

from ignite_trackers import MetricLoggingHandler, read_run, setup_tracking
from tests.support.events import EventFiles
from tests.support.processes import in_process

EPOCHS, EPOCH_LENGTH, STEP_SECONDS = 8, 30, 0.002
KEYS = ["loss-train/loss", "range-train/loss/max", "loss-val/loss", "loss-by_epoch/loss"]


def train(folder, kill_after=None, number=signal.SIGKILL):
    def step(engine, batch):
        time.sleep(STEP_SECONDS)
        return random.Random(engine.state.iteration).random()

    trainer, evaluator = Engine(step), Engine(lambda engine, batch: trainer.state.iteration**0.5)
    with setup_tracking(folder, trainer, None, evaluator, 7, trackers=["tensorboard", "jsonl"]) as logger:
        by_epoch = MetricLoggingHandler("by_epoch", global_step_transform=global_step_from_engine(trainer))
        logger.attach(evaluator, by_epoch, Events.COMPLETED)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=EPOCH_LENGTH), lambda: evaluator.run([0]))
        saved = {"trainer": trainer, "logger": logger}
        if checkpoints := list(folder.glob("checkpoint_*.pt")):
            latest = max(checkpoints, key=lambda path: int(path.stem.split("_")[1]))
            Checkpoint.load_objects(saved, torch.load(latest, weights_only=True))
        saver = DiskSaver(folder, require_empty=False)
        checkpoint = Checkpoint(saved, saver, n_saved=None, global_step_transform=lambda e, _: e.state.iteration)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=45), checkpoint)
        if kill_after is not None:
            killer = threading.Timer(kill_after, os.kill, (os.getpid(), number))
            killer.daemon = True
            killer.start()
        trainer.run([0] * EPOCH_LENGTH, max_epochs=EPOCHS)


def curves(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run, events = read_run(folder), EventFiles(folder)
    return {key: (run.scalars(key), events.scalars(key)) for key in KEYS}


def trial(root, kills, seed):
    """Gives the unbroken run's folder and those of the broken ones, which are equal to it."""
    rng, unbroken, broken = random.Random(seed), root / "unbroken", []
    assert in_process(train, unbroken) == 0
    expected = curves(unbroken)
    assert len(expected["loss-train/loss"][0]) == 35
    while kills > 0:
        broken.append(root / f"broken-{len(broken)}")
        while code := in_process(train, broken[-1], *random_kill(rng, kills)):
            assert code in (-signal.SIGKILL, -signal.SIGTERM)
            kills -= 1
        assert curves(broken[-1]) == expected, broken[-1]
    return unbroken, broken


def random_kill(rng, kills):
    return (rng.uniform(0, 0.5), rng.choice([signal.SIGKILL, signal.SIGTERM])) if kills > 0 else ()


if __name__ == "__main__":
    from tests.faults.kills import trial  # The children must find `train` under its module's name.

    with tempfile.TemporaryDirectory() as scratch:
        _, runs = trial(Path(scratch), int(sys.argv[1]), seed=0)
    print(f"{sys.argv[1]} kills in {len(runs)} runs: every curve equals the unbroken run's")
