import os
import signal
import subprocess
import sys
import time

import pytest
from ignite.engine import Engine

from ignite_trackers import TrackerLogger, read_run, setup_tracking
from ignite_trackers.windows import accumulator
from tests.support.engines import our_warnings
from tests.support.events import EventFiles
from tests.support.processes import in_process
from tests.support.wandb_runs import offline_runs

SCRIPT = """
import os, signal, sys, time
from ignite.engine import Engine
from ignite_trackers import setup_tracking

def step(engine, loss):
    if loss == 4:
        {ending}
    return loss

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
trainer = Engine(step)
setup_tracking(sys.argv[1], trainer, log_every_iters=2, trackers=["tensorboard", "jsonl", "wandb"])
trainer.run([1, 2, 3, 4])
"""


@pytest.mark.parametrize(
    ("ending", "codes", "said"),
    [
        ("raise KeyError('mine')", [1], "KeyError: 'mine'"),
        # Python 3.11 forgets that it was Ctrl-C if a thread is still importing something, and exits with 1.
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", [-signal.SIGINT, 1], "KeyboardInterrupt"),
        ("sys.exit(7)", [7], ""),
    ],
    ids=["error", "ctrl-c", "exit"],
)
def test_an_end_without_close_stores_everything(tmp_path, ending, codes, said):
    command = [sys.executable, "-c", SCRIPT.format(ending=ending), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode in codes
    assert said in done.stderr
    assert "TrackerWarning" not in done.stderr
    for read in (read_run(tmp_path).scalars, EventFiles(tmp_path).scalars, offline_runs(tmp_path)[0].curve):
        assert read("loss-train/loss") == [(2, 1.5), (3, 3)]


def log_then(folder, number):
    logger = TrackerLogger(folder)
    logger.log({"a": 0}, 0)
    logger.flush()
    for step in range(1, 250):
        logger.log({"a": step}, step)
    if number:
        time.sleep(0.5)
        os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, 0], ids=["term", "kill", "multiprocessing"])
def test_a_signal_or_a_childs_end_loses_nothing_older_than_half_a_second(tmp_path, number):
    assert in_process(log_then, tmp_path, number) == -number
    assert read_run(tmp_path).scalars("a") == EventFiles(tmp_path).scalars("a") == [(n, n) for n in range(250)]


def test_a_device_that_has_failed_for_good_does_not_replace_the_users_error(tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("device-side assert triggered")

    def step(engine, loss):
        if loss == 4:
            monkeypatch.setattr(accumulator, "_stack", broken)
            raise KeyError("mine")
        return loss

    trainer = Engine(step)
    with our_warnings() as warned, pytest.raises(KeyError), setup_tracking(tmp_path, trainer, log_every_iters=2):
        trainer.run([1, 2, 3, 4])
    assert ["device-side assert" in text for text in warned] == [True]
    assert read_run(tmp_path).scalars("loss-train/loss") == [(2, 1.5)]
