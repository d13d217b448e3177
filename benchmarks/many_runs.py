"""Reading another writer's event files, and listing a sweep."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from benchmarks.harness import medians, seconds_of, show
from ignite_trackers import TrackerLogger, read_run

REPOSITORY = Path(__file__).parents[1]
RELEASE_0_2 = "f8a10b0"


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
    sweep = folder / "sweep"
    write_run(sweep / "0", 3, 100_000)
    for number in range(1, 200):
        shutil.copytree(sweep / "0", sweep / str(number), copy_function=os.link)

    archive = folder / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, RELEASE_0_2, "ignite_trackers"], cwd=REPOSITORY, check=True)
    shutil.unpack_archive(archive, folder / "release")
    # The first round compiles both, as installing them would.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def ls(source):
        """`python -m` takes the package from the working directory."""
        command = [sys.executable, "-m", "ignite_trackers", "ls", sweep]
        return seconds_of(lambda: subprocess.run(command, cwd=source, env=environment, check=True, capture_output=True))

    seconds = medians({"ls": lambda _: ls(REPOSITORY), "ls of release 0.2.0": lambda _: ls(folder / "release")})
    show("Listing 200 runs of 100,000 records, with the command's start-up.", seconds, "ls")
    print(f"  It takes {seconds['ls'] / seconds['ls of release 0.2.0']:.2f} of the time of release 0.2.0.")


def main():
    for part in (event_files, listing):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
