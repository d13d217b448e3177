"""Reading another writer's event files, listing a sweep, and the page of a large run."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from benchmarks.harness import medians, seconds_of, show
from ignite_trackers import TrackerLogger, read_run


def command(*arguments):
    program = Path(sys.executable).with_name("ignite-trackers")
    return seconds_of(lambda: subprocess.run([program, *arguments], check=True, stdout=subprocess.DEVNULL))


def write_run(folder, keys, steps):
    names = ["loss", *(f"value/{number}" for number in range(1, keys))]
    generator = np.random.default_rng(0)
    with TrackerLogger(folder, "jsonl", strict=True) as logger:
        for step in range(steps):
            logger.log(dict(zip(names, (1 + generator.random(keys)).round(3).tolist(), strict=True)), step)
            if step % 500 == 0:
                logger.flush()


def event_files(folder):
    with SummaryWriter(folder, max_queue=10_000) as writer:
        for step in range(2_000):
            for key in range(10):
                writer.add_scalar(f"value/{key}", step, step)

    def ours():
        assert len(read_run(folder).scalars("value/9")) == 2_000

    def theirs():
        assert len(EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars("value/9")) == 2_000

    contenders = {"read_run": lambda _: seconds_of(ours), "EventAccumulator": lambda _: seconds_of(theirs)}
    show("Reading 20,000 scalars that torch wrote.", medians(contenders, 3), "read_run")


def listing(folder):
    write_run(folder / "0", 3, 100_000)
    for number in range(1, 200):
        shutil.copytree(folder / "0", folder / str(number), copy_function=os.link)
    print(f"\n`ls` of 200 runs of 100,000 records, with its start-up: {command('ls', folder):.2f} s")


def page(folder):
    write_run(folder, 200, 100_000)
    path = folder / "page.html"
    seconds = command("report", folder, "--html", path)
    print(f"\nThe page of 200 keys and 100,000 steps: {path.stat().st_size / 1e6:.1f} MB, made in {seconds:.0f} s")
    if chromium := shutil.which("chromium"):
        with sync_playwright() as playwright:
            tab = playwright.chromium.launch(
                executable_path=chromium, args=["--disable-background-networking"]
            ).new_page()
            seconds = seconds_of(lambda: (tab.goto(path.as_uri()), tab.locator(".main-svg").first.wait_for()))
        print(f"  Its first chart shows after {seconds:.1f} s")


def main():
    for part in (event_files, listing, page):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
