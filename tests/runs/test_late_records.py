"""Positions in a file need not rise. A resume hides by position all the same, in both kinds of file."""

import time

import pytest

from ignite_trackers import JsonlTracker, Record, RunInfo, TensorboardTracker, read_run
from ignite_trackers.storage.replacing import hidden_records
from tests.support.stored import curve, undo
from tests.support.tensorboard_server import dashboard
from tests.support.waiting import eventually

LATE = "a4 a9 a10 B8 a12"


def launch(folder, records, resume_after=None, step_of=lambda position: position):
    """Each record is its curve's letter and its position. A capital stands for one that is late."""
    run = RunInfo(folder, folder, "run", resume_after=resume_after, time=int(time.time() * 1e6) / 1e6)
    for tracker in (JsonlTracker(), TensorboardTracker()):
        tracker.open_run(run)
        for record in records.split():
            position = int(record[1:])
            tracker.write(
                Record(step_of(position), {record[0].lower(): position}, position=position, late=record[0].isupper())
            )
        tracker.close()


def stored(folder):
    """Curve by curve, in the same notation."""
    return " ".join(f"{key}{value:.0f}" for key in read_run(folder).keys() for _, value in curve(folder, key))  # noqa: SIM118


@pytest.mark.parametrize("step_of", [lambda position: position, lambda position: 32 * position])
@pytest.mark.parametrize(
    ("records", "kept"),
    [
        (LATE, "a4 b8"),
        ("b4 a9 a10 B8", "b4 b8"),
        ("b2 a3 a9 B4 a10 B6 B8 a11 B10", "a3 b2 b4 b6 b8"),
        ("b2 a5 a6 B4 a7", "a5 a6 a7 b2 b4"),
        ("a4 a9 a10 B8", "a4 b8"),
    ],
)
def test_a_resume_hides_what_was_written_ahead_of_a_late_window(folder, caplog, records, kept, step_of):
    launch(folder, records, step_of=step_of)
    before = stored(folder)
    launch(folder, "", 8.5)
    assert stored(folder) == kept
    assert caplog.text.count("ignite-trackers restore") == (kept != before)


@pytest.mark.parametrize("fast", [True, False])
def test_the_server_shows_the_same(folder, fast):
    launch(folder, LATE)
    launch(folder, "a9", 8.5)
    with dashboard(folder, fast) as server:
        eventually(lambda: server.scalars("a") == [(4, 4), (9, 9)])
        assert server.scalars("b") == [(8, 8)]


def test_restore_brings_them_back(folder, caplog):
    launch(folder, LATE)
    before = {path: path.read_bytes() for path in (*folder.glob("*tfevents*"), folder / "metrics.jsonl")}
    launch(folder, "a9", 8.5)
    undo(caplog.text)
    assert {path: path.read_bytes() for path in before} == before
    assert stored(folder) == "a4 a9 a10 a12 b8"


@pytest.mark.parametrize(
    ("records", "kept"),
    [
        ("a4 a12 v12 a4 a8 a12 v12", "a4 a12 a4 a8 v12"),
        ("a4 a12 v12 a4 a8 a12", "a4 a12 a4 a8 v12"),
        ("a4 a12 b4 b8 b12", "a4 a12 b4 b8"),
        ("a4 a12 a4 c9 A8", "a4 a12 a4 a8"),
    ],
    ids=["both validated", "first validated", "under another name", "with a late window"],
)
def test_the_first_run_of_a_trainer_that_ran_twice_stays(folder, records, kept):
    launch(folder, records)
    launch(folder, "", 8.5)
    assert stored(folder) == kept


def test_the_rule_looks_back_no_further_in_a_long_run():
    last_first = ((step, False, step) for step in range(10**9, 0, -1))
    assert len(hidden_records(last_first, 10**9 - 3)) == 3
    assert next(last_first)[0] == 10**9 - 4
