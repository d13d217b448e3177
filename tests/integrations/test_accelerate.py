import pytest
from accelerate import Accelerator

from ignite_trackers import read_run
from ignite_trackers.integrations.accelerate import AccelerateTracker


def test_the_tracker_stores_what_accelerate_logs(folder):
    tracker = AccelerateTracker(folder, trackers="jsonl", strict=True)
    accelerator = Accelerator(cpu=True, log_with=tracker)
    accelerator.init_trackers("project", {"lr": 0.1})
    accelerator.log({"loss": 3})
    accelerator.log({"loss": 2}, step=5)
    accelerator.log({"loss": 1})
    assert accelerator.get_tracker("ignite_trackers", unwrap=True) is tracker.logger
    accelerator.end_training()
    run = read_run(folder)
    assert (run.scalars("loss"), run.config, run.status) == ([(0, 3), (5, 2), (6, 1)], {"lr": 0.1}, "finished")


def test_a_wrong_option_is_refused_at_once(folder):
    with pytest.raises(TypeError, match="log_every"):
        AccelerateTracker(folder, log_every=4)
