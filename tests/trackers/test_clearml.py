import signal

import ignite.handlers
import pytest
import torch
from ignite.engine import Events

from ignite_trackers import ClearMLTracker, MetricLoggingHandler, TrackerLogger
from tests.support.clearml_tasks import OfflineTask, start_task
from tests.support.engines import echo
from tests.support.processes import in_process


def beside_ignites_logger(folder):
    task, engine = start_task(folder), echo()
    before = torch.get_rng_state(), signal.getsignal(signal.SIGTERM)
    with TrackerLogger(folder / "run", [ClearMLTracker(name="renamed")], strict=True) as logger:
        logger.log({"ours/a": 1}, 5)
    with TrackerLogger(folder / "other", [ClearMLTracker(task=task)], config={"api_key": "s3cr3tValue"}) as logger:
        logger.log({"given/a": 2}, 6)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert signal.getsignal(signal.SIGTERM) == before[1]
    stock = ignite.handlers.ClearMLLogger()
    stock.attach(engine, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED)
    engine.run([1, 2])
    task.close()


def test_it_joins_the_users_task_and_our_handler_works_on_ignites_logger(tmp_path):
    assert in_process(beside_ignites_logger, tmp_path, deadline=150) == 0
    task = OfflineTask(tmp_path)
    assert (task.curve("ours", "a"), task.curve("loss-t", "loss")) == ([(5, 1)], [(1, 1), (2, 2)])
    assert task.task["name"] == "renamed"
    assert (task.curve("given", "a"), task.task["hyperparams"]["config"]["api_key"]["value"]) == ([(6, 2)], "***")


def test_without_a_task_it_says_how_to_start_one():
    with pytest.raises(ValueError, match=r"Task.init\('digits'"):
        ClearMLTracker("digits")
