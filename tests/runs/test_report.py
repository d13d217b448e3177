import json
import math
import re

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import Image, TrackerLogger, setup_tracking
from ignite_trackers.cli import main
from tests.support.engines import our_warnings
from tests.support.values import HOSTILE


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, rate in (("first", 0.1), (HOSTILE, 0.2)):
        trainer = Engine(lambda engine, n, rate=rate: {"ce": 500 if (n, rate) == (73, 0.1) else 1 + 1 / n, HOSTILE: 1})
        evaluator = Engine(lambda engine, n: {"metrics_dict": {"accuracy": n, "mse": n}})
        scores = iter([0.5, 0.9, math.nan if rate == 0.2 else 0.7])
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(every=30), lambda _, e=evaluator, s=scores: e.run([next(s)])
        )
        options = {
            "name": name,
            "config": {"lr": rate, "seed": 0, HOSTILE: name},
            "visualizers": {
                "val": lambda *_: {HOSTILE: Image(torch.rand(20, 20), HOSTILE), "sample": f"once {HOSTILE}"}
            },
        }
        with (
            our_warnings(),
            setup_tracking(root / str(rate), trainer, None, evaluator, 10, trackers=["jsonl"], **options),
        ):
            trainer.run(range(1, 91))
    return [str(root / "0.1"), str(root / "0.2")]


def test_text(runs, capsys):
    assert main(["report", *runs, "--each"]) == 0
    text = capsys.readouterr().out
    assert "spike: 'ce' jumped to 500 at iteration 73" in text
    assert re.search(r"metrics-val/accuracy +0.7 +at 90 +highest 0.9 +at 60", text)
    assert re.search(r"metrics-val/mse +nan +at 90 +lowest 0.5 +at 30", text)
    assert re.search(r"waiting for data .*%\n  the step .*%\n  evaluation .*%\n  other handlers .*%\n  logging", text)
    assert re.search(r"\nrun .* lr\b.*\n.*\nfirst .* 0.1\b.*\n.* 0.2\b", text)
    assert "seed" not in text
    assert "\x1b" not in text


def test_json(runs, capsys, tmp_path):
    assert main(["report", *runs, "--json", "--html", str(tmp_path / "new" / "page.html")]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    finding, second = report["findings"]
    assert second["kind"] == "nonfinite"
    assert finding == {"kind": "spike", "message": finding["message"], "step": 73, "key": "ce", "rank": 0}
    assert [len(run["findings"]) for run in report["runs"]] == [1, 1]


def test_a_run_with_nothing_in_it(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert "Checked: nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "extremes"),
    [
        ([], {("lowest", "1"), ("highest", "9")}),
        (["--lower", "temp*"], {("lowest", "1")}),
        (["--higher", "temp*"], {("highest", "9")}),
    ],
)
def test_a_name_that_does_not_tell_has_both_extremes_unless_the_user_says(folder, capsys, options, extremes):
    with TrackerLogger(folder, "jsonl") as logger:
        for step, value in enumerate([1, 9, 5]):
            logger.log({"metrics-val/temperature": value}, step)
    assert main(["report", str(folder), *options]) == 0
    assert set(re.findall(r"(lowest|highest) (\d)", capsys.readouterr().out)) == extremes


def test_the_columns_of_the_text_line_up_after_wide_letters(folder, capsys):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"损失": 123.5, "loss": 123.5}, 1)
    assert main(["report", str(folder)]) == 0
    starts = [line.partition("123.5")[0] for line in capsys.readouterr().out.splitlines() if "123.5" in line]
    assert sorted(start.replace("损失", "loss") for start in starts) == [starts[0].replace("损失", "loss")] * 2
