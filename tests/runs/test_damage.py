"""One damaged run is flagged with its cause, and costs the others nothing."""

import json
import shutil
from pathlib import Path

import pytest

from ignite_trackers import TrackerLogger, TrackerWarning, read_run, read_runs
from ignite_trackers.cli import main
from ignite_trackers.runs import reader
from ignite_trackers.runs.data import RunData
from ignite_trackers.trackers.tensorboard.event_file import framed, frames
from tests.runs.damage import STORED, try_seed
from tests.support.stored import flat, loop

COMMANDS = ["ls", "ls --json", "watch --once", "report", "report --json", "compare --by a", "export"]


@pytest.mark.parametrize("seed", range(30))
def test_random_damage(tmp_path, seed):
    try_seed(STORED, tmp_path, seed, with_page=seed % 5 == 0)


@pytest.fixture
def bad(tmp_path):
    for name in ("bad", "good"):
        with TrackerLogger(tmp_path / name) as logger:
            loop(logger, 1, 1, 3)
    return tmp_path / "bad"


def assert_flagged(bad, capsys, cause):
    for command in COMMANDS:
        assert main([*command.split(), str(bad.parent)]) == 0
        out, err = capsys.readouterr()
        assert "good" in out
        assert cause in " ".join((out + err).split()), command
    assert main(["report", str(bad.parent), "--html", str(page := bad.parent / "page.html")]) == 0
    assert cause in page.read_text()
    with pytest.warns(TrackerWarning, match=cause):
        assert read_runs(bad.parent)[-1].scalars("a") == flat(1, 1, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.replace(b"}\n", b"\n"), "it is no JSON object"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "the format is 2"),
        (lambda data: data.replace(b"}\n", b"\n", 1), "is left out, since its first line"),
    ],
    ids=["no sound line", "newer format", "no start"],
)
def test_an_unusable_part_costs_only_itself(bad, capsys, change, cause):
    with TrackerLogger(bad, "jsonl"), TrackerLogger(bad, "jsonl", on_existing="append") as scorer:
        scorer.log({"fid": 7}, 2)
    (part,) = bad.glob("metrics.added-*.jsonl")
    part.write_bytes(change(part.read_bytes()))
    assert main(["ls", str(bad)]) == 0
    assert cause in " ".join(capsys.readouterr().out.split())
    run = RunData(reader.RunReader(bad).read())
    assert cause in run.damage[-1]
    assert (run.keys(), run.scalars("a")) == (["a"], flat(1, 1, 3))


@pytest.mark.parametrize(
    ("field", "value"), [("seen", None), ("seen", 10**400), ("step", "3"), ("error", []), ("status", "x")], ids=range(5)
)
def test_a_wrong_field_of_the_status(bad, capsys, field, value):
    stored = json.loads((path := bad / ".ignite_trackers.status").read_text())
    stored["launches"][0][field] = value
    path.write_text(json.dumps(stored))
    assert_flagged(bad, capsys, f"damaged: {field} is ")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (".ignite_trackers.status", lambda data: data[:20], "it is no JSON object"),
        (".ignite_trackers.json", lambda data: b"[" * 100_000, "it is no JSON object"),
        (".ignite_trackers.json", lambda data: b'{"run_id": [1]}', "run_id is not text"),
        ("metrics.jsonl", lambda data: data.replace(b'"step":2', b'"step":null'), "step is not a whole number"),
        ("metrics.jsonl", lambda data: data.replace(b'"format":1', b'"format":2'), "is in format 2"),
    ],
)
def test_a_damaged_file(bad, capsys, name, change, cause):
    (bad / name).write_bytes(change((bad / name).read_bytes()))
    assert_flagged(bad, capsys, cause)


def test_an_error_that_no_check_foresaw(bad, capsys, monkeypatch):
    source_for = reader._source_for
    monkeypatch.setattr(reader, "_source_for", lambda path, tail: 1 / 0 if path == bad else source_for(path, tail))
    assert_flagged(bad, capsys, "ZeroDivisionError")


def test_a_folder_that_may_not_be_entered(bad, capsys, monkeypatch):
    exists = Path.exists

    def refuse(path, **options):  # Taking the rights away wouldn't stop root.
        if path.parent == bad:
            raise PermissionError(13, "Permission denied", str(path))
        return exists(path, **options)

    monkeypatch.setattr(Path, "exists", refuse)
    assert_flagged(bad, capsys, "Permission denied")


def test_any_changed_byte_of_an_event_costs_only_that_event(bad, tmp_path):
    (source,) = bad.glob("*tfevents*")
    (tmp_path / "events").mkdir()
    path = Path(shutil.copy(source, tmp_path / "events"))
    data = path.read_bytes()
    start, end, _ = list(frames(data))[-2]
    changed = [data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :] for at in range(start, end)]
    del changed[8:12]  # The length's own checksum isn't needed while the event's is right.
    for content in [*changed, data[:start] + framed(b"\xff") + data[end:]]:
        path.write_bytes(content)
        with pytest.warns(TrackerWarning, match=f"damaged or cut off at byte {start}"):
            assert read_run(path.parent).scalars("a") == [(1, 1), (3, 1)]
