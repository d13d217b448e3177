"""What Ignite computes is stored once, at the step where it was computed."""

import math
import random

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, EarlyStopping, TensorboardLogger
from ignite.metrics import Accuracy, Frequency, Loss, Metric, MetricUsage, Precision, Recall, RunningAverage
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from ignite_trackers import (
    DistributedReducer,
    LoopEngine,
    MemoryTracker,
    MetricLoggingHandler,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles

ITERATION = Events.ITERATION_COMPLETED


class Noted(Metric):
    """It notes each value with the iteration at which it was computed."""

    def __init__(self, engine, value=lambda iteration: iteration / 8):
        self.engine, self.value, self.computed = engine, value, []
        super().__init__()

    def reset(self):
        pass

    def iteration_completed(self, engine):
        pass

    def update(self, output):
        pass

    def compute(self):
        self.computed.append((self.engine.state.iteration, self.value(self.engine.state.iteration)))
        return self.computed[-1][1]


def on(event):
    return MetricUsage(Events.STARTED, event, ITERATION)


def test_an_accuracy_on_the_trainer_stands_at_each_epochs_end(folder):
    trainer = Engine(lambda engine, _: (torch.arange(10).lt(engine.state.epoch).long(), torch.ones(10).long()))
    Accuracy().attach(trainer, "acc")
    with setup_tracking(folder, trainer, trackers=["jsonl", "tensorboard"], strict=True):
        trainer.run(range(100), max_epochs=3)
    assert read_run(folder).scalars("metrics-train/acc") == [(100, 0.1), (200, 0.2), (300, 0.3)]
    assert EventFiles(folder).steps("metrics-train/acc") == [100, 200, 300]


@pytest.mark.parametrize("seed", range(150))
def test_each_value_is_stored_once_at_its_own_step(folder, seed):
    rng = random.Random(seed)
    length, epochs, window, every = rng.randint(1, 12), rng.randint(1, 4), rng.randint(1, 15), rng.randint(2, 9)
    kind = rng.choice([Engine, Engine, DeterministicEngine, LoopEngine])
    trainer = LoopEngine() if kind is LoopEngine else kind(lambda engine, batch: 1.0)
    memory = MemoryTracker()
    logger = None

    def track():
        way = rng.choice(["setup", "reducer", "alone"])
        if way == "setup":
            return setup_tracking(folder, trainer, None, None, window, trackers=[memory])
        if way == "reducer":
            DistributedReducer().attach(trainer, ITERATION(every=window))
        logger = TrackerLogger(folder, [memory])
        logger.attach(trainer, MetricLoggingHandler("train"), ITERATION(every=window))
        return logger

    if rng.random() < 0.5:
        logger = track()
    usages = {
        "epoch": "epoch_wise",
        "running epoch": "running_epoch_wise",
        "every other epoch": on(Events.EPOCH_COMPLETED(every=2)),
        "now and then": on(ITERATION(every=every)),
        "at the end": on(Events.COMPLETED),
        "batch": "batch_wise",
    }
    metrics = {name: Noted(trainer) for name in usages}
    metrics |= {"same each epoch": Noted(trainer, lambda _: 0), "same each batch": Noted(trainer, lambda _: 0)}
    usages |= {"same each epoch": "epoch_wise", "same each batch": "batch_wise"}
    for name, metric in metrics.items():
        metric.attach(trainer, name, usages[name])
    metrics["lambda"] = Noted(trainer)
    (metrics["lambda"] * 1).attach(trainer, "lambda")
    by_hand = metrics["by hand"] = Noted(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: by_hand.completed(trainer, "by hand"))
    ending = rng.choice([None, None, "terminate", "terminate_epoch", "max_iters"])
    last = rng.randint(1, length * epochs)
    if ending in ("terminate", "terminate_epoch"):
        trainer.add_event_handler(ITERATION(once=last), getattr(trainer, ending))
    with logger or track():
        if kind is LoopEngine:
            for _ in trainer.epochs(epochs):
                for _ in trainer.batches(range(length)):
                    trainer.state.output = 1.0
        elif ending == "max_iters" and hasattr(trainer.state, "max_iters"):
            trainer.run(range(length), max_iters=last)
        else:
            trainer.run(range(length), max_epochs=epochs)
    written = {step for step, _ in memory.scalars("loss-train/loss")}
    for name, metric in metrics.items():
        expected = [point for point in metric.computed if "batch" not in name or point[0] in written]
        assert memory.scalars(f"metrics-train/{name}") == expected, name


def test_entries_that_the_step_sets_are_sampled_at_each_write(folder):
    def step(engine, batch):
        engine.state.metrics.update(changing=engine.state.iteration / 2, stage=1, count=engine.state.iteration // 20)
        return 1.0

    trainer = Engine(step)
    trainer.state.metrics["set before"] = 7
    with setup_tracking(folder, trainer, None, None, 10, trackers="jsonl"):
        trainer.run(range(15), max_epochs=2)
    run = read_run(folder)
    assert run.scalars("metrics-train/changing") == [(10, 5), (20, 10), (30, 15)]
    assert run.scalars("metrics-train/stage") == [(10, 1), (20, 1), (30, 1)]
    assert run.scalars("metrics-train/set before") == [(10, 7), (20, 7), (30, 7)]
    assert run.scalars("metrics-train/count")[:2] == [(10, 0), (20, 1)]


def test_a_second_run_does_not_repeat_what_the_first_has_left(tmp_path):
    trainer = echo()
    Noted(trainer).attach(trainer, "score")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.state.metrics.update(own=random.random()))
    for name in "ab":
        with setup_tracking(tmp_path / name, trainer, None, None, 2, trackers="jsonl"):
            trainer.run([1] * 5)
        run = read_run(tmp_path / name)
        assert (run.scalars("metrics-train/score"), list(run.curve("metrics-train/own")[0])) == ([(5, 0.625)], [5])


def test_an_epochs_metric_is_in_the_checkpoint_of_that_epoch_and_stays_after_a_resume(folder):
    saved = []
    for resumes in (False, True):
        trainer = echo()
        Noted(trainer).attach(trainer, "score")
        with setup_tracking(folder, trainer, None, None, 4, trackers="jsonl") as logger:
            parts = {"trainer": trainer, "logger": logger}
            if resumes:
                Checkpoint.load_objects(parts, saved[0])
                trainer.run([1] * 6)
                continue

            @trainer.on(Events.EPOCH_COMPLETED(once=1))
            def save(engine, parts=parts):
                saved.append({name: part.state_dict() for name, part in parts.items()})
                saved.append(read_run(folder).scalars("metrics-train/score"))

            trainer.run([1] * 6, max_epochs=3)
    assert saved[1] == [(6, 0.75)]
    assert read_run(folder).scalars("metrics-train/score") == [(6, 0.75), (12, 1.5), (18, 2.25)]


@pytest.mark.parametrize("has_reducer", [False, True])
def test_the_same_on_ignites_own_logger(folder, has_reducer):
    trainer = echo()
    Noted(trainer).attach(trainer, "score")
    if has_reducer:
        DistributedReducer().attach(trainer, ITERATION(every=2))
    with TensorboardLogger(str(folder)) as logger:
        handle = logger.attach(trainer, MetricLoggingHandler("train"), ITERATION(every=2))
        trainer.add_event_handler(Events.EPOCH_STARTED(once=4), lambda: handle.remove())
        trainer.run([1] * 5, max_epochs=4)
    assert EventFiles(folder).scalars("metrics-train/score") == [(5, 0.625), (10, 1.25), (15, 1.875)]


def classifier():
    torch.manual_seed(0)
    inputs = torch.randn(96, 4)
    sets = [TensorDataset(part, (part[:, 0] > 0).long()) for part in inputs.split(64)]
    model = nn.Linear(4, 2)
    return model, torch.optim.SGD(model.parameters(), 0.5), *(DataLoader(each, 16) for each in sets)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_program_in_the_style_of_ignites_tutorials(folder, deterministic):
    model, optimizer, train, val = classifier()
    criterion = nn.CrossEntropyLoss()
    trainer = create_supervised_trainer(model, optimizer, criterion, deterministic=deterministic)
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "running")
    Frequency(output_transform=lambda _: 16).attach(trainer, "speed", ITERATION(every=3))
    precision, recall = Precision(average=False), Recall(average=False)
    f1 = (2 * precision * recall / (precision + recall + 1e-20)).mean()
    evaluator = create_supervised_evaluator(model, {"acc": Accuracy(), "nll": Loss(criterion), "f1": f1})
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(2, lambda _: 0, trainer))
    running, scores = {}, []
    trainer.add_event_handler(
        ITERATION, lambda: running.update({trainer.state.iteration: trainer.state.metrics["running"]})
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scores.append(dict(evaluator.run(val).metrics)))
    with setup_tracking(folder, trainer, optimizer, evaluator, 5, trackers="jsonl", strict=True):
        trainer.run(train, max_epochs=10)
    run = read_run(folder)
    assert run.status == "finished"
    assert run.scalars("metrics-train/running") == [(step, running[step]) for step in (5, 10, 12)]
    assert list(run.curve("metrics-train/speed")[0]) == [3, 6, 9, 12]
    for name in ("acc", "nll", "f1"):
        assert run.scalars(f"metrics-val/{name}") == [(4 * n, float(each[name])) for n, each in enumerate(scores, 1)]


@pytest.mark.parametrize("together", [False, True])
def test_one_evaluator_for_several_sets_gets_one_warning_and_loses_nothing(folder, together):
    model, optimizer, train, val = classifier()
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"acc": Accuracy()})
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED if together else ITERATION(once=[3, 7, 11]), lambda: evaluator.run(train)
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    with our_warnings() as warned, setup_tracking(folder, trainer, optimizer, evaluator, trackers="jsonl"):
        trainer.run(train, max_epochs=3)
    assert ["make an evaluator for each set" in message for message in warned] == [True]
    assert len(read_run(folder).scalars("metrics-val/acc")) == 6


def test_one_set_in_a_new_loader_each_time_gets_no_warning(folder):
    model, _, _, val = classifier()
    trainer, evaluator = echo(), create_supervised_evaluator(model, {"acc": Accuracy()})
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED | Events.COMPLETED, lambda: evaluator.run(DataLoader(Subset(val.dataset, range(16)), 8))
    )
    with setup_tracking(folder, trainer, None, evaluator, trackers="jsonl", strict=True):
        trainer.run([1], max_epochs=2)
    assert list(read_run(folder).curve("metrics-val/acc")[0]) == [1, 2, 2]


def test_an_evaluation_that_is_terminated_does_not_repeat_the_last_score(folder):
    trainer, evaluator = echo(), echo()
    Noted(evaluator, lambda _: math.pi).attach(evaluator, "score")
    evaluator.add_event_handler(ITERATION, lambda: trainer.state.epoch == 2 and evaluator.terminate())

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        evaluator.state.max_epochs = None
        evaluator.run([1, 1])

    with setup_tracking(folder, trainer, None, evaluator, trackers="jsonl"):
        trainer.run([1], max_epochs=3)
    assert read_run(folder).scalars("metrics-val/score") == [(1, math.pi), (3, math.pi)]


def test_entries_that_a_program_changes_in_place(folder):
    def step(engine, batch):
        engine.state.metrics["seen"] += 1
        return 1.0

    trainer = Engine(step)
    metrics = trainer.state.metrics
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: metrics.update(seen=torch.zeros(())))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: metrics.setdefault("val", {}).update(acc=trainer.state.epoch / 4)
    )
    with setup_tracking(folder, trainer, None, None, 4, trackers="jsonl"):
        trainer.run(range(10), max_epochs=2)
    run = read_run(folder)
    assert run.scalars("metrics-train/seen") == [(4, 4), (8, 8), (12, 2), (16, 6), (20, 10)]
    assert run.scalars("metrics-train/val/acc") == [(10, 0.25), (20, 0.5)]


def test_a_metric_of_every_other_iteration_does_not_flood_a_log_file(folder, capsys):
    trainer = echo()
    Noted(trainer).attach(trainer, "often", on(ITERATION(every=2)))
    with setup_tracking(folder, trainer, trackers=["console", "jsonl"]):
        trainer.run([1] * 200)
    assert (len(read_run(folder).scalars("metrics-train/often")), capsys.readouterr().out.count("often")) == (100, 2)
