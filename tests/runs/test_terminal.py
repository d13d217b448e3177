"""What the commands print, on a terminal of 80 columns."""

import contextlib
import io
import json
import logging
import math
import random
import re
import sys
import time
from types import SimpleNamespace

import optuna
import pytest
from ignite.engine import Engine, Events

from ignite_trackers import ConsoleTracker, JsonlTracker, Record, TrackerLogger, read_runs, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.core.formatting import width_of
from ignite_trackers.report import listing
from ignite_trackers.report.deciding import deciding_first
from ignite_trackers.report.ranking import main_keys
from ignite_trackers.report.rounding import scores_as_text, settings_as_text
from ignite_trackers.report.terminal import table
from tests.support.engines import echo, our_warnings
from tests.support.terminal import screen

ERROR = "The loader gave up, " + "and it has much to say about that " * 5 + "until its end"
RATE = 4.83537885513e-05
SMOOTHINGS = [0.1213, 0.0421, 0.2509, 0.0054, 0.0863, 0.1771, 0.2832, 0.2251]


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Only the smoothing decides. Trial 3 fails with the best score, 5 has a NaN, and 8 is pruned before any score."""
    root = tmp_path_factory.mktemp("sweep")

    def objective(trial):
        config = {
            "batch_size": trial.suggest_categorical("batch_size", [16, 32, 64]),
            "lr": trial.suggest_float("lr", 1e-5, 1e-3, log=True),
            "weight_decay": trial.suggest_float("weight_decay", 1e-6, 1e-2, log=True),
            "dropout": trial.suggest_float("dropout", 0, 0.5),
            "optimizer": trial.suggest_categorical("optimizer", ["adam", "sgd"]),
            "seed": 2**62 + trial.number,
            "label_smoothing": trial.suggest_float("label_smoothing", 0, 0.3),
        }

        def step(engine, batch):
            at = (trial.number, engine.state.iteration)
            if at == (3, 15):
                raise RuntimeError(ERROR)
            if at == (8, 7):
                raise optuna.TrialPruned
            return math.nan if at == (5, 15) else 1.0

        scores = {"accuracy": 0.9 - config["label_smoothing"], "temperature": -1.2345e-5}
        trainer = Engine(step)
        evaluator = Engine(lambda *_: {"loss_dict": {"loss": config["label_smoothing"]}, "metrics_dict": scores})
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        with setup_tracking(root / f"trial-{trial.number}", trainer, None, evaluator, trackers="jsonl", config=config):
            trainer.run(range(10), max_epochs=2)
        return scores["accuracy"]

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.enqueue_trial({"lr": RATE, "label_smoothing": SMOOTHINGS[0]})
    for smoothing in SMOOTHINGS[1:]:
        study.enqueue_trial({"label_smoothing": smoothing})
    with our_warnings():
        study.optimize(objective, n_trials=9, catch=RuntimeError)
    return root


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    text = capsys.readouterr().out
    assert "--json" in arguments or max(map(width_of, text.splitlines()), default=0) <= 80
    return text


def refused(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


def unwrapped(text):
    return " ".join(text.split())


def trials(text):
    return [int(number) for number in re.findall(r"trial-(\d)", text)]


def store(folder, values, **config):
    with TrackerLogger(folder, "jsonl", config=config) as logger:
        logger.log(values, 1)


def test_compare_rounds_the_settings_and_shows_the_deciding_one_first(sweep, capsys, caplog):
    text = printed(capsys, "compare", sweep)
    assert "Ranked by 'metrics-val/accuracy'" in caplog.text
    assert trials(text) == [1, 4, 0, 5, 7, 2, 6, 3, 8]
    assert re.search(r"0.7787 +trial-0 +finished +0.1213 .*4.84e-05", text)
    assert "~" not in text
    assert re.search(r"No room for .* --columns GLOB", unwrapped(text))


def test_compare_over_seeds_needs_no_key(sweep, capsys):
    text = printed(capsys, "compare", sweep, "--over", "seed")
    assert re.search(r"\n1 +0.8579 +1 +0.0421 ", text)
    assert "trial-3 (failed)" in text


def test_the_columns_can_be_chosen_among_settings_and_keys(sweep, capsys):
    text = printed(capsys, "compare", sweep, "--columns", "se*,loss-val/*")
    assert re.search(rf"trial-1 +finished +{2**62 + 1} +0.0421\n", text)
    best, *_ = json.loads(printed(capsys, "compare", sweep, "--columns", "lr", "--columns", "loss", "--json"))
    assert list(best["settings"]) == ["lr"]
    assert best["values"] == pytest.approx({"loss-train/loss": 1, "loss-val/loss": 0.0421})
    assert "label_smoothing" in refused(capsys, "compare", sweep, "--columns", "typo")


def test_a_chosen_key_is_a_mean_over_the_whole_group_or_blank(tmp_path, capsys):
    store(tmp_path / "a", {"acc": 1, "both": 1, "one": 1}, seed=0)
    store(tmp_path / "b", {"acc": 1, "both": 2}, seed=1)
    (row,) = json.loads(printed(capsys, "compare", tmp_path, "--over", "seed", "--columns", "both,one", "--json"))
    assert row["values"] == {"both": 1.5, "one": None}


@pytest.mark.parametrize("command", ["compare --by", "ls --sort"])
@pytest.mark.parametrize("keys", [("train/loss", "val/loss"), ("loss-train/ce", "loss-val/ce"), ("lossBox", "lossCls")])
def test_several_losses_are_named(folder, capsys, command, keys):
    store(folder, dict.fromkeys(keys, 1))
    name, option = command.split()
    assert f"several keys. Give one in full: {', '.join(keys)}\n" in refused(capsys, name, folder, option, "loss")


@pytest.mark.parametrize(
    "keys",
    [
        ["metrics-val/accuracy", "metrics-val/wer", "loss-val/loss", "loss-val/ce", "loss-train/loss", "lr-train/0"],
        ["eval/mean_reward", "rollout/ep_rew_mean", "train/loss"],
        ["metrics/mAP50(B)", "val/box_loss", "train/box_loss"],
        ["val_acc", "test_acc", "loss", "acc", "eval/runtime"],
    ],
)
def test_the_main_keys(folder, keys):
    store(folder, dict.fromkeys(reversed(keys), 1))
    assert main_keys(read_runs(folder)) == keys


def test_the_main_keys_are_those_of_most_runs_that_came_to_their_end(tmp_path):
    for name in "abc":
        store(tmp_path / name, {"loss": 1, "val/acc": 1} | ({"val/mAP": 1} if name == "a" else {}))
    for name in "defg":
        with contextlib.suppress(optuna.TrialPruned), TrackerLogger(tmp_path / name, "jsonl") as logger:
            logger.log({"loss": 1}, 1)
            raise optuna.TrialPruned
    assert main_keys(read_runs(tmp_path)) == ["val/acc", "loss"]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([RATE, 0.1, 1e-5, 0.0003, None], ["4.84e-05", "0.1", "1e-05", "0.0003", "-"]),
        ([0.123412345, 0.123498765, 0.56789012], ["0.1234", "0.1235", "0.568"]),
        ([0.9999, 0.99987654321, 1.0, 1234.56789], ["0.9999", "0.99988", "1", "1234.6"]),
        ([2**100, 12345678.0, True, 1, "1", ""], [str(2**100), "12345678", "True", "1", "'1'", "''"]),
        ([[0.9, 0.987654321], math.nan, math.inf], ["[0.9, 0.988]", "nan", "inf"]),
        ([0.3, 0.1 + 0.2], ["0.3", "0.30000000000000004"]),
    ],
)
def test_settings_are_rounded_but_told_apart(values, texts):
    assert settings_as_text(values) == texts


def test_scores_are_told_apart():
    scores = [0.912341, 0.912312, 1 / 3, 1 / 3 + 1e-12, 1234.1, 1234.4, None]
    assert scores_as_text(scores) == ["0.91234", "0.91231", "0.3333", "0.3333", "1,234.1", "1,234.4", ""]


@pytest.mark.parametrize("columns", range(30, 130, 7))
def test_a_table_cuts_no_number_and_makes_no_two_texts_alike(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    numbers = [str(RATE), str(2 * RATE), str(2**100), str(2**100 + 1)]
    rows = [
        [f"model=损失,lr={rate},data=imagenet", "1,234,567 (75%)", f"a_long_name_{rate}_{last}", seed]
        for rate, seed, last in zip(numbers[:2], numbers[2:], "ab", strict=True)
    ]
    text = table(["run", "step", "other", "seed"], rows, "")
    assert max(map(width_of, text.splitlines())) <= columns
    found = set(re.findall(r"\d[\d.,e-]*\d", text))
    assert {*numbers[:2]} <= found <= {*numbers, "1,234,567", "75"}


@pytest.mark.parametrize(
    ("values", "score"),
    [
        ([10.0**power for power in range(-12, 0)], lambda value: abs(math.log10(value) + 6.3)),
        (["relu", "gelu", "tanh"] * 4, {"relu": 1, "gelu": 0, "tanh": 2}.get),
        ([True, False] * 6, float),
    ],
)
def test_the_deciding_setting_may_have_its_best_in_the_middle_or_be_no_number(values, score):
    scores = list(map(score, values))
    settings = {"seed": scores, "lr": random.Random(0).sample(range(12), 12), "knob": values}
    assert deciding_first(settings, scores) == ["knob", "lr", "seed"]
    assert deciding_first(settings, scores[:3] + [None] * 9) == ["lr", "knob", "seed"]
    assert deciding_first(settings, [math.nan] * 12) == ["lr", "knob", "seed"]


def test_the_report_of_a_sweep_is_an_overview_with_every_finding(sweep, capsys):
    text = printed(capsys, "report", sweep)
    overview, findings = text.split("\nFindings\n")
    assert overview.startswith("9 runs: 7 finished, 1 failed, 1 pruned\n")
    assert trials(overview) == list(range(9))
    assert re.search(r"trial-0 +finished +20 \(100%\) +0.7787 +0.1213", overview)
    assert f"trial-3 failed: RuntimeError at step 15: {ERROR}" in unwrapped(findings)
    for run in read_runs(sweep):
        assert all(unwrapped(finding["message"]) in unwrapped(findings) for finding in run.findings)
    assert "nonfinite: " in findings
    assert "--each" in findings
    assert "Last and best values" not in text


def test_the_details_fit_too(sweep, capsys):
    details = printed(capsys, "report", sweep / "trial-3")
    assert "raise RuntimeError(ERROR)" in details
    assert re.findall(r"(lowest|highest) -1.23\de-05 +at 10", details) == ["lowest", "highest"]
    assert "No room" not in details
    assert details in printed(capsys, "report", sweep, "--each")


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("--sort accuracy", [3, 1, 4, 0, 5, 7, 2, 6, 8]),
        ("--sort accuracy --reverse", [6, 2, 7, 5, 0, 4, 1, 3, 8]),
        ("--sort loss-val/loss --status finished", [1, 4, 0, 5, 7, 2, 6]),
        ("--sort loss-train/loss --reverse --status finished", [0, 1, 2, 4, 6, 7, 5]),
        ("--sort status", [3, 8, 0, 1, 2, 4, 5, 6, 7]),
        ("--sort step", [0, 1, 2, 4, 5, 6, 7, 3, 8]),
        ("--status failed,pruned", [3, 8]),
        ("--status pruned --status Failed --reverse", [8, 3]),
    ],
)
def test_ls_sorts_and_filters(sweep, capsys, options, order):
    assert trials(printed(capsys, "ls", sweep, *options.split())) == order
    rows = json.loads(printed(capsys, "ls", sweep, *options.split(), "--json"))
    assert [row["name"] for row in rows] == [f"trial-{number}" for number in order]


def test_ls_by_name_and_by_age(tmp_path, capsys):
    for name, seconds in {"run-10": 2e8, "run-9": 1e8, "run-11": 3e8}.items():
        tracker = JsonlTracker(tmp_path / name)
        tracker.write(Record(1, {"loss": 1}, time=seconds))
        tracker.close()
    folders = sorted(tmp_path.iterdir())
    assert re.findall(r"run-(\d+)", printed(capsys, "ls", *folders, "--sort", "name")) == ["9", "10", "11"]
    assert re.findall(r"run-(\d+)", printed(capsys, "ls", *folders, "--sort", "age")) == ["11", "10", "9"]


def test_ls_says_what_there_is_instead(sweep, capsys, caplog):
    assert printed(capsys, "ls", sweep, "--status", "killed") == ""
    assert "No run has the status killed. There are: 7 finished, 1 failed, 1 pruned." in caplog.text
    assert json.loads(printed(capsys, "ls", sweep, "--status", "killed", "--json")) == []
    assert "metrics-val/accuracy" in refused(capsys, "ls", sweep, "--sort", "typo")
    with pytest.raises(SystemExit):
        main(["ls", str(sweep), "--status", "failed,done"])
    assert "'done' is no status. Choose among running, failed" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["", "trial-*"])
def test_watch_of_a_sweep_goes_on_between_trials(tmp_path, capsys, monkeypatch, pattern):
    store(tmp_path / "trial-0", {"loss": 1})
    later = ["trial-2", "trial-1"]

    def next_trial(seconds):
        if not later:
            raise KeyboardInterrupt
        store(tmp_path / later.pop(), {"loss": 1})

    monkeypatch.setattr(listing, "time", SimpleNamespace(sleep=next_trial, time=time.time))
    text = printed(capsys, "watch", tmp_path / pattern)
    assert trials(text) == [0, 0, 1, 0, 1, 2]
    assert text.count("Waiting for the next run. Ctrl-C stops watching.") == 3


def test_watch_of_runs_that_are_named_ends_with_them(sweep, capsys, monkeypatch):
    monkeypatch.setattr(listing, "time", SimpleNamespace(sleep=pytest.fail, time=time.time))
    monkeypatch.chdir(sweep / "trial-0")
    for named in ([], [f"{sweep}/trial-3/"], ["../trial-1", "../trial-2"]):
        assert "Ctrl-C" not in printed(capsys, "watch", *named)


def test_an_error_that_ignite_logs_gets_a_line_of_its_own(folder, monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    trainer = echo()
    trainer.logger = logging.Logger("without handlers, as in a script that sets up no logging")

    @trainer.on(Events.ITERATION_STARTED(once=3))
    def fail():
        logger.flush()
        assert "epoch" in screen(terminal.getvalue())[-1]
        raise OSError("no data")

    with (
        pytest.raises(OSError, match="no data"),
        setup_tracking(folder, trainer, None, None, 1, trackers=[ConsoleTracker(bar=True)]) as logger,
    ):
        trainer.run([1] * 5)
    assert [line for line in screen(terminal.getvalue()) if "terminating" in line] == [
        "Current run is terminating due to exception: no data",
        "Engine run is terminating due to exception: no data",
    ]
    assert "write" not in vars(terminal)
