"""Losses that are no single number of a whole batch."""

import math

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from ignite_trackers import SmoothedValue, read_run, record_loss, setup_tracking
from tests.support.engines import echo, our_warnings


@pytest.mark.parametrize("way", ["batch_size", "weight", "weights"])
def test_a_batch_with_no_token_to_score_counts_for_nothing(folder, way):
    def step(engine, batch):
        loss, tokens = batch
        if way == "weight":
            record_loss("loss", loss, weight=torch.tensor(tokens))
        elif way == "weights":
            record_loss("loss", [loss], weight=[tokens])
        return loss if way == "batch_size" else None

    trainer = Engine(step)
    options = {"batch_size": lambda batch: batch[1]} if way == "batch_size" else {}
    nothing = (math.nan, 0)
    with setup_tracking(folder, trainer, None, None, 3, trackers="jsonl", strict=True, **options):
        trainer.run([(1, 3), nothing, (5, 1), nothing, nothing, nothing, (math.inf, 0), (99, 0), (4, 2)])
    run = read_run(folder)
    assert run.scalars("loss-train/loss") == [(3, 2), (9, 4)]
    assert (run.scalars("range-train/loss/max"), run.findings) == ([(3, 5)], [])


def test_nor_does_it_in_a_meters_mean():
    meter = SmoothedValue()
    for value, count in [(2, 1), (math.nan, 0), (4, 1)]:
        meter.update(value, count)
    assert (meter.global_avg, meter.avg, meter.value) == (3, 3, 4)


@pytest.mark.parametrize(
    "losses",
    [torch.tensor([1.0, 3.0], requires_grad=True), torch.tensor([[1, 3]] * 2).half(), np.array([1.0, 3]), [1.0, 3.0]],
)
def test_the_mean_of_a_loss_for_each_sample_or_device_is_the_curve(folder, losses):
    trainer = echo()
    output = {"loss": losses, "masked_lm_loss": losses, "loss_mask": torch.ones(2), "gloss": torch.ones(2)}
    with setup_tracking(folder, trainer, trackers="jsonl", strict=True):
        trainer.run([output])
    run = read_run(folder)
    assert {key: run.scalars(key) for key in run.keys() if key.startswith("loss-")} == {  # noqa: SIM118
        "loss-train/loss": [(1, 2)],
        "loss-train/masked_lm_loss": [(1, 2)],
    }


@pytest.mark.parametrize(("kind", "warnings"), [(torch.optim.LBFGS, 1), (torch.optim.SGD, 0)])
def test_a_closure_that_runs_several_times_in_a_step_gets_one_warning(folder, kind, warnings):
    weight = torch.nn.Parameter(torch.tensor([3.0, 1.0]))
    optimizer = kind([weight], lr=0.01)

    def closure():
        optimizer.zero_grad()
        for part in weight**4:  # Several observations within one call are fine.
            record_loss("part", part)
        record_loss("other", weight.sum())
        loss = (weight**4).sum()
        loss.backward()
        return loss

    trainer = Engine(lambda engine, _: optimizer.step(closure))
    with our_warnings() as warned, setup_tracking(folder, trainer, optimizer, trackers="jsonl"):
        trainer.run(range(3))
    assert ["runs its closure several times" in message for message in warned] == [True] * warnings
