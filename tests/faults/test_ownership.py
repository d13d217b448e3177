"""Only files that are provably a run's are moved or written to."""

import os
from pathlib import Path

import pytest
import torch

from ignite_trackers import Image, TensorboardTracker, TrackerLogger, read_run
from ignite_trackers.storage.manifest import read_manifest
from ignite_trackers.storage.moves import move_run
from tests.support.events import EventFiles
from tests.support.stored import contents, curve, flat, loop, undo

USERS_FILES = [
    "attached/contract.pdf",
    "attached/best.pt",
    "media/IMG_202401011230.jpg",
    "media/IMG_1_202401011230.jpg",
    "replaced/parts.csv",
    "metrics.jsonl",
    "events.out.tfevents.1700000000.host.1.0",
]


def launch(folder, value, first, last, trackers=("tensorboard", "jsonl")):
    with TrackerLogger(folder, trackers, config={"value": value}) as logger:
        loop(logger, value, first, last)
        logger.log({"picture": Image(torch.ones(2, 2))}, last)
        logger.log_file(__file__, "best.pt")


def test_the_users_files_are_never_moved_or_written_to(tmp_path, folder, caplog):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"step": 1, "loss": 2}' * ("tfevents" not in name))
    own = contents(folder)
    for value, first in [(1, 1), (2, 3), (3, 1)]:
        launch(folder, value, first, 4)
    assert read_run(tmp_path / "run.earlier-1").scalars("a") == flat(1, 1, 2) + flat(2, 3, 4)
    undo(caplog.text)
    assert {name: data for name, data in contents(folder).items() if name in own} == own
    for path, expected in [(folder, flat(1, 1, 2) + flat(2, 3, 4)), (tmp_path / "run.earlier-2", flat(3, 1, 4))]:
        run = read_run(path)
        assert curve(path, "a") == expected
        assert run.file(run.media["picture"][-1][1]["path"])
        assert run.file(run.media["best.pt"][-1][1]["path"]).read_bytes() == Path(__file__).read_bytes()


def test_an_earlier_run_stays_inside_the_project(tmp_path, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    for value in (1, 2):
        launch(".", value, 1, 3)
    assert (curve(folder / "earlier-1", "a"), curve(folder, "a")) == (flat(1, 1, 3), flat(2, 1, 3))
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("place", ["board", "one", "one/inner"])
def test_a_resume_cuts_only_its_own_event_files(tmp_path, place):
    def trackers(run):
        return [TensorboardTracker(tmp_path / ("one" if run == "one" and place != "board" else place))]

    states = {}
    for run in ("one", "two"):
        with TrackerLogger(tmp_path / run, trackers(run)) as logger:
            for step in range(1, 6):
                logger.log({run: 1, "shared": 1}, step)
                states[run, step] = logger.state_dict()
    with TrackerLogger(tmp_path / "one", trackers("one")) as logger:
        logger.load_state_dict(states["one", 2])
        logger.log({"one": 2, "shared": 2}, 3)
    assert EventFiles(trackers("one")[0].log_dir).scalars("one") == flat(1, 1, 2) + flat(2, 3, 3)
    assert EventFiles(tmp_path / place).scalars("two") == flat(1, 1, 5)
    assert set(EventFiles(tmp_path / place).scalars("shared")) >= set(flat(1, 1, 5))


def test_the_name_of_an_attached_file_holds_the_newest(tmp_path, folder):
    for versions in (["poor", "fair", "good"], ["fair"]):
        with TrackerLogger(folder) as logger:
            for version in versions:
                (tmp_path / "best.pt").write_text(version)
                logger.log_file(tmp_path / "best.pt")
        assert (folder / "attached" / "best.pt").read_text() == versions[-1]
    run = read_run(folder)
    assert [run.file(entry["path"]).read_text() for _, entry in run.media["best.pt"]] == [
        "poor",
        "fair",
        "good",
        "fair",
    ]


@pytest.mark.parametrize("renames", [0, 1, 3])
def test_a_move_that_was_cut_short_is_finished(tmp_path, folder, monkeypatch, renames):

    launch(folder, 1, 1, 3)
    left = iter(range(renames))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda path, target: (next(left), os.rename(path, target)))
        with pytest.raises(StopIteration):
            move_run(read_manifest(folder), folder, tmp_path / "run.earlier-1")
    launch(folder, 2, 1, 2)
    assert (curve(tmp_path / "run.earlier-1", "a"), curve(folder, "a")) == (flat(1, 1, 3), flat(2, 1, 2))


def test_a_run_that_lost_its_manifest_keeps_its_id(folder):
    launch(folder, 1, 1, 4)
    (folder / ".ignite_trackers.json").unlink()
    launch(folder, 2, 3, 4)
    assert curve(folder, "a") == flat(1, 1, 2) + flat(2, 3, 4)
