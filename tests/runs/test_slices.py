"""Reading with a limit gets further with each call, and ends where one whole read does."""

import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from ignite_trackers import TrackerLogger
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.trackers.tensorboard.event_file import frame
from tests.runs.test_reader import Launches, shown
from tests.support.stored import flat, loop


def everything(history):
    hidden = {key: (series.steps, series.values) for key, series in history.hidden.items()}
    return shown(history), history.remarks, history.unread, hidden


def assert_slices_equal_the_whole(reader, folder, chance):
    whole = RunReader(folder).read()
    damaged_files = {sentence.partition(" is damaged")[0] for sentence in whole.damage}
    while (history := reader.read(chance.choice([0, 60, 700, 5000]))).unread:
        assert {sentence.partition(" is damaged")[0] for sentence in history.damage} <= damaged_files
        RunData(history)  # Looking in between changes nothing.
    assert everything(history) == everything(whole)


def spoil(path, chance):
    content = bytearray(path.read_bytes())
    at = chance.randint(content.find(b"\n") + 1, len(content))  # A file needs one sound line.
    content[at : at + chance.choice([1, 1, 40, len(content)])] = chance.choice([b"\xff", b"\0" * 9])
    path.write_bytes(content)


def event(step, numbers):
    values = [{"tag": tag, "simple_value": number} for tag, number in numbers.items()]
    return frame(Event(wall_time=1000 + step, step=step, summary={"value": values}))


@pytest.mark.parametrize("seed", range(15))
def test_slices_of_lines_equal_the_whole(folder, seed):
    launches = Launches(folder, seed)
    reader = RunReader(folder)
    for _ in range(5):
        for _ in range(4):
            launches.act()
        assert_slices_equal_the_whole(reader, folder, launches.random)
    for path in sorted(folder.glob("metrics*.jsonl")):
        spoil(path, launches.random)
    assert_slices_equal_the_whole(RunReader(folder), folder, launches.random)


@pytest.mark.parametrize("seed", range(25))
def test_slices_of_event_files_equal_the_whole(folder, seed):
    chance = random.Random(seed)
    (folder / "val").mkdir(parents=True)
    paths = [folder / chance.choice(["", "", "val"]) / f"events.out.tfevents.{number}" for number in range(4)]
    steps = {path: chance.randint(0, 130) for path in paths}
    reader = RunReader(folder)
    for path in [*paths, *chance.choices(paths, k=3)]:
        kinds = chance.sample([["a"], ["b"], ["a", "b"], ["c", "d", "e"], ["f"]], chance.randint(1, 3))
        with path.open("ab") as file:
            for _ in range(chance.choice([1, 5, 90])):
                steps[path] += 1
                file.writelines(event(steps[path], {tag: chance.random() for tag in tags}) for tags in kinds)
        if chance.random() < 0.5:
            assert_slices_equal_the_whole(reader, folder, chance)
    for path in chance.sample(paths, 2):
        spoil(path, chance)
    assert_slices_equal_the_whole(RunReader(folder), folder, chance)


@pytest.mark.parametrize("tracker", ["jsonl", "tensorboard"])
def test_a_slice_has_its_size_and_a_torn_end_is_not_waited_for(folder, tracker):
    with TrackerLogger(folder, tracker) as logger:
        loop(logger, 1, 1, 200)
    (path,) = folder.glob("metrics.jsonl" if tracker == "jsonl" else "events*")
    with path.open("ab") as file:
        file.write(b'{"format":1,"time":')
    reader = RunReader(folder)
    history = reader.read(3000)
    assert (path.stat().st_size - history.unread, history.damage) == (pytest.approx(3000, abs=300), [])
    while history.unread:
        count = len(history.lines)
        history = reader.read(1)
        assert len(history.lines) == count + 1
        assert bool(history.damage) == (history.unread == 0)
    assert RunData(history).scalars("a") == flat(1, 1, 200)
