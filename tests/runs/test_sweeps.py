import contextlib
import csv
import json
import math
import re

import pyarrow.parquet
import pytest
from ignite.engine import Events

from ignite_trackers import JsonlTracker, Record, TrackerLogger, TrackerWarning, read_runs, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.core.directions import Directions
from ignite_trackers.report.listing import read_end
from tests.support.engines import echo, our_warnings
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two rates and three seeds. The last run fails early, with the lowest loss of all."""
    root = tmp_path_factory.mktemp("sweep")
    for rate in (1, 2):
        for seed in range(3):
            fails = (rate, seed) == (2, 2)
            config = {"lr": rate, "seed": seed, "depth": 4, "note": f"=1+{rate}"}
            with (
                our_warnings(),
                contextlib.suppress(RuntimeError),
                TrackerLogger(root / f"lr{rate}" / f"seed{seed}", "jsonl", config=config) as logger,
            ):
                for step in range(1, 5):
                    logger.log({"val/loss": -9 if fails else 4 / step + 10 * rate + seed, "tokens": 100 * step}, step)
                    if fails and step == 2:
                        raise RuntimeError("out of memory")
    return root


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_the_table_has_the_settings_that_differ(sweep):
    table = read_runs(sweep).table()
    assert table["status"].tolist() == ["finished"] * 5 + ["failed"]
    assert table["lr"].tolist() == [1, 1, 1, 2, 2, 2]
    assert table["val/loss"].tolist() == [11, 12, 13, 21, 22, -9]
    assert "depth" not in table
    assert len(read_runs(f"{sweep}/*/seed0")) == 2


def test_a_failed_run_is_in_no_mean(sweep):
    with pytest.warns(TrackerWarning, match="seed2"):
        summary = read_runs(sweep).summary("val/loss")
    assert summary["mean"].tolist() == [12, 21.5]
    assert summary["std"].tolist() == pytest.approx([1, math.sqrt(0.5)])
    assert "failed" in summary["left_out"][1]
    assert read_runs(sweep).summary("val/loss", unfinished=True)["count"].tolist() == [3, 3]


@pytest.mark.parametrize(("x", "last"), [("step", 4), ("tokens", 400)])
def test_the_figure_has_means_and_marks_the_failed_run(sweep, x, last):
    with our_warnings():
        (axes,) = read_runs(sweep).plot("val/loss", over="seed", x=x).axes
    ends = {line.get_ydata()[-1]: line for line in axes.get_lines() if len(line.get_ydata())}
    assert set(ends) == {12, 21.5, -9}
    assert ends[12].get_xdata()[-1] == last
    assert ends[-9].get_linestyle() == "--"
    assert "failed" in " ".join(text.get_text() for text in axes.get_legend().get_texts())


def test_ls(sweep, capsys, monkeypatch):
    rows = json.loads(printed(capsys, "ls", sweep, "--json"))
    assert [(row["status"], row["step"]) for row in rows] == [("finished", 4)] * 5 + [("failed", 2)]
    assert rows[0]["values"]["val/loss"] == 11
    monkeypatch.setenv("COLUMNS", "40")
    text = printed(capsys, "ls", sweep)
    assert "failed" in text
    assert max(map(len, text.splitlines())) <= 40


def test_compare(sweep, capsys):
    rows = json.loads(printed(capsys, "compare", sweep, "--by", "loss", "--over", "seed", "--json"))
    assert [(row["settings"]["lr"], row["mean"], row["count"]) for row in rows] == [(1, 12, 3), (2, 21.5, 2)]
    lines = printed(capsys, "compare", sweep, "--by", "val/loss", "--higher", "val/*").splitlines()
    assert re.match(r"1 +22 ", lines[1])
    assert re.match(r"- +-9 .* failed", lines[-1])
    assert main(["compare", str(sweep), "--by", "typo"]) == 1
    assert "typo" in capsys.readouterr().err


def test_export(sweep, capsys, tmp_path):
    printed(capsys, "export", sweep, "--summary", "-o", tmp_path / "runs.csv")
    last = list(csv.DictReader((tmp_path / "runs.csv").read_text("utf-8-sig").splitlines()))[-1]
    assert (last["note"], float(last["val/loss"]), last["status"]) == ("'=1+2", -9, "failed")
    printed(capsys, "export", sweep, "--key", "val/*", "-o", tmp_path / "curves.parquet")
    curves = pyarrow.parquet.read_table(tmp_path / "curves.parquet").to_pydict()
    assert list(curves) == ["run", "status", "step", "val/loss"]
    assert (len(curves["step"]), curves["val/loss"][:2]) == (22, [14, 12])


def test_a_key_that_fits_nothing(sweep, capsys, caplog):
    header = printed(capsys, "export", sweep, "--summary", "--key", "other").partition("\n")[0].split(",")
    assert {"name", "status", "note"} <= set(header)
    assert "val/loss" not in header
    printed(capsys, "ls", sweep, "--key", "other")
    assert "No key matches other" in caplog.text


def test_watch_ends_with_the_run_and_says_why(sweep, capsys):
    text = printed(capsys, "watch", sweep / "lr2" / "seed2")
    assert "out of memory" in text
    assert re.search(r"val/loss +-9", text)


def test_watch_sees_a_run_that_is_being_written(folder, capsys):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"loss": 0.25}, 7)
        logger.flush()
        text = printed(capsys, "watch", folder, "--once")
    assert re.search(r"running.*step 7", text)
    assert re.search(r"loss +0.25", text)


@pytest.mark.parametrize(
    ("key", "best"),
    [
        ("metrics-val/dice_loss", "lowest"),
        ("metrics-val/brier_score", "lowest"),
        ("eval/wer", "lowest"),
        ("metrics-val/mIoU", "highest"),
        ("val_accuracy", "highest"),
        ("metrics-val/temperature", None),
        ("recall/cherry", "highest"),
        ("metrics-in_dist/accuracy", "highest"),
        *((f"metrics-val/{name}", "lowest") for name in ("bce", "kl", "lpips", "bpc")),
    ],
)
def test_which_is_better(key, best):
    assert Directions().best_of(key) == best


@pytest.mark.parametrize(("at", "mean"), [("last", 5), ("min", 2), ("max", 8)])
def test_a_summary_at_each_runs_own_extreme(tmp_path, at, mean):
    for seed, values in enumerate([(1, 9, 4), (7, 3, 6)]):
        with TrackerLogger(tmp_path / str(seed), "jsonl", config={"seed": seed}) as logger:
            for step, value in enumerate(values):
                logger.log({"score": value}, step)
    summary = read_runs(tmp_path / "0", tmp_path / "1").summary("score", at=at)
    assert summary[["mean", "count"]].to_numpy().tolist() == [[mean, 2]]


def test_the_figure_by_time_has_a_line_for_each_run(tmp_path):
    for pace in (1, 3):
        tracker = JsonlTracker(tmp_path / str(pace))
        for step in range(3):
            tracker.write(Record(step, {"loss": pace + step}, time=1e9 * pace + 10 * pace * step))
        tracker.close()
    (axes,) = read_runs(tmp_path).plot("loss", x="time").axes
    lines = [line.get_xydata() for line in axes.get_lines() if len(line.get_ydata())]
    assert [(line - [line[0, 0], 0]).tolist() for line in lines] == [
        [[0, 1], [10, 2], [20, 3]],
        [[0, 3], [30, 4], [60, 5]],
    ]
    assert axes.get_xlabel() == "seconds"


@pytest.mark.parametrize("settled", [[], ["--lower", "tokens"]])
def test_compare_says_when_it_cannot_tell_which_is_better(sweep, capsys, caplog, settled):
    assert "tokens" in printed(capsys, "compare", sweep, "--by", "tokens", *settled)
    assert caplog.text.count("--lower KEY") == (0 if settled else 1)


def test_a_summary_over_another_setting_than_the_seed(tmp_path):
    for fold, seed in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        with TrackerLogger(tmp_path / f"{fold}-{seed}", "jsonl", config={"fold": fold, "seed": seed}) as logger:
            logger.log({"score": fold + 10 * seed}, 1)
    summary = read_runs(tmp_path).summary("score", over="fold")
    assert summary[["seed", "mean", "count"]].values.tolist() == [[0, 0.5, 2], [1, 10.5, 2]]


def test_a_running_trainers_step_keeps_up_with_its_records(folder, capsys):
    trainer = echo()
    with setup_tracking(folder, trainer, log_every_iters=5, trackers="jsonl") as logger:

        @trainer.on(Events.ITERATION_STARTED(once=2))
        def wait_for_a_sign_of_life():
            eventually(lambda: logger.flush() or read_end(str(folder)).last_launch.get("total"))

        @trainer.on(Events.ITERATION_STARTED(once=16))
        def look():
            logger.flush()
            main(["ls", str(folder)])

        trainer.run([1.0] * 20)
    assert re.search(r"running +15 \(75%\)", capsys.readouterr().out)


def test_ls_shows_a_value_of_a_run_that_shares_no_key_with_the_others(tmp_path, capsys):
    for name, keys in {"a": "xyz", "b": "xyz", "odd": "w"}.items():
        with TrackerLogger(tmp_path / name, "jsonl") as logger:
            logger.log(dict.fromkeys(keys, 0.125), 1)
    assert [line.count("0.125") for line in printed(capsys, "ls", tmp_path).splitlines()] == [0, 3, 3, 1]


def test_a_mistyped_key_gets_the_nearest(sweep):
    with pytest.raises(KeyError, match=r"in full: val/loss['\"]"):
        read_runs(sweep).summary("los s")


@pytest.mark.parametrize("spelling", ["a.earlier-1", "./a.earlier-1/", "~/a.earlier-1"])
def test_an_earlier_run_is_read_however_its_name_is_spelled(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with TrackerLogger("a.earlier-1", "jsonl") as logger:
        logger.log({"loss": 1}, 1)
    assert [run.last_values for run in read_runs(spelling)] == [{"loss": 1}]


def test_sorting_by_name_reads_decimals(tmp_path, capsys):
    names = ["lr0.05", "lr0.1", "lr9", "lr10"]
    for name in names:
        with TrackerLogger(tmp_path / name, "jsonl") as logger:
            logger.log({"loss": 1}, 1)
    assert main(["ls", str(tmp_path), "--sort", "name"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == names


def test_a_destination_that_refuses_a_replay_gives_a_message(sweep, capsys):
    assert main(["replay", str(sweep / "lr2" / "seed2"), "--to", "mlflow", "--uri", "unheard-of://store"]) == 1
    assert "couldn't be sent to mlflow" in capsys.readouterr().err
