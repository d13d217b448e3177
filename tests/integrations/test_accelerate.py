import pytest
import torch
from accelerate import Accelerator

from ignite_trackers import Image, read_run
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


def test_tensors_nested_values_text_and_pictures_arrive(folder):
    accelerator = Accelerator(cpu=True, log_with=AccelerateTracker(folder, trackers="jsonl", strict=True))
    accelerator.init_trackers("project")
    values = {"loss": torch.tensor(2.0), "val": {"acc": 0.5}, "sample": "a text", "picture": Image(torch.ones(2, 2))}
    accelerator.log(values, step=3)
    accelerator.end_training()
    run = read_run(folder)
    assert (run.scalars("loss"), run.scalars("val/acc")) == ([(3, 2)], [(3, 0.5)])
    assert {key: [step for step, _ in run.media[key]] for key in run.media} == {"sample": [3], "picture": [3]}
