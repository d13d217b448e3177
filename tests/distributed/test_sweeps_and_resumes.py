"""Several runs, passes and launches in the life of one job."""

import contextlib
import io
import json
import logging
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from ignite_trackers import LoopEngine, Monitor, TrackerLogger, read_run, record_loss, setup_tracking
from ignite_trackers.distributed import messages, roll_call
from tests.distributed.training import ddp_engine, keys_in_the_store, keys_left, set_patience, watch_collectives
from tests.support.engines import echo, reduced
from tests.support.events import EventFiles
from tests.support.processes import run_ranks
from tests.support.waiting import eventually

ITERATION = Events.ITERATION_COMPLETED
BACKENDS = pytest.mark.parametrize("backend", [None, "gloo"])


def sweep_with_a_failed_trial(rank, folder, first_to_fail, with_reducer):
    for trial in (1, 2):
        trainer = Engine(lambda engine, n: 1 / n)
        path = folder / str(trial)
        logger = setup_tracking(path, trainer, trackers="jsonl") if with_reducer else TrackerLogger(path, "jsonl")
        with contextlib.suppress(ZeroDivisionError), logger:
            logger.log({"a": 1}, 1)
            if trial == 1 and rank != first_to_fail:
                eventually(lambda: (folder / "1/metrics.jsonl").exists() and read_run(folder / "1").status == "failed")
            trainer.run([1, trial - 1])
            dist.barrier()


@pytest.mark.parametrize(("first_to_fail", "with_reducer"), [(0, True), (1, True), (0, False)])
def test_each_run_of_a_sweep_has_its_own_ending(tmp_path, first_to_fail, with_reducer):
    run_ranks(sweep_with_a_failed_trial, 2, tmp_path, first_to_fail, with_reducer)
    failed, healthy = read_run(tmp_path / "1"), read_run(tmp_path / "2")
    assert (failed.status, failed.error["rank"]) == ("failed", first_to_fail)
    assert (healthy.status, healthy.error, healthy.findings) == ("finished", None, [])


def sweep_with_a_lone_evaluation(rank, folder, backend):
    before = keys_in_the_store()
    for trial in range(4):
        trainer, evaluator = echo(), echo()
        if trial or rank == 0:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda _, evaluator=evaluator: evaluator.run([rank]))
        with setup_tracking(folder / str(trial), trainer, None, evaluator, trackers="jsonl", backend=backend):
            trainer.run([rank])
    return keys_left(before)


@BACKENDS
def test_each_run_of_a_sweep_pairs_afresh_and_leaves_no_key(tmp_path, backend):
    first, second = run_ranks(sweep_with_a_lone_evaluation, 2, tmp_path, backend)
    assert (first.value, len(first.warnings), second) == (0, 1, (0, []))
    means = [read_run(tmp_path / str(trial)).scalars("loss-val/loss") for trial in range(4)]
    assert means == [[(1, 0)], *[[(1, 0.5)]] * 3]


def called_off_too_late(rank, folder):
    """Rank 0 runs out of patience, but its call-off reaches the store only after the roll call's keys have gone."""
    before, trainer, propose = keys_in_the_store(), echo(), roll_call.RollCall._propose

    def slowly(call, connection, verdict):
        time.sleep(verdict == roll_call.OFF)
        return propose(call, connection, verdict)

    roll_call.RollCall._propose = slowly
    set_patience(0.1)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: (dist.barrier(), time.sleep(0.4 * rank)))
    with setup_tracking(folder, trainer, None, None, 1, trackers="jsonl"):
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: time.sleep(1))
        trainer.run([rank])
    return keys_left(before)


def test_a_call_off_that_comes_too_late_leaves_no_key(folder):
    assert run_ranks(called_off_too_late, 2, folder) == [(0, [])] * 2
    assert read_run(folder).scalars("loss-train/loss") == [(1, 0.5)]


def evaluates_elsewhere(rank, folder, timeout):
    trainer, evaluator = ddp_engine(), Engine(lambda engine, n: engine.state.metrics.update(score=7) or n)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: rank and evaluator.run([rank * trainer.state.epoch]))
    if timeout < 60:  # The first is written while training goes on.
        is_written = lambda: "loss-val/loss" in read_run(folder).keys()  # noqa: E731, SIM118
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), lambda: rank or eventually(is_written))
    with setup_tracking(folder, trainer, None, evaluator, 1, trackers="jsonl", timeout=timeout):
        trainer.run([1] * 2, max_epochs=2)


@pytest.mark.parametrize(("size", "timeout"), [(2, 60), (2, 3), (3, 60)])
def test_an_evaluator_that_the_writing_rank_never_runs_is_written(folder, size, timeout):
    (warning,) = run_ranks(evaluates_elsewhere, size, folder, timeout)[0].warnings
    assert "and not on rank 0, which writes" in warning
    run = read_run(folder)
    assert run.scalars("loss-val/loss") == [(2, size / 2), (4, size)]
    assert run.scalars("metrics-val/score") == [(2, 7), (4, 7)]


def evaluates_after_the_writer_has_closed(rank, folder):
    trainer, evaluator = echo(), echo()
    with setup_tracking(folder, trainer, None, evaluator, trackers="jsonl"):
        trainer.run([1])
        if rank:
            dist.barrier()
            evaluator.run([1])
    rank or dist.barrier()


def test_an_evaluation_that_comes_too_late_for_the_writer_is_not_lost_silently(folder):
    first, second = run_ranks(evaluates_after_the_writer_has_closed, 2, folder)
    assert (first.warnings, ["So it isn't logged" in text for text in second.warnings]) == ([], [True])


def uneven_passes(rank, folder, plain, every):
    trainer = LoopEngine() if plain else Engine(lambda engine, batch: record_loss("n", 1))
    with setup_tracking(folder, trainer, None, None, every, trackers="jsonl", reductions={"n": "sum"}):
        for number in (1, 2, 3):
            if plain:
                for _ in trainer.batches(range(6 + 2 * rank)):
                    record_loss("n", 1)
            else:
                trainer.state.max_epochs = number if number > 1 else None
                trainer.run(range(6 + 2 * rank), max_epochs=number)


@pytest.mark.parametrize(("plain", "every"), [(True, 4), (True, 1), (False, 4)])
def test_steps_rise_over_passes_of_uneven_shards(folder, plain, every):
    assert run_ranks(uneven_passes, 2, folder, plain, every) == [(None, [])] * 2
    steps, counts = zip(*read_run(folder).scalars("loss-train/n"), strict=True)
    assert (list(steps), sum(counts)) == (sorted(set(steps)), 42)


class Chatty(Monitor):
    def __init__(self):
        self.heard = []

    def before_close(self, engine):
        self.send_to_readers([dist.get_rank()])

    def on_rank_message(self, content):
        self.heard.append(content[0])


def whole_run(rank, folder, options):
    before, trainer, evaluator, monitor = keys_in_the_store(), echo(), echo(), Chatty()
    set_patience()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1] * (1 + rank)))
    with setup_tracking(folder, trainer, None, evaluator, 4, trackers="jsonl", monitors=[monitor], **options) as logger:
        trainer.add_event_handler(ITERATION(every=3), logger.state_dict)
        trainer.add_event_handler(ITERATION(once=10), lambda: rank or eventually(lambda: len(set(monitor.heard)) == 3))
        trainer.run([1] * 5, max_epochs=3)
    return keys_left(before)


@pytest.mark.parametrize("options", [{}, {"backend": "gloo"}, {"log_every_secs": 1e-6}], ids=str)
def test_no_key_stays_in_the_store_and_the_run_records_the_way(folder, options):
    assert run_ranks(whole_run, 3, folder, options) == [(0, [])] * 3
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    ways = {line["notes"]["combined_by"] for line in lines if line.get("scalars")}
    assert ways == {'store, since backend="gloo"' if "backend" in options else "gloo"}


def launches(rank, folder, who_saves, backend, late_at=0, stops=False):
    """Windows of four iterations, a checkpoint at the sixth, and a resume from it. The loss is n + 100 rank."""
    messages.IN_STEP_SECONDS = 0.2 if late_at or who_saves == "rank 0" else 20
    path = folder / f"{rank if who_saves == 'each its own' else 0}.pt"
    for resumes in (False, True):
        trainer = Engine(lambda engine, _: engine.state.iteration + 100.0 * rank)
        with setup_tracking(
            folder / "run", trainer, None, None, 4, trackers=["jsonl", "tensorboard"], backend=backend
        ) as logger:

            def save(trainer, logger=logger):
                if rank == 0 or who_saves != "rank 0":
                    state = {"trainer": trainer.state_dict(), "logger": logger.state_dict()}
                    if rank == 0 or who_saves == "each its own":
                        torch.save(state, path)

            if resumes:
                saved = torch.load(path, weights_only=True)
                trainer.load_state_dict(saved["trainer"])
                logger.load_state_dict(saved["logger"])
            elif stops:
                trainer.add_event_handler(ITERATION(once=6), lambda engine: engine.terminate())
                trainer.add_event_handler(Events.COMPLETED, save)
            else:
                trainer.add_event_handler(ITERATION(once=6), save)
                # Rank 1 stays behind until rank 0 has saved and logged on.
                trainer.add_event_handler(ITERATION(once=7), lambda _, logger=logger: logger.log({"direct": 1}, 7))
                if late_at:
                    trainer.add_event_handler(
                        Events.ITERATION_STARTED(once=late_at if rank else 8), lambda: dist.barrier()
                    )
            trainer.run([0] * 12)
        dist.barrier()


UNBROKEN = [(4, 52.5), (8, 56.5), (12, 60.5)]


@BACKENDS
@pytest.mark.parametrize(
    "options",
    [("all into one",), ("each its own",), ("each its own", 3), ("all into one", 0, True), ("rank 0", 0, True)],
    ids=str,
)
def test_a_resume_on_several_ranks_gives_the_unbroken_curves(tmp_path, backend, options):
    who_saves, *rest = options
    assert run_ranks(launches, 2, tmp_path, who_saves, backend, *rest) == [(None, [])] * 2
    run = read_run(tmp_path / "run")
    assert run.scalars("loss-train/loss") == EventFiles(tmp_path / "run").scalars("loss-train/loss") == UNBROKEN
    assert run.scalars("throughput-train/samples_seen") == [(4, 8), (8, 16), (12, 24)]
    assert "direct" not in [*run.keys(), *EventFiles(tmp_path / "run").keys("")]


def saves_on_rank_0_alone(rank, folder):
    logging.getLogger("ignite_trackers").addHandler(logging.StreamHandler(said := io.StringIO()))
    launches(rank, folder, "rank 0", None)
    return said.getvalue()


def test_a_checkpoint_of_one_rank_alone_says_what_it_lacks(tmp_path):
    assert "lacked the open window of 1 of 2 ranks" in run_ranks(saves_on_rank_0_alone, 2, tmp_path)[0].value
    run = read_run(tmp_path / "run")
    assert run.scalars("loss-train/loss") == [UNBROKEN[0], (8, pytest.approx((26 + 215) / 6)), UNBROKEN[2]]
    assert run.scalars("throughput-train/samples_seen") == [(4, 8), (8, 16), (12, 24)]


def sweep_of_bare_reducers(rank):
    means = []
    for trial in range(3):
        trainer, evaluator = Engine(lambda engine, batch: batch), echo()
        reduced(trainer, Events.COMPLETED)
        windows = reduced(evaluator, Events.COMPLETED, timeout=30 if trial else 1)
        trainer.run([rank])
        if trial or rank == 0:
            evaluator.run([rank])
        means += [window.losses["loss"] for window in windows]
        dist.barrier()
    return means


def test_reducers_without_a_name_pair_afresh_too():
    assert [outcome.value for outcome in run_ranks(sweep_of_bare_reducers, 2)] == [[0, 0.5, 0.5], [0.5, 0.5]]


def evaluates_twice_in_each_iteration(rank):
    trainer, evaluator = echo(), echo()
    reduced(trainer, Events.COMPLETED, backend="gloo")
    windows = reduced(evaluator, Events.COMPLETED, backend="gloo")
    trainer.add_event_handler(Events.ITERATION_STARTED | ITERATION, lambda: evaluator.run([rank]))
    trainer.add_event_handler(Events.STARTED if rank else Events.EPOCH_COMPLETED, lambda: dist.barrier())
    trainer.run([0] * 3)
    return [window.losses["loss"] for window in windows]


def test_evaluations_at_two_events_keep_apart_while_a_rank_is_behind():
    assert run_ranks(evaluates_twice_in_each_iteration, 2) == [([0.5] * 6, [])] * 2


def raises_after_a_lone_evaluation(rank, folder):
    trainer, evaluator = echo(), echo()
    with contextlib.suppress(KeyError), setup_tracking(folder, trainer, None, evaluator, trackers="jsonl", timeout=600):
        trainer.run([1])
        if rank == 0:
            evaluator.run([1])
            raise KeyError
        dist.barrier()
    rank or dist.barrier()


def test_an_error_outside_a_run_does_not_wait_for_the_timeout(folder):
    run_ranks(raises_after_a_lone_evaluation, 2, folder)
    assert read_run(folder).status == "failed"


def saves_from_a_signal_in_the_roll_call(rank, folder):
    set_patience()
    trainer, states = Engine(lambda engine, n: n), []
    with setup_tracking(folder, trainer, None, None, 2, trackers="jsonl") as logger:
        signal.signal(signal.SIGUSR1, lambda *_: states.append(logger.state_dict()))
        watch_collectives(lambda _: states or os.kill(os.getpid(), signal.SIGUSR1))
        trainer.run([1, 2, 3, 4])
    return states[0]["windows"]["train"]["by_member"]


def test_a_checkpoint_in_the_middle_of_a_roll_call_takes_that_window_for_closed(folder):
    assert run_ranks(saves_from_a_signal_in_the_roll_call, 2, folder) == [({}, [])] * 2
    assert read_run(folder).scalars("loss-train/loss") == [(2, 1.5), (4, 3.5)]
