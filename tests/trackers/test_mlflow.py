import logging
import math

import ignite.handlers
import mlflow
import optuna
import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    GradientMonitor,
    MetricLoggingHandler,
    MLflowTracker,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from ignite_trackers.core.threads import wait_until
from tests.support.engines import echo, our_warnings
from tests.support.servers import serving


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


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A client of the file store."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return mlflow.MlflowClient((tmp_path / "mlruns").as_uri())


def launch(folder, client, run_id, step, keys, numbers, **options):
    """Logs each key in a record of its own, as a metric and as a setting."""
    tracker = MLflowTracker(tracking_uri=client.tracking_uri, run_id=run_id, **options)
    with TrackerLogger(folder / str(step), [tracker], strict=True, tracker_timeout=120) as logger:
        for key in keys:
            logger.log({key: numbers[key]}, step)
            logger.log_config({key: numbers[key]})


def curves(client, run_id):
    return {name: curve(client, run_id, name) for name in client.get_run(run_id).data.metrics}


AWKWARD = ["a", "a/b", "a/b/c", "a_", "a_/b", "x,y", "x;y", "x_y", "é" * 200, "é" * 201, "é" * 200 + "/b", "k" * 250]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("at_first", [1, len(AWKWARD)])
def test_the_file_store_has_each_curve_once_in_any_order_and_after_a_resume(folder, files, order, at_first):
    keys, run_id = AWKWARD[::order], files.create_run("0").info.run_id
    numbers = {key: number for number, key in enumerate(keys)}
    launch(folder, files, run_id, 1, keys[:at_first], numbers)
    launch(folder, files, run_id, 2, keys[::-1], numbers)
    expected = [[(1, number)] * (number < at_first) + [(2, number)] for number in numbers.values()]
    assert sorted(curves(files, run_id).values()) == sorted(expected)
    assert sorted(map(int, files.get_run(run_id).data.params.values())) == list(numbers.values())


def test_the_file_store_takes_norms_by_layer_beside_what_the_user_logged(folder, files, caplog):
    model, run_id = torch.nn.Linear(1, 1), files.create_run("0").info.run_id
    files.log_metric(run_id, "loss-train", 7)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()
        return 1.0

    tracker = MLflowTracker(tracking_uri=files.tracking_uri, run_id=run_id, tags={"t": 1, "t/u": 2, "v@w": 3})
    options = {"trackers": ["jsonl", tracker], "monitors": [GradientMonitor(model, optimizer, per_layer=True)]}
    with setup_tracking(folder, trainer := Engine(step), None, None, 1, strict=True, **options):
        trainer.run([0, 0])
    run, stored = read_run(folder), curves(files, run_id)
    assert stored.pop("loss-train") == [(0, 7)]
    assert sorted(stored.values()) == sorted(map(run.scalars, run.keys()))
    assert stored["grad-train/norm_"] == run.scalars("grad-train/norm")
    assert stored["grad-train/norm/bias"] == stored["loss-train_/loss"] == [(1, 1), (2, 1)]
    assert files.get_run(run_id).data.tags.items() >= {"t_": "1", "t/u": "2", "v_at_w": "3"}.items()
    assert caplog.text.count("MLflow refuses") == 1


def test_behind_a_server_only_the_file_store_needs_other_names(folder, files, client, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with serving("mlflow", "server", "--workers", "1", "--backend-store-uri", files.tracking_uri, cwd=tmp_path) as gate:
        for each, name in ((mlflow.MlflowClient(gate.url), "a_/b"), (client, "a/b")):
            run_id = each.create_run("0").info.run_id
            launch(folder, each, run_id, 1, ["a", "a/b"], {"a": 1, "a/b": 2})
            assert curves(each, run_id) == {"a": [(1, 1)], name: [(1, 2)]}
            assert [tag for tag in each.get_run(run_id).data.tags if "trial" in tag] == []


def test_a_pruned_trial_is_killed_and_not_failed(folder, files):
    tracker = MLflowTracker(tracking_uri=files.tracking_uri)
    with pytest.raises(optuna.TrialPruned), TrackerLogger(folder, [tracker], config={"lr": 1}, tracker_timeout=120):
        raise optuna.TrialPruned
    assert files.get_run(tracker.run_id).info.status == "KILLED"
