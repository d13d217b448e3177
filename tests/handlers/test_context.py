"""What the parts on one engine share: the error reporter, and leaving the engine as it was."""

import copy
import math
import pickle
import threading

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    Audio,
    DistributedReducer,
    GradientMonitor,
    HealthMonitor,
    Histogram,
    Image,
    MemoryTracker,
    MetricLoggingHandler,
    PointCloud,
    SystemMonitor,
    ThroughputMonitor,
    TimeMonitor,
    TrackerError,
    TrackerLogger,
    TrackerWarning,
    Video,
    read_run,
    setup_tracking,
    timed,
)
from ignite_trackers.engine.attachment import attached_handlers
from tests.support.engines import echo, our_warnings

FILES = {"trackers": ["jsonl"], "log_every_iters": 2}
COPIES = pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])


def test_bad_keys_without_end_hide_no_other_fault(tmp_path):
    class Dead(MemoryTracker):
        def write(self, record):
            raise OSError("gone")

    with our_warnings() as warned, TrackerLogger(tmp_path, [Dead()]) as logger:
        logger.log({f"bad {number}": object() for number in range(1100)}, 1)
        logger.log({"x": 1}, 2)
    assert len(warned) == 1003
    assert "this is the last" in warned[1000]
    assert warned[1001].startswith("Dead failed")
    assert warned[1002].startswith("Dead missed 1 record.")


@pytest.mark.parametrize("part", ["reducer", "monitor"])
def test_a_strict_logger_makes_parts_strict_that_were_attached_by_hand(tmp_path, part):
    trainer = echo()
    if part == "reducer":
        DistributedReducer().attach(trainer, Events.COMPLETED)
    else:
        ThroughputMonitor(tokens=len).attach(trainer)
    with TrackerLogger(tmp_path, strict=True) as logger:
        logger.attach(trainer, MetricLoggingHandler("t"))
        with pytest.raises(TrackerError, match="NaN" if part == "reducer" else "tokens function"):
            trainer.run([math.nan if part == "reducer" else 1])


@pytest.mark.parametrize(
    "mistake",
    [
        {"on_existing": "apend"},
        {"name": 3},
        {"config": 5},
        {"rank": -1},
        {"trackers": ["jsnol"]},
        {"monitors": [SystemMonitor]},
        {"timeout": "1"},
        {"output_path": "nosuch://bucket"},
        {"output_path": __file__},
    ],
)
def test_a_second_setup_with_a_mistake_leaves_the_first_at_work(tmp_path, mistake):
    trainer = echo()
    with setup_tracking(tmp_path, trainer, **FILES):
        with pytest.raises((TypeError, ValueError, OSError)):
            setup_tracking(**{"output_path": tmp_path, "trainer": trainer, **mistake})
        trainer.run([1, 3])
    assert read_run(tmp_path).scalars("loss-train/loss") == [(2, 2)]


def test_a_reducer_after_setup_tracking_warns(tmp_path):
    trainer = echo()
    with our_warnings() as warned, setup_tracking(tmp_path, trainer, **FILES):
        DistributedReducer().attach(trainer, Events.EPOCH_COMPLETED)
    assert ["replaces the one that setup_tracking attached" in text for text in warned] == [True]


def test_a_reducer_before_setup_tracking_is_not_replaced_in_silence(tmp_path, caplog):
    trainer = echo()
    DistributedReducer().attach(trainer, Events.EPOCH_COMPLETED)
    setup_tracking(tmp_path, trainer, **FILES).close()
    assert "replaces the DistributedReducer on 'train'" in caplog.text


def test_removing_lone_monitors_leaves_nothing():
    trainer, evaluator, model = echo(), echo(), torch.nn.Linear(1, 1)
    optimizer, threads = torch.optim.SGD(model.parameters(), 0.0), set(threading.enumerate())
    monitors = [HealthMonitor(), TimeMonitor([evaluator]), SystemMonitor(), GradientMonitor(model, optimizer)]
    handles = [monitor.attach(trainer) for monitor in monitors]
    trainer.run([1])
    for handle in handles:
        assert list(attached_handlers(trainer))
        handle.remove()
    assert (list(attached_handlers(trainer)), list(attached_handlers(evaluator))) == ([], [])
    assert set(threading.enumerate()) <= threads
    trainer.run([math.nan])  # A reducer would warn.


def timed_step(engine, batch):
    with timed(engine, "part"):
        return batch


@COPIES
def test_a_copy_of_a_tracked_engine_runs_and_writes_nothing(tmp_path, duplicate):
    trainer, evaluator, model = Engine(timed_step), Engine(timed_step), torch.nn.Linear(1, 1)
    with setup_tracking(
        tmp_path, trainer, torch.optim.SGD(model.parameters(), 0.1), evaluator, model=model, **FILES
    ) as logger:
        trainer.state.to_save = {"logger": logger}
        trainer.run([1, 3])
        assert [duplicate(engine).run([7, 7]).output for engine in (trainer, evaluator)] == [7, 7]
        duplicate(logger.writer).add_scalar("copied", 1, 1)
        with pytest.warns(TrackerWarning, match="pickled or copied"):
            duplicate(logger).log({"copied": 1}, 1)
    run = read_run(tmp_path)
    assert run.scalars("loss-train/loss") == [(2, 2)]
    assert not {"copied", "loss-val/loss"} & set(run.keys())


@COPIES
def test_a_copy_of_a_record_has_its_media(tmp_path, duplicate):
    ones = torch.ones(4, 3)
    values = {
        "i": Image(ones),
        "h": Histogram(ones),
        "a": Audio(ones[0]),
        "v": Video(ones[None]),
        "p": PointCloud(ones),
    }
    unencoded = duplicate(values)
    with TrackerLogger(tmp_path, [memory := MemoryTracker()]) as logger:
        logger.log(values, 1)
    for media in (unencoded, duplicate(memory.records[0]).media):
        assert [media[key].data for key in "iavp"] == [values[key].data for key in "iavp"]
        assert media["h"].bins == values["h"].bins
