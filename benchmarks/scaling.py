"""How cost grows with keys, iterations and records, and what importing the package adds."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
from ignite.engine import Engine, Events

from benchmarks.harness import medians, seconds_of
from benchmarks.scalars import cost, losses, our_handler
from ignite_trackers import JsonlTracker, Record, TensorboardLogger, read_run, setup_tracking
from ignite_trackers.windows.totals import RunningTotals
from ignite_trackers.windows.window import Window

IMPORT = """
import time
began = time.perf_counter()
import ignite.engine, ignite.handlers
middle = time.perf_counter()
from ignite_trackers import setup_tracking
print(middle - began, time.perf_counter() - middle)
"""


def keys():
    attach = partial(our_handler, TensorboardLogger)
    seconds = medians({count: partial(cost, attach, 100_000 // count, keys=count) for count in (50, 500, 5000)}, 3)
    print("\nFor each key of a write:", ", ".join(f"{s / n * 1e6:.2f} µs at {n:,} keys" for n, s in seconds.items()))


def memory():
    output, sizes = {"loss_dict": losses(5)}, []
    trainer = Engine(lambda engine, batch: output)
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(every=200_000), lambda: sizes.append(psutil.Process().memory_info().rss)
    )
    with tempfile.TemporaryDirectory() as folder:
        with setup_tracking(folder, trainer, trackers=["tensorboard", "jsonl"]):
            trainer.run(range(1_000_000))
        assert len(read_run(folder).scalars("loss-train/loss_0")) == 10_000
    print("Memory after each 200,000 iterations:", ", ".join(f"{size / 2**20:.1f}" for size in sizes), "MiB")


def backlog():
    figures = []
    for count in (100, 10_000):
        totals = RunningTotals({})
        windows = [Window([], step, [0], 0).read() for step in range(count)]
        for window in windows:
            totals.expect(window)
        seconds = seconds_of(partial(list, map(totals.add, windows)))
        figures.append(f"{seconds / count * 1e6:.1f} µs with {count:,} waiting")
    print("Adding a window to the running totals:", ", ".join(figures))


def reading():
    figures = []
    for count in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            tracker = JsonlTracker(folder)
            for step in range(count):
                tracker.write(Record(step, {"a": step / 7, "b": 0.1, "c": 2.5e-8}))
            tracker.close()
            runs = []
            seconds = seconds_of(lambda runs=runs, folder=folder: runs.append(read_run(folder)))
            assert len(runs[0].scalars(runs[0].keys()[0])) == count
        figures.append(f"{seconds / count * 1e6:.1f} µs at {count:,}")
    print("read_run, for each record of 3 scalars:", ", ".join(figures))


def importing():
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(5)]
    ignite, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"Importing: Ignite and torch {ignite * 1e3:,.0f} ms, then this package {ours * 1e3:.0f} ms")


def commands():
    run = Path(__file__).parents[1] / "tests" / "runs" / "format_1"
    for arguments in (["--help"], ["report", run]):
        command = [sys.executable, "-m", "ignite_trackers", *arguments]
        times = [seconds_of(partial(subprocess.check_output, command)) for _ in range(5)]
        print(f"ignite-trackers {arguments[0]}: {statistics.median(times) * 1e3:.0f} ms")


def main():
    keys()
    memory()
    backlog()
    reading()
    importing()
    commands()
