import codecs
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from ignite.engine import Engine

from ignite_trackers import TrackerLogger, TrackerWarning, __version__, read_run, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.report.plots import thin
from tests.support.events import EventFiles
from tests.support.values import PIXELS

# Stored by the first release. Never change it: every later release has to open it.
FORMAT_1 = Path(__file__).parent / "format_1"
LOSS = [(2, 1.5), (4, 3.5), (6, 55.0)]


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "run"))


def edit(folder, change):
    path = folder / "metrics.jsonl"
    path.write_bytes(change(path.read_bytes()))


def test_a_run_of_format_1_opens_whole(folder, tmp_path):
    run = read_run(folder)
    assert run.scalars("loss-train/loss") == LOSS
    assert (run.name, run.config) == ("sample", {"lr": 0.1, "model": {"depth": 2}})
    assert run.scalars("损失") == [(2, 0.1)]
    assert math.isnan(run.scalars("nan")[0][1])
    assert main(["replay", str(folder), "--to", "tensorboard", "--out", str(tmp_path / "out")]) == 0
    events = EventFiles(tmp_path / "out")
    assert events.scalars("loss-train/loss") == LOSS
    assert np.array_equal(events.image("../image"), PIXELS)
    assert events.keys() >= {"config", "gif", "mp4", "audio", "text", "histogram", "cloud_COLOR"}


def test_a_checkpoint_of_format_1_resumes(folder):
    trainer = Engine(lambda engine, batch: 100)
    saved = torch.load(folder / "checkpoint.pt", weights_only=True)
    with setup_tracking(folder, trainer, log_every_iters=2, trackers=["tensorboard", "jsonl"]) as logger:
        trainer.load_state_dict(saved["trainer"])
        logger.load_state_dict(saved["logger"])
        trainer.run([0] * 6)
    expected = [(2, 1.5), (4, 51.5), (6, 100)]
    assert read_run(folder).scalars("loss-train/loss") == EventFiles(folder).scalars("loss-train/loss") == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
        lambda text: text.rstrip(),
    ],
)
def test_a_file_that_came_through_an_editor_reads_the_same(folder, change):
    edit(folder, change)
    assert read_run(folder).scalars("loss-train/loss") == LOSS


@pytest.mark.parametrize(
    "line",
    [
        b"{oops",
        b"\xff\x00",
        b"[1]",
        b"[" * 100_000,
        b'{"format":1}',
        b'{"format":1,"step":"x"}',
        b'{"format":1,"step":1,"scalars":{"a":null}}',
        b'{"format":1,"step":1,"media":{"a":3}}',
        b'{"format":1,"start":{"resume_after":"x"}}',
    ],
    ids=range(9),
)
def test_a_damaged_line_is_named_and_the_rest_is_read(folder, line):
    edit(folder, lambda text: text.replace(b"\n", b"\n" + line + b"\n", 1))
    with pytest.warns(TrackerWarning, match="damaged at line 2[.]"):
        assert read_run(folder).scalars("loss-train/loss") == LOSS


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        (b'"height":6', b'"height":"six"', "media/../image/height"),
        (b'"caption":"a <caption>"', b'"caption":3', "media/../image/caption"),
        (b'"markdown":false', b'"markdown":[]', "media/text/markdown"),
        (b'"counts":[25,', b'"counts":[null,', "media/histogram/counts"),
        (b'"nan":"NaN"', b'"nan":{}', "scalars/nan"),
        (b'"phase":"train"', b'"phase":1', "phase"),
    ],
)
def test_a_wrong_field_is_named_and_costs_nothing_else(folder, tmp_path, capsys, right, wrong, field):
    edit(folder, lambda text: text.replace(right, wrong, 1))
    number = next(n for n, line in enumerate((folder / "metrics.jsonl").read_bytes().splitlines(), 1) if wrong in line)
    assert main(["replay", str(folder), "--to", "tensorboard", "--out", str(tmp_path / "out")]) == 0
    assert f"In line {number}, {field} is not " in capsys.readouterr().err
    assert EventFiles(tmp_path / "out").scalars("loss-train/loss") == LOSS
    assert EventFiles(tmp_path / "out").keys() >= {"损失", "gif"}


def test_whole_numbers_that_were_saved_as_floats_read_the_same(folder, tmp_path):
    before = read_run(folder)
    edit(folder, lambda text: "\n".join(json.dumps(json.loads(n, parse_int=float)) for n in text.splitlines()).encode())
    run = read_run(folder)
    assert (run.scalars("loss-train/loss"), run.media) == (LOSS, before.media)
    assert main(["replay", str(folder), "--to", "tensorboard", "--out", str(tmp_path / "out")]) == 0
    assert np.array_equal(EventFiles(tmp_path / "out").image("../image"), PIXELS)


def test_a_torn_last_line_is_skipped_with_a_notice(folder):
    edit(folder, lambda text: text + b'{"format":1,"step":8,"scalars":{"loss-train/loss":1')
    with pytest.warns(TrackerWarning, match="incomplete"):
        assert read_run(folder).scalars("loss-train/loss") == LOSS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b'"format":1', b'"format":2'), "is in format 2"),
        (lambda text: text.decode().encode("utf-16"), "UTF-8"),
        (lambda text: b'{"step": 1, "loss": 2}\n', "In line 1, format is not a whole number"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(folder, change, message):
    edit(folder, change)
    if "format 2" not in message:
        with pytest.warns(TrackerWarning, match=f"Only the event files are read.*{message}"):
            assert read_run(folder).has("loss-train/loss")
        for path in folder.glob("*tfevents*"):
            path.unlink()
    with pytest.raises(ValueError, match=message):
        read_run(folder)


def test_a_mistyped_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*typo"):
        read_run(tmp_path / "typo")


def test_data_frames_and_plots(tmp_path):
    with TrackerLogger(tmp_path) as logger:
        for step, values in [(2, {"$a$_": 1}), (1, {"b": 2}), (2, {"$a$_": 3, "b": math.nan})]:
            logger.log(values, step)
    run = read_run(tmp_path)
    expected = pandas.DataFrame({"$a$_": [math.nan, 3], "b": [2, math.nan]}, pandas.Index([1, 2], name="step"))
    pandas.testing.assert_frame_equal(run.to_pandas(), expected)
    assert len(pandas.read_json(tmp_path / "metrics.jsonl", lines=True)) == 4
    figure = run.plot()
    assert [axes.get_title("left") for axes in figure.axes] == ["$a$_", "b"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(KeyError, match="not a scalar of this run"):
        run.scalars("c")


def test_thinning_keeps_spikes_and_nan():
    values = np.ones(1_000_003)
    values[[17, 500_001, 999_999]] = 50, math.nan, -3
    steps = thin(values)
    assert len(steps) < 1100
    assert {0, 17, 500_001, 999_999, 1_000_002} <= set(steps)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_replay_reads_no_file_outside_the_folder(folder, tmp_path, capsys, how):
    (outside := tmp_path / "outside.txt").write_text("not the run's")
    (folder / "link").symlink_to(outside)
    path = {"relative": "../outside.txt", "absolute": str(outside), "link": "link"}[how]
    line = {"format": 1, "step": 9, "media": {"taken": {"kind": "file", "path": path}}}
    edit(folder, lambda text: text + json.dumps(line).encode())
    assert main(["replay", str(folder), "--to", "tensorboard"]) == 0
    assert "outside the run's folder" in capsys.readouterr().err
    assert EventFiles(folder / "replay-1").scalars("loss-train/loss") == LOSS
    assert not list(folder.rglob("taken"))


def test_the_command_and_the_metadata_have_the_packages_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ignite-trackers {__version__}\n"
    assert "\nversion = attr: ignite_trackers.__version__\n" in (Path(__file__).parents[2] / "setup.cfg").read_text()


def test_listing_imports_no_numpy(folder):
    code = "import sys; from ignite_trackers.cli import main; assert main() == 0; assert 'numpy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code, "ls", folder]).returncode == 0


def test_the_command_says_what_is_wrong(tmp_path):
    command = [sys.executable, "-m", "ignite_trackers", "replay", tmp_path, "--to", "wandb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "ignite-trackers: error: There is no" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["report {run} --html {out}", "replay {run} --to tensorboard --out {out}"])
def test_reading_imports_neither_torch_nor_ignite(folder, tmp_path, command):
    code = (
        "import sys; from ignite_trackers import read_run; from ignite_trackers.cli import main; "
        "assert main(sys.argv[1:]) == 0; assert not {'torch', 'ignite'} & set(sys.modules)"
    )
    arguments = [word.format(run=folder, out=tmp_path / "out") for word in command.split()]
    assert subprocess.run([sys.executable, "-c", code, *arguments]).returncode == 0
