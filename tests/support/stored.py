"""Writes simple runs, and reads them back through every reader."""

import re
import shlex

from ignite.engine import Engine, Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ignite_trackers import read_run, setup_tracking
from ignite_trackers.cli import main


def curve(folder, key):
    """The same in both files, and for the reader that acts on purge markers."""
    points = read_run(folder).scalars(key)
    assert [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(key)] == points
    return points


def flat(value, first, last, every=1):
    return [(step, value) for step in range(first, last + 1, every)]


def loop(logger, value, first, last):
    for step in range(first, last + 1):
        logger.log({"a": value}, step)


def train(folder, value, last, saved=None, save_at=None, before=lambda logger, trainer: None, **options):
    """One launch of a trainer whose loss is `value`. Gives the checkpoint at `save_at`, and the logger's folder."""
    trainer = Engine(lambda engine, batch: value() if callable(value) else value)
    checkpoint = {}
    options.setdefault("trackers", ["tensorboard", "jsonl"])
    with setup_tracking(folder, trainer, log_every_iters=1, **options) as logger:
        before(logger, trainer)
        if saved:
            trainer.load_state_dict({"iteration": saved["iteration"], "epoch_length": last, "max_epochs": 1})
            if "logger" in saved:
                logger.load_state_dict(saved["logger"])
        if save_at:
            at = Events.ITERATION_COMPLETED(once=save_at)
            trainer.add_event_handler(at, lambda: checkpoint.update(iteration=save_at, logger=logger.state_dict()))
        trainer.run([0] * last)
    return checkpoint, logger.log_dir


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def undo(notices):
    """Run the last command that the notices give."""
    command = re.findall(r"ignite-trackers restore .*", notices)[-1]
    assert main(shlex.split(command)[1:]) == 0
