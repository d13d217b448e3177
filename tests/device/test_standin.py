"""The GPU path, as far as it can be checked without a GPU."""

import math

import ignite.handlers
import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    DistributedReducer,
    Histogram,
    MetricLoggingHandler,
    SmoothedValue,
    TrackerError,
    TrackerLogger,
    read_run,
    setup_tracking,
    timed,
)
from tests.device import standin
from tests.device.scenarios import EveryPath
from tests.device.standin import stats
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.processes import run_ranks


def on_standin(function, *args, world=1):
    return [
        outcome.value
        for outcome in run_ranks(function, world, *args)
        if not outcome.warnings or pytest.fail(str(outcome))
    ]


def reads_are_noticed(rank):
    tensor = standin.install()([1.0, 2.0])
    tensor[0].item(), tensor.cpu(), tensor.tolist(), tensor[tensor > 1], bool(tensor[0])
    return len(stats.waits), tensor.to("cpu", non_blocking=True).tolist()


def test_the_standin_itself():
    assert on_standin(reads_are_noticed) == [(5, [77, 77])]


def every_path(rank, folder):
    scenario = EveryPath(standin.install(), folder, rank)
    with scenario.attach():
        scenario.run()
        waits = list(stats.waits)  # Closing may wait.
    if rank == 0:
        scenario.check(offset=(torch.distributed.get_world_size() - 1) / 2)
    return waits


@pytest.mark.parametrize("world", [1, 2])
def test_training_never_waits_and_every_value_is_as_it_was_logged(tmp_path, world):
    assert on_standin(every_path, tmp_path, world=world) == [[]] * world


def kernels_and_copies(rank, folder):
    put, counts = standin.install(), []
    for keys in (5, 500):
        for reduce in (False, True):
            engine, losses = echo(), {f"loss {n}": put(1.0) for n in range(keys)}
            stats.kernels = stats.copies = 0
            if reduce:
                DistributedReducer().attach(engine, Events.ITERATION_COMPLETED(every=150))
            with TrackerLogger(folder / f"{keys} {reduce}") as logger:
                logger.attach(engine, MetricLoggingHandler("t"))
                engine.run([{"loss_dict": losses}] * 300)
            counts.append((stats.kernels, stats.copies))
    return counts, stats.waits


def test_kernels_do_not_grow_with_the_keys_and_each_write_is_one_copy(tmp_path):
    ((counts, waits),) = on_standin(kernels_and_copies, tmp_path)
    assert counts[:2] == counts[2:]
    assert [copies for _, copies in counts[:2]] == [300, 2]
    assert counts[1][0] < 4 * 300  # Two for each iteration, and a share of the folding.
    assert waits == []


def stock_logger(rank, folder):
    put, engine = standin.install(), echo()
    with ignite.handlers.TensorboardLogger(str(folder)) as logger:
        logger.attach(engine, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED)
        engine.run([{"loss_dict": {"a": put(1.0), "b": put(2)}, "metrics_dict": {"c": put([True])}}] * 3)
    return stats.copies, stats.waits


def test_a_stock_logger_reads_once_for_each_write(tmp_path):
    assert on_standin(stock_logger, tmp_path) == [(3, ["synchronize"] * 3)]
    assert EventFiles(tmp_path).last_scalars() == {"loss-t/a": 1, "loss-t/b": 2, "metrics-t/c": 1}


def device_time(rank, folder):
    standin.install()

    def step(engine, batch):
        stats.idle = engine.state.iteration > 4  # Until then, the host runs ahead.
        with timed(engine, "forward"):
            stats.seconds += 2
        stats.seconds += 1

    trainer = Engine(step)
    with setup_tracking(folder, trainer, log_every_iters=4, trackers=["jsonl"]):
        trainer.run([0] * 8)
    return stats.waits


def test_device_time_is_logged_when_the_device_gets_there(tmp_path):
    assert on_standin(device_time, tmp_path) == [[]]
    run = read_run(tmp_path)
    times = [run.scalars(f"timing-train/device_secs_per_{name}") for name in ("iter", "forward", "get_batch")]
    assert times == [[(8, 3)], [(8, 2)], [(8, 0)]]


def late_numbers(rank, folder):
    put, trainer, meter = standin.install(), echo(), SmoothedValue()
    with our_warnings() as warned, setup_tracking(folder, trainer, log_every_iters=2, trackers=["jsonl"]):
        trainer.run([put(1.0), put(2.0), put(math.nan), put(1.0)])
    meter.update(put(3.0), put(2))
    histogram, waits = Histogram(put([0, 1, math.inf, 4], dtype=torch.bfloat16), 2), list(stats.waits)
    return warned, waits, histogram.nbytes, histogram.bins.counts, (meter.value, meter.total)


def test_nan_meters_and_histograms(tmp_path):
    nan = ["'loss' was NaN or infinite at iteration 3 on rank 0."]
    assert on_standin(late_numbers, tmp_path) == [(nan, [], 48, [2, 1], (3, 6))]


def strict_and_a_late_nan(rank, folder, strict_part):
    put, trainer = standin.install(), echo()
    DistributedReducer(strict=strict_part == "reducer").attach(trainer, Events.COMPLETED)
    try:
        with TrackerLogger(folder, strict=strict_part == "logger") as logger:
            logger.attach(trainer, MetricLoggingHandler("t"))
            trainer.run([put(1.0), put(math.nan)])
    except TrackerError as error:
        return str(error)


@pytest.mark.parametrize("strict_part", ["logger", "reducer"])
def test_strict_raises_for_a_last_window_that_is_read_in_the_background(tmp_path, strict_part):
    expected = "'loss' was NaN or infinite at iteration 2 on rank 0."
    assert on_standin(strict_and_a_late_nan, tmp_path, strict_part) == [expected]
    assert read_run(tmp_path).keys()


def layouts_made(rank):
    put, engine = standin.install(), echo()
    (reducer := DistributedReducer()).attach(engine, Events.COMPLETED)
    engine.run([{"loss_dict": {"a": put(float(n)), "b": 1.0}} for n in range(101)])
    return reducer._parser._layout_of.cache_info().misses, reducer.result.losses


def test_the_cached_layout_serves_values_on_a_device():
    assert on_standin(layouts_made) == [(2, {"a": 50, "b": 1})]  # The steps' layout, and that of the window's end.
