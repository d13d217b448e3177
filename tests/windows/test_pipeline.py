"""What must get past a part that hangs, fails or is interrupted."""

import gc
import math
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

import ignite_trackers
from ignite_trackers import (
    AlertTracker,
    Image,
    MemoryTracker,
    Monitor,
    StallMonitor,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from ignite_trackers.core import at_exit
from ignite_trackers.core.threads import Worker
from ignite_trackers.windows import pipeline
from tests.support.engines import echo, our_warnings
from tests.support.processes import run_ranks
from tests.support.waiting import eventually

FILES = {"trackers": ["jsonl"], "log_every_iters": 2}
LOSSES = [(2, 1.5), (4, 3.5)]


def hung_device(rank, folder, what, recovers):
    from tests.device import standin

    put, alerts, recovered = standin.install(), [], threading.Event()
    standin.Event.synchronize = lambda event: (recovered.wait(), event._finish())
    pipeline.SECONDS_FOR_A_DEVICE = 60 if recovers else 0.2

    def step(engine, n):
        if n == 1:
            return 1.0
        if n == 2:
            values = {"window": {}, "number": {"a": put(2.0)}, "picture": {"a": Image(put(torch.zeros(3, 2, 2)))}}
            logger.log(values[what], 2)
            return put(2.0) if what == "window" else 2.0
        eventually(lambda: alerts and [finding for finding in read_run(folder).findings if finding["kind"] == "stall"])
        raise ZeroDivisionError

    def recover_once_the_status_is_stored():
        eventually(lambda: alerts and read_run(folder).status == "failed")
        recovered.set()

    trainer, trackers = Engine(step), ["jsonl", AlertTracker(lambda *message: alerts.append(message))]
    if recovers:
        threading.Thread(target=recover_once_the_status_is_stored, daemon=True).start()
    logger = setup_tracking(folder, trainer, None, None, 1, trackers=trackers, monitors=[StallMonitor(0.3)])
    with pytest.raises(ZeroDivisionError), logger:
        trainer.run([1, 2, 3])


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("what", ["window", "number", "picture"])
def test_findings_the_status_and_alerts_pass_a_record_that_waits_for_the_device(folder, what, recovers):
    pytest.importorskip("tests.device.standin")
    ((_, warned),) = run_ranks(hung_device, 1, folder, what, recovers)
    run = read_run(folder)
    assert (run.status, [finding["kind"] for finding in run.findings]) == ("failed", ["stall", "failed"])
    if recovers:
        assert (run.scalars("loss-train/loss"), warned) == ([(1, 1), (2, 2)], [])
    else:
        assert run.scalars("loss-train/loss")[0] == (1, 1)
        assert ["The device hasn't delivered" in warned[0], "JsonlTracker missed" in warned[1]] == [True, True]


class Noting(Monitor):
    def __init__(self, content):
        self.content = content

    def before_close(self, engine):
        self.note("odd", self.content)
        self.note("plain", lambda: [1, "a"])


def containing_itself():
    content = {}
    content["self"] = content
    return content


@pytest.mark.parametrize(
    ("content", "stored", "warning"),
    [
        (np.float32(0.5), 0.5, None),
        (lambda: {"a": torch.tensor([1, 2])}, {"a": [1, 2]}, None),
        (math.nan, "nan", None),
        ({1: {2}}, {"1": [2]}, None),
        (lambda: 1 / 0, None, "The note 'odd' failed"),
        (lambda: sys.exit(1), None, "The note 'odd' failed"),
        (containing_itself(), {"self": "(not logged)"}, "'notes/odd/self' was not logged"),
    ],
)
def test_an_odd_note_costs_at_most_itself(folder, content, stored, warning):
    trainer, memory = echo(), MemoryTracker()
    monitors = [Noting(content)]
    with (
        our_warnings() as warned,
        setup_tracking(folder, trainer, None, None, 2, trackers=["jsonl", memory], monitors=monitors),
    ):
        trainer.run([1, 2, 3, 4])
    assert read_run(folder).scalars("loss-train/loss") == LOSSES
    notes = [(record.notes.get("odd"), record.notes["plain"]) for record in memory.records if record.scalars]
    assert notes == [(stored, [1, "a"])] * 2
    assert [text.startswith(warning) for text in warned] == ([True] if warning else [])


def test_a_monitor_may_save_and_an_alert_may_flush(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "PATIENCE_SECONDS", 1000)  # So a wait for itself would pass the test's deadline.
    trainer, states, flushed = echo(), [], []

    class Saving(Monitor):
        def on_window(self, means):
            states.append(logger.state_dict())
            self.report("failed", "It has saved.")
            return {"saved": 1}

    alerts = [AlertTracker(lambda *_: flushed.append(logger.flush())) for _ in range(2)]
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: eventually(lambda: len(flushed) == 2))
    options = {"trackers": ["jsonl", *alerts], "monitors": [Saving()]}
    with setup_tracking(folder, trainer, None, None, 2, **options) as logger:
        trainer.run([1, 2, 3, 4])
    run = read_run(folder)
    assert (len(states), run.scalars("saved"), run.scalars("loss-train/loss")) == (2, [(2, 1), (4, 1)], LOSSES)


def test_a_slow_derived_function_is_named_and_the_records_have_all_else(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "PATIENCE_SECONDS", 2)
    trainer, released = echo(), threading.Event()
    derived = {"slow": lambda means: released.wait(), "double": lambda means: 2 * means.losses["loss"]}
    with our_warnings() as warned, setup_tracking(folder, trainer, derived=derived, **FILES) as logger:
        trainer.run([1, 2, 3, 4])
    released.set()
    run = read_run(folder)
    assert (run.scalars("loss-train/loss"), run.scalars("metrics-train/double")) == (LOSSES, [(2, 3), (4, 7)])
    assert ("metrics-train/slow" in run.keys(), logger.missed) == (False, {"JsonlTracker": 0})  # noqa: SIM118
    assert [text.startswith("derived['slow'] has held the records up") for text in warned] == [True]


def test_a_monitor_that_was_too_slow_still_sees_each_window_in_order(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "PATIENCE_SECONDS", 2)
    trainer, released, seen = echo(), threading.Event(), []
    slow = type("Slow", (Monitor,), {"on_window": lambda _, means: seen.append(released.wait() and means.iteration)})
    with our_warnings() as warned, setup_tracking(folder, trainer, monitors=[slow()], **FILES) as logger:
        trainer.run([1] * 6)
        logger.flush()
        released.set()
    assert (eventually(lambda: len(seen) == 3 and seen), len(warned)) == ([2, 4, 6], 1)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, GeneratorExit, ValueError])
def test_a_job_that_raises_gives_one_warning_and_later_jobs_run(error):
    def fail():
        raise error

    worker, done = Worker("test"), []
    with our_warnings() as warned:
        worker.submit_all([fail, fail, lambda: done.append(1)])
        worker.finish(30)
    assert (done, [error.__name__ in text for text in warned]) == ([1], [True])


def three_failed_runs(rank, folder):
    engines = []
    for name in "abc":
        trainer, evaluator = Engine(lambda engine, n: 1 / n), echo()
        setup_tracking(folder / name, trainer, None, evaluator, 2)
        with pytest.raises(ZeroDivisionError):
            trainer.run([1, 1, 2, 0])
        engines += [weakref.ref(trainer), weakref.ref(evaluator)]
    del trainer, evaluator
    eventually(lambda: gc.collect() >= 0 and threading.active_count() == 1 and not any(each() for each in engines))
    return [(read_run(folder / name).status, read_run(folder / name).scalars("loss-train/loss")) for name in "abc"]


def test_nothing_stays_of_failed_runs_whose_loggers_were_never_closed(tmp_path):
    assert run_ranks(three_failed_runs, 1, tmp_path) == [([("failed", [(2, 1), (3, 0.5)])] * 3, [])]


def interrupted_at(count, folder):
    """Ctrl-C comes at our nth line after the fourth step, which ends a window. False if there are not that many."""
    trainer, trackers, lines = echo(), [MemoryTracker(), MemoryTracker()], iter(range(count))
    ours = str(Path(ignite_trackers.__file__).parent)

    def trace(frame, event, _):
        if event == "call":
            # Python delivers Ctrl-C where a function begins or returns.
            if not frame.f_code.co_filename.startswith(ours) or frame.f_code.co_flags & 0x20:
                return None
            frame.f_trace_lines = False
        if next(lines, None) is None:
            raise KeyboardInterrupt
        return trace

    class Interrupting(Monitor):
        def before_close(self, engine):
            if engine.state.iteration == 4:
                gc.disable()  # An earlier logger's `__del__` would swallow the interrupt.
                sys.settrace(trace)

    trainer.add_event_handler(Events.ITERATION_STARTED(once=5), lambda: sys.settrace(None))
    was_interrupted = False
    try:
        with setup_tracking(folder, trainer, None, None, 2, trackers=trackers, monitors=[Interrupting()]):
            trainer.run([1, 2, 3, 4, 5])
    except KeyboardInterrupt:
        was_interrupted = True
    finally:
        gc.enable()
    for tracker in trackers:
        assert tracker.scalars("loss-train/loss") == LOSSES + [(5, 5)] * (not was_interrupted), count
    return was_interrupted


def test_ctrl_c_at_any_call_on_a_windows_way_loses_and_doubles_nothing(tmp_path):
    count = 0
    while interrupted_at(count, tmp_path / str(count)):
        count += 1
    assert count > 100


def test_no_note_from_on_window_is_lost(folder):
    trainer, memory = echo(), MemoryTracker()
    noting = type("Noting", (Monitor,), {"on_window": lambda self, means: self.note(f"at {means.iteration}", 1)})
    with setup_tracking(folder, trainer, None, None, 1, trackers=[memory], monitors=[noting()]):
        trainer.run([1] * 1000)
    names = [name for record in memory.records for name in record.notes or () if name.startswith("at ")]
    assert sorted(names) == sorted(f"at {step}" for step in range(1, 1001))


def test_a_logger_with_a_destination_that_may_be_in_use_stays_open_when_it_is_dropped(folder):
    closed = []
    service = type("Service", (MemoryTracker,), {"close": lambda self: closed.append(True)})
    TrackerLogger(folder, [service()])
    gc.collect()
    (logger,) = [each for each in at_exit.open_owners() if each.log_dir == folder.resolve()]
    logger.log({"a": 1}, 1)
    assert closed == []
    logger.close()
    assert closed == [True]
