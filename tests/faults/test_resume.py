import contextlib
import copy
import json

import numpy as np
import pytest
from ignite.engine import Engine, Events

from ignite_trackers import (
    DistributedReducer,
    Image,
    MetricLoggingHandler,
    TensorboardLogger,
    TrackerLogger,
    read_run,
    setup_tracking,
    timed,
)
from tests.faults import kills
from tests.support.engines import echo
from tests.support.events import EventFiles, decode
from tests.support.stored import curve, flat, loop
from tests.support.tensorboard_server import dashboard
from tests.support.waiting import eventually
from tests.support.wandb_runs import offline_runs

FILES = ["tensorboard", "jsonl"]


def test_kills_at_random_points_leave_the_curves_of_an_unbroken_run(tmp_path):
    unbroken, broken = kills.trial(tmp_path, 8, seed=1)
    for fast in (True, False):
        with dashboard(tmp_path, fast) as server:
            for key in kills.KEYS:
                expected = EventFiles(unbroken).scalars(key)
                for run in broken:
                    eventually(
                        lambda key=key, run=run, expected=expected: same(server.scalars(key, run.name), expected)
                    )


@pytest.mark.parametrize("kind", ["plain loop", "plain loop without state", "two ranks"])
def test_kills_of_other_kinds_of_job(tmp_path, kind):
    assert kills.trial(tmp_path, 4, seed=1, kind=kind)[1]


def same(points, expected):
    return [step for step, _ in points] == [step for step, _ in expected] and dict(points) == pytest.approx(
        dict(expected)
    )


@pytest.mark.parametrize("with_state", [True, False])
def test_a_plain_loop_resumed_from_50(folder, with_state):
    with TrackerLogger(folder, [*FILES, "wandb"], config={"lr": 1}) as logger:
        logger.log({"parameters": 9}, 0)
        loop(logger, 1, 1, 50)
        state = logger.state_dict()
        loop(logger, 1, 51, 100)
        logger.log({"by_epoch": 1}, 2)
    before = (folder / "metrics.jsonl").read_bytes()
    with TrackerLogger(folder, [*FILES, "wandb"], config={"resumed": True}) as logger:
        if with_state:
            logger.load_state_dict(state)
        loop(logger, 2, 51, 80)
    assert curve(folder, "a") == flat(1, 1, 50) + flat(2, 51, 80)
    # Only a state says where training stands. Without one, a curve changes only through its own new points.
    assert set(read_run(folder).keys()) == {"a", "parameters", *([] if with_state else ["by_epoch"])}
    assert ("by_epoch" in EventFiles(folder).values) != with_state
    assert read_run(folder).config == json.loads((folder / "config.run.json").read_text()) == {"lr": 1, "resumed": True}
    assert (folder / "metrics.jsonl").read_bytes().startswith(before)
    assert [b"by_epoch" in path.read_bytes() for path in folder.glob("replaced/*")] == [True] * with_state
    assert {run.info["run_id"] for run in offline_runs(folder)} == {state["run_id"]}


@pytest.mark.parametrize("fast", [True, False])
def test_a_server_that_keeps_running_follows_a_resume(folder, fast):
    with TensorboardLogger(folder) as logger:
        loop(logger, 1, 1, 100)
    with dashboard(folder, fast) as server:
        eventually(lambda: len(server.scalars("a")) == 100)
        with TensorboardLogger(folder) as logger:
            loop(logger, 2, 51, 80)
        eventually(lambda: server.scalars("a") == flat(1, 1, 50) + flat(2, 51, 80))


def test_only_the_trainer_was_checkpointed_and_is_loaded_late(folder):
    for value, resume_at, length in [(1, 0, 100), (2, 50, 80)]:
        trainer, evaluator = Engine(lambda engine, batch, value=value: value), echo()
        with setup_tracking(folder, trainer, None, evaluator, 1, trackers=FILES) as logger:
            logger.log({"parameters": 9}, 0)
            state = {"iteration": resume_at, "epoch_length": length, "max_epochs": 1}
            trainer.add_event_handler(Events.STARTED, trainer.load_state_dict, state)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=25), lambda _, e=evaluator, v=value: e.run([v]))
            trainer.run([0] * length)
    assert curve(folder, "loss-train/loss") == flat(1, 1, 50) + flat(2, 51, 80)
    assert curve(folder, "loss-val/loss") == [(25, 1), (50, 1), (75, 2)]
    assert read_run(folder).scalars("parameters") == [(0, 9)]


@pytest.mark.parametrize("saved_at", [Events.ITERATION_COMPLETED(once=7), Events.COMPLETED])
def test_a_run_that_was_stopped_in_the_middle_of_a_window(folder, saved_at):
    saved = {}
    for attempt in range(2):
        trainer = Engine(lambda engine, batch: engine.state.iteration)
        with setup_tracking(folder, trainer, log_every_iters=5, trackers=FILES) as logger:
            parts = {"trainer": trainer, "logger": logger}
            for name, state in saved.items():
                parts[name].load_state_dict(state)
            if attempt == 0:
                trainer.add_event_handler(saved_at, lambda _, p=parts: saved.update({n: p[n].state_dict() for n in p}))
                trainer.add_event_handler(Events.ITERATION_COMPLETED(once=7), trainer.terminate)
            trainer.run([0] * 10)
    assert curve(folder, "loss-train/loss") == [(5, 3), (10, 8)]


def test_a_checkpoint_just_before_the_write_of_its_iteration_has_that_write_on_disk(folder):
    trainer, seen = echo(), []
    with setup_tracking(folder, trainer, log_every_iters=2, trackers=FILES) as logger:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), logger.state_dict)
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=2), lambda: seen.extend(curve(folder, "loss-train/loss"))
        )
        trainer.run([1, 2, 3, 4])
    assert seen == [(2, 1.5)]
    assert curve(folder, "loss-train/loss") == [(2, 1.5), (4, 3.5)]


def test_a_rollback_within_one_process(folder):
    trainer = echo()
    with TrackerLogger(folder) as logger:
        logger.attach(trainer, MetricLoggingHandler("t"))
        trainer.run([1] * 4)
        trainer.load_state_dict({"iteration": 2, "epoch_length": 3, "max_epochs": 1})
        trainer.run([2] * 3)
    assert curve(folder, "loss-t/loss") == [(1, 1), (2, 1), (3, 2)]


def test_loading_the_best_checkpoint_for_a_last_test_hides_nothing(folder):
    trainer, best = echo(), {}
    with setup_tracking(folder, trainer, log_every_iters=1, trackers=FILES) as logger:
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=1), lambda: best.update(copy.deepcopy(logger.state_dict()))
        )
        trainer.run([1, 1, 1])
        logger.load_state_dict(best)
        logger.log({"test": 1}, 1)
    with TrackerLogger(folder) as later_script:
        later_script.log({"other_test": 1}, 2)
    with setup_tracking(folder, echo(), evaluators=(evaluator := echo()), trackers=FILES):
        evaluator.run([5])
    assert curve(folder, "loss-train/loss") == flat(1, 1, 3)
    assert [curve(folder, key) for key in ("test", "other_test", "loss-val/loss")] == [[(1, 1)], [(2, 1)], [(0, 5)]]


def test_a_fresh_start_moves_the_earlier_run_aside_and_leaves_other_files(tmp_path, folder):
    for attempt in (1, 2, 3):
        trainer = Engine(lambda engine, batch, attempt=attempt: {f"n{attempt}": attempt, "loss": attempt})
        with setup_tracking(folder, trainer, log_every_iters=1, config={attempt: 0}, trackers=FILES) as logger:
            (folder / "model.pt").touch()
            trainer.run([0] * (5 - attempt))
            logger.log_file(folder / "model.pt", f"file{attempt}")
    for attempt, path in enumerate([tmp_path / "run.earlier-1", tmp_path / "run.earlier-2", folder], 1):
        assert curve(path, "loss-train/loss") == flat(attempt, 1, 5 - attempt)
        assert EventFiles(path).keys("loss-train/n") == {f"loss-train/n{attempt}"}
        assert read_run(path).config == {str(attempt): 0}
        assert [file.name for file in path.glob("attached/*")] == [f"file{attempt}"]
    assert list(tmp_path.glob("*/model.pt")) == [folder / "model.pt"]


@pytest.mark.parametrize(
    ("options", "first", "expected"),
    [
        ({}, 1, flat(2, 1, 3)),
        ({"on_existing": "new"}, 3, flat(2, 3, 3)),
        ({"on_existing": "append"}, 2, flat(1, 1, 4) + flat(2, 2, 3)),
        ({"purge_step": 2}, 3, flat(1, 1, 1) + flat(2, 3, 3)),
    ],
)
def test_choices_in_a_used_folder(folder, options, first, expected):
    with TensorboardLogger(folder) as logger:
        loop(logger, 1, 1, 4)
    with TensorboardLogger(folder, **options) as logger:
        loop(logger, 2, first, 3)
    assert EventFiles(folder).scalars("a") == expected


def test_a_cell_that_was_interrupted_and_is_run_again(folder):
    trainer = echo()
    for value in (1, 2):
        logger = TrackerLogger(folder)
        logger.attach(trainer, MetricLoggingHandler("t"))
        trainer.run([value] * 2)
    logger.close()
    assert curve(folder, "loss-t/loss") == flat(2, 1, 2)
    assert not (folder / "job-2").exists()


@pytest.mark.parametrize(("cut", "kept"), [(9, 2), (1, 3)], ids=["torn", "no newline"])
def test_an_unfinished_last_line_does_not_spoil_the_next_run(folder, cut, kept):
    with TrackerLogger(folder) as logger:
        loop(logger, 1, 1, 3)
    path = folder / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    with TrackerLogger(folder) as logger:
        loop(logger, 2, 4, 5)
    assert read_run(folder).scalars("a") == flat(1, 1, kept) + flat(2, 4, 5)
    assert all(json.loads(line) for line in path.read_text().splitlines())


def train_in(folder, length, resume_at=0, prepare=lambda logger, evaluator: None):
    trainer, evaluator = Engine(lambda engine, batch: length), echo()
    with setup_tracking(folder, trainer, None, evaluator, 1, trackers=FILES, config={"a": 1}) as logger:
        trainer.load_state_dict({"iteration": resume_at, "epoch_length": length, "max_epochs": 1})
        prepare(logger, evaluator)
        trainer.run([0] * length)


def test_a_start_that_failed_does_not_shield_the_tail(folder):
    train_in(folder, 10)
    with pytest.raises(ZeroDivisionError):
        train_in(folder, 9, prepare=lambda *_: 1 / 0)
    train_in(folder, 8, resume_at=5)
    assert curve(folder, "loss-train/loss") == flat(10, 1, 5) + flat(8, 6, 8)


@pytest.mark.parametrize("resume_at", [0, 5])
def test_validating_and_flushing_before_the_first_iteration(folder, resume_at):
    def validate(logger, evaluator):
        evaluator.run([7])
        logger.flush()
        assert read_run(folder).scalars("loss-val/loss") == [(resume_at, 7)]

    train_in(folder, 10)
    train_in(folder, 8, resume_at, validate)
    assert curve(folder, "loss-train/loss") == flat(10, 1, resume_at) + flat(8, resume_at + 1, 8)
    assert curve(folder, "loss-val/loss") == [(resume_at, 7)]


@pytest.mark.parametrize("saved_at", [20, 25])
@pytest.mark.parametrize(
    ("closes", "writes", "expected"),
    [
        (Events.EPOCH_COMPLETED, Events.EPOCH_COMPLETED, [(1, 10.5), (2, 30.5)]),
        (Events.ITERATION_COMPLETED(every=10), Events.ITERATION_COMPLETED(every=30), [(30, 15.5), (40, 35.5)]),
    ],
)
def test_other_cadences_resume_exactly(folder, saved_at, closes, writes, expected):
    saved = {}

    def attempt():
        trainer = Engine(lambda engine, batch: engine.state.iteration)
        with TrackerLogger(folder) as logger:
            parts = {"trainer": trainer, "logger": logger}
            for name, state in saved.items():
                parts[name].load_state_dict(state)
            logger.attach(trainer, MetricLoggingHandler("t"), writes)
            DistributedReducer().attach(trainer, closes)
            at = Events.ITERATION_COMPLETED(once=saved_at)
            trainer.add_event_handler(at, lambda: saved.update({name: parts[name].state_dict() for name in parts}))
            trainer.run([0] * 20, max_epochs=2)

    attempt()
    attempt()
    assert curve(folder, "loss-t/loss") == expected


def test_the_trainer_is_the_outer_engine_whichever_is_attached_first(folder):
    def attempt(length, resume_at):
        trainer, evaluator = Engine(lambda engine, batch: length), echo()
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: evaluator.run([None]))
        trainer.load_state_dict({"iteration": resume_at, "epoch_length": length, "max_epochs": 1})
        with TrackerLogger(folder) as logger:
            logger.attach(evaluator, MetricLoggingHandler("val"))
            logger.attach(trainer, MetricLoggingHandler("train"))
            trainer.run([0] * length)

    attempt(10, 0)
    attempt(8, 5)
    assert curve(folder, "loss-train/loss") == flat(10, 1, 5) + flat(8, 6, 8)


def test_a_plain_loop_that_resumes_with_a_curve_by_epoch(folder):
    for value, first, last in [(1, 1, 100), (2, 51, 80)]:
        with TrackerLogger(folder) as logger:
            for step in range(first, last + 1):
                if step % 10 == 1 and step > 1:
                    logger.log({"by_epoch": value}, step // 10)
                logger.log({"a": value}, step)
    assert curve(folder, "a") == flat(1, 1, 50) + flat(2, 51, 80)
    assert read_run(folder).scalars("by_epoch") == flat(1, 1, 4) + flat(2, 5, 7)


def test_a_test_script_and_the_users_own_files_leave_the_run_alone(folder):
    (folder / "media").mkdir(parents=True)
    own = [folder / "config.json", folder / "run.json", folder / "media" / "logo.png"]
    for path in own:
        path.write_text("{}")
    train_in(folder, 3)
    train_in(folder, 2)
    with TrackerLogger(folder) as logger:
        logger.attach(evaluator := echo(), MetricLoggingHandler("test"), Events.COMPLETED)
        evaluator.run([1])
    assert (curve(folder, "loss-train/loss"), curve(folder, "loss-test/loss")) == (flat(2, 1, 2), [(1, 1)])
    assert [path.read_text() for path in own] == ["{}"] * 3


def test_a_checkpoint_does_not_call_the_users_filter(folder):
    trainer, calls = echo(), []
    DistributedReducer().attach(trainer, Events.ITERATION_COMPLETED)
    with TrackerLogger(folder) as logger:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, logger.state_dict)
        logger.attach(trainer, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED(lambda engine, n: calls.append(n)))
        trainer.run([1, 2])
    assert calls == [1, 2]


def test_a_newer_state_is_refused_by_name(folder):
    with TrackerLogger(folder) as logger, pytest.raises(ValueError, match="format 1, not 2"):
        logger.load_state_dict({"format": 2})


def test_a_resume_keeps_the_pictures_that_it_replaces(tmp_path):
    for shade, steps in [(10, (1, 2, 3)), (20, (3,))]:
        with TrackerLogger(tmp_path) as logger:
            for step in steps:
                logger.log({"a": 1, "image": Image(np.full((2, 2), shade + step, np.uint8))}, step)
    assert sorted(decode(path.read_bytes())[0, 0] for path in tmp_path.rglob("*.png")) == [11, 12, 13, 23]


@pytest.mark.parametrize("saved", ["while running", "after an error"])
def test_a_resumed_window_has_the_time_of_all_its_iterations(folder, clock, saved):
    def step(engine, batch):
        with timed(engine, "forward"):
            clock.spend(0.5)
        return 1.0

    trainer, states = Engine(step), []
    with (
        contextlib.suppress(ZeroDivisionError),
        setup_tracking(folder, trainer, None, None, 10, trackers=FILES) as logger,
    ):
        at_eight = Events.ITERATION_COMPLETED(once=8)
        trainer.add_event_handler(at_eight, lambda: saved == "while running" and states.append(logger.state_dict()))
        trainer.add_event_handler(at_eight, lambda: 1 / 0)
        trainer.run([0] * 20)
    state, trainer = (states or [logger.state_dict()])[0], Engine(step)
    trainer.load_state_dict({"iteration": 8, "epoch_length": 20, "max_epochs": 1})
    with setup_tracking(folder, trainer, None, None, 10, trackers=FILES) as logger:
        logger.load_state_dict(state)
        trainer.run([0] * 20)
    run = read_run(folder)
    assert run.scalars("throughput-train/iters_per_sec") == [(10, 2), (20, 2)]
    assert run.scalars("health-train/time_share/step/forward") == [(10, 1), (20, 1)]
    assert run.seconds["wall"] == 10
