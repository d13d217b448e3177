"""A user's kind of media, which imports only public names."""

import ignite.handlers
import pytest
from ignite.engine import Events

from ignite_trackers import Media, MetricLoggingHandler, TrackerLogger, read_run
from ignite_trackers.cli import main
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.values import Molecule
from tests.support.wandb_runs import offline_runs


def files(folder):
    return [path.read_bytes() for path in folder.glob("media/*.smi")]


def test_every_destination_stores_the_file_which_is_encoded_once(tmp_path):
    value = Molecule("CCO", "ethanol")
    with TrackerLogger(tmp_path, ["jsonl", "tensorboard", "wandb", "console"], strict=True) as logger:
        logger.log({"../best": value}, 3)
    run = read_run(tmp_path)
    ((step, entry),) = run.media["../best"]
    assert (step, entry["kind"], entry["atoms"], entry["caption"]) == (3, "molecule", 3, "ethanol")
    assert run.file(entry["path"]).read_bytes() == b"CCO"
    assert files(tmp_path) == files(offline_runs(tmp_path)[0].files) == [b"CCO"]
    assert EventFiles(tmp_path).text("../best/caption") == "ethanol"
    assert value.encodings == 1


@pytest.mark.parametrize("to", ["tensorboard", "wandb"])
def test_a_replay_needs_no_class(tmp_path, to):
    with TrackerLogger(tmp_path / "run", ["jsonl"]) as logger:
        logger.log({"best": Molecule("CCO"), "x": 1}, 3)
    out = tmp_path / "out"
    assert main(["replay", str(tmp_path / "run"), "--to", to, "--out", str(out)]) == 0
    assert files(out if to == "tensorboard" else offline_runs(out)[0].files) == [b"CCO"]


def test_ignites_logger_stores_the_file_too(tmp_path):
    engine = echo()
    with ignite.handlers.TensorboardLogger(str(tmp_path)) as logger:
        logger.attach(engine, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED)
        engine.run([{"metrics_dict": {"best": Molecule("CCO")}}])
    assert files(tmp_path) == [b"CCO"]


@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        ({}, "needs an encode method"),
        ({"encode": lambda self: "text"}, "must return bytes"),
        ({"encode": lambda self: b"", "metadata": lambda self: {"a": object()}}, "not JSON serializable"),
    ],
)
def test_a_faulty_kind_costs_only_its_own_value(tmp_path, methods, reason):
    with our_warnings() as warned, TrackerLogger(tmp_path) as logger:
        logger.log({"bad": type("Faulty", (Media,), methods)(), "x": 1}, 1)
    assert [reason in text for text in warned] == [True]
    assert (read_run(tmp_path).media, read_run(tmp_path).scalars("x")) == ({}, [(1, 1)])
