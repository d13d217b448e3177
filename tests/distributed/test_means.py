import contextlib
import gc
import io
import math
import os
import random
import signal
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import TensorboardLogger
from torch.utils.data import DataLoader, DistributedSampler

from ignite_trackers import (
    MetricLogger,
    MetricLoggingHandler,
    SmoothedValue,
    TrackerLogger,
    add_time_handlers,
    read_run,
    setup_tracking,
)
from ignite_trackers.distributed.store import Connection
from ignite_trackers.windows.window import Window
from tests.distributed.training import ddp_engine, set_patience, summary, watch_collectives
from tests.support.engines import batch, echo, reduced, weighed
from tests.support.events import EventFiles
from tests.support.processes import needs_fully_shard, run_ranks

ITERATION = Events.ITERATION_COMPLETED


def matching(rank):
    engine = weighed()
    windows = reduced(engine, ITERATION)
    engine.run(
        [
            [batch(9, loss=1), batch(1, a=1, b=100), batch(1, b=100), batch(1, a=1)],
            [batch(1, loss=3), batch(1, b=100, a=1), batch(1, c=5), batch(1, a=3, late=7)],
        ][rank]
    )
    return [window.losses for window in windows]


def test_meters_are_weighted_and_matched_by_name():
    for outcome in run_ranks(matching, 2):
        assert outcome == ([{"loss": 1.2}, {"a": 1, "b": 100}, {"b": 100, "c": 5}, {"a": 2, "late": 7}], [])


REDUCTIONS = {"sum": "sum", "min": "min", "max": "max"}


def random_split(seed, world):
    """Samples, and each rank's batches of them."""
    rng = random.Random(seed)
    samples = [rng.lognormvariate(0, 3) for _ in range(rng.randint(1, 400))]
    shards, left = [[] for _ in range(world)], list(samples)
    while left:
        size = rng.choice([1, 1, 2, 30])
        rng.choice(shards).append(torch.tensor(left[:size], dtype=torch.float64))
        left = left[size:]
    return samples, shards


def any_split(rank, world):
    def step(engine, samples):
        losses = [(name, getattr(samples, name)()) for name in ("mean", *REDUCTIONS)]
        return {"loss_dict": dict(random.sample(losses, len(losses)))}

    results = []
    for seed in range(25):
        engine = Engine(step)
        event = [Events.COMPLETED, ITERATION(every=1 + seed % 7)][seed % 3 > 0]
        windows = reduced(engine, event, reductions=REDUCTIONS)
        engine.run(iter(random_split(seed, world)[1][rank]))
        results.append(Window.of_several([window.window for window in windows]).read().section("loss"))
    return results


@pytest.mark.parametrize("world", [1, 2, 4])
def test_any_split_of_the_samples_gives_the_same_result(world):
    for results, warned in run_ranks(any_split, world, world):
        assert not warned
        for seed, losses in enumerate(results):
            samples, _ = random_split(seed, world)
            total = math.fsum(samples)
            expected = {"mean": total / len(samples), "sum": total, "min": min(samples), "max": max(samples)}
            assert losses == pytest.approx(expected, rel=1e-12)


def uneven_shards(rank):
    engine = echo()
    windows = reduced(engine, Events.COMPLETED)
    engine.run(iter([[1, 2, 3], [4, 5], []][rank]))
    return [window.losses for window in windows]


def test_shards_of_three_two_and_no_batches():
    assert run_ranks(uneven_shards, 3) == [([{"loss": 3}], [])] * 3


def beside_ddp(rank, folder):
    collectives = watch_collectives()
    set_patience()
    engine, every, store = ddp_engine(), ITERATION(every=2), dist.distributed_c10d._get_default_store()
    logger = TensorboardLogger(folder) if rank == 0 else None
    if logger:
        logger.attach(engine, MetricLoggingHandler("train"), every | Events.COMPLETED)
    windows = reduced(engine, every)
    key_counts = []
    engine.add_event_handler(
        ITERATION(once=[5, 39]), lambda: windows[-1].losses and key_counts.append(store.num_keys())
    )
    engine.run([{"loss_dict": {f"l{n}": rank + step for n in range(100)}} for step in range(1, 42)])
    if logger:
        logger.close()
    return len(collectives), key_counts[1] - key_counts[0]


@pytest.mark.parametrize("world", [2, 4])
def test_beside_ddp_with_a_handler_on_rank_0(tmp_path, world):
    for (collectives, new_keys), warned in run_ranks(beside_ddp, world, str(tmp_path)):
        assert (collectives, warned) == (21, [])
        assert new_keys <= 8  # Of 17 rounds, one may be open and one not yet deleted.
    offset = (world - 1) / 2
    expected = [(step, step - 0.5 + offset) for step in range(2, 41, 2)] + [(41, 41 + offset)]
    assert EventFiles(tmp_path).scalars("loss-train/l99") == expected


def several_engines(rank):
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    trainer, evaluator, paired, solo = ddp_engine(), echo(), echo(), echo()
    plans = {"train": (trainer, ITERATION(every=2), {}), "val": (evaluator, Events.COMPLETED, {})}
    plans["pair"] = (paired, Events.COMPLETED, {"group": pairs[rank // 2]})
    plans["solo"] = (solo, Events.COMPLETED, {"local": True})
    names = list(plans)[:: 1 if rank % 2 else -1]
    windows = {name: reduced(*plans[name][:2], **plans[name][2]) for name in names}

    @trainer.on(ITERATION(every=3))
    def evaluate():
        if rank == 0:
            solo.run([7])
        evaluator.run([100 * trainer.state.iteration + rank])
        paired.run([rank])

    trainer.run([1, 2, 3, 4, 5, 6])
    return {name: [window.losses["loss"] for window in windows[name]] for name in plans}


def test_engines_runs_and_groups_keep_their_own_windows():
    for rank, (means, warned) in enumerate(run_ranks(several_engines, 4)):
        pair, solo = [0.5 if rank < 2 else 2.5] * 2, [] if rank else [7, 7]
        assert means == {"train": [1.5, 3.5, 5.5], "val": [301.5, 601.5], "pair": pair, "solo": solo}
        assert not warned


def culprits(rank):
    def loader():
        for iteration in range(1, 5):
            time.sleep(0.05 * rank)
            yield math.nan if (rank, iteration) in [(1, 2), (0, 3)] else 1.0

    engine = ddp_engine()
    add_time_handlers(engine)
    windows = reduced(engine, Events.COMPLETED)
    engine.run(loader())
    return windows[0].slowest_rank


def test_the_first_nan_and_the_slowest_rank_are_named():
    nan = "'loss' was NaN or infinite at iteration 2 on rank 1. Look at that step, and at the update before it."
    assert run_ranks(culprits, 2) == [(1, [nan]), (1, [])]


def padded(rank):
    samples, trainer, evaluator = torch.ones(297), Engine(lambda engine, x: x.mean()), echo()
    reduced(trainer, ITERATION(every=2))
    reduced(evaluator, Events.COMPLETED)
    trainer.run(DataLoader(samples[:99], 32, sampler=DistributedSampler(samples[:99])))
    for _ in range(2):
        evaluator.run(DataLoader(samples, 32, sampler=DistributedSampler(samples, shuffle=False)))


def test_padded_evaluation_warns_once_and_training_not_at_all():
    (warning,) = [text for outcome in run_ranks(padded, 2) for text in outcome.warnings]
    assert "pads 297 samples to 298, so 1 of them are counted twice" in warning


def dtensors(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)

    def step(engine, samples):
        model(torch.ones(1, 2)).sum().backward()
        placed = {"sum": (rank + 1.0, Partial()), "avg": (rank + 1.0, Partial("avg")), "whole": (5.0, Replicate())}
        return {key: DTensor.from_local(torch.tensor(value), mesh, [how]) for key, (value, how) in placed.items()}

    engine = Engine(step)
    windows = reduced(engine, Events.COMPLETED)
    engine.run([torch.ones(9 if rank else 1)] * 2)
    if rank == 0:
        alone = echo()
        with TensorboardLogger(folder) as logger:
            logger.attach(alone, MetricLoggingHandler("t"), ITERATION)
            alone.run([engine.state.output])
    return windows[0].losses


@needs_fully_shard
def test_dtensors_beside_fsdp(tmp_path):
    first, second = run_ranks(dtensors, 2, str(tmp_path))
    assert first.value == second.value == {"sum": 3, "avg": 1.5, "whole": 5}
    assert EventFiles(tmp_path).last_scalars("loss-t/") == {"sum": 1, "avg": 1, "whole": 5}
    assert ["this rank's share" in text for text in first.warnings] == [True, True]


def transform_on_one_rank(rank, folder):
    engine = echo()
    reduced(engine, Events.COMPLETED)
    with TensorboardLogger(f"{folder}/{rank}") as logger:
        if rank == 0:
            logger.attach(engine, MetricLoggingHandler("t", output_transform=lambda pair: pair[0]), Events.COMPLETED)
        engine.run([(rank, None)])


def test_a_transform_that_one_rank_has_is_pointed_out(tmp_path):
    (warning,) = run_ranks(transform_on_one_rank, 2, str(tmp_path))[0].warnings
    assert "Give the output_transform to the DistributedReducer" in warning


def by_the_clock(rank):
    engine, now = ddp_engine(), [0.0]
    time.perf_counter = lambda: now[0]
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: now.append(now.pop() + (1 if rank == 0 else 1.7)))
    windows = reduced(engine, ITERATION, every_secs=20)
    engine.run([rank] * 70)
    return summary(windows)


def test_ranks_with_different_clocks_agree_on_the_cadence():
    expected = [(iteration, {"loss": 0.5}, []) for iteration in (20, 40, 60, 70)]
    assert run_ranks(by_the_clock, 2) == [(expected, [])] * 2


def plain_loop(rank):
    metrics, single = MetricLogger(), SmoothedValue()
    metrics.update(**[{"a": 1, "b": 100}, {"c": 5, "b": 100, "a": 3}][rank])
    single.update(*[(1, 9), (3, 1)][rank])
    for _ in range(2):
        metrics.synchronize_between_processes()
        single.synchronize_between_processes()
    twice = {name: (meter.global_avg, meter.count) for name, meter in metrics.meters.items()}
    metrics.update(a=5)
    metrics.synchronize_between_processes()
    return twice, single.global_avg, metrics.a.global_avg


def test_synchronizing_twice_is_synchronizing_once():
    expected = ({"a": (2, 2), "b": (100, 2), "c": (5, 1)}, 1.2, 3.5)
    assert run_ranks(plain_loop, 2) == [(expected, [])] * 2


def hasty_host(rank):
    engine = echo()
    windows = reduced(engine, ITERATION)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: time.sleep(0.1 * (rank == 0)))
    wait_for = Connection.wait_for

    def slowly(connection, key):
        time.sleep(0.2)
        return wait_for(connection, key)

    if rank == 1:
        Connection.wait_for = slowly
    dist.barrier()
    engine.run([rank])
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return summary(windows)


def test_rank_0_may_leave_as_soon_as_its_run_has_ended():
    assert run_ranks(hasty_host, 2, killed=[0])[1] == ([(1, {"loss": 0.5}, [])], [])


def printed(rank):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        list(MetricLogger().log_every([0], 1))
    return bool(out.getvalue())


def test_only_rank_0_prints():
    assert [outcome.value for outcome in run_ranks(printed, 2)] == [True, False]


def metrics_of_two_ranks(rank, folder):
    engine = Engine(lambda engine, batch: engine.state.metrics.update(own=10 + rank) or batch[1])
    with setup_tracking(folder / str(rank), engine, rank=1, trackers=["jsonl"]):
        engine.run([(torch.zeros((9, 1)[rank]), {"metrics_dict": {"m": (1, 3)[rank]}, "timings_dict": {"t": rank}})])


def test_metrics_are_weighted_state_metrics_are_not_reduced_and_rank_1_can_write(tmp_path):
    run_ranks(metrics_of_two_ranks, 2, tmp_path)
    run = read_run(tmp_path / "1")
    keys = ("metrics-train/m", "metrics-train/own", "timing-train/t")
    assert [run.scalars(key) for key in keys] == [[(1, 1.2)], [(1, 11)], [(1, 0.5)]]
    assert not (tmp_path / "0").exists()


def late_key(rank):
    engine = echo()
    windows = reduced(engine, ITERATION(every=200))
    engine.run([{"loss_dict": {"a": 1.0, **({"late": n} if rank and n >= 500 else {})}} for n in range(1, 801)])
    return [window.losses.get("late") for window in windows]


def test_a_key_that_starts_in_the_middle_of_a_window_on_one_rank():
    assert run_ranks(late_key, 2) == [([None, None, 550, 700.5], [])] * 2


def handler_alone(rank, folder):
    engine = ddp_engine()
    if rank == 0:
        (logger := TrackerLogger(folder)).attach(engine, MetricLoggingHandler("t"))
    engine.run([rank + 1] * 3)
    rank or logger.close()


def test_our_logger_on_rank_0_with_no_reducer_beside_ddp(tmp_path):
    assert run_ranks(handler_alone, 2, tmp_path) == [(None, [])] * 2
    assert read_run(tmp_path).scalars("loss-t/loss") == [(1, 1), (2, 1), (3, 1)]


def batches_kept(rank, folder):
    set_patience()
    gc.disable()  # As large jobs do, so that no rank holds up the others with a collection.
    model, references = torch.nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, _):
        references.append(weakref.ref(batch := torch.rand(4, 2)))
        (loss := torch.nn.functional.cross_entropy(model(batch), torch.arange(4) % 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        evaluator.run([batch])
        return loss.item()

    trainer, evaluator = Engine(step), Engine(lambda engine, batch: 1.0)
    with setup_tracking(folder, trainer, optimizer, evaluator, 1, model=model, trackers="jsonl"):
        trainer.run(range(20))
    return [index for index, reference in enumerate(references[:-1]) if reference() is not None]


@pytest.mark.parametrize("world", [1, 2])
def test_a_steps_tensors_are_freed_without_the_garbage_collector(folder, world):
    assert [outcome.value for outcome in run_ranks(batches_kept, world, folder)] == [[]] * world
