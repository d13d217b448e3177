import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import RunningAverage

from ignite_trackers import read_run, setup_tracking
from ignite_trackers.handlers.attachment import attached_handlers
from tests.distributed.training import ddp_engine
from tests.support.engines import echo
from tests.support.processes import run_ranks

FILES = {"trackers": ["jsonl"]}


def test_three_validations_in_one_epoch_and_the_last_window(tmp_path):
    trainer, evaluator = echo(), echo()
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.5e-8)
    with setup_tracking(tmp_path, trainer, optimizer, evaluator, 4, config={"a": 1}, name="first", **FILES):
        RunningAverage(output_transform=lambda loss: loss, alpha=1e-9).attach(trainer, "latest")
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(every=3), lambda: evaluator.run([1, trainer.state.iteration])
        )
        trainer.run(range(1, 11))
    run = read_run(tmp_path)
    assert run.scalars("loss-train/loss") == [(4, 2.5), (8, 6.5), (10, 9.5)]
    assert run.scalars("loss-val/loss") == [(3, 2), (6, 3.5), (9, 5)]
    assert run.scalars("lr-train/0") == [(step, 2.5e-8) for step in (4, 8, 10)]
    assert run.scalars("metrics-train/latest")[0] == (4, pytest.approx(4))
    assert (run.config, run.name) == ({"a": 1}, "first")


def test_one_step_transform_serves_all_engines(tmp_path):
    trainer, evaluator = echo(), echo()
    trainer.add_event_handler(Events.COMPLETED, lambda: evaluator.run([0]))
    options = {
        "global_step_transform": lambda engine, event: engine.state.get_event_attrib_value(event) // 2,
        "visualizers": {"test": lambda engine, logger, step, tag: {"seen": step}},
    }
    with setup_tracking(tmp_path, trainer, None, {"test": evaluator}, 4, **options, **FILES):
        trainer.run([1] * 10)
    run = read_run(tmp_path)
    assert [step for step, _ in run.scalars("loss-train/loss")] == [2, 4, 5]
    assert (run.scalars("loss-test/loss"), run.scalars("test/seen")) == ([(5, 0)], [(5, 5)])


def test_cadence_in_seconds_and_the_reducers_options(tmp_path, clock):
    trainer = Engine(lambda engine, seconds: clock.spend(seconds) or (seconds,))
    options = {"reductions": {"*loss": "sum"}, "output_transform": lambda output: output[0]}
    with setup_tracking(tmp_path, trainer, log_every_secs=5, **options, **FILES):
        trainer.run([2, 2, 2, 6, 1])
    assert read_run(tmp_path).scalars("loss-train/loss") == [(3, 6), (4, 6), (5, 1)]


def test_a_second_call_replaces_the_first(tmp_path):
    trainer, evaluator, counts = echo(), echo(), []
    for losses in ([1, 1, 1], [2, 2]):
        logger = setup_tracking(tmp_path / "run", trainer, None, evaluator, 1, **FILES)
        trainer.run(losses)
        counts.append([len(list(attached_handlers(engine))) for engine in (trainer, evaluator)])
    logger.close()
    assert counts[0] == counts[1]
    assert read_run(tmp_path / "run").scalars("loss-train/loss") == [(1, 2), (2, 2)]


def two_ranks(rank, folder):
    trainer, evaluator, solo = ddp_engine(), echo(), echo()

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        if rank == 0:
            solo.run([7])
        evaluator.run([10 * rank])

    with setup_tracking(
        folder / str(rank), trainer, None, {"solo": solo, "val": evaluator}, 2, local_evaluators=["solo"]
    ):
        trainer.run([rank] * 3)


def test_two_ranks_and_an_evaluator_on_one(tmp_path):
    assert [outcome.warnings for outcome in run_ranks(two_ranks, 2, tmp_path)] == [[], []]
    run = read_run(tmp_path / "0")
    assert [run.scalars(f"loss-{tag}/loss") for tag in ("train", "val", "solo")] == [
        [(2, 0.5), (3, 0.5)],
        [(3, 5)],
        [(3, 7)],
    ]
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"log_every_iters": 0},
        {"log_every_secs": -1},
        {"optimizers": "adam"},
        {"evaluators": [echo()]},
        {"evaluators": {"train": echo()}},
        {"local_evaluators": ["val"]},
        {"trackers": ["nope"]},
        {"reductions": {"a": "b"}},
    ],
)
def test_a_wrong_argument_changes_nothing(tmp_path, options):
    trainer = echo()
    with pytest.raises((TypeError, ValueError)):
        setup_tracking(tmp_path / "run", trainer, **options)
    assert not list(attached_handlers(trainer))
    assert not list(tmp_path.iterdir())
