"""Trackers that fail, hang or are slow."""

import itertools
import threading
import time
import tracemalloc

import pytest
import torch

from ignite_trackers import (
    Image,
    MemoryTracker,
    TrackerError,
    TrackerLogger,
)
from tests.support.engines import our_warnings
from tests.support.waiting import eventually


class Troubled(MemoryTracker):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def write(self, record):
        self.trouble(record)
        super().write(record)


def unless(event, error):
    def trouble(record):
        if not event.is_set():
            raise error

    return trouble


def steps(tracker):
    return [record.step for record in tracker.records]


@pytest.mark.parametrize("error", [ConnectionError("no route"), RuntimeError("no route"), SystemExit("no route")])
def test_a_failing_tracker_warns_once_and_catches_up_in_order(tmp_path, error):
    mended, healthy = threading.Event(), MemoryTracker()
    failing = Troubled(unless(mended, error))
    with our_warnings() as warned, TrackerLogger(tmp_path, [failing, healthy]) as logger:
        for step in range(5):
            logger.log({"a": step}, step)
            logger.flush()
        assert (steps(failing), steps(healthy)) == ([], [0, 1, 2, 3, 4])
        mended.set()
        eventually(lambda: len(failing.records) == 5)
    assert steps(failing) == steps(healthy)
    assert len(warned) == 1
    assert warned[0].startswith(f"Troubled failed: {type(error).__name__}: no route")


def test_a_long_outage_of_any_kind_keeps_the_order(tmp_path):
    calls = itertools.count()

    def unavailable(record):
        if next(calls) < 12:
            raise RuntimeError("503")

    failing = Troubled(unavailable)
    with our_warnings(), TrackerLogger(tmp_path, [failing]) as logger:
        for step in range(15):
            logger.log({"a": step}, step)
            logger.flush()
    assert steps(failing) == list(range(15))


def test_a_record_that_is_always_refused_does_not_block_the_rest(tmp_path):
    def refuse_media(record):
        if record.media:
            raise TypeError("numbers only")

    picky = Troubled(refuse_media)
    with our_warnings() as warned, TrackerLogger(tmp_path, [picky]) as logger:
        for step in range(8):
            logger.log({"a": "text" if step in (1, 2, 5, 7) else step}, step)
    assert steps(picky) == [0, 3, 4, 6]
    assert [text.partition(".")[0] for text in warned[1:]] == ["Troubled missed 4 records"]


def test_a_slow_tracker_holds_training_back_and_loses_nothing(tmp_path):
    slow = Troubled(lambda record: time.sleep(0.002))
    with TrackerLogger(tmp_path, [slow], max_queue_bytes=10_000) as logger:
        for step in range(200):
            logger.log({"a": step}, step)
            assert step - len(slow.records) <= 10
    assert steps(slow) == list(range(200))


def test_a_hung_tracker_stops_neither_training_nor_the_others_nor_the_exit(tmp_path):
    released, healthy = threading.Event(), MemoryTracker()
    hung = Troubled(lambda record: record.step == 3 and released.wait())
    options = {"tracker_timeout": 1, "max_queue_bytes": 20_000}
    with our_warnings() as warned, TrackerLogger(tmp_path, [hung, healthy], **options) as logger:
        for step in range(500):
            logger.log({"a": step}, step)
    assert (steps(hung), steps(healthy)) == ([0, 1, 2], list(range(500)))
    released.set()
    assert "Troubled has made no progress for 1 s" in warned[0]
    assert [text.partition(".")[0] for text in warned[1:]] == ["Troubled missed 497 records"]
    assert logger.missed == {"Troubled": 497, "MemoryTracker": 0}


def test_closing_has_a_deadline_even_for_a_tracker_that_makes_progress(tmp_path):
    crawling = Troubled(lambda record: time.sleep(0.01))
    with our_warnings(), TrackerLogger(tmp_path, [crawling], tracker_timeout=0.2) as logger:
        for step in range(5000):
            logger.log({"a": step}, step)
    assert logger.missed["Troubled"] > 0


def test_media_are_dropped_before_numbers(tmp_path):
    mended = threading.Event()
    failing = Troubled(unless(mended, OSError("down")))
    with our_warnings() as warned, TrackerLogger(tmp_path, [failing], max_queue_bytes=250_000) as logger:
        for step in range(50):
            logger.log({"a": step, "picture": Image(torch.zeros(100, 100))}, step)
        mended.set()
    with_media = [record.step for record in failing.records if record.media]
    assert steps(failing) == list(range(50))
    assert with_media[-1] == 49
    assert len(warned) == 2
    assert warned[1].startswith(f"Troubled missed 0 records, and the media of {50 - len(with_media)} more.")


def test_memory_stays_bounded_and_the_count_is_exact(tmp_path):
    mended = threading.Event()
    failing = Troubled(unless(mended, OSError("down")))
    with our_warnings(), TrackerLogger(tmp_path, [failing], config={"a": 1}, max_queue_bytes=100_000) as logger:
        tracemalloc.start()
        for step in range(10_000):
            logger.log({"a": step}, step)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        mended.set()
    assert held < 1_000_000  # The run folder's queue may be full too. All records would take several times as much.
    assert failing.records[0].config == {"a": 1}
    assert steps(failing)[-1] == 9999
    assert len(failing.records) + logger.missed["Troubled"] == 10_001


def test_failures_of_flush_and_close_cost_no_record(tmp_path):
    class Unflushable(MemoryTracker):
        def flush(self):
            raise OSError("stuck")

        close = flush

    with our_warnings() as warned, TrackerLogger(tmp_path, [tracker := Unflushable()]) as logger:
        for step in range(3):
            logger.log({"a": step}, step)
            logger.flush()
    assert (steps(tracker), len(warned)) == ([0, 1, 2], 1)


def test_strict_raises_on_the_training_thread(tmp_path):
    logger = TrackerLogger(tmp_path, [Troubled(unless(threading.Event(), OSError("down")))], strict=True)
    with pytest.raises(TrackerError, match="down"):
        eventually(lambda: logger.log({"a": 1}, 1))
    with pytest.raises(TrackerError, match="missed"):
        logger.close()


def test_the_users_error_is_not_replaced_by_ours(tmp_path):
    def train():
        with TrackerLogger(tmp_path, [Troubled(unless(threading.Event(), OSError("down")))], strict=True) as logger:
            logger.log({"a": 1}, 1)
            raise KeyError("mine")

    with our_warnings() as warned, pytest.raises(KeyError):
        train()
    assert "down" in warned[0]


def test_threads_may_log_at_once(tmp_path):
    with TrackerLogger(tmp_path, [memory := MemoryTracker()]) as logger:

        def log(key):
            for step in range(500):
                logger.log({key: step}, step)

        threads = [threading.Thread(target=log, args=(key,)) for key in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [memory.scalars(key) for key in "abc"] == [[(step, step) for step in range(500)]] * 3


def test_a_users_own_object_is_a_tracker_and_does_not_hold_up_another(tmp_path):
    released = threading.Event()

    class Own:
        def write(self, record):
            released.wait(30)

        flush = close = lambda self: None

    with TrackerLogger(tmp_path, [Own(), memory := MemoryTracker()]) as logger:
        for step in range(5):
            logger.log({"a": step}, step)
        eventually(lambda: len(memory.records) == 5)
        released.set()
