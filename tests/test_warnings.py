"""A warning points at the user's line, from whichever thread it comes."""

import linecache
import math
import warnings

import pytest
import torch
from ignite.engine import Engine

from ignite_trackers import (
    BaseTracker,
    Histogram,
    MetricLogger,
    TimeHandler,
    TrackerLogger,
    TrackerWarning,
    read_run,
    record_metric,
    setup_tracking,
)
from tests.support.engines import echo


class Failing(BaseTracker):
    def close(self):
        raise ValueError("no")


def a_bad_value(folder):
    with TrackerLogger(folder) as logger:
        logger.log({"a": object()}, 1)  # here


def through_the_writer(folder):
    with TrackerLogger(folder) as logger:
        logger.writer.add_pr_curve("pr", None, None, 1)  # here


def media_that_are_encoded_in_the_background(folder):
    with TrackerLogger(folder) as logger:
        logger.log({"a": Histogram(torch.tensor([1, math.nan]))}, 1)  # here


def a_tracker_in_the_background(folder):
    logger = TrackerLogger(folder, [Failing()])  # here
    logger.close()


def a_handler(folder):
    trainer = echo()
    with setup_tracking(folder, trainer):
        trainer.run([{"loss_dict": {"a": math.nan}}])  # here


def inside_the_step(folder):
    def step(engine, batch):
        record_metric("a", "text")  # here

    trainer = Engine(step)
    with setup_tracking(folder, trainer):
        trainer.run([1])


def a_meter(folder):
    MetricLogger().update(a=torch.ones(2))  # here


def a_timer(folder):
    TimeHandler("nothing")  # here


def a_damaged_run(folder):
    with TrackerLogger(folder) as logger:
        logger.log({"a": 1}, 1)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write("junk\n")
    read_run(folder)  # here


FROM_LOGGING = [a_bad_value, through_the_writer, media_that_are_encoded_in_the_background, a_tracker_in_the_background]


@pytest.mark.parametrize("program", [*FROM_LOGGING, a_handler, inside_the_step, a_meter, a_timer, a_damaged_run])
def test_a_warning_points_at_the_users_line(folder, program):
    with pytest.warns(TrackerWarning) as warned:
        program(folder)
    (warning,) = [each for each in warned if each.category is TrackerWarning]
    assert warning.filename == __file__
    assert linecache.getline(__file__, warning.lineno).endswith("# here\n")


def test_a_filter_on_our_module_still_applies(folder):
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("ignore", module="ignite_trackers")
        a_bad_value(folder)
    assert not warned
