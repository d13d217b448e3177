import signal

import ignite.handlers
import pytest
import torch
from ignite.engine import Events

from ignite_trackers import ClearMLTracker, Curve, Histogram, Image, MetricLoggingHandler, Table, TrackerLogger
from tests.support.clearml_tasks import OfflineTask, go_offline, start_task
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


def in_a_continued_task(folder):
    tasks = go_offline(folder).Task
    create = tasks._create_dev_task

    def continued(*arguments, **options):
        """As with `continue_last_task`, which needs a server. The reporting process would miss a later offset."""
        (task := create(*arguments, **options)).set_initial_iteration(1001)
        return task

    tasks._create_dev_task = continued
    task = start_task(folder)
    media = {"image": Image(torch.ones(2, 2)), "curve": Curve([0, 1], [0, 1]), "table": Table([[1]])}
    with TrackerLogger(folder / "run", "clearml", strict=True, tracker_timeout=90) as logger:
        for step in (900, 1100):  # The checkpoint is older than the task's last report.
            logger.log({"ours/a": 1, "ours/b": float("nan"), "histogram": Histogram(torch.ones(3)), **media}, step)
    task.get_logger().report_scalar("users", "a", 1, 5)
    task.close()


def test_a_continued_task_gets_the_true_steps_and_keeps_its_offset_for_the_user(tmp_path):
    assert in_process(in_a_continued_task, tmp_path, deadline=150) == 0
    task = OfflineTask(tmp_path)
    series = [
        ("ours", "a"),
        ("ours", "b (not finite)"),
        *((key, key) for key in ("image", "curve", "table", "histogram")),
    ]
    assert [sorted(event["iter"] for event in task.of(*each)) for each in series] == [[900, 1100]] * 6
    assert task.curve("users", "a") == [(1006, 1)]
