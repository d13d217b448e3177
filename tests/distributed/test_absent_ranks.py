import json
import os
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events

from ignite_trackers import (
    MemoryTracker,
    MetricLogger,
    TrackerError,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from ignite_trackers.core.threads import Worker, wait_until
from tests.distributed.training import ddp_engine, summary
from tests.support.engines import echo, reduced
from tests.support.processes import run_ranks

ITERATION = Events.ITERATION_COMPLETED
TIMEOUT = 2.5


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def reducer_on_rank_0(rank):
    engine = ddp_engine()
    windows = reduced(engine, ITERATION, timeout=TIMEOUT) if rank == 0 else []
    engine.run([rank] * 100)
    return summary(windows)


def test_a_rank_that_never_attached_costs_one_timeout():
    first, _ = run_ranks(reducer_on_rank_0, 2)  # A timeout for each window would pass the deadline.
    assert first.value == [(iteration, {"loss": 0}, [1]) for iteration in range(1, 101)]
    (warning,) = first.warnings
    assert "No answer from rank 1" in warning
    assert "not attached there" in warning


def evaluator_on_rank_0(rank):
    trainer, evaluator = ddp_engine(), echo()
    evaluations = reduced(evaluator, Events.COMPLETED, timeout=TIMEOUT)
    windows = reduced(trainer, ITERATION, timeout=30)
    if rank == 0:
        trainer.add_event_handler(Events.STARTED | ITERATION, lambda: evaluator.run([100]))
    trainer.run([rank] * 40)
    return summary(windows), summary(evaluations)


def test_an_evaluator_on_rank_0_leaves_the_trainer_exact():
    first, second = run_ranks(evaluator_on_rank_0, 2)
    assert first.value[0] == second.value[0] == [(iteration, {"loss": 0.5}, []) for iteration in range(1, 41)]
    assert first.value[1] == [(1, {"loss": 100}, [1])] * 41
    assert (len(first.warnings), second.warnings) == (1, [])


def killed(rank, victim, backend):
    engine = echo()
    windows = reduced(engine, ITERATION, reads=True, timeout=TIMEOUT, backend=backend)
    dist.barrier()
    if rank == victim:
        engine.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: (time.sleep(0.5), die()))
    engine.run([rank] * 100)
    return summary(windows)


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_the_ranks_that_outlive_one_go_on_together(backend):
    for outcome in filter(None, run_ranks(killed, 4, 3, backend, killed=[3])):
        assert outcome.value[1] == (2, {"loss": 1.5}, [])
        assert 3 in outcome.value[2][2]
        assert outcome.value[-1] == (100, {"loss": 1}, [3])
        assert any("No answer from rank 3" in text and "died" in text for text in outcome.warnings)
        assert len(outcome.warnings) == 1


def test_the_death_of_the_stores_host():
    _, survivor = run_ranks(killed, 2, 0, None, killed=[0])
    assert survivor.value[2:] == [(iteration, {"loss": 1}, [0]) for iteration in range(3, 101)]
    (warning,) = survivor.warnings
    assert "rank 0, has ended or died" in warning


def stalled(rank, every_secs):
    engine = ddp_engine()
    windows = reduced(engine, ITERATION, every_secs, timeout=TIMEOUT)

    def step_then_stall(engine, batch, step=engine._process_function):
        step(engine, batch)
        time.sleep(TIMEOUT + 2 if (rank, engine.state.iteration) == (1, 2) else 0.01)
        return batch

    engine._process_function = step_then_stall
    engine.run([rank] * 8)
    return summary(windows)


@pytest.mark.parametrize("every_secs", [None, 0.001])
def test_a_rank_that_stalls_is_named_and_takes_part_again(every_secs):
    for rank, (windows, warned) in enumerate(run_ranks(stalled, 2, every_secs)):
        whole = [(iteration, {"loss": 0.5}, []) for iteration in range(1, 9)]
        assert windows == [whole[0], (2, {"loss": rank}, [1 - rank]), *whole[2:]]
        assert len(warned) == 1
        assert "rank 1" in warned[0]


def falls_behind(rank):
    engine = echo()
    windows = reduced(engine, ITERATION, reads=True, timeout=TIMEOUT)
    dist.barrier()
    engine.add_event_handler(ITERATION, lambda: time.sleep(0.02))
    if rank == 1:
        engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: time.sleep(TIMEOUT + 1.5))
    engine.run([1000 * rank + iteration for iteration in range(1, 201)])
    return summary(windows)


def test_a_rank_that_fell_many_windows_behind_catches_up_and_never_pairs_with_the_wrong_one():
    for rank, (windows, _) in enumerate(run_ranks(falls_behind, 2)):
        assert len(windows) == 200
        assert windows[2][2]
        assert not windows[-1][2]
        for iteration, losses, missing in windows:
            assert losses == {"loss": iteration + (1000 * rank if missing else 500)}


def frozen_host(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    engine, host = echo(), psutil.Process(pids[0])
    windows = reduced(engine, ITERATION, reads=True, timeout=TIMEOUT)
    engine.add_event_handler(ITERATION, lambda: time.sleep(0.02))
    if rank == 1:
        # The signal takes a moment to stop all threads, in which the store could still answer a roll call.
        engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: (host.suspend(), time.sleep(0.2)))
        engine.add_event_handler(ITERATION(once=5), host.resume)
    engine.run([1000 * rank + iteration for iteration in range(1, 101)])
    return summary(windows), wait_until(lambda: threading.active_count() == 1, 5)


def test_a_frozen_host_of_the_store_hangs_nobody():
    outcomes = run_ranks(frozen_host, 2)
    assert "is frozen" in outcomes[1].warnings[0]
    for rank, ((windows, threads_end), _) in enumerate(outcomes):
        assert windows[-1] == (100, {"loss": 600}, [])
        assert threads_end
        for iteration, losses, missing in windows:
            assert losses == {"loss": iteration + (1000 * rank if missing else 500)}


def one_evaluation_too_many(rank, folder):
    trainer, evaluator, by_hand = ddp_engine(), echo(), echo()
    windows = reduced(by_hand, Events.COMPLETED, timeout=TIMEOUT)

    @trainer.on(Events.EPOCH_COMPLETED | (Events.STARTED if rank == 0 else Events.INTERRUPT))
    def evaluate():
        evaluator.run([rank])
        dist.barrier() if trainer.state.epoch else None
        by_hand.run([1000 * rank + trainer.state.epoch])

    with setup_tracking(folder, trainer, None, evaluator, trackers=["jsonl"], timeout=TIMEOUT):
        trainer.run([0], max_epochs=40)
    return [window.losses["loss"] for window in windows]


def test_an_extra_run_on_one_rank_offsets_no_later_one(tmp_path):
    assert run_ranks(one_evaluation_too_many, 2, tmp_path)[0].value == [0, *range(501, 541)]
    assert read_run(tmp_path).scalars("loss-val/loss") == [(0, 0), *((step, 0.5) for step in range(1, 41))]


def one_run_too_many_outside_a_trainer(rank):
    engine = echo()
    windows = reduced(engine, Events.COMPLETED, reads=True, timeout=1)
    for epoch in range(rank, 40):
        dist.barrier() if epoch else None
        engine.run([1000 * rank + epoch])
    return [(window.losses["loss"], window.partial) for window in windows]


def test_a_rank_that_stays_a_run_behind_never_mixes_runs_and_costs_few_timeouts():
    for rank, (means, _) in enumerate(run_ranks(one_run_too_many_outside_a_trainer, 2, deadline=25)):
        assert means == [(1000 * rank + epoch, True) for epoch in range(rank, 40)]


def uneven(rank, folder):
    trainer = echo()
    with setup_tracking(folder, trainer, torch.optim.SGD([torch.ones(1)], 1), None, 10, trackers=["jsonl"]):
        trainer.run([rank] * (20, 35)[rank])


def test_the_batches_that_only_another_rank_has_get_a_step_of_their_own(tmp_path):
    run_ranks(uneven, 2, tmp_path)
    run = read_run(tmp_path)
    assert run.scalars("loss-train/loss") == [(10, 0.5), (20, 0.5), (35, 1)]
    assert run.scalars("lr-train/0") == [(10, 1), (20, 1)]


def strict(rank):
    engine = echo()
    if rank == 0:
        reduced(engine, ITERATION, timeout=0.5, strict=True)
        with pytest.raises(TrackerError) as raised:
            engine.run([1])
        return str(raised.value)


def test_strict_raises():
    assert "rank 1" in run_ranks(strict, 2)[0].value


def one_of_three_never_attached(rank, folder):
    engine = echo()
    dist.barrier()
    if rank < 2:
        with setup_tracking(folder, engine, log_every_iters=1, timeout=TIMEOUT, trackers=["jsonl"]):
            engine.run([rank] * 3)


def test_a_record_that_lacks_a_rank_is_marked(tmp_path):
    run_ranks(one_of_three_never_attached, 3, tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line.get("partial") for line in lines if "loss-train/loss" in line.get("scalars", {})] == [True] * 3
    assert read_run(tmp_path).scalars("health-train/missing_ranks") == [(1, 1), (2, 1), (3, 1)]


def interrupted_at_the_end(rank):
    def interrupted(*_):
        Worker.finish = finish
        raise KeyboardInterrupt

    engine, finish = echo(), Worker.finish
    windows = reduced(engine, ITERATION, timeout=TIMEOUT)
    dist.barrier()
    Worker.finish = interrupted
    with pytest.raises(KeyboardInterrupt):
        engine.run([rank])
    for _ in range(2):
        dist.barrier()
        engine.state.max_epochs = None
        engine.run([rank] * 2)
    return summary(windows)[-1]


def test_ctrl_c_while_the_reducers_thread_ends():
    assert run_ranks(interrupted_at_the_end, 2) == [((2, {"loss": 0.5}, []), [])] * 2


def meters_on_rank_0(rank, folder, sends):
    meters = MetricLogger()
    meters.update(loss=rank + 1)
    with TrackerLogger(folder, [memory := MemoryTracker()]) as logger:
        if rank == 0 and sends:
            meters.log_to(logger, 5, timeout=1)
        elif rank == 0:
            meters.synchronize_between_processes(timeout=1)
        dist.barrier()
    return meters.loss.global_avg, memory.scalars("loss")


@pytest.mark.parametrize("sends", [False, True])
def test_meters_go_on_without_a_rank_that_never_synchronizes(folder, sends):
    first, second = run_ranks(meters_on_rank_0, 2, folder, sends)
    assert (first.value, second) == ((1, [(5, 1)] if sends else []), ((2, []), []))
    assert ["rank 1" in warning for warning in first.warnings] == [True]
