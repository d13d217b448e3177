"""The GPU path, as far as it can be checked without a GPU."""

import math
import os
import sys

import ignite.handlers
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from ignite_trackers import (
    ActivationMonitor,
    DistributedReducer,
    Histogram,
    MetricLogger,
    MetricLoggingHandler,
    SmoothedValue,
    TrackerError,
    TrackerLogger,
    read_run,
    record_loss,
    record_metric,
    setup_tracking,
    timed,
)
from ignite_trackers.engine.context import context_of
from ignite_trackers.windows import tap
from tests.device import standin
from tests.device.scenarios import EveryPath
from tests.device.standin import stats
from tests.distributed.training import set_patience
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
    nan = ["'loss' was NaN or infinite at iteration 3 on rank 0. Look at that step, and at the update before it."]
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
    expected = "'loss' was NaN or infinite at iteration 2 on rank 0. Look at that step, and at the update before it."
    assert on_standin(strict_and_a_late_nan, tmp_path, strict_part) == [expected]
    assert read_run(tmp_path).keys()


def layouts_made(rank):
    put, engine = standin.install(), echo()
    (reducer := DistributedReducer()).attach(engine, Events.COMPLETED)
    engine.run([{"loss_dict": {"a": put(float(n)), "b": 1.0}} for n in range(101)])
    return context_of(engine).parser._layout_of.cache_info().misses, reducer.result.losses


def test_the_cached_layout_serves_values_on_a_device():
    assert on_standin(layouts_made) == [(2, {"a": 50, "b": 1})]  # The steps' layout, and that of the window's end.


def operations(rank, folder, tokens):
    put, stats.idle, marks = standin.install(), True, []
    set_patience()
    tap._SECONDS_BETWEEN_COPIES = math.inf  # That copy comes by the clock, and not with an iteration.
    trainer, losses, count = echo(), {f"loss {n}": put(rank + 1.0) for n in range(20)}, put(7)
    weigh = (lambda _: count) if tokens else None
    with setup_tracking(folder, trainer, None, None, 1, trackers="jsonl", batch_size=weigh) as logger:
        trainer.add_event_handler(Events.ITERATION_STARTED, logger.flush)
        note = lambda: marks.append([stats.kernels + stats.copies + stats.collectives, stats.events, stats.buffers])  # noqa: E731
        trainer.add_event_handler(Events.ITERATION_STARTED(once=[20, 120]), note)
        trainer.run([{"loss_dict": losses}] * 120)
    return [(after - before) / 100 for before, after in zip(*marks, strict=True)]


@pytest.mark.parametrize(("world", "tokens", "most"), [(1, False, 2), (1, True, 4), (2, False, 6), (2, True, 7)])
def test_the_operations_of_an_iteration_that_is_written(tmp_path, world, tokens, most):
    for queued, new_events, new_buffers in on_standin(operations, tmp_path, tokens, world=world):
        assert queued <= most
        assert max(new_events, new_buffers) < 0.1
    assert read_run(tmp_path).scalars("loss-train/loss 7") == [(n, (world + 1) / 2) for n in range(1, 121)]


def collectives_on_the_device(rank, folder, scenario):
    put, trainer, environment = standin.install(), echo(), dict(os.environ)
    stats.idle = True
    if scenario == "in step":
        set_patience()
    if scenario == "another order":  # Rank 0 launches one of the job's collectives before ours, and rank 1 after.
        trainer.add_event_handler(Events.ITERATION_STARTED(once=1 + rank), lambda: dist.barrier(async_op=True))
    if scenario == "a pipeline":
        sys.modules["torch.distributed.pipelining"] = None
    if scenario == "uneven":
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: dist.barrier())
    backend = "gloo" if scenario == "gloo" else None
    with setup_tracking(
        folder, trainer, None, None, 2 if scenario == "uneven" else 1, trackers="jsonl", backend=backend
    ):
        trainer.run([put(rank + 1.0)] * (2 - rank * (scenario == "uneven")), max_epochs=2)
    return stats.collectives, dict(os.environ) == environment


@pytest.mark.parametrize(
    ("scenario", "most"), [("in step", 4), ("gloo", 0), ("a pipeline", 0), ("another order", 3), ("uneven", 0)]
)
def test_the_device_gets_a_collective_only_where_that_is_safe(tmp_path, scenario, most):
    for collectives, is_environment_untouched in on_standin(collectives_on_the_device, tmp_path, scenario, world=2):
        assert (most if scenario == "in step" else 0) <= collectives <= most
        assert is_environment_untouched
    expected = [(2, 1.5), (4, 1)] if scenario == "uneven" else [(n, 1.5) for n in range(1, 5)]
    assert read_run(tmp_path).scalars("loss-train/loss") == expected


def capturing(is_capturing):
    torch.cuda.is_current_stream_capturing = lambda: is_capturing


def replayed_step(rank, folder):
    put, stats.idle, queued = standin.install(), True, []
    model = torch.nn.ParameterList([torch.nn.Parameter(put([3.0]))])
    model[0].grad, rate = put([1.0]), put(0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
    optimizer.param_groups[0]["lr"], optimizer.found_inf = rate, put(0.0)

    def step(engine, batch):
        """Three steps to warm up, a capture, and then replays, which run none of the optimizer's Python."""
        if engine.state.iteration <= 4:
            capturing(engine.state.iteration == 4)
            before = stats.kernels + stats.copies
            for hook in optimizer._optimizer_step_pre_hooks.values():
                hook(optimizer, (optimizer,), {})
            queued.append(stats.kernels + stats.copies - before)
            capturing(False)
        if engine.state.iteration == 150:
            rate.fill_(0.25)
        return 1.0

    trainer = Engine(step)
    with setup_tracking(folder, trainer, optimizer, model=model, trackers="jsonl"):
        trainer.run([0] * 200)
    return [count > 0 for count in queued]


def test_a_step_that_replays_a_graph_gives_no_finding_and_no_hook_adds_to_the_graph(folder):
    assert on_standin(replayed_step, folder) == [[True, True, True, False]]
    run = read_run(folder)
    assert (run.findings, run.scalars("lr-train/0")) == ([], [(100, 0.5), (200, 0.25)])


def pluggable_allocator(rank, folder):
    def unsupported(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    put, trainer = standin.install(), echo()
    for name in ("max_memory_allocated", "memory_allocated", "memory_reserved"):
        setattr(torch.cuda, name, unsupported)
    trainer.add_event_handler(Events.COMPLETED, lambda: [0] * 2**62)
    with pytest.raises(MemoryError), setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([put(1.0)])
    return list(MetricLogger().log_every([1]))


def test_an_allocator_without_statistics_costs_only_those_figures(folder):
    assert on_standin(pluggable_allocator, folder) == [[1]]
    run = read_run(folder)
    assert (run.scalars("loss-train/loss"), run.error["type"]) == ([(1, 1)], "MemoryError")
    assert [key for key in [*run.keys(), *run.error["memory"]] if "gpu" in key and "gib" in key] == []
    assert run.scalars("system/process_memory_gib")


def recorded_on_the_device(rank, folder):
    put = standin.install()
    loss, weight, returns = put(0.0), put(1), put([10.0, 20.0])

    def step(engine, batch):
        record_loss("by batch", loss)
        record_loss("by weight", loss, weight=weight)
        record_metric("return", returns)
        record_metric("most", returns, reduction="max")
        loss.add_(10), weight.add_(2), returns.add_(10)

    trainer = Engine(step)
    with setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([torch.zeros(9), torch.zeros(1)])
        return list(stats.waits)


def test_recording_never_waits_for_the_device(folder):
    assert on_standin(recorded_on_the_device, folder) == [[]]
    keys = ("loss-train/by batch", "loss-train/by weight", "metrics-train/return", "metrics-train/most")
    assert [read_run(folder).scalars(key) for key in keys] == [[(2, value)] for value in (1, 7.5, 20, 30)]


def with_bugs(rank, folder):
    put = standin.install()
    torch.autograd.set_multithreading_enabled(False)  # So that a wait in a gradient's hook is noticed too.
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Threshold(math.inf, 1))
    model[0].weight, model[0].bias = (torch.nn.Parameter(put(torch.ones(*shape))) for shape in ((2, 2), (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0, foreach=False)
    batches = [put(torch.ones(1, 2))] * 12

    def step(engine, batch):
        model[1].value = math.nan if engine.state.iteration == 23 else 1
        loss = model[0](batch).sum() + model(batch).sum()
        loss.backward()
        optimizer.step()
        return loss

    trainer = Engine(step)
    options = {"trackers": "jsonl", "model": model, "monitors": [ActivationMonitor(model, keep_batch=True)]}
    with our_warnings(), setup_tracking(folder, trainer, optimizer, **options):
        trainer.run(batches, max_epochs=2)
        return list(stats.waits)


def test_the_checks_and_the_activation_monitor_wait_for_nothing(folder):
    assert on_standin(with_bugs, folder) == [[]]
    found = {finding["kind"]: finding["message"] for finding in read_run(folder).findings}
    assert found.keys() >= {"stale_gradients", "no_update", "nonfinite"}
    assert "at iteration 23. It was born in the forward pass of '1' (Threshold)" in found["nonfinite"]
