"""Whichever part warns, `strict=True` makes that an error with the same words."""

import sys

import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader

from ignite_trackers import (
    AlertTracker,
    DistributedReducer,
    Histogram,
    LoopEngine,
    Monitor,
    TimeMonitor,
    TrackerError,
    record_loss,
    setup_tracking,
)
from tests.support.engines import echo, our_warnings


def a_note_that_fails(folder, **options):
    noting = type("Noting", (Monitor,), {"before_close": lambda self, engine: self.note("odd", lambda: 1 / 0)})
    with setup_tracking(folder, trainer := echo(), monitors=[noting()], **options):
        trainer.run([1, 2])


def one_evaluator_for_two_sets(folder, **options):
    trainer = echo()
    evaluator = Engine(lambda engine, batch: 1.0)
    loaders = [DataLoader(range(size)) for size in (2, 3)]
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: [evaluator.run(loader) for loader in loaders])
    with setup_tracking(folder, trainer, None, evaluator, **options):
        trainer.run([1], max_epochs=3)


def a_closure_that_runs_several_times(folder, **options):
    weight = torch.nn.Parameter(torch.tensor(3.0))
    optimizer = torch.optim.LBFGS([weight], lr=0.01, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = weight**4
        record_loss("part", loss)
        loss.backward()
        return loss

    trainer = Engine(lambda engine, _: optimizer.step(closure))
    with setup_tracking(folder, trainer, optimizer, **options):
        trainer.run(range(3))


def a_checkpoint_between_two_loops(folder, **options):
    with setup_tracking(folder, trainer := LoopEngine(), **options):
        for _ in trainer.epochs(1):
            for loader in ([1, 2], [3, 4]):
                for loss in trainer.batches(loader):
                    record_loss("loss", loss)
                    if loss == 2:
                        trainer.state_dict()


def an_alert_that_fails(folder, **options):
    class Reporting(Monitor):
        def before_close(self, engine):
            self.report("stall", "It stands still.")

    options["trackers"] = [AlertTracker(lambda *_: 1 / 0)]
    with setup_tracking(folder, trainer := echo(), monitors=[Reporting()], **options):
        trainer.run([1])


def output_that_cannot_be_captured(folder, **options):
    class Slotted:
        __slots__ = ()
        write = flush = staticmethod(lambda *_: None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", Slotted())
        with setup_tracking(folder, trainer := echo(), capture_output=True, **options):
            trainer.run([1])


def media_that_are_encoded_in_the_background(folder, **options):
    with setup_tracking(folder, echo(), **options) as logger:
        logger.log({"weights": Histogram(torch.tensor([1, torch.nan]))}, 1)


def two_monitors_of_one_kind(folder, **options):
    with setup_tracking(folder, trainer := echo(), monitors=[TimeMonitor(), TimeMonitor()], **options):
        trainer.run([1])


def a_second_reducer(folder, **options):
    with setup_tracking(folder, trainer := echo(), **options):
        DistributedReducer().attach(trainer, Events.COMPLETED)


def a_step_that_is_no_number(folder, **options):
    with setup_tracking(folder, trainer := echo(), global_step_transform=lambda *_: "one", **options):
        trainer.run([1, 2])


@pytest.mark.parametrize(
    "program",
    [
        a_note_that_fails,
        one_evaluator_for_two_sets,
        a_closure_that_runs_several_times,
        a_checkpoint_between_two_loops,
        an_alert_that_fails,
        output_that_cannot_be_captured,
        media_that_are_encoded_in_the_background,
        two_monitors_of_one_kind,
        a_second_reducer,
        a_step_that_is_no_number,
    ],
)
def test_a_warning_becomes_an_error(tmp_path, program):
    with our_warnings() as warned:
        program(tmp_path / "lenient", trackers="jsonl")
    with our_warnings(), pytest.raises(TrackerError) as raised:
        program(tmp_path / "strict", trackers="jsonl", strict=True)
    assert warned[0] in str(raised.value)
