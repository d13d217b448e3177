"""Each stall here lasts until it has been reported, so no test depends on the machine's speed."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from ignite_trackers import AlertTracker, LoopEngine, StallMonitor, read_run, setup_tracking
from ignite_trackers.core.threads import wait_until
from ignite_trackers.report.printout import as_text
from tests.distributed.training import ddp_engine
from tests.support.engines import echo
from tests.support.processes import run_ranks


def is_reported(folder):
    return (folder / "metrics.jsonl").exists() and '"stall","message"' in (folder / "metrics.jsonl").read_text()


def tracked(folder, trainer, evaluator=None, seconds=0.5):
    return setup_tracking(folder, trainer, None, evaluator, trackers="jsonl", monitors=[StallMonitor(seconds)])


@pytest.mark.parametrize("plain", [False, True])
def test_a_stall_has_its_line_of_code_and_a_run_that_goes_on_says_so(folder, plain):
    def step(engine, n):
        assert n != 3 or wait_until(lambda: is_reported(folder), 30)

    trainer = LoopEngine() if plain else Engine(step)
    with tracked(folder, trainer):
        [step(trainer, n) for n in trainer.batches(range(1, 6))] if plain else trainer.run(range(1, 6))
    run = read_run(folder)
    (finding,) = run.findings
    assert (finding["kind"], finding["step"], run.status) == ("stall", 3, "finished")
    assert "It is in the step, at " + __file__ in finding["message"]
    assert "Training went on after" in finding["message"]
    assert "assert n != 3" in as_text([run])


def slow_loader(rank, folder):
    def loader():
        for n in range(1, 6):
            while rank == 1 and n == 4 and not is_reported(folder):
                time.sleep(0.05)
            yield 1.0

    trainer = ddp_engine()
    with tracked(folder, trainer, seconds=1):
        trainer.run(loader())


def test_the_rank_that_is_stuck_in_its_loader_is_named(folder):
    assert run_ranks(slow_loader, 3, folder) == [(None, [])] * 3
    run = read_run(folder)
    (finding,) = [finding for finding in run.findings if finding["kind"] == "stall"]
    assert finding["rank"] == 1
    assert "wait for rank 1, which is loading a batch" in finding["message"]
    # The sample may catch the loader while it sleeps, or while it asks whether it has been reported.
    assert re.search(r"test_stalls.py\S+ in (loader|is_reported): ", finding["message"])
    assert "in loader" in run.stacks[1]["stack"]
    assert [(place["rank"], place["phase"]) for place in run.stacks] == [
        (0, "in the step"),
        (1, "loading a batch"),
        (2, "in the step"),
    ]


def frozen(rank, folder):
    pids, trainer = [None, None], ddp_engine()
    dist.all_gather_object(pids, os.getpid())
    monitor = StallMonitor(1)
    if rank == 0:
        thaw = lambda *_: os.kill(pids[1], signal.SIGCONT)  # noqa: E731
        trackers = ["jsonl", AlertTracker(thaw)]
    else:
        trackers = ["jsonl"]
        trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: os.kill(pids[1], signal.SIGSTOP))
    with setup_tracking(folder, trainer, trackers=trackers, monitors=[monitor]):
        trainer.run([1] * 5)


def test_a_rank_that_is_frozen_is_named(folder):
    run_ranks(frozen, 2, folder)
    finding = read_run(folder).findings[0]
    assert (finding["kind"], finding["rank"], "No answer from rank 1" in finding["message"]) == ("stall", 1, True)


class SlowToSave:
    def __reduce__(self):
        time.sleep(2)
        return int, ()


def long_but_healthy(rank, folder):
    trainer, evaluator = ddp_engine(), Engine(lambda engine, batch: time.sleep(0.1))
    step = trainer._process_function

    def slow_step(engine, n):
        time.sleep(2 * (n == 1))
        if (rank, n) == (1, 3):
            torch.save(SlowToSave(), folder.parent / "checkpoint.pt")
        return step(engine, 1.0)

    trainer._process_function = slow_step
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: time.sleep(2 * (rank == 0)))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: evaluator.run([0] * (1 if rank else 20)))
    with tracked(folder, trainer, evaluator, seconds=0.8):
        trainer.run(range(1, 8))


def test_a_long_start_checkpoint_handler_or_evaluation_is_no_stall(folder):
    run_ranks(long_but_healthy, 2, folder)
    assert read_run(folder).findings == []


def test_a_trainer_that_has_failed_is_not_stalled(folder):
    trainer = Engine(lambda engine, n: 1 / n)
    with tracked(folder, trainer, seconds=0.1):
        with pytest.raises(ZeroDivisionError):
            trainer.run([2, 1, 0])
        time.sleep(1)
    assert [finding["kind"] for finding in read_run(folder).findings] == ["failed"]


def test_the_limit_follows_the_runs_own_pace(folder, monkeypatch):
    monkeypatch.setattr("ignite_trackers.monitors.stall._LEAST_SECONDS", 0.3)
    trainer = echo()
    step = lambda engine, n: wait_until(lambda: is_reported(folder), 30) if n == 6 else time.sleep(0.6)  # noqa: E731
    trainer._process_function = step
    with setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run(range(1, 7))
    assert [(finding["kind"], finding["step"]) for finding in read_run(folder).findings] == [("stall", 6)]


def test_the_report_on_a_run_that_still_hangs_says_where(folder):
    def step(engine, n):
        if n == 3 and wait_until(lambda: is_reported(folder), 30):
            reports.append(as_text([read_run(folder)]))

    trainer, reports = Engine(step), []
    with tracked(folder, trainer):
        trainer.run(range(1, 4))
    (text,) = reports
    assert all(part in text for part in ("Status: running", "stall: ", "if n == 3 and wait_until"))
    assert "No findings." not in text
