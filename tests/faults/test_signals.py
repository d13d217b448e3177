"""Logging, saving and closing from a signal handler or another thread, at any moment."""

import faulthandler
import os
import random
import signal
import sys
import threading
import time

import pytest
from ignite.engine import Engine, Events

from ignite_trackers import BaseTracker, TrackerLogger, read_run, setup_tracking
from tests.support.engines import our_warnings
from tests.support.manual import recipes
from tests.support.processes import in_process
from tests.support.scripts import run_script
from tests.support.stored import curve, flat, loop

FILES = ["tensorboard", "jsonl"]
ACTIONS = {
    "log": lambda logger: logger.log({"asked": 1}, 1),
    "flush": lambda logger: logger.flush(),
    "state_dict": lambda logger: logger.state_dict(),
    "close": lambda logger: logger.close(),
}


def interrupted_run(folder, action, interrupt, every):
    """Trains until `interrupt` has called the action, and a little longer. Every loss is its iteration."""
    trainer, done = Engine(lambda engine, batch: float(engine.state.iteration)), []
    with our_warnings() as warned, setup_tracking(folder, trainer, log_every_iters=every, trackers=FILES) as logger:
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=every), lambda: interrupt(lambda: done.append(ACTIONS[action](logger)))
        )
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=10), lambda: done and trainer.terminate())
        last = trainer.run(range(10**8)).iteration
    assert [text for text in warned if "has been closed" not in text] == [], warned
    run = read_run(folder)
    points = run.scalars("loss-train/loss") if run.keys() else []
    whole = [(step, step - (every - 1) / 2) for step in range(every, last + 1, every)]
    assert points[:-1] == whole[: len(points[:-1])] if action == "close" else points == whole
    assert action != "log" or read_run(folder).scalars("asked") == [(1, 1)]


def many_runs(root, action, source, count):
    rng = random.Random(0)
    sys.setswitchinterval(1e-4)
    faulthandler.dump_traceback_later(50)

    def interrupt(call):
        delay = rng.uniform(1e-5, 3e-3)
        if source == "thread":
            threading.Timer(delay, call).start()
        else:
            signal.signal(signal.SIGALRM, lambda *_: call())
            signal.setitimer(signal.ITIMER_REAL, delay)

    for number in range(count):
        interrupted_run(root / str(number), action, interrupt, every=rng.choice([1, 5]))


@pytest.mark.parametrize("source", ["signal", "thread"])
@pytest.mark.parametrize("action", ACTIONS)
def test_no_moment_hangs_the_run_ends_it_or_spoils_a_number(tmp_path, action, source):
    assert in_process(many_runs, tmp_path, action, source, 25) == 0


class Slow(BaseTracker):
    closed = 0

    def write(self, record):
        time.sleep(0.05)

    def close(self):
        self.closed += 1


def test_each_of_three_closes_at_once_returns_only_when_all_is_closed(folder):
    logger, seen = TrackerLogger(folder, [slow := Slow()]), []
    for step in range(4):
        logger.log({"a": 1}, step)
    threads = [threading.Thread(target=lambda: (logger.close(), seen.append(slow.closed))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1, 1, 1]


def close_within_close(folder):
    logger, seen = TrackerLogger(folder, [slow := Slow()]), []
    for step in range(4):
        logger.log({"a": 1}, step)
    signal.signal(signal.SIGALRM, lambda *_: (logger.close(), seen.append(slow.closed)))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    logger.close()
    assert (seen, logger.missed) == ([1], {"Slow": 0})


def test_a_signal_in_the_middle_of_close_may_close_too(folder):
    assert in_process(close_within_close, folder) == 0


JOB = """
import os, signal, torch
from pathlib import Path
from ignite.engine import Engine, Events
from ignite_trackers import setup_tracking

def step(engine, batch):
    if engine.state.iteration == int(os.environ["PREEMPTED_AT"]):
        os.kill(os.getpid(), signal.SIGTERM)
    return float(engine.state.iteration)

model, trainer, loader, rank = torch.nn.Linear(1, 1), Engine(step), [0] * 100, 0
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


def test_the_manuals_recipe_for_slurm_gives_one_curve(tmp_path):
    (tmp_path / "train.py").write_text(JOB + recipes()["Slurm"])
    scontrol = tmp_path / "scontrol"  # It stands in for Slurm, which ends a job when it requeues it.
    scontrol.write_text('#!/bin/sh\necho "$@" >> asked\nkill -KILL $PPID\n')
    scontrol.chmod(0o755)
    for at, code in [(137, -signal.SIGKILL), (0, 0)]:
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "PREEMPTED_AT": str(at)}
        done = run_script("train.py", cwd=tmp_path, variables=variables)
        assert done.returncode == code, done.stderr
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert curve(tmp_path / "runs" / "a", "loss-train/loss") == [(100, 50.5), (200, 150.5), (300, 250.5)]


def interrupt_at_line(number, action):
    """Call `action` as a signal handler would be, before the router's nth line. Gives a list that says if it came."""
    lines, called = iter(range(10**9)), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            called.append(action())
        return trace if frame.f_code.co_filename.endswith("router.py") else None

    sys.settrace(trace)
    return called


@pytest.mark.parametrize("action", ["log", "state_dict"])
def test_an_interruption_anywhere_in_a_launchs_start_loses_nothing(tmp_path, action):
    for number in range(0, 10**4, 4):
        folder = tmp_path / str(number)
        with TrackerLogger(folder) as logger:
            loop(logger, 1, 1, 3)
        with TrackerLogger(folder, config={"a": 1}) as logger:
            called = interrupt_at_line(number, lambda: ACTIONS[action](logger))
            loop(logger, 2, 1, 2)
            sys.settrace(None)
        if not called:
            break
        assert curve(folder, "a") == flat(2, 1, 2)
        assert action != "log" or curve(folder, "asked") == [(1, 1)]
    assert number > 50
