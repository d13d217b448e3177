import logging
import math
import random
import signal

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, RunningAverage

from ignite_trackers import (
    DistributedReducer,
    MetricLoggingHandler,
    Monitor,
    TrackerError,
    add_time_handlers,
    read_run,
    setup_tracking,
)
from ignite_trackers.engine.attachment import attached_handlers
from tests.distributed.training import ddp_engine
from tests.support.engines import echo
from tests.support.processes import run_ranks

ITERATION = Events.ITERATION_COMPLETED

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
        {"evaluators": {"val": "engine"}},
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


@pytest.mark.parametrize("what", ["value", "nan", "visualizer"])
def test_strict_through_setup_tracking(tmp_path, what):
    trainer, visualizers = echo(), {"train": lambda *_: 1 / (what != "visualizer")}
    with (
        pytest.raises(TrackerError),
        setup_tracking(tmp_path, trainer, strict=True, visualizers=visualizers, trackers=["jsonl"]),
    ):
        trainer.run([{"loss_dict": {"a": {"value": object(), "nan": math.nan}.get(what, 1)}}])


def test_setup_tracking_replaces_parts_that_were_attached_by_hand(tmp_path):
    trainer = echo()
    add_time_handlers(trainer)
    (first := DistributedReducer()).attach(trainer, ITERATION)
    with setup_tracking(tmp_path, trainer, log_every_iters=2, trackers=["jsonl"]):
        trainer.run([1, 3, 5])
    assert (first.result, read_run(tmp_path).scalars("loss-train/loss")) == (None, [(2, 2), (3, 5)])


def test_setup_tracking_takes_ignites_keywords(tmp_path):
    trainer, evaluator, optimizer = echo(), echo(), torch.optim.SGD([torch.zeros(1)], 0.5)
    options = {"optimizers": {"g": optimizer}, "evaluators": evaluator, "log_every_iters": None}
    with setup_tracking(output_path=str(tmp_path), trainer=trainer, **options, trackers=["jsonl"]):
        trainer.run([1, 2])
    assert read_run(tmp_path).scalars("lr-train/g/0") == [(1, 0.5), (2, 0.5)]


class OnlyEpochCompleted(Engine):
    def run(self):
        self.state.epoch += 1
        self.state.output = self.state.metrics = {"AP": 0.5}
        self.fire_event(Events.EPOCH_COMPLETED)


@pytest.mark.parametrize("how", ["reducer", "setup_tracking"])
def test_an_engine_that_fires_only_epoch_completed_in_the_other_ways(tmp_path, how):
    trainer, evaluator = echo(), OnlyEpochCompleted(lambda engine, batch: None)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run())
    with setup_tracking(tmp_path, trainer, None, None if how == "reducer" else evaluator, trackers=["jsonl"]) as logger:
        if how == "reducer":
            DistributedReducer().attach(evaluator, Events.EPOCH_COMPLETED)
            logger.attach(evaluator, MetricLoggingHandler("val"), Events.EPOCH_COMPLETED)
        trainer.run([1])
    assert "metrics-val/AP" in read_run(tmp_path).keys()  # noqa: SIM118


def test_pairs_and_no_data_through_setup_tracking(tmp_path):
    trainer, evaluator = Engine(lambda engine, batch: 2.0), echo()
    Accuracy().attach(evaluator, "accuracy")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(iter([(torch.eye(2), torch.arange(2))])))
    with setup_tracking(tmp_path, trainer, None, evaluator):
        trainer.run(None, epoch_length=3)
    run = read_run(tmp_path)
    assert (run.scalars("loss-train/loss"), run.scalars("metrics-val/accuracy")) == ([(3, 2)], [(3, 1)])


def test_the_rate_after_a_resume(tmp_path, clock):
    trainer = Engine(lambda engine, batch: clock.spend(0.5))
    trainer.load_state_dict({"iteration": 90, "epoch_length": 100, "max_epochs": 1})
    with setup_tracking(tmp_path, trainer, log_every_iters=20, trackers=["jsonl"]):
        trainer.run([0] * 100)
    assert read_run(tmp_path).scalars("throughput-train/iters_per_sec") == [(100, 2)]


def test_all_of_setup_tracking_only_observes(tmp_path):
    def train(track):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())

        def step(engine, batch):
            optimizer.zero_grad()
            (loss := model(torch.rand(4, 2)).square().mean()).backward()
            optimizer.step()
            return {"loss_dict": {"a": loss}}

        trainer = Engine(step)
        trackers = ["tensorboard", "jsonl", "console", "wandb"]
        logger = track and setup_tracking(tmp_path, trainer, optimizer, None, 2, model=model, trackers=trackers)
        output = trainer.run([0] * 5).output
        logger and logger.flush()
        process = [signal.getsignal(number) for number in signal.valid_signals()], logging.root.handlers[:]
        process += (logging.root.level,)
        logger and logger.close()
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return [t.tolist() for t in tensors], repr(output), model.training, random.random(), np.random.rand(), process

    assert train(False) == train(True)


@pytest.mark.parametrize(
    ("output", "second_length", "config", "cause"),
    [
        (object(), 3, None, "loss"),
        (1.0, 1, None, "batch_size"),
        (1.0, 3, type("Opaque", (), {})(), "config"),
    ],
)
def test_strict_raises_where_it_would_have_to_guess(tmp_path, output, second_length, config, cause):
    trainer = Engine(lambda engine, batch: output)
    with pytest.raises(TrackerError, match=cause), setup_tracking(tmp_path, trainer, config=config, strict=True):
        trainer.run([[torch.zeros(2)], [torch.zeros(3), torch.zeros(second_length)]])


class Broken(Monitor):
    def on_attach(self, engine, attachment):
        attachment.on(ITERATION, lambda _: pytest.fail("It is still attached."))
        raise TrackerError("mine")


@pytest.mark.parametrize("options", [{"config": type("Opaque", (), {})(), "strict": True}, {"monitors": [Broken()]}])
def test_a_setup_that_raises_leaves_a_failed_run_and_frees_the_folder(folder, options):
    trainer = echo()
    with pytest.raises(TrackerError) as kept:  # Its traceback holds the logger, as a notebook's does.
        setup_tracking(folder, trainer, **options)
    run = read_run(folder)
    assert (run.status, run.error["message"], list(attached_handlers(trainer))) == ("failed", str(kept.value), [])
    with setup_tracking(folder, trainer) as logger:
        trainer.run([1])
    assert (logger.log_dir, read_run(folder).scalars("loss-train/loss")) == (folder, [(1, 1)])
