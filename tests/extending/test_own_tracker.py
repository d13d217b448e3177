"""A user's trackers, which import only public names."""

import contextlib
import itertools
import sys
import threading

import pytest
from ignite.engine import Engine

from ignite_trackers import BaseTracker, RunInfo, TrackerLogger, TrackerWarning, setup_tracking
from tests.support.engines import our_warnings
from tests.support.waiting import eventually


class Server(BaseTracker):
    """Its runs have ids of its own."""

    ids = itertools.count(1)

    def __init__(self):
        self.calls, self.id, self.threads = [], None, set()

    def load_state_dict(self, state):
        self.id = state["id"]

    def open_run(self, run):
        assert isinstance(run, RunInfo)
        self.id = self.id or next(self.ids)
        self.calls.append(("open", run.name, run.resume_after))

    def write(self, record):
        self.threads.add(threading.current_thread())
        self.calls.append(record.step)

    def state_dict(self):
        return {"id": self.id}

    def set_outcome(self, status, error):
        self.calls.append((status, type(error)))

    def close(self):
        self.calls.append("close")


def test_the_hooks_come_in_order_and_state_travels_in_the_checkpoint(tmp_path):
    with TrackerLogger(tmp_path, [first := Server()], name="a") as logger:
        logger.log({"x": 1}, 1)
        state = logger.state_dict()
    with TrackerLogger(tmp_path, [second := Server()], name="a") as logger:
        logger.load_state_dict(state)
        assert logger.state_dict()["trackers"] == state["trackers"] == {"Server": {"id": first.id}}
        logger.log({"x": 1}, 2)
    assert first.calls == [("open", "a", None), 1, ("finished", type(None)), "close"]
    assert (second.id, second.calls[:2]) == (first.id, [("open", "a", 1), 2])
    assert threading.current_thread() not in first.threads


@pytest.mark.parametrize("through", ["with", "finally"])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyError(), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(3), "failed"),
        (SystemExit(), "finished"),
    ],
)
def test_it_is_told_the_outcome(tmp_path, error, status, through):
    logger = TrackerLogger(tmp_path, [tracker := Server()])
    with contextlib.suppress(type(error)), logger if through == "with" else contextlib.closing(logger):
        raise error
    assert tracker.calls[-2:] == [(status, type(error)), "close"]


def test_it_is_shown_the_progress(tmp_path):
    class Bar(BaseTracker):
        def write(self, record):
            seen.append(record.progress.iteration)

        def show_progress(self, progress):
            seen.append((progress.iteration, progress.total))

    seen, trainer = [], Engine(lambda engine, batch: 1.0)
    with setup_tracking(tmp_path, trainer, trackers=[Bar()]):
        trainer.run([0] * 3)
    assert (seen[0], seen[-1]) == ((0, 3), 3)


def test_a_plain_objects_other_methods_are_not_taken_for_hooks(tmp_path):
    class Plain:
        write = flush = close = lambda *_: None
        state_dict = set_outcome = show_progress = lambda *_: pytest.fail("called")

    with TrackerLogger(tmp_path, [Plain()], strict=True) as logger:
        logger.log({"x": 1}, 1)
        assert logger.state_dict()["trackers"] == {}


class Refused(Exception):
    pass


class Picky(BaseTracker):
    def __init__(self, refuses, error=Refused):
        self.refuses, self.error, self.steps = refuses, error, []

    def write(self, record):
        if self.refuses(record.step):
            raise self.error(f"not step {record.step}")
        self.steps.append(record.step)


@pytest.mark.parametrize("count", [1, 64, 500])
@pytest.mark.parametrize("error", [Refused, TypeError, type("Own", (RuntimeError,), {})])
def test_good_records_arrive_after_any_number_of_refused_ones(tmp_path, count, error):
    tracker = Picky(lambda step: step < count, error)
    with our_warnings() as warned, TrackerLogger(tmp_path, [tracker]) as logger:
        for step in range(count + 100):
            logger.log({"x": step}, step)
        logger.flush()
        assert tracker.steps == list(range(count, count + 100))
    assert logger.missed == {"Picky": count}
    assert len(warned) == 2


def test_a_record_that_is_refused_with_a_bare_runtime_error_does_not_wait_for_close(tmp_path):
    tracker = Picky(lambda step: step == 1, RuntimeError)
    with our_warnings(), TrackerLogger(tmp_path, [tracker]) as logger:
        for step in range(4):
            logger.log({"x": step}, step)
        eventually(lambda: tracker.steps == [0, 2, 3])


def test_the_traceback_is_in_the_warning_and_is_its_cause(tmp_path):
    with pytest.warns(TrackerWarning) as caught, TrackerLogger(tmp_path, [Picky(lambda step: True)]) as logger:
        logger.log({"x": 1}, 1)
    assert 'raise self.error(f"not step' in str(caught[0].message)
    assert isinstance(caught[0].message.__cause__, Refused)


def test_an_outage_with_an_error_of_its_own_loses_nothing(tmp_path):
    mended = threading.Event()
    tracker = Picky(lambda step: not mended.is_set())
    with our_warnings(), TrackerLogger(tmp_path, [tracker]) as logger:
        for step in range(30):
            logger.log({"x": step}, step)
            logger.flush()
        mended.set()
    assert tracker.steps == list(range(30))


@pytest.mark.parametrize(("about_the_record", "taken"), [(True, [0, 2]), (False, [0])])
def test_it_can_say_what_an_error_is_about(tmp_path, about_the_record, taken):
    tracker = Picky(lambda step: step == 1, OSError if about_the_record else Refused)
    tracker.is_record_error = lambda error: about_the_record
    with our_warnings(), TrackerLogger(tmp_path, [tracker]) as logger:
        for step in range(3):
            logger.log({"x": step}, step)
        logger.flush()
        assert tracker.steps == taken
        tracker.refuses = lambda step: False


def test_another_package_adds_a_name(tmp_path, monkeypatch):
    (tmp_path / "lab_tools.py").write_text(
        "from ignite_trackers import MemoryTracker\nmade = MemoryTracker()\nmake = lambda: made"
    )
    (info := tmp_path / "lab_tools-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-tools\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[ignite_trackers.trackers]\nLab = lab_tools:make\njsonl = lab_tools:absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with TrackerLogger(tmp_path / "run", ["lab", "jsonl"]) as logger:
        logger.log({"x": 1}, 1)
    assert sys.modules.pop("lab_tools").made.scalars("x") == [(1, 1)]
    with pytest.raises(ValueError, match="none, Lab"):
        TrackerLogger(tmp_path / "run", ["labs"])
