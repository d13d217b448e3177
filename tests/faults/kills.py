"""Kills a run at random points, resumes it from its checkpoint, and compares it with an unbroken one.

For a long trial: python -m tests.faults.kills 1000
"""

import functools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine

from ignite_trackers import MetricLoggingHandler, TrackerLogger, read_run, setup_tracking
from tests.support.events import EventFiles
from tests.support.processes import in_process, launch_ranks

EPOCHS, EPOCH_LENGTH, STEP_SECONDS = 8, 30, 0.002
FILES = ["tensorboard", "jsonl"]
KEYS = ["loss-train/loss", "range-train/loss/max", "loss-val/loss", "loss-by_epoch/loss"]


def kill_later(seconds, number):
    if seconds is not None:
        killer = threading.Timer(seconds, os.kill, (os.getpid(), number))
        killer.daemon = True
        killer.start()


def latest_checkpoint(folder):
    paths = sorted(folder.glob("checkpoint_*.pt"), key=lambda path: int(path.stem.split("_")[1]))
    return torch.load(paths[-1], weights_only=True) if paths else None


def loss_at(step, rank=0):
    time.sleep(STEP_SECONDS)
    return random.Random(2 * step + rank).random()


def train(folder, kill_after=None, number=signal.SIGKILL, rank=0, save_every=45):
    trainer = Engine(lambda engine, batch: loss_at(engine.state.iteration, rank))
    evaluator = Engine(lambda engine, batch: trainer.state.iteration**0.5)
    with setup_tracking(folder, trainer, None, evaluator, 7, trackers=FILES) as logger:
        by_epoch = MetricLoggingHandler("by_epoch", global_step_transform=global_step_from_engine(trainer))
        logger.attach(evaluator, by_epoch, Events.COMPLETED)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=EPOCH_LENGTH), lambda: evaluator.run([0]))
        saved = {"trainer": trainer, "logger": logger}
        if checkpoint := latest_checkpoint(folder):
            Checkpoint.load_objects(saved, checkpoint)
        saver = DiskSaver(folder, require_empty=False)
        checkpoint = Checkpoint(saved, saver, n_saved=None, global_step_transform=lambda e, _: e.state.iteration)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=save_every), checkpoint)
        if dist.is_initialized():
            trainer.add_event_handler(Events.STARTED, lambda: dist.barrier())
        trainer.add_event_handler(Events.STARTED, lambda: kill_later(kill_after, number))
        trainer.run([0] * EPOCH_LENGTH, max_epochs=EPOCHS)


def plain_loop(folder, kill_after=None, number=signal.SIGKILL, with_state=True):
    with TrackerLogger(folder, FILES) as logger:
        checkpoint = latest_checkpoint(folder) or {"step": 0}
        if with_state and "logger" in checkpoint:
            logger.load_state_dict(checkpoint["logger"])
        kill_later(kill_after, number)
        for step in range(checkpoint["step"] + 1, EPOCHS * EPOCH_LENGTH + 1):
            if step % EPOCH_LENGTH == 1:
                logger.log({"loss-by_epoch/loss": 1 / step}, step // EPOCH_LENGTH)
            logger.log({"loss-train/loss": loss_at(step)}, step)
            logger.log({"range-train/loss/max": step}, 1000 * step)
            if step % EPOCH_LENGTH == 0:
                logger.log({"loss-val/loss": step**0.5}, step)
            if step % 45 == 0:
                torch.save({"step": step, "logger": logger.state_dict()}, folder / "saving")
                (folder / "saving").replace(folder / f"checkpoint_{step}.pt")


def plain_loop_without_state(folder, *kill):
    plain_loop(folder, *kill, with_state=False)


def one_of_two_ranks(rank, folder, kill_after=None, number=signal.SIGKILL):
    # Ranks can't save an open window, so their checkpoints lie at the end of one. A scheduler kills every rank.
    train(folder, kill_after, number, rank, save_every=42)


def on_two_ranks(folder, *kill):
    codes, _ = launch_ranks(one_of_two_ranks, 2, folder, *kill)
    return min(codes)


KINDS = {
    "trainer": functools.partial(in_process, train),
    "plain loop": functools.partial(in_process, plain_loop),
    "plain loop without state": functools.partial(in_process, plain_loop_without_state),
    "two ranks": on_two_ranks,
}


def curves(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run, events = read_run(folder), EventFiles(folder)
    return {key: (run.scalars(key), events.scalars(key)) for key in KEYS}


def trial(root, kills, seed, kind="trainer"):
    """Gives the unbroken run's folder and those of the broken ones, which are equal to it."""
    rng, unbroken, broken, launch = random.Random(seed), root / "unbroken", [], KINDS[kind]
    assert launch(unbroken) == 0
    expected = curves(unbroken)
    assert len(expected["loss-train/loss"][0]) == (240 if "plain" in kind else 35)
    while kills > 0:
        broken.append(root / f"broken-{len(broken)}")
        while code := launch(broken[-1], *random_kill(rng, kills)):
            assert code in (-signal.SIGKILL, -signal.SIGTERM)
            kills -= 1
        assert curves(broken[-1]) == expected, broken[-1]
    return unbroken, broken


def random_kill(rng, kills):
    return (rng.uniform(0, 0.5), rng.choice([signal.SIGKILL, signal.SIGTERM])) if kills > 0 else ()


if __name__ == "__main__":
    from tests.faults.kills import KINDS, trial  # The children must find their functions under the module's name.

    each = int(sys.argv[1]) // len(KINDS)
    for kind in KINDS:
        scratch = tempfile.mkdtemp()  # It stays if the trial fails.
        _, runs = trial(Path(scratch), each, seed=0, kind=kind)
        shutil.rmtree(scratch)
        print(f"{kind}: {each} kills in {len(runs)} runs, and every curve equals the unbroken run's", flush=True)
