"""Ranks that are out of step. A wait for the default timeout of a minute would pass each test's deadline."""

import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import TensorboardLogger
from torch.nn.parallel import DistributedDataParallel

from ignite_trackers import (
    DistributedReducer,
    MemoryTracker,
    MetricLogger,
    MetricLoggingHandler,
    Monitor,
    read_run,
    setup_tracking,
)
from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed import mailbox, store, wire
from ignite_trackers.distributed.store import Channel
from tests.distributed.training import (
    ddp_engine,
    keys_in_the_store,
    keys_left,
    set_patience,
    summary,
    watch_collectives,
)
from tests.support.engines import echo, reduced
from tests.support.events import EventFiles
from tests.support.processes import free_port, run_ranks

ITERATION = Events.ITERATION_COMPLETED
SUMS = {"n": "sum"}
QUICK = {"deadline": 40}


def counting(rank):
    return Engine(lambda engine, batch: {"n": 1, "value": 1000 * rank + engine.state.iteration})


def meet_after_each_epoch(rank, trainer, pause):
    """Rank 1 reaches the window's end only after the barrier, and then after a pause."""
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: dist.barrier())
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: time.sleep(pause * rank))


def uneven_shards(rank, folder, stock, pause):
    trainer, keys_before = counting(rank), keys_in_the_store()
    meet_after_each_epoch(rank, trainer, pause)
    if stock:
        DistributedReducer(reductions=SUMS).attach(trainer, ITERATION(every=50))
        logger = TensorboardLogger(str(folder / ("other" if rank else "run")))
        logger.attach(trainer, MetricLoggingHandler("train"), ITERATION(every=50) | Events.COMPLETED)
    else:
        logger = setup_tracking(folder / "run", trainer, None, None, 50, trackers="tensorboard", reductions=SUMS)
    with logger:
        trainer.run([0] * (100 - rank), max_epochs=10)
    return keys_left(keys_before, allowed=29 if stock else 0)


@pytest.mark.parametrize("pause", [0, 1.5])
@pytest.mark.parametrize("stock", [False, True])
def test_shards_of_100_and_99_with_a_barrier(tmp_path, stock, pause):
    for new_keys, warned in run_ranks(uneven_shards, 2, tmp_path, stock, pause, **QUICK):
        assert warned == []
        assert new_keys < (30 if stock else 1)  # That reducer is still attached. All its windows would be over 100.
    events = EventFiles(tmp_path / "run")
    assert events.scalars("loss-train/value")[:19] == [(step, 500 + step - 24.5) for step in range(50, 1000, 50)]
    assert sum(count for _, count in events.scalars("loss-train/n")) == 1990
    assert events.steps("loss-train/n") == sorted(events.steps("loss-train/n"))
    assert not events.keys("health-train/missing")


def joined(rank, folder, shorter, stock):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    trainer = Engine(lambda engine, batch: model(torch.ones(1)).sum().backward() or {"n": 1})
    if stock:
        DistributedReducer(reductions=SUMS).attach(trainer, ITERATION(every=5))
        logger = TensorboardLogger(str(folder / str(rank)))
        logger.attach(trainer, MetricLoggingHandler("train"), ITERATION(every=5) | Events.COMPLETED)
    else:
        logger = setup_tracking(folder / "0", trainer, None, None, 5, trackers="tensorboard", reductions=SUMS)
    with logger:
        for _ in range(3):
            with model.join():
                trainer.run([0] * (10 if rank == shorter else 23))


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("shorter", [0, 1])
def test_uneven_shards_under_join(tmp_path, shorter, stock):
    assert run_ranks(joined, 2, tmp_path, shorter, stock, **QUICK) == [(None, [])] * 2
    counts = [count for _, count in EventFiles(tmp_path / "0").scalars("loss-train/n")]
    one_run = [10, 10, 13] if shorter == 0 else [10, 10, 5, 5, 3]
    assert counts[-len(one_run) :] == one_run


def guarded(rank, folder, synced):
    trainer, evaluators = ddp_engine() if synced else echo(), {"val": echo(), "test": echo()}
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: [each.run([5]) for each in evaluators.values()])
    if rank == 0:
        logger = setup_tracking(folder, trainer, None, evaluators, 2, trackers="jsonl")
    trainer.run([1] * 4, max_epochs=3)
    if rank == 0:
        logger.close()


@pytest.mark.parametrize("synced", [True, False])
def test_setup_tracking_under_a_rank_guard(tmp_path, synced):
    (warning,) = run_ranks(guarded, 2, tmp_path, synced, **QUICK)[0].warnings
    assert "not under `if rank == 0`" in warning
    run = read_run(tmp_path)
    assert run.scalars("loss-train/loss") == [(step, 1) for step in range(2, 13, 2)]
    assert run.scalars("loss-test/loss") == [(4, 5), (8, 5), (12, 5)]


def evaluates_on_rank_0(rank, folder):
    trainer, evaluator = ddp_engine(), echo()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: rank or evaluator.run([5]))
    with setup_tracking(folder, trainer, None, evaluator, 2, trackers="jsonl"):
        trainer.run([rank] * 2, max_epochs=2)


def test_closing_does_not_wait_for_an_evaluator_that_the_other_ranks_never_ran(tmp_path):
    (warning,) = run_ranks(evaluates_on_rank_0, 2, tmp_path, **QUICK)[0].warnings
    assert "never ran there" in warning
    run = read_run(tmp_path)
    assert (run.scalars("loss-train/loss"), run.scalars("loss-val/loss")) == ([(2, 0.5), (4, 0.5)], [(2, 5), (4, 5)])


def far_behind(rank):
    engine = counting(rank)
    windows = reduced(engine, ITERATION(every=10), timeout=1)
    engine.add_event_handler(ITERATION, lambda: time.sleep(rank * (0.06 if engine.state.iteration < 11 else 0.2)))
    engine.run([0] * 20)
    return [(window.losses["value"], window.partial) for window in windows]


def test_a_rank_that_is_further_behind_than_the_timeout_but_moves_is_waited_for():
    assert run_ranks(far_behind, 2, **QUICK) == [([(505.5, False), (515.5, False)], [])] * 2


def written_in_the_background(rank, folder):
    trainer, memory = echo(), MemoryTracker()
    trainer.add_event_handler(Events.STARTED, lambda: time.sleep(1.5 * rank))
    seen = []
    # Rank 0 stays in its second step, so no event of its engine can be what writes the first window.
    stay = lambda: rank or seen.append(wait_until(lambda: memory.scalars("loss-train/loss"), 20))  # noqa: E731
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), stay)
    with setup_tracking(folder, trainer, None, None, 1, trackers=[memory]):
        trainer.run([rank] * 2)
    return seen, memory.scalars("loss-train/loss")


def test_our_logger_writes_a_late_window_without_an_event(tmp_path):
    assert run_ranks(written_in_the_background, 2, tmp_path, **QUICK)[0] == (([True], [(1, 0.5), (2, 0.5)]), [])


def back_in_step(rank):
    collectives, engine = [], ddp_engine()
    watch_collectives(lambda _: collectives.append(engine.state.iteration))
    stall = lambda: time.sleep(1.5 * rank)  # noqa: E731
    engine._process_function = lambda *args, step=engine._process_function: (
        step(*args),
        engine.state.iteration == 3 and stall(),
    )[0]
    windows = reduced(engine, ITERATION, reads=True)
    # From here on, a busy machine must not put them out of step again.
    engine.add_event_handler(Events.ITERATION_STARTED(once=5), lambda: setattr(Channel, "patience", lambda _: 20))
    engine.run([rank] * 200)
    return summary(windows), collectives


def test_ranks_that_are_in_step_again_go_back_to_one_collective():
    for (windows, collectives), warned in run_ranks(back_in_step, 2, **QUICK):
        assert (windows, warned) == ([(n, {"loss": 0.5}, []) for n in range(1, 201)], [])
        assert 3 not in collectives
        assert collectives[-20:] == list(range(181, 201))


def test_the_patience_for_a_roll_call_comes_back_slowly_after_a_wait_in_vain(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: now[0]))
    channel = Channel(None, [0, 1], 0)
    channel.note_wait_in_vain(1)
    patience = []
    for now[0] in (0, 1, 3600):
        patience.append(channel.patience())
    assert patience == [0, pytest.approx(store._SHARE_OF_TIME_FOR_WAITING), 1]


def by_the_clock(rank, folder):
    trainer = counting(rank)
    meet_after_each_epoch(rank, trainer, 0)
    trainer.add_event_handler(ITERATION, lambda: time.sleep(0.01))
    with setup_tracking(folder, trainer, log_every_secs=0.1, trackers="jsonl", reductions=SUMS):
        trainer.run([0] * (10 - rank), max_epochs=12)


def test_windows_by_the_clock_with_uneven_shards(tmp_path):
    assert run_ranks(by_the_clock, 2, tmp_path, **QUICK) == [(None, [])] * 2
    counts = read_run(tmp_path).scalars("loss-train/n")
    assert (sum(count for _, count in counts), len(counts) > 3) == (12 * 19, True)


def saves_while_another_rank_is_behind(rank, folder):
    trainer, states = echo(), []
    meet_after_each_epoch(rank, trainer, 0)
    with setup_tracking(folder, trainer, None, None, 4, trackers="jsonl") as logger:
        trainer.add_event_handler(ITERATION(every=4), lambda: states.append(logger.state_dict()))
        trainer.run([1] * (4 - rank), max_epochs=2)
    return states[0]["windows"]["train"]["seen"]


def test_a_checkpoint_does_not_wait_for_a_late_window(tmp_path):
    assert run_ranks(saves_while_another_rank_is_behind, 2, tmp_path, **QUICK)[0] == ({"weight": 8}, [])
    assert read_run(tmp_path).scalars("throughput-train/samples_seen") == [(4, 8), (8, 14)]


def resumed_without_the_loggers_state(rank, folder):
    for done in (0, 4):
        trainer = echo()
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), lambda: time.sleep(0.3 * rank))
        with setup_tracking(folder, trainer, None, None, 4, trackers="jsonl"):
            trainer.load_state_dict({"iteration": done, "epoch_length": 8, "max_epochs": 1})
            trainer.run([rank + done] * 8)


def test_a_window_that_came_a_moment_late_belongs_before_the_checkpoint_of_its_iteration(tmp_path):
    run_ranks(resumed_without_the_loggers_state, 2, tmp_path, **QUICK)
    assert read_run(tmp_path).scalars("loss-train/loss") == [(4, 0.5), (8, 4.5)]


def meters(rank):
    metrics, totals = MetricLogger(), []
    for pause in (1.5, 0, 0):
        time.sleep(pause * rank)
        metrics.update(a=rank + 1)
        metrics.synchronize_between_processes()
        totals.append(metrics.a.total)
    return totals


def test_meters_wait_for_a_slow_rank():
    assert run_ranks(meters, 2, **QUICK) == [([3, 6, 9], [])] * 2


class Watching(Monitor):
    def on_window(self, means):
        return {"seen": means.losses["loss"]}


def merges(rank, folder, pause):
    unpacked, unpack = [], wire.unpack
    wire.unpack = lambda *args: unpacked.append(1) or unpack(*args)
    trainer = echo()
    trainer.add_event_handler(Events.STARTED, lambda: time.sleep(pause * (rank == 1)))
    with setup_tracking(folder, trainer, None, None, 2, trackers="jsonl", monitors=[Watching()] * (rank == 2)):
        trainer.run([rank] * 6)
    return bool(unpacked)


@pytest.mark.parametrize("pause", [0, 1.5])
def test_a_rank_that_reads_no_result_merges_nothing(tmp_path, pause):
    assert run_ranks(merges, 3, tmp_path, pause, **QUICK) == [(True, []), (False, []), (True, [])]


def beside_a_blocked_thread(rank):
    engine, store = echo(), dist.distributed_c10d._get_default_store()
    other_connection = store.clone()
    waiter = threading.Thread(target=store.wait, args=([f"never {rank}"], timedelta(seconds=50)))
    waiter.start()
    time.sleep(0.1)
    windows = reduced(engine, ITERATION, reads=True, timeout=5)
    engine.run([rank] * 3)
    other_connection.set(f"never {rank}", "now")
    waiter.join()
    return summary(windows)


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch can't give us a connection of our own")
def test_a_thread_that_blocks_in_the_store_holds_nothing_up():
    assert run_ranks(beside_a_blocked_thread, 2, **QUICK) == [([(n, {"loss": 0.5}, []) for n in (1, 2, 3)], [])] * 2


class PlainStore(dist.Store):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)


def on_another_store(rank, folder, plain):
    store = dist.FileStore(str(folder / "store"), 2)
    store = PlainStore(store) if plain else store
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    engine = echo()
    windows = reduced(engine, ITERATION, reads=True)
    engine.run([rank] * 2)
    dist.barrier()
    return [window.losses["loss"] for window in windows]


def test_a_file_store(tmp_path):
    assert run_ranks(on_another_store, 2, tmp_path, False, **QUICK) == [([0.5, 0.5], [])] * 2


def test_a_store_without_compare_set_is_named_as_the_cause(tmp_path):
    for rank, (means, (warning,)) in enumerate(run_ranks(on_another_store, 2, tmp_path, True, **QUICK)):
        assert means == [rank, rank]
        assert "compare_set" in warning
        assert "died" not in warning


def destroys_the_group_first(rank, folder, ports):
    dist.barrier()
    dist.destroy_process_group()
    for attempt, port in enumerate(ports):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        trainer = echo()
        trainer.add_event_handler(Events.STARTED, lambda: time.sleep(1.5 * rank))
        with setup_tracking(folder / str(attempt), trainer, trackers="jsonl"):
            trainer.run([rank])
            dist.destroy_process_group()


def test_a_late_window_outlives_the_process_group(tmp_path):
    assert run_ranks(destroys_the_group_first, 2, tmp_path, [free_port(), free_port()], **QUICK) == [(None, [])] * 2
    assert [read_run(tmp_path / name).scalars("loss-train/loss") for name in "01"] == [[(1, 0.5)]] * 2


def writer_outside_the_group(rank, folder, calls):
    group = dist.new_group([1, 2])
    if rank or calls:
        setup_tracking(folder, echo(), group=group, trackers="jsonl").close()


@pytest.mark.parametrize("calls", [False, True])
def test_a_group_without_the_writing_rank(tmp_path, calls):
    warned = [outcome.warnings for outcome in run_ranks(writer_outside_the_group, 3, tmp_path, calls)]
    assert list(map(len, warned)) == [calls, 1, 0]
    assert "Pass rank=1" in warned[1][0]


def changing_keys(rank):
    sizes = watch_collectives()
    set_patience()
    engine = Engine(lambda engine, batch: {f"key {rank} {batch}": batch})
    windows = reduced(engine, ITERATION, reads=True)
    engine.run(range(100, 300))
    return len(set(sizes)), windows[-1].losses, len(windows[-1].window.keys)


def test_keys_that_keep_changing_cost_the_same_in_every_window():
    assert run_ranks(changing_keys, 2) == [((1, {"key 0 299": 299, "key 1 299": 299}, 3), [])] * 2


def evaluates(rank, folder, by_iteration):
    trainer = counting(rank)
    evaluator = Engine(lambda engine, _: time.sleep(0 if by_iteration else 0.1) or trainer.state.iteration)
    trainer.add_event_handler(
        ITERATION(every=5) if by_iteration else Events.EPOCH_COMPLETED, lambda: evaluator.run([0] * 20)
    )
    with setup_tracking(folder, trainer, None, evaluator, 10, trackers="jsonl", reductions=SUMS, timeout=1):
        trainer.run([0] * (10 - rank), max_epochs=2)


def test_a_rank_that_is_in_a_long_evaluation_is_not_silent(tmp_path):
    assert run_ranks(evaluates, 2, tmp_path, False, **QUICK) == [(None, [])] * 2
    assert sum(count for _, count in read_run(tmp_path).scalars("loss-train/n")) == 38


def test_evaluations_by_iteration_pair_up_across_uneven_epochs(tmp_path):
    run_ranks(evaluates, 2, tmp_path, True, **QUICK)
    assert read_run(tmp_path).scalars("loss-val/loss") == [(step, step) for step in (5, 10, 15, 20)]


def writer_far_behind(rank, folder):
    mailbox._MOST_KEPT = 2
    trainer = counting(rank)
    trainer.add_event_handler(ITERATION, lambda: time.sleep(0.05 if rank else 0.15))
    with setup_tracking(folder, trainer, None, None, 1, trackers="jsonl", reductions=SUMS, timeout=1):
        trainer.run([0] * 40)


def test_parts_stay_for_a_writer_that_is_further_behind_than_the_timeout(tmp_path):
    assert run_ranks(writer_far_behind, 2, tmp_path, **QUICK) == [(None, [])] * 2
    assert read_run(tmp_path).scalars("loss-train/n") == [(step, 2) for step in range(1, 41)]


def asked_only_at_the_end(rank):
    engine, reducer = echo(), DistributedReducer()
    reducer.attach(engine, ITERATION(every=2))
    engine.add_event_handler(Events.STARTED, lambda: time.sleep(1.5 * (rank == 0)))
    engine.run([rank] * 4)
    return reducer.result.losses, reducer.result.partial


def test_the_result_after_a_run_is_the_same_on_every_rank():
    assert run_ranks(asked_only_at_the_end, 2, **QUICK) == [(({"loss": 0.5}, False), [])] * 2


def fails_after_an_evaluation(rank, folder):
    trainer, evaluator = ddp_engine(), echo()
    trainer.add_event_handler(ITERATION(once=2), lambda: rank or (evaluator.run([1]), 1 / 0))
    logger = setup_tracking(folder, trainer, None, evaluator, trackers="jsonl")
    if rank:
        trainer.run([1] * 2)
    else:
        with pytest.raises(ZeroDivisionError), logger:
            trainer.run([1] * 2)
    dist.barrier()


def test_after_an_error_no_engines_late_window_is_waited_for(tmp_path):
    run_ranks(fails_after_an_evaluation, 2, tmp_path, **QUICK)
    assert read_run(tmp_path).scalars("loss-val/loss") == [(2, 1)]
