"""What makes reading quick changes no result: each shortcut is compared with the plain way."""

import json
import math
import os
import random
import struct
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from ignite_trackers import TrackerLogger
from ignite_trackers.diagnosis.curves import LossCurve
from ignite_trackers.diagnosis.rates import RateLog
from ignite_trackers.runs import event_folders
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.loss_shapes import StoredRates
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.storage import fields
from ignite_trackers.storage.history import History
from ignite_trackers.storage.series import Series
from ignite_trackers.trackers.tensorboard.event_file import frame, framed, frames
from ignite_trackers.trackers.tensorboard.scalar_layouts import ScalarLayouts
from tests.runs.test_reader import shown
from tests.runs.test_slices import event
from tests.support.stored import flat, loop

KEY_SETS = [("a",), ("b",), ("ab",), ("a", "b"), ("b", "a"), ("c", "é" * 70), tuple(f"k{n}" for n in range(30))]
ODD_VALUES = [
    *("1", "-0", "-0.0", "1.0", "0.1", "1e400", "5e-324", "1e-400", "NaN", "-Infinity", "true", "null", "[1]", "{}"),
    *('"NaN"', '"a"', '"\\ud800"', '"\udcff"', "0.1234567890123456789012345", '{"a":1,"a":2}', "01", "1."),
    *(str(sign * number) for sign in (1, -1) for number in (2**53 + 1, 2**63, 2**63 + 1, 2**64 + 2049, 10**400)),
]


def outcome(text):
    try:
        return repr(fields.parse(text))
    except ValueError as error:
        return repr(error)


@pytest.mark.parametrize("field", [*sorted(fields._PLAIN_FIELDS), "config", "notes"])
def test_both_json_parsers_give_the_same_line(monkeypatch, field):
    values = [form % value for value in ODD_VALUES for form in ("%s", '{"a":%s}')]
    texts = [f'{{"format":1,"step":1,"{field}":{value}}}\n'.encode(errors="surrogateescape") for value in values]
    quick = list(map(outcome, texts))
    monkeypatch.setattr(fields, "orjson", SimpleNamespace(loads=lambda _: json.loads("")))
    assert quick == list(map(outcome, texts))


@pytest.mark.parametrize("seed", range(5))
def test_blocks_keep_each_keys_points_in_order(seed):
    chance = random.Random(seed)
    history = History(Path())
    logged = {}
    for _ in range(30):
        key_sets = chance.sample(KEY_SETS, 2)
        for _ in range(chance.choice([1, 2, 600])):
            line = len(history.lines)
            scalars = {key: chance.random() for key in chance.choices(key_sets, [20, 1])[0]}
            history.add({"step": 2 * line, "scalars": scalars})
            for key, value in scalars.items():
                logged.setdefault(key, []).append((line, 2 * line, value))
        history = chance.choice([history, history.copy()])
    points = [(key, list(zip(s.lines, s.steps, s.values, strict=True))) for key, s in history.scalars().items()]
    assert points == list(logged.items())


@pytest.mark.parametrize("seed", range(5))
def test_a_known_layout_gives_what_protobuf_gives(seed):
    """Also for bytes that were changed before they got their checksum."""
    chance = random.Random(seed)
    layouts = ScalarLayouts()
    known = 0
    for _ in range(3000):
        tags = chance.choice(KEY_SETS)
        values = [{"tag": tag, "simple_value": chance.choice([0, -1, 0.1, math.nan, math.inf])} for tag in tags]
        step = chance.choice([0, 1, 127, 128, 2**14, 2**40, -1])
        data = bytearray(Event(wall_time=chance.random(), step=step, summary={"value": values}).SerializeToString())
        layouts.learn(len(data), tags, tags)
        if chance.random() < 0.5:
            data[chance.randrange(min(len(data), 40))] = chance.randrange(256)
        if record := layouts.read(bytes(data)):
            known += 1
            parsed = Event.FromString(bytes(data))
            parsed_tags, numbers = zip(*((each.tag, each.simple_value) for each in parsed.summary.value), strict=True)
            assert repr(record) == repr((parsed_tags, numbers, parsed.step, parsed.wall_time))
    assert known > 1000


def test_frames_are_found_across_chunks_and_after_a_damaged_length():
    contents = [b"\x09" + bytes([size % 200 + 20]) * size for size in (10, 40_000, 5, 32_700, 100_000, 7)]
    stored = list(map(framed, contents))
    assert [data for _, _, data in frames(b"".join(stored))] == contents
    stored[1] = struct.pack("<Q", 90_000) + stored[1][8:]
    assert [data for _, _, data in frames(b"".join(stored)[:-1])] == [contents[0], None, *contents[2:-1]]


def test_two_writers_of_different_keys_in_one_folder_are_read_on(folder):
    folder.mkdir()
    reader = RunReader(folder)
    histories = []
    for step in range(1, 6):
        for key in "ab":
            with (folder / f"events.out.tfevents.{key}").open("ab") as file:
                file.write(event(step, {key: step}))
        histories.append(reader.read())
        assert shown(histories[-1]) == shown(RunReader(folder).read())
    assert histories[0] is histories[-1]


def test_a_settled_folder_is_searched_again_only_after_a_change(folder, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(event_folders, "time", clock)
    searches = []
    contents = event_folders._contents
    monkeypatch.setattr(event_folders, "_contents", lambda path: searches.append(path) or contents(path))
    (folder / "val").mkdir(parents=True)
    os.utime(folder / "val", (0, 0))  # So that the change shows, however coarse the file system's clock is.
    files = event_folders.EventFiles(folder)
    for clock.now in range(0, 100, 10):
        assert files.now() == []
    assert len(searches) == 3
    path = folder / "val" / "events.out.tfevents.1"
    path.write_bytes(frame(Event(wall_time=1)))
    assert files.now() == [path]


def test_the_media_of_a_run_are_not_searched_for_event_files(folder):
    with TrackerLogger(folder, "tensorboard") as logger:
        loop(logger, 1, 1, 3)
    (folder / "media").mkdir(exist_ok=True)
    (folder / "media" / "events.out.tfevents.1").write_bytes(event(1, {"b": 1}))
    assert RunData(RunReader(folder).read()).keys() == ["a"]


def test_a_run_with_a_part_is_copied_only_when_it_has_changed(folder):
    reader = RunReader(folder)
    with TrackerLogger(folder, "jsonl") as trainer:
        loop(trainer, 1, 1, 3)
        trainer.flush()
        with TrackerLogger(folder, "jsonl", on_existing="append") as scorer:
            scorer.log({"fid": 7}, 2)
        assert reader.read() is reader.read()
        loop(trainer, 1, 4, 5)
    assert RunData(reader.read()).scalars("a") == flat(1, 1, 5)


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_stored_rates_are_those_of_a_rate_log(count):
    chance = random.Random(count)
    steps = array("q", chance.choices(range(5, 40), k=count))
    rates = array("d", [chance.random() for _ in steps])
    stored = StoredRates(Series(rates, steps=steps) if count else None)
    noted = RateLog()
    for step, rate in sorted(zip(steps, rates, strict=True), key=lambda point: point[0]):
        noted.note(step, rate)
    assert stored.at(range(50)) == noted.at(range(50))


@pytest.mark.parametrize("seed", range(8))
def test_the_findings_of_a_growing_run_are_those_of_a_first_look(seed):
    chance = random.Random(seed)
    lines = [{"start": {"run_id": "x"}}]
    growing = History(Path())
    step = 0
    kinds = set()
    for level in [1, 1, 9, *chance.choices([1, 1, 1, 9, 0], k=12)]:
        if chance.random() < 0.2:
            step = chance.randint(0, step)
            lines.append({"start": {"run_id": "x", "resume_after": step}})
        lines.append({"step": max(step - 30, 0), "scalars": {"lr": chance.choice([0.1, 0.01])}})
        for _ in range(chance.choice([1, 150, 150])):
            step += 1
            lines.append({"step": step, "scalars": {"loss": level * (1 + chance.random() / 10)}})
        fresh = History(Path())
        for history in (fresh, growing):
            for line in lines[len(history.times) :]:
                history.add(line)
        findings = RunData(fresh).findings
        assert RunData(growing).findings == findings
        kinds.update(finding["kind"] for finding in findings)
    assert kinds


def test_findings_look_only_at_new_points(monkeypatch):
    counts = []
    see = LossCurve.see
    monkeypatch.setattr(
        LossCurve, "see", lambda self, steps, *rest: counts.append(len(steps)) or see(self, steps, *rest)
    )
    history = History(Path())
    for steps in (range(100), range(100, 103)):
        for step in steps:
            history.add({"step": step, "scalars": {"loss": 1.0, "lr": 1 / (1 + step)}})
        assert RunData(history).findings == []
    assert counts == [100, 3]
