"""Runs for the page to show."""

import contextlib

from ignite_trackers import JsonlTracker, Record, TrackerLogger
from tests.support.engines import our_warnings


class CrashError(Exception):
    pass


def write(folder, records, crashes=False, **options):
    """One record at each step from 1 on."""
    with our_warnings(), contextlib.suppress(CrashError), TrackerLogger(folder, "jsonl", **options) as logger:
        for step, record in enumerate(records, 1):
            logger.log(record, step)
        if crashes:
            raise CrashError("the disk caught fire")
    return folder


def write_long(folder, key, values, first=1):
    """Quickly, and with no word of how it ended."""
    tracker = JsonlTracker(folder)
    for step, value in enumerate(values, first):
        tracker.write(Record(step, {key: float(value)}))
    tracker.close()
    return folder


def score(rate, seed, step):
    return rate * step + seed**2 / 100


def write_sweep(root):
    """Two rates with three seeds each, and a fourth seed that crashes with the highest score of all."""
    shared = {"optimizer": "Adam", "weight_decay": 0.05}
    for rate in (0.01, 0.1):
        for seed in range(3):
            records = [{"train/loss": 1 / step, "val/accuracy": score(rate, seed, step)} for step in range(1, 6)]
            write(root / f"lr{rate}-{seed}", records, config={"lr": rate, "seed": seed, **shared})
    records = [{"train/loss": 1, "val/accuracy": 0.99}] * 2
    write(root / "lr0.1-3", records, crashes=True, config={"lr": 0.1, "seed": 3, **shared})
    return root
