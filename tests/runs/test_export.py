"""What is exported is what was logged, cell by cell."""

import csv
import io

import pyarrow.parquet
import pytest

from ignite_trackers import JsonlTracker, Record, TrackerLogger, read_run, read_runs
from ignite_trackers.cli import main
from tests.support.events import EventFiles
from tests.support.wandb_runs import offline_runs

SEED = 2**63 + 1


def store(root, values):
    for number, value in enumerate(values):
        with TrackerLogger(root / str(number), ["jsonl"], config={} if value is None else {"x": value}) as logger:
            logger.log({"loss": 1}, 1)


@pytest.mark.parametrize(
    ("values", "as_text"),
    [
        ([SEED, 1], False),
        ([SEED, None], False),
        ([2**60 + 1, -1, None], False),
        ([1, 0.5], False),
        ([True, None], False),
        ([SEED, -1], True),
        ([2**127 + 1, 1], True),
        ([10**400, 0.5], True),
        ([2**53 + 1, 0.5], True),
        ([SEED, "random", True, [SEED]], True),
    ],
    ids=range(10),
)
def test_a_setting_stays_whole(tmp_path, capsys, values, as_text):
    store(tmp_path, values)
    assert main(["export", str(tmp_path), "--summary", "-o", str(tmp_path / "x.parquet")]) == 0
    column = pyarrow.parquet.read_table(tmp_path / "x.parquet").to_pydict()["x"]
    assert column == (list(map(str, values)) if as_text else values)
    assert main(["export", str(tmp_path), "--summary"]) == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["x"] == str(values[0])
    runs = read_runs(tmp_path)
    assert runs.table()["x"].tolist()[0] == runs.summary("loss")["x"].tolist()[0] == values[0]


def test_a_large_seed_in_the_destinations(tmp_path):
    config = {"seed": SEED, "entropy": 2**127 + 1, "other": 2**63 - 1}
    with TrackerLogger(tmp_path, ["tensorboard", "jsonl", "wandb"], config=config) as logger:
        logger.log({"loss": 1}, 1)
    assert read_run(tmp_path).config == config
    assert {key: int(value) for key, value in offline_runs(tmp_path)[0].config.items()} == config
    assert str(SEED) in EventFiles(tmp_path).text("config")


@pytest.mark.parametrize(
    ("text", "cell"), [("\r=3+3", "'\r=3+3"), ("a\r=3+3",) * 2, ("a\n=3+3\r\n",) * 2, ('a",=3+3',) * 2, (" @a", "' @a")]
)
def test_a_text_is_one_cell(tmp_path, text, cell):
    with TrackerLogger(tmp_path / "run", ["jsonl"], name=text) as logger:
        logger.log({text: 1}, 1)
    store(tmp_path, [text, "b"])
    assert main(["export", str(tmp_path), "--summary", "-o", str(tmp_path / "x.csv")]) == 0
    with (tmp_path / "x.csv").open(encoding="utf-8-sig", newline="") as file:
        first, _, named = csv.DictReader(file)
    assert (first["x"], named["name"], named[cell]) == (cell, cell, "1.0")


def test_many_points_at_one_step(tmp_path, capsys):
    tracker = JsonlTracker(tmp_path / "run")
    for number in range(20_000):
        tracker.write(Record(7, {"a": number, **({"b": -number} if number > 19_997 else {})}))
    tracker.close()
    assert main(["export", str(tmp_path)]) == 0
    rows = [row[2:] for row in csv.reader(io.StringIO(capsys.readouterr().out))][1:]
    assert rows[:3] == [["7", "0.0", "-19998.0"], ["7", "1.0", "-19999.0"], ["7", "2.0", ""]]
    assert [float(row[1]) for row in rows] == list(range(20_000))


def test_a_folder_whose_name_is_not_utf_8(tmp_path):
    store(tmp_path, [1])
    (tmp_path / "0").rename(tmp_path / "caf\udce9")
    assert read_runs(tmp_path).table()["name"].tolist() == ["caf\\udce9"]
