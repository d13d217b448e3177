import contextlib
import functools
import io
import itertools

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from tqdm import tqdm

from ignite_trackers import LoopEngine, read_run, record_loss, setup_tracking
from tests.support.engines import our_warnings
from tests.support.stored import curve

FILES = {"trackers": ["tensorboard", "jsonl"]}
WATCHED = [
    event
    for event in Events
    if event.name not in ("EXCEPTION_RAISED", "DATALOADER_STOP_ITERATION", "GET_BATCH_STARTED")
]


def events_of(engine):
    fired = []

    def note(name, *_, **__):
        fired.append((name, engine.state.epoch, engine.state.iteration))

    for event in WATCHED:
        engine.add_event_handler(event, functools.partial(note, event.name))
    return fired


def endings(fired):
    return [(name, iteration) for name, _, iteration in fired if name.endswith("COMPLETED") and "BATCH" not in name]


@pytest.mark.parametrize("stop", [None, "terminate", "terminate_epoch"])
def test_it_fires_what_an_engine_fires(stop):
    engine, loop = Engine(lambda engine, batch: None), LoopEngine()
    expected, fired = events_of(engine), events_of(loop)
    for each in (engine, loop) if stop else ():
        each.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda each=each: getattr(each, stop)())
    engine.run([0] * 3, max_epochs=3)
    for _ in loop.epochs(3):
        for _ in loop.batches([0] * 3):
            continue
    assert fired == expected


WRAPPERS = {
    "bare": lambda batches: batches,
    "enumerate": enumerate,
    "tqdm": lambda batches: tqdm(batches, file=io.StringIO()),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_break_completes_at_the_next_use_and_an_error_completes_nothing(wrap):
    fired = events_of(engine := LoopEngine())
    kept = wrap(engine.batches(range(5))) if wrap is not enumerate else None
    for _ in kept or enumerate(engine.batches(range(5))):
        break
    assert engine.state.iteration == 1
    assert endings(fired) == [("ITERATION_COMPLETED", 1), ("EPOCH_COMPLETED", 1), ("COMPLETED", 1)]
    fired.clear()
    try:
        for _ in engine.epochs(3):
            for _ in wrap(engine.batches(range(5))):
                _ = 1 / 0
    except ZeroDivisionError:
        engine.state_dict()
    assert (engine.state.epoch, fired[-1][0], endings(fired)) == (1, "ITERATION_STARTED", [])


def test_return_islice_and_a_caught_error():
    fired = events_of(engine := LoopEngine())

    def train():
        for epoch in engine.epochs(9):
            with contextlib.suppress(KeyError):
                for _ in itertools.islice(engine.batches(range(5)), 2):
                    if epoch == 2:
                        raise KeyError
                    if epoch == 3:
                        return

    train()
    assert engine.state.epoch == 3
    assert [step for name, step in endings(fired) if name != "ITERATION_COMPLETED"] == [2, 3, 4, 4]
    for _ in itertools.islice(engine.batches(range(5)), 2):
        pass
    assert (engine.state.iteration, fired[-1]) == (6, ("COMPLETED", 4, 6))


def test_a_handlers_error_after_a_break_is_not_lost(folder):
    def leave(engine, event):
        engine.add_event_handler(event, lambda: 1 / 0)
        with setup_tracking(folder, engine, trackers="none"):
            for _ in engine.epochs(2):
                for _ in engine.batches([0]):
                    break
                if event == Events.COMPLETED:
                    break

    for event in (Events.ITERATION_COMPLETED, Events.COMPLETED):
        with pytest.raises(ZeroDivisionError):
            leave(LoopEngine(), event)


def test_an_evaluator_with_ignites_metrics_gives_one_point_for_each_pass(folder):
    trainer, evaluator = LoopEngine(), LoopEngine()
    Accuracy().attach(evaluator, "accuracy")
    with setup_tracking(folder, trainer, None, evaluator, 2, **FILES):
        for epoch in trainer.epochs(2):
            for batch in trainer.batches([1, 3]):
                record_loss("a", batch)
            try:
                for _ in evaluator.batches([0, 0]):
                    record_loss("a", 1000)
                    evaluator.state.output = (torch.ones(1), torch.ones(1))
                    {3: 0, 1: 0}[evaluator.state.iteration % 4]
            except KeyError:
                print("The evaluation failed in batch", evaluator.state.iteration)
            for label in evaluator.batches([1, epoch - 1]):
                record_loss("a", epoch)
                evaluator.state.output = (torch.ones(1), torch.tensor([label]))
    assert curve(folder, "loss-train/a") == [(2, 2), (4, 2)]
    assert (curve(folder, "loss-val/a"), curve(folder, "metrics-val/accuracy")) == (
        [(2, 1), (4, 2)],
        [(2, 0.5), (4, 1)],
    )


@pytest.mark.parametrize("where", ["handler", "body"])
@pytest.mark.parametrize("saved_at", [3, 4, 5, 7, 15])
def test_a_resume_gives_the_unbroken_curve(folder, where, saved_at):
    saved, trained = {}, []

    def launch():
        trainer = LoopEngine()
        with setup_tracking(folder, trainer, None, None, 4, **FILES) as logger:
            parts = {"logger": logger, "trainer": trainer}
            for name, state in saved.items():
                parts[name].load_state_dict(state)

            def save():
                if trainer.state.iteration == saved_at:
                    saved.update({name: part.state_dict() for name, part in parts.items()})

            trainer.add_event_handler(Events.ITERATION_COMPLETED, save if where == "handler" else lambda: None)
            for epoch in trainer.epochs(3):
                for batch in trainer.batches(range(5)):
                    trained.append(5 * (epoch - 1) + batch + 1)
                    record_loss("a", trained[-1])
                    if where == "body":
                        save()
        assert curve(folder, "loss-train/a") == [(4, 2.5), (8, 6.5), (12, 10.5), (15, 14)]
        assert read_run(folder).scalars("throughput-train/samples_seen") == [(n, n) for n in (4, 8, 12, 15)]

    launch()
    launch()
    assert trained == [*range(1, 16), *range(saved_at + 1, 16)]


def test_epochs_of_different_lengths_and_an_iterator_resume_where_they_were(caplog):
    engine, resumed = LoopEngine(), LoopEngine()
    for epoch in engine.epochs(3):
        for batch in engine.batches(iter(range(2 * epoch))):
            if (epoch, batch) == (3, 0):
                resumed.load_state_dict(engine.state_dict())
    seen = [(epoch, batch) for epoch in resumed.epochs(3) for batch in resumed.batches(iter(range(1, 6)))]
    assert (seen, resumed.state.iteration) == ([(3, batch) for batch in range(1, 6)], 12)
    assert "goes on from where it is" in caplog.text


def test_wrong_uses_raise_at_once():
    with pytest.raises(TypeError, match="your own loop"):
        LoopEngine().run([0])
    with pytest.raises(TypeError, match="takes a loader"):
        LoopEngine().batches(3)
    with pytest.raises(TypeError, match="max_epochs"):
        LoopEngine().epochs(1.5)
    with pytest.raises(ValueError, match="epoch_length"):
        LoopEngine().begin_run(epoch_length=-1)


def drive(engine, epochs, outputs, after_step=lambda: None):
    engine.begin_run(epochs, len(outputs))
    for _ in range(epochs):
        engine.begin_epoch()
        for output in outputs:
            engine.begin_step([0, 0])
            engine.end_step(output)
            after_step()
        engine.end_epoch()
    engine.end_run()


def test_the_explicit_steps_fire_what_an_engine_fires():
    engine, loop = Engine(lambda engine, batch: None), LoopEngine()
    expected, fired = events_of(engine), events_of(loop)
    engine.run([0] * 3, max_epochs=2)
    drive(loop, 2, [0] * 3)
    assert fired == expected


def test_explicit_steps_begin_and_end_what_they_need():
    fired = events_of(engine := LoopEngine())
    engine.end_step(), engine.end_epoch(), engine.end_run()
    assert fired == []
    engine.begin_step(), engine.begin_step(), engine.end_run(), engine.end_run()
    assert fired[:2] == [("STARTED", 0, 0), ("EPOCH_STARTED", 1, 0)]
    assert endings(fired) == [
        ("ITERATION_COMPLETED", 1),
        ("ITERATION_COMPLETED", 2),
        ("EPOCH_COMPLETED", 2),
        ("COMPLETED", 2),
    ]


def test_explicit_steps_log_the_last_loss_and_the_wait_for_data_without_the_evaluation(folder, clock):
    trainer, evaluator = LoopEngine(), LoopEngine()

    def between_the_steps():
        drive(evaluator, 1, [7.0], lambda: clock.spend(100))
        clock.spend(3)

    with setup_tracking(folder, trainer, None, evaluator, 2, **FILES):
        drive(trainer, 1, [1.0, 3.0, 8.0], between_the_steps)
    assert curve(folder, "loss-train/loss") == [(2, 2), (3, 8)]
    assert curve(folder, "loss-val/loss") == [(1, 7), (2, 7), (3, 7)]
    assert curve(folder, "timing-train/secs_per_get_batch") == [(2, 1.5), (3, 3)]
    assert read_run(folder).status == "finished"


@pytest.mark.parametrize("saved_at", range(1, 15))
def test_a_resume_with_two_loops_in_each_epoch_trains_the_same_batches_or_warns(saved_at):
    saved = {}

    def launch():
        engine, trained = LoopEngine(), []
        if saved:
            engine.load_state_dict(saved)
        for epoch in engine.epochs(3):
            for loader in ("ab", "xyz"):
                for batch in engine.batches(list(loader)):
                    trained.append((epoch, batch))
                    if engine.state.iteration == saved_at:
                        saved.update(engine.state_dict())
        return trained

    with our_warnings() as warned:
        unbroken = launch()
    if saved_at % 5 == 2:  # Nothing shows yet that a second loop follows.
        assert ["would leave this loop out" in text for text in warned] == [True]
    else:
        assert (launch(), warned) == (unbroken[saved_at:], [])


def test_a_checkpoint_in_a_longer_epoch_of_unknown_length_is_in_its_middle():
    engine = LoopEngine()
    for steps in (2, 2):
        engine.begin_epoch()
        for _ in range(steps):
            engine.begin_step(), engine.end_step()
    assert (engine.state_dict()["epochs_done"], engine.state_dict()["batches_done"]) == (1, 2)


def test_a_driven_evaluation_that_raised_takes_no_later_loss(folder):
    trainer, evaluator = LoopEngine(), LoopEngine()
    with setup_tracking(folder, trainer, None, evaluator, 1, **FILES):
        for batch in trainer.batches([1, 2]):
            record_loss("a", batch)
            if batch == 1:
                evaluator.begin_step()
    assert curve(folder, "loss-train/a") == [(1, 1), (2, 2)]


def test_a_state_that_is_loaded_in_an_epochs_body_holds_for_the_next_pass():
    engine, trained = LoopEngine(), []
    for epoch in engine.epochs(2):
        if not trained:
            engine.load_state_dict({"iteration": 2, "epoch_length": 3, "max_epochs": 2})
        trained += [(epoch, batch) for batch in engine.batches(range(3))][:1]
    assert [batch for _, batch in trained[:2]] == [2, 0]


def test_an_evaluation_without_begin_run_needs_no_end_run(folder):
    trainer, evaluator = LoopEngine(), LoopEngine()
    with setup_tracking(folder, trainer, None, evaluator, **FILES):
        drive(trainer, 1, [1.0, 2.0], lambda: (evaluator.begin_step(), evaluator.end_step(trainer.state.output)))
    assert curve(folder, "loss-val/loss") == [(1, 1), (2, 2)]
