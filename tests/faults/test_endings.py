"""How a run ended, with real processes, signals and ranks."""

import contextlib
import json
import math
import os
import signal
import socket
import time
from unittest import mock

import optuna
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from ignite_trackers import AlertTracker, BaseTracker, TrackerLogger, read_run, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.core.threads import wait_until
from ignite_trackers.storage.layout import STATUS
from tests.distributed.training import ddp_engine
from tests.support.engines import echo, our_warnings
from tests.support.processes import context, launch_ranks
from tests.support.scripts import torchrun

SECRET = "hunter2hunter2hunter2"


def raising(error, at=100):
    def step(engine, batch):
        if engine.state.iteration == at:
            raise error
        return 1.0

    return Engine(step)


def report(folder, capsys, *options):
    """With each sentence on one line, wherever a path or a host's name has made it wrap."""
    with mock.patch.dict(os.environ, COLUMNS="10000"):
        assert main(["report", str(folder), *options]) == 0
    return capsys.readouterr().out


class Outcome(BaseTracker):
    def write(self, record):
        pass

    def set_outcome(self, status, error):
        self.told = (status, error)


def test_an_error_is_stored_with_its_traceback_and_without_its_secrets(folder, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    error = ValueError(f"can't reach https://me:pw@db with {SECRET}")
    trainer, outcome = raising(error), Outcome()
    with (
        pytest.raises(ValueError, match=SECRET),
        setup_tracking(folder, trainer, trackers=["jsonl", outcome], config={"api_key": SECRET}),
    ):
        trainer.run([0] * 450)
    run = read_run(folder)
    assert (run.status, outcome.told) == ("failed", ("failed", error))
    assert {**run.error, "traceback": ""} == {
        "type": "ValueError",
        "message": "can't reach https://me:***@db with ***",
        "traceback": "",
        "rank": 0,
        "step": 100,
    }
    assert [(finding["kind"], finding["step"]) for finding in run.findings] == [("failed", 100)]
    text = report(folder, capsys)
    assert text.splitlines()[1].startswith(f"Status: failed, at step 100 on {socket.gethostname()}, Slurm job 4711")
    assert "raise error" in text
    assert not any(SECRET.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert json.loads(report(folder, capsys, "--json"))["runs"][0]["status"] == "failed"


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "interrupted"),
        (SystemExit(2), "failed"),
        (None, "finished"),
    ],
)
def test_other_endings(folder, error, status):
    trainer = raising(error, at=3 if error else -1)
    with contextlib.suppress(BaseException), setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([0] * 5)
    assert read_run(folder).status == status


def test_an_error_that_was_caught_before_the_logger_closed_is_no_finish(folder):
    trainer = raising(KeyError(), at=3)
    with setup_tracking(folder, trainer, trackers="jsonl"), contextlib.suppress(KeyError):
        trainer.run([0] * 5)
    assert (read_run(folder).status, read_run(folder).findings[0]["kind"]) == ("failed", "failed")


def test_running_out_of_memory_keeps_the_figures(folder):
    trainer = Engine(lambda engine, size: torch.empty(size)[0])
    with pytest.raises(RuntimeError), setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([2**55])
    run = read_run(folder)
    assert 0 < run.error["memory"]["process_gib"] < run.error["memory"]["host_limit_gib"]
    assert "Out of memory" in run.findings[0]["message"]
    assert run.status == "failed"


@pytest.mark.parametrize("done", [4, 5])
def test_the_time_of_a_step_that_never_ended_is_the_steps(folder, clock, done):
    trainer = Engine(lambda engine, seconds: clock.spend(seconds) or 1 / (seconds < 75))
    with pytest.raises(ZeroDivisionError), setup_tracking(folder, trainer, None, None, 4, trackers="jsonl"):
        trainer.run([1] * done + [75])
    seconds = read_run(folder).seconds
    assert (seconds["step"], seconds["handlers"], seconds["wall"]) == (75 + done, 0, 75 + done)


def nan_and_then_a_long_step(folder):
    trainer = Engine(lambda engine, n: time.sleep(600) if n > 22 else math.nan if n == 22 else 1.0)
    setup_tracking(folder, trainer, trackers="jsonl")
    trainer.run(range(1, 100))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_is_told_from_a_running_one_and_keeps_the_nan_of_its_open_window(folder, capsys, number):
    process = context.Process(target=nan_and_then_a_long_step, args=(folder,))
    process.start()
    try:
        assert wait_until(lambda: (folder / "metrics.jsonl").exists() and read_run(folder).findings, 40)
        assert read_run(folder).status == "running"
        os.kill(process.pid, number)
        assert wait_until(lambda: read_run(folder).status == "killed", 5)
    finally:
        process.kill()
    assert [(finding["kind"], finding["step"]) for finding in read_run(folder).findings] == [("nonfinite", 22)]
    assert "last sign of life" in report(folder, capsys)


@pytest.mark.parametrize(("age", "status"), [(20, "running"), (600, "killed")])
def test_on_another_machine_the_last_sign_of_life_decides(folder, capsys, age, status):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"loss": 1}, 1)
    stored = json.loads((folder / STATUS).read_text())
    stored["launches"][0].update(host="elsewhere", status=None, seen=time.time() - age)
    (folder / STATUS).write_text(json.dumps(stored))
    assert read_run(folder).status == status
    assert ("No findings." in report(folder, capsys)) == (status == "running")


@pytest.mark.parametrize("content", [None, "{", '{"run_id": 3, "launches": 4}'])
def test_a_run_without_a_usable_status_is_unknown(folder, content):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"loss": 1}, 1)
    (folder / STATUS).unlink() if content is None else (folder / STATUS).write_text(content)
    with our_warnings() as warned:
        run = read_run(folder)
    assert (run.status, run.error, len(warned)) == ("unknown", None, content is not None)


def test_a_resume_ends_the_failure_and_a_scoring_job_does_not(folder, capsys):
    trainer = raising(KeyError("batch"), at=7)
    with pytest.raises(KeyError), setup_tracking(folder, trainer, None, None, 2, trackers="jsonl"):
        trainer.run([0] * 10)
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"test/acc": 1}, 4)
    assert read_run(folder).status == "failed"
    trainer = echo()
    with setup_tracking(folder, trainer, None, None, 2, trackers="jsonl"):
        trainer.load_state_dict({"iteration": 4, "epoch_length": 10, "max_epochs": 1})
        trainer.run([1] * 10)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write("not a record\n")
    with our_warnings():
        run, text = read_run(folder), report(folder, capsys)
    assert (run.status, run.error, run.findings, len(run.launches)) == ("finished", None, [], 3)
    assert [line.partition(":")[0] for line in text.splitlines()[1:5]] == ["Status", "Checked", "Resumed", "Damaged"]
    assert "after step 4; the earlier launches ended as failed" in text


SCRIPT = """
import sys
from ignite.engine import Engine
from ignite_trackers import setup_tracking
import torch.distributed as dist

dist.init_process_group("gloo")
trainer = Engine(lambda engine, n: dist.barrier() or 1 / (n != 5 or dist.get_rank() == 0))
setup_tracking(sys.argv[1], trainer, trackers="jsonl")
trainer.run(range(1, 10))
"""


def test_an_error_on_another_rank_survives_torchruns_kill_without_any_close(folder, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = torchrun(tmp_path / "train.py", folder)
    run = read_run(folder)
    assert (done.returncode, run.status) == (1, "failed")
    assert (run.error["type"], run.error["rank"], run.error["step"]) == ("ZeroDivisionError", 1, 5)


def fails_on_rank_1(rank, folder):
    trainer, outcome = ddp_engine(), Outcome()
    trainer.add_event_handler(Events.ITERATION_STARTED(once=5), lambda: 1 / (1 - rank))
    try:
        with setup_tracking(folder, trainer, trackers=["jsonl", outcome]):
            trainer.run([1] * 9)
    except ZeroDivisionError:
        dist.destroy_process_group()
        os._exit(3)
    except RuntimeError:
        return outcome.told[0], str(outcome.told[1])


def test_the_first_error_counts_and_not_the_one_that_it_causes_on_the_writer(folder):
    codes, (first, _) = launch_ranks(fails_on_rank_1, 2, folder)
    assert (codes, first.value) == ([0, 3], ("failed", "ZeroDivisionError at step 5 on rank 1: division by zero"))
    assert [(finding["kind"], finding["rank"]) for finding in read_run(folder).findings] == [("failed", 1)]


@pytest.mark.parametrize("closes_in", ["with", "finally"])
def test_a_trial_that_optuna_prunes_is_no_failure(tmp_path, capsys, closes_in):
    alerts, outcome = [], Outcome()

    def objective(trial):
        trainer, evaluator = echo(), echo()
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([trainer.state.epoch]))

        @evaluator.on(Events.COMPLETED)
        def prune():
            trial.report(evaluator.state.output, trainer.state.epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        trackers = ["jsonl", "console", outcome, AlertTracker(alerts.append)]
        logger = setup_tracking(tmp_path, trainer, None, evaluator, trackers=trackers)
        with logger if closes_in == "with" else contextlib.closing(logger):
            trainer.run([1] * 3, max_epochs=5)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.5))
    study.optimize(objective, n_trials=1)
    run = read_run(tmp_path)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert (run.status, run.error, run.findings, alerts, outcome.told[0]) == ("pruned", None, [], [], "pruned")
    assert run.scalars("loss-val/loss") == [(3, 1), (6, 2)]  # With the score for which it was pruned.
    assert "Pruned at step 6" in capsys.readouterr().out


def test_a_trial_that_ends_as_under_ray_tune_is_pruned(folder):
    module = {"__name__": "ray.train._internal.session"}
    exec("def report(): raise SystemExit(0)", module)
    trainer = echo()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, module["report"])
    with pytest.raises(SystemExit), setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([1], max_epochs=2)
    assert read_run(folder).status == "pruned"
