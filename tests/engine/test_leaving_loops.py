"""Loops over a `LoopEngine` inside the usual iterators, left in every way."""

import contextlib
import copy
import io
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping
from ignite.metrics import Average, RunningAverage
from tqdm import tqdm

from ignite_trackers import (
    LoopEngine,
    MemoryTracker,
    MetricLoggingHandler,
    TrackerLogger,
    read_run,
    record_loss,
    setup_tracking,
)
from tests.engine.test_loop_engine import endings, events_of


def bar(iterable):
    return tqdm(iterable, file=io.StringIO())


def through_a_generator(iterable):
    yield from iterable


# Each gives the batches themselves, and no more than `most` if it ends the loop by itself.
WRAPPERS = [
    lambda batches, most: bar(batches),
    lambda batches, most: iter(batches),
    lambda batches, most: through_a_generator(batches),
    lambda batches, most: itertools.chain(batches),
    lambda batches, most: itertools.islice(batches, most),
    lambda batches, most: map(lambda pair: pair[1], enumerate(batches)),  # noqa: C417
    lambda batches, most: map(lambda pair: pair[1], zip(range(most), batches, strict=False)),  # noqa: C417
    lambda batches, most: map(lambda pair: pair[0], zip(batches, range(most), strict=False)),  # noqa: C417
]


def loop_over(engine, rng, body, held):
    """One pass, in up to three wrappers. It ends by itself, by a wrapper, by `break` or by `return`."""
    batches = engine.batches([rng.random() for _ in range(rng.randint(1, 6))])
    for wrap in rng.choices(WRAPPERS, k=rng.randint(0, 3)):
        batches = wrap(batches, rng.randint(1, 7))
    if rng.random() < 0.4:
        held.append(batches)
    for batch in batches:
        body(batch)
        way = rng.choice(["go on"] * 5 + ["continue", "break", "return"])
        if way == "continue":
            continue
        if way == "break":
            break
        if way == "return":
            return


@pytest.mark.filterwarnings("ignore:.*more than one data set")
@pytest.mark.parametrize("seed", range(150))
def test_what_is_logged_is_what_the_bodies_did(tmp_path, seed):
    rng, held, memory = random.Random(seed), [], MemoryTracker()
    trainer, evaluator = LoopEngine(), LoopEngine()
    Average().attach(evaluator, "average")
    trained, evaluations, epochs = [], [], []

    def train(batch):
        record_loss("a", batch)
        trained.append((trainer.state.iteration, batch))
        if rng.random() < 0.2:
            evaluate()

    def evaluate():
        step, seen, held_before = trainer.state.iteration, [], len(held)

        def body(batch):
            record_loss("a", batch)
            evaluator.state.output = torch.tensor(batch, dtype=torch.float64)
            seen.append(batch)

        loop_over(evaluator, rng, body, held)
        evaluations.append((step, pytest.approx(statistics.mean(seen))))
        if len(held) == held_before and rng.random() < 0.5:
            assert evaluator.state.metrics["average"] == evaluations[-1][1]

    with setup_tracking(tmp_path, trainer, None, evaluator, 1, trackers=[memory, "jsonl"]):
        if rng.random() < 0.3:
            evaluate()
        last_epoch = rng.randint(1, 4)
        for epoch in rng.choice([iter, bar, through_a_generator])(trainer.epochs(3)):
            epochs.append(epoch)
            loop_over(trainer, rng, train, held)
            if rng.random() < 0.7:
                evaluate()
            if epoch == last_epoch:
                break
    assert epochs == [1, 2, 3][:last_epoch]
    assert memory.scalars("loss-train/a") == trained
    assert memory.scalars("loss-val/a") == memory.scalars("metrics-val/average") == evaluations
    assert read_run(tmp_path).status == "finished"


@pytest.mark.parametrize("seed", range(30))
def test_an_error_fires_nothing_and_keeps_the_steps_before_it(folder, seed):
    rng, trainer, trained = random.Random(seed), LoopEngine(), []
    error, fired = rng.choice([KeyError, KeyboardInterrupt]), events_of(trainer)
    fails_at = rng.randint(2, 9)

    def body(batch):
        record_loss("a", batch)
        if len(trained) + 1 == fails_at:
            fired.clear()
            raise error
        trained.append((trainer.state.iteration, batch))

    def train():
        with setup_tracking(folder, trainer, log_every_iters=1, trackers="jsonl"):
            for _ in trainer.epochs(20):
                loop_over(trainer, rng, body, [])

    with pytest.raises(error):
        train()
    run = read_run(folder)
    assert (trainer.state.iteration > 0, fired, run.scalars("loss-train/a")) == (True, [], trained)
    assert run.status == ("failed" if error is KeyError else "interrupted")


def test_an_error_of_the_other_loader_in_a_zip_fires_nothing(folder):
    def other():
        yield 1
        raise KeyError

    def train():
        with setup_tracking(folder, trainer, trackers="jsonl"):
            for _ in zip(other(), trainer.batches(range(5)), strict=False):
                record_loss("a", 1)

    fired = events_of(trainer := LoopEngine())
    with pytest.raises(KeyError):
        train()
    assert (trainer.state.iteration, endings(fired)) == (1, [])


def test_an_ignite_trainers_next_step_ends_an_evaluation_whose_bar_lives_on(folder):
    trainer, evaluator, bars = Engine(lambda engine, batch: record_loss("a", batch)), LoopEngine(), []

    @trainer.on(Events.ITERATION_COMPLETED(every=2))
    def evaluate():
        bars.append(bar(enumerate(evaluator.batches([100, 200]))))
        for _, batch in bars[-1]:
            record_loss("a", batch)
            break

    with setup_tracking(folder, trainer, None, evaluator, 1, trackers="jsonl"):
        trainer.run([1, 2, 3, 4])
    run = read_run(folder)
    assert run.scalars("loss-train/a") == [(n, n) for n in (1, 2, 3, 4)]
    assert run.scalars("loss-val/a") == [(2, 100), (4, 100)]


def test_a_state_that_was_kept_has_the_metrics_after_a_break():
    evaluator = LoopEngine()
    Average().attach(evaluator, "average")
    state = evaluator.state
    for batch in evaluator.batches([1.0, 3.0, 100.0]):
        state.output = batch
        if batch == 3:
            break
    assert state.metrics == {"average": 2}


def test_two_engines_that_take_turns_get_all_their_batches(tmp_path):
    first, second = LoopEngine(), LoopEngine()
    fired = events_of(second)
    with (
        setup_tracking(tmp_path / "1", first, trackers="none"),
        setup_tracking(tmp_path / "2", second, trackers="none"),
    ):
        pairs = list(zip(first.batches(range(6)), second.batches(range(6)), strict=True))
    assert pairs == [(n, n) for n in range(6)]
    assert [step for _, step in endings(fired)] == [1, 2, 3, 4, 5, 6, 6, 6]


def test_one_iterator_may_serve_several_epochs(folder):
    trainer = LoopEngine()
    with setup_tracking(folder, trainer, log_every_iters=2, trackers="jsonl"):
        stream = iter(trainer.batches(itertools.count(1)))
        for _ in trainer.epochs(3):
            for _ in range(2):
                record_loss("a", next(stream))
    assert (trainer.state.epoch, read_run(folder).scalars("loss-train/a")) == (3, [(2, 1.5), (4, 3.5), (6, 5.5)])


TEN_STEPS = """
import itertools, sys
import ignite
from ignite_trackers import LoopEngine, record_loss, setup_tracking
trainer = LoopEngine()
logger = setup_tracking(sys.argv[1], trainer, trackers="jsonl")
batches = iter(trainer.batches(itertools.count(1)))
for _ in range(10):
    record_loss("a", next(batches))
"""


@pytest.mark.parametrize("ending", ["", "logger.close()", "del batches"])
def test_ten_calls_of_next_are_ten_iterations(folder, ending):
    done = subprocess.run(
        [sys.executable, "-c", TEN_STEPS + ending, folder], capture_output=True, text=True, check=True
    )
    run = read_run(folder)
    assert (run.scalars("loss-train/a"), run.status) == ([(10, 5.5)], "finished")
    assert ("counts as finished" in done.stderr) == (ending == "del batches")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("then", ["nothing", "it is held", "it is deleted", "another, and the logger is used"])
def test_a_peek_changes_nothing_that_is_trained(folder, then, resumes):
    fired, trained = events_of(trainer := LoopEngine()), []
    if resumes:
        trainer.load_state_dict({"iteration": 1, "epoch_length": 3, "max_epochs": 2})
    with setup_tracking(folder, trainer, log_every_iters=3, trackers="jsonl") as logger:
        if then in ("it is held", "it is deleted"):
            peek = iter(trainer.batches([1, 2, 3]))
            next(peek)
        else:
            next(iter(trainer.batches([1, 2, 3])))
        if then == "it is deleted":
            del peek
        if then == "another, and the logger is used":
            logger.log({"first": next(iter(trainer.batches([1, 2, 3])))}, 0)
        assert endings(fired) == []
        for epoch in trainer.epochs(2):
            for batch in trainer.batches([1, 2, 3]):
                trained.append((epoch, batch))
                record_loss("a", epoch)
    assert trained == list(itertools.product([1, 2], [1, 2, 3]))[resumes:]
    assert read_run(folder).scalars("loss-train/a") == [(3, 1), (6, 2)]


@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.COMPLETED])
def test_ctrl_c_in_a_handler_after_a_break_reaches_the_user(folder, event):
    trainer, evaluator, steps = LoopEngine(), LoopEngine(), []
    evaluator.add_event_handler(event, lambda: signal.default_int_handler(signal.SIGINT, None))

    def train():
        with setup_tracking(folder, trainer, None, evaluator, trackers="jsonl"):
            for step in trainer.batches(range(5)):
                steps.append(step)
                for _ in bar(evaluator.batches([0, 0])):
                    break

    with pytest.raises(KeyboardInterrupt):
        train()
    assert (steps, read_run(folder).status) == ([0], "interrupted")


def test_a_signal_handler_that_closes_the_logger_does_not_finish_the_loop(folder):
    fired = events_of(trainer := LoopEngine())
    logger = setup_tracking(folder, trainer, trackers="jsonl")
    earlier = signal.signal(signal.SIGUSR1, lambda *_: (logger.close(), sys.exit(143)))
    with contextlib.suppress(SystemExit):
        for batch in trainer.batches([1, 2, 3]):
            record_loss("a", batch)
            if batch == 2:
                os.kill(os.getpid(), signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)
    assert (endings(fired), read_run(folder).status) == ([("ITERATION_COMPLETED", 1)], "interrupted")


def evaluator_that_is_left():
    """Gives it, and a function that runs it on 1 and 3 and then breaks."""
    evaluator = LoopEngine()
    Average().attach(evaluator, "average")

    def evaluate():
        for batch in evaluator.batches([1.0, 3.0, 100.0]):
            evaluator.state.output = batch
            if batch == 3:
                break

    return evaluator, evaluate


def test_the_metrics_are_right_beside_another_error_in_another_thread_and_in_a_copy():
    evaluator, evaluate = evaluator_that_is_left()
    evaluate()
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        assert evaluator.state.metrics.pop("average") == 2
    with ThreadPoolExecutor() as pool:
        pool.submit(evaluate).result()
    assert evaluator.state.metrics.pop("average") == 2
    evaluate()
    assert copy.deepcopy(evaluator).state.metrics == {"average": 2}


def test_early_stopping_sees_an_evaluation_that_was_left():
    trainer, (evaluator, evaluate), epochs = LoopEngine(), evaluator_that_is_left(), 0
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(1, lambda _: 0, trainer))
    while epochs < 8 and not trainer.should_terminate:
        epochs += len(list(trainer.batches([0])))
        evaluate()
    assert epochs == 2


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.ITERATION_COMPLETED])
def test_two_evaluations_that_were_left_stand_at_their_own_step(folder, event):
    trainer, left = Engine(lambda engine, batch: None), {tag: evaluator_that_is_left() for tag in "ab"}
    trainer.add_event_handler(event, lambda: [evaluate() for _, evaluate in left.values()])
    with setup_tracking(folder, trainer, None, {tag: each for tag, (each, _) in left.items()}, trackers="jsonl"):
        trainer.run(max_epochs=3, epoch_length=1)
    assert [read_run(folder).scalars(f"metrics-{tag}/average") for tag in "ab"] == [[(1, 2), (2, 2), (3, 2)]] * 2


@pytest.mark.parametrize("with_epochs", [False, True])
def test_a_trainers_loop_that_is_freed_during_an_evaluation_does_not_cut_it_in_two(folder, with_epochs):
    trainer, evaluator = LoopEngine(), LoopEngine()
    RunningAverage(output_transform=float).attach(evaluator, "recent")  # It uses the state at each iteration.
    with setup_tracking(folder, trainer, None, evaluator, 1, trackers="jsonl"):
        for _ in trainer.epochs(1) if with_epochs else [1]:
            held = [enumerate(trainer.batches([1, 3, 5]))]
            for index, batch in held[0]:
                record_loss("a", batch)
                if index == 1:
                    break
            for batch in evaluator.batches([2, 4, 9]):
                held.clear()
                record_loss("a", batch)
                evaluator.state.output = batch
    run = read_run(folder)
    assert (run.scalars("loss-train/a"), run.scalars("loss-val/a")) == ([(1, 1), (2, 3)], [(2, 5)])
    assert run.status == "finished"


@pytest.mark.parametrize("use", ["the trainer", "the logger", "none"])
def test_an_evaluation_that_is_held_does_not_put_off_the_end_of_a_trainer_that_was_left(folder, use):
    trainer, evaluator, ended = LoopEngine(), LoopEngine(), []
    for engine in (trainer, evaluator):
        engine.add_event_handler(Events.COMPLETED, ended.append)
    with setup_tracking(folder, trainer, None, evaluator, trackers="jsonl") as logger:
        for _ in trainer.epochs(9):
            for batch in trainer.batches([1]):
                record_loss("a", batch)
            held = enumerate(evaluator.batches([2, 4]))
            for _, batch in held:
                record_loss("a", batch)
                break
            break
        if use != "none":
            assert trainer.state if use == "the trainer" else logger.state_dict()
            assert ended == [evaluator, trainer]
    assert (ended, read_run(folder).status) == ([evaluator, trainer], "finished")


def test_an_evaluation_may_be_tried_again_after_an_error_in_its_first_step():
    evaluator, evaluate = evaluator_that_is_left()
    with contextlib.suppress(MemoryError):
        for _ in evaluator.batches([1]):
            raise MemoryError
    evaluate()
    assert evaluator.state.metrics == {"average": 2}


def test_a_break_and_then_an_exit_is_a_finished_run(folder):
    trainer = LoopEngine()
    with contextlib.suppress(SystemExit), setup_tracking(folder, trainer, trackers="jsonl"):
        for batch in trainer.batches([1, 3, 5]):
            record_loss("a", batch)
            if batch == 3:
                break
        sys.exit(0)
    assert (read_run(folder).status, read_run(folder).scalars("loss-train/a")) == ("finished", [(2, 2)])


def test_the_events_do_not_depend_on_loggers_that_come_and_go(tmp_path):
    def train(is_tracked):
        fired = events_of(trainer := LoopEngine())
        with setup_tracking(tmp_path / "a", trainer, trackers="none") if is_tracked else contextlib.nullcontext():
            for _ in trainer.epochs(2):
                for batch in trainer.batches(range(5)):
                    with TrackerLogger(tmp_path / "b", "none") as second:
                        second.attach(trainer, MetricLoggingHandler("t"))
                    if batch == 2:
                        break
                    record_loss("a", batch)
        return trainer.state.iteration, endings(fired)

    assert train(True) == train(False)
    assert [name for name, _ in train(True)[1]].count("EPOCH_COMPLETED") == 2


@pytest.mark.parametrize("is_held", [False, True])
def test_end_run_finishes_a_loop_that_was_left_at_once_and_only_once(is_held):
    fired, held = events_of(engine := LoopEngine()), []
    Average().attach(engine, "average")
    for _, batch in held.append(enumerate(engine.batches([1.0, 3.0]))) or (held[0] if is_held else held.pop()):
        engine.state.output = batch
        break
    engine.end_run()
    assert endings(fired) == [("ITERATION_COMPLETED", 1), ("EPOCH_COMPLETED", 1), ("COMPLETED", 1)]
    held.clear()
    assert (engine.state.metrics, len(endings(fired))) == ({"average": 1}, 3)
