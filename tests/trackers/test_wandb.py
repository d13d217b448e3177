import contextlib
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import ignite.handlers
import optuna
import pytest
import torch
import wandb
from ignite.engine import Engine, Events

from ignite_trackers import (
    Curve,
    DistributedReducer,
    Image,
    MetricLoggingHandler,
    Table,
    TrackerLogger,
    VisualizationHandler,
    WandbTracker,
    read_run,
    setup_tracking,
)
from ignite_trackers.cli import main
from tests.support.engines import echo, our_warnings
from tests.support.events import decode
from tests.support.manual import ROOT
from tests.support.processes import free_port, in_process
from tests.support.waiting import eventually
from tests.support.wandb_runs import offline_runs

ITERATION = Events.ITERATION_COMPLETED


def train_by_iteration_and_validate_by_epoch(logger, also=lambda trainer: None):
    trainer, evaluator = echo(), echo()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([10 * trainer.state.epoch]))
    by_epoch = ignite.handlers.global_step_from_engine(trainer)

    def picture(engine, logger, step, tag):
        logger.writer.add_image("picture", torch.ones(1, 2, 2), step)

    logger.attach(trainer, MetricLoggingHandler("train", log_timings=False), Events.ITERATION_COMPLETED)
    logger.attach(evaluator, MetricLoggingHandler("val", global_step_transform=by_epoch), Events.COMPLETED)
    logger.attach(evaluator, VisualizationHandler("val", picture, by_epoch), Events.COMPLETED)
    also(trainer)
    trainer.run([1, 2, 3], max_epochs=2)
    logger.close()


def check_every_row(run):
    assert run.curve("loss-train/loss") == list(enumerate([1, 2, 3] * 2, 1))
    assert run.curve("loss-val/loss") == [(1, 10), (2, 20)]
    assert [row[run.axes["picture"]] for row in run.rows if "picture.path" in row] == [1, 2]
    assert decode(run.file("picture")).min() == 255


def test_settings_and_every_row(tmp_path):
    tracker = WandbTracker("digits", entity="lab", group="sweep", tags=["a"], mode="offline", config={"x": 1})
    train_by_iteration_and_validate_by_epoch(TrackerLogger(tmp_path, [tracker], name="first", config={"y": 2}))
    (run,) = offline_runs(tmp_path)
    check_every_row(run)
    expected = {"project": "digits", "entity": "lab", "run_group": "sweep", "tags": ["a"], "display_name": "first"}
    assert run.info.items() >= expected.items()
    assert run.config == {"x": 1, "y": 2}
    assert run.of("exit")
    assert wandb.run is None


@pytest.mark.skipif(ignite.__version__ == "0.5.2", reason="its own handler passes an argument that W&B has dropped")
def test_ignites_logger_keeps_our_rows_and_its_own(tmp_path):
    logger = ignite.handlers.WandBLogger(dir=tmp_path, settings={"console": "off"})

    def stock_handler(trainer):
        logger.attach_output_handler(trainer, Events.ITERATION_COMPLETED, tag="stock", output_transform=float)

    train_by_iteration_and_validate_by_epoch(logger, stock_handler)
    (run,) = offline_runs(tmp_path)
    check_every_row(run)
    assert [row["_step"] for row in run.rows if "stock/output" in row] == [1, 2, 3, 4, 5, 6]


def test_it_joins_the_users_run_and_leaves_it_open(tmp_path):
    with wandb.init(dir=tmp_path, settings={"console": "off"}) as users_run:
        train_by_iteration_and_validate_by_epoch(TrackerLogger(tmp_path, ["wandb"]))
        users_run.log({"afterwards": 1})
    (run,) = offline_runs(tmp_path)
    check_every_row(run)
    assert run.last("afterwards") == 1


def test_odd_keys_and_kinds_cost_no_row(tmp_path):
    with our_warnings() as warned, TrackerLogger(tmp_path, ["wandb"]) as logger:
        for step in (1, 2):
            logger.log({"a*b": step, "k" * 400: Image(torch.ones(2, 2))}, step)
            logger.log_graph(torch.nn.ReLU(), torch.ones(1))
    assert warned == ["W&B can't show a graph, so it leaves out 'graph' and its like. See them in TensorBoard."]
    assert [row["a*b"] for row in offline_runs(tmp_path)[0].rows] == [1, 2]


def test_rows_wait_while_the_disk_is_full(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    with our_warnings() as warned, TrackerLogger(tmp_path, ["wandb"]) as logger:
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
            logger.log({"a": 1}, 1)
            logger.flush()
        logger.log({"a": 2}, 2)
    assert ["No space left" in text for text in warned] == [True]
    assert offline_runs(tmp_path)[0].curve("a") == [(1, 1), (2, 2)]


def online_without_a_server(folder, key, advice):
    # The address is a closed port on loopback.
    os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=f"http://127.0.0.1:{free_port()}", HOME=str(folder))
    os.environ.update(WANDB_API_KEY=key) if key else os.environ.pop("WANDB_API_KEY", None)
    os.environ.pop("WANDB_SERVICE", None)  # That of another test.
    tracker = WandbTracker(settings={"init_timeout": 1})
    with our_warnings() as warned, TrackerLogger(folder, [tracker, "jsonl"]) as logger:
        logger.log({"a": 1}, 1)
    assert advice in warned[0], warned
    assert "offline" in warned[0]
    assert [text.partition(".")[0] for text in warned[1:]] == ["WandbTracker missed 1 record"], warned


@pytest.mark.parametrize(("key", "advice"), [("", "wandb login"), ("0" * 40, "Check the network")])
def test_no_key_or_no_connection_is_a_failed_tracker(tmp_path, key, advice):
    assert in_process(online_without_a_server, tmp_path, key, advice) == 0
    assert read_run(tmp_path).scalars("a") == [(1, 1)]


def test_wrong_arguments_and_a_missing_client(monkeypatch):
    with pytest.raises(ValueError, match="project"):
        WandbTracker("a/b")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match=r"ignite-trackers\[wandb\]"):
        WandbTracker()


def test_a_reducer_through_ignites_wandb_logger(tmp_path):
    engine, every = echo(), ITERATION(every=2)
    with ignite.handlers.WandBLogger(dir=tmp_path, settings={"console": "off"}) as logger:
        DistributedReducer().attach(engine, every)
        logger.attach(engine, MetricLoggingHandler("t"), every | Events.COMPLETED)
        logger.attach(engine, VisualizationHandler("v", lambda *_: {"损失 (%)": 1}), every)
        engine.run([1, 3, 5])
    (run,) = offline_runs(tmp_path)
    assert (run.curve("loss-t/loss"), run.curve("v/损失 (%)")) == ([(2, 2), (3, 5)], [(2, 1)])


def test_findings_become_alerts_and_a_failure_the_exit_code(tmp_path):
    trainer = Engine(lambda engine, n: 1 / n)
    with pytest.raises(ZeroDivisionError), setup_tracking(tmp_path, trainer, trackers=["wandb"]):
        trainer.run([1, 0])
    (run,) = offline_runs(tmp_path)
    assert [(alert["title"], alert["level"]) for alert in run.of("alert")] == [("failed", "ERROR")]
    assert run.of("exit")[0]["exit_code"] == 1


@pytest.mark.parametrize("with_steps", [False, True])
def test_a_joined_run_keeps_all_rows_of_both(tmp_path, with_steps):
    with wandb.init(dir=tmp_path, settings={"console": "off"}) as users_run, TrackerLogger(tmp_path, "wandb") as logger:
        for step in range(1, 61):
            began = time.perf_counter()
            while time.perf_counter() < began + 0.005:
                pass
            logger.log({"ours": step}, step)
            if not with_steps:
                wandb.log({"theirs": step})
            elif step % 12 == 0:
                logger.flush()
                wandb.log({"theirs": step}, step=step // 12)
        logger.log({"roc": Curve([0, 1], [0, 1]), "table": Table([[1]])}, 60)
        logger.flush()
        assert users_run.summary["ours"] == 60
    (run,) = offline_runs(tmp_path)
    assert run.curve("ours") == [(step, step) for step in range(1, 61)]
    assert [row["theirs"] for row in run.rows if "theirs" in row] == list(
        range(12 if with_steps else 1, 61, 12 if with_steps else 1)
    )
    assert run.last("table.nrows") == 1


def test_a_row_has_its_records_time(tmp_path):
    with TrackerLogger(tmp_path, "wandb") as logger:
        logger.writer.add_scalar("a", 1, 1, walltime=1700000000.5)
    assert offline_runs(tmp_path)[0].last("_timestamp") == 1700000000.5


def with_its_variables(folder):
    os.environ.update(WANDB_RUN_ID="chosen", WANDB_CONSOLE="wrap", WANDB_INIT_TIMEOUT="77")
    os.environ.pop("WANDB_SERVICE", None)
    with TrackerLogger(folder, [tracker := WandbTracker()], strict=True) as logger:
        logger.log({"a": 1}, 1)
        logger.flush()
        assert (tracker.run.id, tracker.run.settings.console, tracker.run.settings.init_timeout) == (
            "chosen",
            "wrap",
            77,
        )


def test_its_own_environment_variables_hold(tmp_path):
    assert in_process(with_its_variables, tmp_path) == 0


def test_an_upload_that_is_cut_off_says_so(tmp_path, monkeypatch):
    finish, go_on = wandb.Run.finish, threading.Event()
    monkeypatch.setattr(wandb.Run, "finish", lambda *args: go_on.wait(60) and finish(*args))
    tracker = WandbTracker()
    with our_warnings() as warned, TrackerLogger(tmp_path, [tracker]) as logger:
        logger.log({"a": 1}, 1)
        logger.flush()
        tracker.close_secs = logger._sink._writers["WandbTracker"]._timeout = 1
    go_on.set()
    assert ["cut off" in text for text in warned] == [True]


OLDEST = Path(sys.prefix, "oldest-wandb")
WITH_THE_OLDEST = """
import sys, ignite, wandb
from ignite_trackers import TrackerLogger
from tests.support.values import every_kind
assert wandb.__version__ == "0.19.10"
for name in ("own", "joined"):
    run = wandb.init(dir=f"{sys.argv[1]}/joined") if name == "joined" else None
    with TrackerLogger(f"{sys.argv[1]}/{name}", "wandb", config={"lr": 1}, strict=True, tracker_timeout=90) as logger:
        logger.log(every_kind(), 7)
        logger.log({"a": 1}, 8)
run.finish()
for step in (1, 2):
    with TrackerLogger(f"{sys.argv[1]}/twice", ["jsonl", "wandb"], on_existing="append", tracker_timeout=90) as logger:
        logger.log({"a": 1}, step)
"""


@pytest.mark.skipif(not OLDEST.exists(), reason="`make test` installs it")
def test_the_oldest_client_that_we_allow(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(OLDEST), str(ROOT), os.environ["PYTHONPATH"]])}
    environment.pop("WANDB_SERVICE", None)
    (tmp_path / "joined").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", WITH_THE_OLDEST, tmp_path], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for name in ("own", "joined"):
        (run,) = offline_runs(tmp_path / name)
        assert (run.curve("a"), run.config, run.last("table.nrows")) == ([(8, 1)], {"lr": 1}, 2)
    assert len({run.info["run_id"] for run in offline_runs(tmp_path / "twice")}) == 2  # It can't resume offline.


def test_a_replay_keeps_the_records_times_and_has_finished_when_it_returns(folder, tmp_path):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.writer.add_scalar("a", 1, 1, walltime=1700000000.5)
    assert main(["replay", str(folder), "--to", "wandb", "--out", str(tmp_path / "out")]) == 0
    (run,) = offline_runs(tmp_path / "out")
    assert (run.last("_timestamp"), len(run.of("exit"))) == (1700000000.5, 1)


def test_a_fork_is_passed_on(tmp_path):
    with TrackerLogger(tmp_path, [tracker := WandbTracker(fork_from="parent?_step=3")], strict=True) as logger:
        logger.log({"a": 1}, 4)
        logger.flush()
        settings = eventually(lambda: tracker.run).settings
    assert (settings.fork_from.run, settings.fork_from.value, settings.resume) == ("parent", 3, None)


def as_a_sweeps_trial(folder):
    """With what W&B's agent gives the processes that it starts."""
    (parameters := folder / "trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\n")
    os.environ.update(WANDB_SWEEP_ID="search", WANDB_RUN_ID="trial", WANDB_SWEEP_PARAM_PATH=str(parameters))
    os.environ.pop("WANDB_SERVICE", None)
    with TrackerLogger(folder, "wandb", config={"depth": 2}, strict=True) as logger:
        logger.log({"a": 1}, 1)


def test_a_sweeps_trial_keeps_its_id_and_its_settings(tmp_path):
    assert in_process(as_a_sweeps_trial, tmp_path) == 0
    (run,) = offline_runs(tmp_path)
    assert (run.info["run_id"], run.info["sweep_id"]) == ("trial", "search")
    assert (run.config, run.curve("a")) == ({"lr": 0.5, "depth": 2}, [(1, 1)])


def best_values(run):
    return {key.removesuffix(" (best)"): value for key, value in run.summary.items() if key.endswith(" (best)")}


@pytest.mark.parametrize("is_joined", [False, True])
def test_the_summary_has_the_best_value_beside_the_last(tmp_path, is_joined):
    keys = ["metrics-val/bleu", "loss-val/ce", "wer", "lr-train/0", "range-train/loss/max"]
    users_run = wandb.init(dir=tmp_path, settings={"console": "off"}) if is_joined else contextlib.nullcontext()
    with users_run, TrackerLogger(tmp_path, "wandb", strict=True, tracker_timeout=90) as logger:
        for step, value in enumerate([math.nan, 20, 31, 24]):
            logger.log(dict.fromkeys(keys, value), step)
    (run,) = offline_runs(tmp_path)
    assert best_values(run) == {"metrics-val/bleu": 31, "loss-val/ce": 20, "wer": 20}
    assert [run.summary[key] for key in keys] == [24] * 5


def test_a_second_offline_launch_is_marked_to_continue_the_first_and_knows_its_best(tmp_path):
    for scores in ({1: 20, 2: 31}, {3: 24}):
        with TrackerLogger(tmp_path, ["jsonl", "wandb"], strict=True, tracker_timeout=90) as logger:
            for step, score in scores.items():
                logger.log({"bleu": score}, step)
    first, second = sorted(offline_runs(tmp_path), key=lambda run: run.curve("bleu"))
    assert (first.curve("bleu"), second.curve("bleu")) == ([(1, 20), (2, 31)], [(3, 24)])
    assert (second.info["run_id"], second.info["resume"]) == (first.info["run_id"], True)
    assert best_values(second) == {"bleu": 31}


def test_a_pruned_trial_has_the_exit_code_0_and_no_alert(tmp_path):
    trainer = echo()
    logger = setup_tracking(tmp_path, trainer, trackers=["wandb"])
    trainer.run([1])
    with pytest.raises(optuna.TrialPruned), logger:
        raise optuna.TrialPruned
    (run,) = offline_runs(tmp_path)
    assert ([end.get("exit_code", 0) for end in run.of("exit")], run.of("alert")) == ([0], [])
