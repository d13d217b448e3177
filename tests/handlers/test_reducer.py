"""The reducer in one process. tests/distributed has several."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from pytest import approx  # noqa: PT013

from ignite_trackers import (
    DistributedReducer,
    MetricLoggingHandler,
    TimeHandler,
    TrackerError,
    TrackerLogger,
    add_time_handlers,
    timed,
)
from ignite_trackers.windows.batches import count_samples
from tests.support.engines import batch, echo, our_warnings, reduced, weighed

ITERATION = Events.ITERATION_COMPLETED


def test_nan_spike_and_last_partial_window(logger, written):
    engine, losses = echo(), [1.0] * 25
    losses[6], losses[12] = math.nan, 1000.0
    logger.attach(engine, MetricLoggingHandler("train"), ITERATION(every=10) | Events.COMPLETED)
    DistributedReducer().attach(engine, ITERATION(every=10))
    with our_warnings() as warned:
        engine.run(losses)
    run = written()
    assert run.steps("loss-train/loss") == [10, 20, 25]
    assert [value for _, value in run.scalars("loss-train/loss")] == approx([math.nan, 100.9, 1], nan_ok=True)
    assert run.scalars("range-train/loss/max")[1] == (20, 1000)
    (warning,) = warned
    assert warning.startswith("'loss' was NaN or infinite at iteration 7 on rank 0. Look at")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_of_attaching_and_attaching_twice(logger, written, clock, order):
    engine, every = Engine(lambda engine, loss: clock.spend(loss) or loss), ITERATION(every=2)
    parts = [
        lambda: [add_time_handlers(engine) for _ in range(2)],
        lambda: [DistributedReducer(reductions={"loss": "sum"}).attach(engine, every) for _ in range(2)],
        lambda: logger.attach(engine, MetricLoggingHandler("t", clear_output=True), every | Events.COMPLETED),
    ]
    for index in order:
        parts[index]()
    engine.run([1.0, 3.0, 5.0, 5.0])
    run = written()
    assert run.scalars("loss-t/loss") == [(2, 4), (4, 10)]
    assert run.scalars("timing-t/secs_per_iter") == [(2, 2), (4, 5)]
    assert run.scalars("timing-t/num_iter_per_sec")[0] == (2, 0.5)  # A mean of rates would be 0.67.
    assert [event.step for event in run.events] == [2, 4]


def test_a_handler_writes_the_mean_since_its_own_last_write(logger, written):
    engine = echo()
    DistributedReducer().attach(engine, ITERATION(every=2))
    logger.attach(engine, MetricLoggingHandler("often"), ITERATION)
    logger.attach(engine, MetricLoggingHandler("seldom"), ITERATION(every=50))
    logger.attach(engine, MetricLoggingHandler("epoch"), Events.EPOCH_COMPLETED)
    engine.run(range(1, 102))
    run = written()
    last = [(101, 101)] if isinstance(logger, TrackerLogger) else []  # Only our loggers write the last window unasked.
    assert run.scalars("loss-often/loss") == [(step, step - 0.5) for step in range(2, 101, 2)] + last
    assert run.scalars("loss-seldom/loss") == [(50, 25.5), (100, 75.5), *last]
    assert run.scalars("loss-epoch/loss") == [(100, 50.5), *last]


def test_metrics_that_come_after_the_last_window_stay_on_its_axis(logger, written):
    engine, every = echo(), ITERATION(every=2)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(accuracy=0.5))
    DistributedReducer().attach(engine, every)
    logger.attach(engine, MetricLoggingHandler("t"), every | Events.COMPLETED)
    engine.run([1.0] * 4)
    run = written()
    assert run.scalars("metrics-t/accuracy") == [(4, 0.5)]
    assert run.steps("loss-t/loss") == [2, 4]


def test_other_values_and_the_handlers_transform_work_beside_a_reducer(logger, written):
    def transform(number):
        return {"loss_dict": {"a": number, "hidden": number}, "metrics_dict": {"note": f"was {number}"}}

    engine = echo()
    DistributedReducer().attach(engine, Events.COMPLETED)
    logger.attach(engine, MetricLoggingHandler("t", output_transform=transform, exclude="hidden"), Events.COMPLETED)
    engine.run([1, 3])
    run = written()
    assert run.last_scalars("loss-t/") == {"a": 2}
    assert run.last_scalars("range-t/") == {"a/min": 1, "a/max": 3}
    assert run.text("metrics-t/note") == "was 3"


def test_a_window_of_one_value_has_no_range(logger, written):
    engine = echo()
    DistributedReducer().attach(engine, ITERATION)
    logger.attach(engine, MetricLoggingHandler("t"), ITERATION)
    engine.run([1.0])
    assert written().keys() == {"loss-t/loss"}


def test_reductions():
    engine = weighed()
    how = {"n*": "sum", "loss/low": "min", "loss-train/high": "max", "scale": "last"}
    windows = reduced(engine, Events.COMPLETED, reductions=how)
    keys = ("mean", "n_tokens", "low", "high", "scale")
    engine.run([batch(size, **dict.fromkeys(keys, value)) for size, value in [(1, 2), (1, 9), (8, 4)]])
    assert windows[0].losses == {"mean": 4.3, "n_tokens": 15, "low": 2, "high": 9, "scale": 4}


def test_a_pattern_for_counts_does_not_sum_the_rate_of_iterations(clock):
    engine = Engine(lambda engine, batch: clock.spend(0.5) or {"metrics_dict": {"num_tokens": 3}})
    add_time_handlers(engine)
    windows = reduced(engine, Events.COMPLETED, reductions={"num_*": "sum"})
    engine.run([0] * 4)
    assert (windows[0].metrics, windows[0].by_rank("timing", "num_iter_per_sec")) == ({"num_tokens": 12}, {0: 2})
    with pytest.raises(ValueError, match="'loss', 'metrics' or 'timing'"):
        windows[0].by_rank("timings", "num_iter_per_sec")


@pytest.mark.parametrize("how", ["mean", "sum", "min", "max", "last"])
def test_no_reduction_hides_a_nan(how):
    engine = echo()
    windows = reduced(engine, Events.COMPLETED, reductions={"*": how})
    with our_warnings():
        engine.run([1.0, math.nan, 2.0])
    assert math.isnan(windows[0].losses["loss"])


def test_a_key_with_brackets_is_its_own_pattern(logger, written):
    engine = echo()
    DistributedReducer(reductions={"n[car]": "sum"}).attach(engine, Events.COMPLETED)
    logger.attach(engine, MetricLoggingHandler("a", exclude="iou[car]"), Events.COMPLETED)
    engine.run([{"metrics_dict": {"n[car]": 1, "iou[car]": 1}}] * 2)
    events = written()
    assert events.scalars("metrics-a/n[car]") == [(1, 2)]
    assert "metrics-a/iou[car]" not in events.values


def test_a_thousand_bfloat16_ones():
    engine = echo()
    windows = reduced(engine, Events.COMPLETED, reductions={"*": "sum"})
    engine.run([torch.ones((), dtype=torch.bfloat16)] * 1000)
    assert windows[0].losses == {"loss": 1000}


def test_timings_count_each_measurement_once_and_ignore_batch_size(clock):
    def step(engine, samples):
        with timed(engine, "part"):
            clock.spend(len(samples))
        engine.state.times["own"] = len(samples)
        return {"timings_dict": {"given": len(samples)}}

    engine = Engine(step)
    TimeHandler("epoch", period=True).attach(engine, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)
    windows = reduced(engine, Events.EPOCH_COMPLETED)
    engine.run([torch.zeros(size) for size in (1, 3, 5, 7)], max_epochs=2, epoch_length=2)
    assert [window.timings for window in windows] == [
        {"part": 2, "own": 2, "given": 2, "secs_per_epoch": 4},
        {"part": 6, "own": 6, "given": 6, "secs_per_epoch": 12},
    ]


@pytest.mark.parametrize(
    ("data", "count"),
    [({"id": ["a"], "x": [torch.tensor(1), torch.ones(5, 2)]}, 5), ((torch.ones(3), torch.ones(9)), 3), (None, 1)],
)
def test_the_default_weight(data, count):
    assert count_samples(data) == count


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_loaders_and_batches_that_plain_ignite_takes():
    class Endless(torch.utils.data.Sampler):
        def __iter__(self):
            return itertools.repeat(0)

        def __len__(self):
            raise TypeError

    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    engine = Engine(lambda engine, batch: 1.0)
    windows = reduced(engine, Events.COMPLETED)
    engine.run(torch.utils.data.DataLoader([0], sampler=Endless(), collate_fn=lambda _: nested), epoch_length=2)
    assert windows[0].section("counts") == {"samples": 4}


def test_labels_are_no_loss_when_the_last_batch_has_one_sample():
    engine = echo()
    windows = reduced(engine, Events.COMPLETED)
    engine.run([{"loss": 1, "y": torch.ones(size)} for size in (4, 1)])
    assert windows[0].losses == {"loss": 1}


def test_batch_size_and_its_failure():
    engine = echo()
    windows = reduced(engine, Events.COMPLETED, batch_size=lambda batch: batch["metrics_dict"]["n"])
    sized = {"loss_dict": {"a": 0}, "metrics_dict": {"n": torch.tensor(3)}}
    with our_warnings() as warned:
        engine.run([sized, {"loss_dict": {"a": 4}}])
    assert windows[0].losses == {"a": 1}
    assert len(warned) == 1
    assert "batch_size failed: KeyError" in warned[0]


@pytest.mark.parametrize("skip_completed", [False, True])
def test_terminate_closes_the_window(skip_completed):
    engine, reducer = echo(), DistributedReducer()
    reducer.attach(engine, ITERATION(every=10))
    engine.add_event_handler(ITERATION(once=3), lambda: engine.terminate(skip_completed))
    engine.run([1, 2, 3, 4])
    assert (reducer.result.iteration, reducer.result.losses) == (3, {"loss": 2})


def test_a_failed_run_leaves_nothing_in_the_next():
    engine = Engine(lambda engine, number: 1 / number)
    windows = reduced(engine, Events.COMPLETED)
    with pytest.raises(ZeroDivisionError):
        engine.run([0.01, 0])
    engine.state.max_epochs = None
    engine.run([1])
    assert [window.losses for window in windows] == [{"loss": 1}]


@pytest.mark.parametrize("saved_at", [ITERATION(once=3), Events.COMPLETED])
def test_a_checkpoint_holds_the_open_window(saved_at):
    first, reducer, file = echo(), DistributedReducer(), io.BytesIO()
    reducer.attach(first, ITERATION(every=5))
    first.add_event_handler(saved_at, lambda: torch.save(reducer.state_dict(), file))
    first.run([1, 2, 3])

    second, reducer = echo(), DistributedReducer()
    reducer.attach(second, ITERATION(every=5))
    reducer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.load_state_dict({"iteration": 3, "epoch_length": 5, "max_epochs": 1})
    second.run([4, 5])
    assert reducer.result.losses == {"loss": 3}


def test_windows_by_the_clock(clock):
    engine = Engine(lambda engine, seconds: clock.spend(seconds))
    windows = reduced(engine, ITERATION, every_secs=10)
    engine.run([4, 4, 4, 4, 11, 1])
    assert [window.iteration for window in windows] == [3, 5, 6]


def test_strict_raises_on_nan():
    engine = echo()
    DistributedReducer(strict=True).attach(engine, ITERATION)
    with pytest.raises(TrackerError, match="iteration 1"):
        engine.run([math.inf])


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "1"}, {"batch_size": 32}, {"reductions": {"a": "median"}}, {"group": [0]}]
)
def test_wrong_arguments_raise_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DistributedReducer(**options)


def test_a_reducer_serves_one_engine():
    reducer, first = DistributedReducer(), echo()
    reducer.attach(first, ITERATION)
    with pytest.raises(ValueError, match="another engine"):
        reducer.attach(echo(), ITERATION)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_in_a_list_has_its_weight():
    engine = weighed()
    windows = reduced(engine, Events.COMPLETED)
    engine.run([[torch.nested.nested_tensor([torch.ones(2)] * size), loss] for size, loss in [(9, 1.0), (1, 3.0)]])
    assert windows[0].losses == {"loss": 1.2}


def test_ctrl_c_in_a_fold_does_not_spoil_the_next_run(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    engine = echo()
    windows = reduced(engine, ITERATION(every=2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(np, "frombuffer", interrupted)
        engine.run([{"loss_dict": {"a": 1.0}}] * 4)
    engine.state.max_epochs = None
    engine.run([{"loss_dict": {"a": 2.0}}] * 4)
    assert [window.losses for window in windows] == [{"a": 2}] * 2
