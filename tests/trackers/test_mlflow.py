import logging
import math

import ignite.handlers
import mlflow
import pytest
from ignite.engine import Engine, Events

from ignite_trackers import MetricLoggingHandler, MLflowTracker, TrackerLogger, setup_tracking
from ignite_trackers.core.threads import wait_until
from tests.support.engines import echo, our_warnings
from tests.support.servers import serving

pytestmark = pytest.mark.xdist_group("mlflow")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        with serving("mlflow", "server", "--workers", "1", cwd=tmp_path_factory.mktemp("mlflow")) as gate:
            mlflow.MlflowClient(gate.url).search_experiments()
            yield gate


@pytest.fixture
def client(server):
    return mlflow.MlflowClient(server.url)


@pytest.fixture
def as_the_default(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    yield
    mlflow.end_run()


def curve(client, run_id, key):
    return [
        (metric.step, metric.value) for metric in sorted(client.get_metric_history(run_id, key), key=lambda m: m.step)
    ]


def test_an_outage_in_the_middle_loses_and_repeats_nothing(folder, server, client):
    tracker = MLflowTracker("outage", tracking_uri=server.url, tags={"stage": 1})
    with our_warnings() as warned, TrackerLogger(folder, [tracker], config={"net": {"depth": 3}}) as logger:
        for step in range(60):
            logger.log({f"key {n}": step for n in range(50)}, step)
            if step in (9, 49):
                logger.flush()
                server.close() if step == 9 else server.open()
    assert (len(warned), "doesn't answer" in warned[0], logger.missed) == (1, True, {"MLflowTracker": 0})
    assert curve(client, tracker.run_id, "key 49") == [(step, step) for step in range(60)]
    run = client.get_run(tracker.run_id)
    assert (run.info.status, run.info.run_name, run.data.params, run.data.tags["stage"]) == (
        "FINISHED",
        "run",
        {"net/depth": "3"},
        "1",
    )


def test_keys_that_it_refuses_are_renamed_with_one_notice(folder, server, client, caplog):
    keys = [
        "mAP@50",
        "acc(top1)",
        "a+b",
        "a,b",
        "a;b",
        "a_b",
        "a%",
        "a[0]",
        "/a",
        "a/",
        "a//b",
        "a/../b",
        "..a",
        "é" * 300,
    ]
    tracker = MLflowTracker(tracking_uri=server.url)
    with TrackerLogger(folder, [tracker], strict=True, config={"lr@start": 1}) as logger:
        logger.log({key: number for number, key in enumerate(keys)}, 1)
    metrics = client.get_run(tracker.run_id).data.metrics
    assert sorted(metrics.values()) == list(range(len(keys)))
    assert (metrics["mAP_at_50"], metrics["a_b"], caplog.text.count("MLflow refuses")) == (0, 5, 1)


def test_a_resume_continues_the_run_that_failed(folder, server, client):
    ids = []
    for done, losses in ((0, [1, 1, 0]), (2, [2] * 4)):
        trainer, tracker = Engine(lambda engine, n: 1 / n), MLflowTracker("resume", tracking_uri=server.url)
        logger = setup_tracking(folder, trainer, None, None, 1, trackers=["jsonl", tracker], config={"epochs": done})
        trainer.load_state_dict({"iteration": done, "epoch_length": 4, "max_epochs": 1})
        with pytest.raises(ZeroDivisionError) if not done else our_warnings(), logger:
            trainer.run(losses)
        ids.append(tracker.run_id)
        run = client.get_run(tracker.run_id)
        assert run.info.status == ("FINISHED" if done else "FAILED")
    assert ids[0] == ids[1]
    assert curve(client, ids[0], "loss-train/loss") == [(1, 1), (2, 1), (3, 0.5), (4, 0.5)]
    assert (run.data.params["epochs"], run.data.tags["changed/epochs"]) == ("0", "2")
    assert "ZeroDivisionError" in run.data.tags["findings/failed"]


@pytest.mark.usefixtures("as_the_default")
def test_it_joins_the_active_run_and_leaves_it_open(folder, client):
    run_id = mlflow.start_run().info.run_id
    with TrackerLogger(folder, "mlflow") as logger:
        logger.log({"a": 1}, 3)
        assert wait_until(lambda: curve(client, run_id, "a") == [(3, 1)], 30)
    assert client.get_run(run_id).info.status == "RUNNING"


@pytest.mark.usefixtures("as_the_default")
def test_our_handler_on_ignites_logger(client):
    engine = echo()
    with ignite.handlers.MLflowLogger() as logger:
        logger.attach(engine, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED)
        engine.run([{"mAP@50": 1}, {"mAP@50": 2}])
    assert curve(client, logger.active_run.info.run_id, "loss-t/mAP_at_50") == [(1, 1), (2, 2)]


def test_without_a_uri_it_uses_a_local_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mlflow, "is_tracking_uri_set", lambda: False)
    tracker, handlers = MLflowTracker("local"), list(logging.root.handlers)
    with TrackerLogger(tmp_path / "run", [tracker], tracker_timeout=120) as logger:
        logger.log({"a": math.nan}, 1)
    ((_, value),) = curve(mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db"), tracker.run_id, "a")
    assert (math.isnan(value), logging.root.handlers) == (True, handlers)


def test_a_given_run_is_continued_under_the_given_name_and_gets_no_secret(folder, server, client):
    run_id = client.create_run("0").info.run_id
    tracker = MLflowTracker(tracking_uri=server.url, run_id=run_id, name="chosen", tags={"hub_token": "s3cr3tValue"})
    with TrackerLogger(folder, [tracker], config={"api_key": "s3cr3tOther", "max_tokens": 5}) as logger:
        logger.log({"a": 1}, 3)
    run = client.get_run(run_id)
    assert (curve(client, run_id, "a"), run.info.run_name, run.info.status) == ([(3, 1)], "chosen", "FINISHED")
    assert (run.data.params, run.data.tags["hub_token"]) == ({"api_key": "***", "max_tokens": "5"}, "***")
