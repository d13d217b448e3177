import copy
import logging
import pickle
import signal
import sys
import threading

import ignite.handlers.tensorboard_logger as stock
import matplotlib.figure
import numpy as np
import PIL.Image
import pytest
import torch
from ignite.engine import Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ignite_trackers import (
    Image,
    MemoryTracker,
    MetricLoggingHandler,
    TensorboardLogger,
    TensorboardTracker,
    TrackerError,
    TrackerLogger,
    TrackerWarning,
    Video,
    VisualizationHandler,
    read_run,
)
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.values import FRAMES


def test_attach_needs_no_event_and_close_detaches(tmp_path):
    engine, threads = echo(), threading.active_count()
    with TensorboardLogger(tmp_path) as logger:
        logger.attach(engine, MetricLoggingHandler("train"))
        logger.attach(engine, MetricLoggingHandler("removed")).remove()
        engine.run([1, 2])
    engine.run([3])
    run = EventFiles(tmp_path)
    assert (run.keys(), run.scalars("loss-train/loss")) == ({"loss-train/loss"}, [(1, 1), (2, 2)])
    assert threading.active_count() == threads
    with pytest.warns(TrackerWarning, match="has been closed"):
        logger.log({"late": 1}, 3)


@pytest.mark.parametrize("options", [{"rank": 1}, {"trackers": []}, {"trackers": "none"}])
def test_a_logger_that_does_not_write_does_no_work_and_creates_nothing(tmp_path, options):
    engine, calls = echo(), []
    with TrackerLogger(tmp_path / "run", config={"a": 1}, **options) as logger:
        logger.attach(engine, MetricLoggingHandler("train"))
        logger.attach(engine, VisualizationHandler("v", lambda *_: calls.append("visualizer")))
        engine.run([1])
        logger.log({"lazy": lambda: calls.append("lazy")}, 1)
        logger.writer.add_image("image", "not an image", 1)
        logger.writer.add_embedding(torch.ones(2, 2))
        logger.log_file("absent")
        assert logger.serve() is None
        logger.load_state_dict(logger.state_dict())
    assert calls == ["visualizer"]
    assert not list(tmp_path.iterdir())


def test_ignites_own_handlers_attach_unchanged(tmp_path):
    engine, model = echo(), torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    with TrackerLogger(tmp_path) as logger:
        logger.attach_output_handler(engine, Events.ITERATION_COMPLETED, tag="t", output_transform=lambda x: x)
        logger.attach_opt_params_handler(engine, Events.ITERATION_STARTED, torch.optim.SGD(model.parameters(), 0.5))
        for handler in (stock.WeightsScalarHandler, stock.GradsScalarHandler, stock.WeightsHistHandler):
            logger.attach(engine, log_handler=handler(model), event_name=Events.COMPLETED)
        engine.run([3.0])
    run = read_run(tmp_path)
    assert (run.scalars("t/output"), run.scalars("lr/group_0")) == ([(1, 3)], [(1, 0.5)])
    assert run.scalars("grads_norm/weight") == [(1, 2)]
    assert EventFiles(tmp_path).histogram("weights/weight").num == 4


def test_the_writer_takes_summary_writers_calls(tmp_path):
    with TrackerLogger(tmp_path, strict=True) as logger:
        writer = logger.writer
        logger.add_scalar("scalar", 1, 5, walltime=9.0)
        writer.add_scalars("pair", {"a": 1, "b": 2})
        writer.add_hparams({"lr": 1}, {"score": 2})
        writer.add_image("image", torch.ones(3, 8, 3), 6, dataformats="HWC")
        writer.add_images("images", torch.ones(2, 3, 4, 4), 6)
        writer.add_figure("figure", matplotlib.figure.Figure((1, 1)), 6)
        writer.add_video("video", torch.rand(1, 2, 3, 4, 4), 6)
        writer.add_audio("audio", torch.zeros(1, 10), 6)
        writer.add_text("text", "**bold**", 6)
        writer.add_histogram("histogram", torch.rand(9), 6, bins="auto")
        writer.add_mesh("cloud", torch.rand(1, 4, 3), global_step=6)
        writer.add_mesh("mesh", torch.rand(1, 3, 3), faces=torch.tensor([[[0, 1, 2]]]), global_step=6)
        writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.7]), 6)
        writer.add_image_with_boxes("boxes", torch.ones(3, 8, 8), torch.tensor([[1, 1, 4, 4]]), 6)
        writer.add_embedding(torch.eye(2), global_step=6)
    run, events = read_run(tmp_path), EventFiles(tmp_path)
    assert [run.scalars(key) for key in ("pair/b", "score")] == [[(5, 2)], [(5, 2)]]
    assert run.config == {"lr": 1}
    assert events.events[0].wall_time == 9
    assert events.image("image").shape == (3, 8, 3)
    assert events.text("text") == "**bold**"
    for key in ("images", "figure", "video", "audio", "histogram", "cloud_VERTEX", "mesh_FACE", "pr", "boxes"):
        assert events.steps(key) == [6]
    assert (tmp_path / "projector_config.pbtxt").exists()


def test_bad_calls_to_the_writer_only_warn(tmp_path):
    with our_warnings() as warned, TrackerLogger(tmp_path) as logger:
        logger.writer.add_image("flat", torch.ones(3), 1)
        logger.writer.add_pr_curve("pr", None, None, 1)
        logger.log_file(tmp_path / "absent.txt")
    assert [text.split("'")[1] for text in warned] == ["flat", "add_pr_curve(pr)", "absent.txt"]


def test_timed_spans_go_into_the_next_log(tmp_path, clock):
    with TrackerLogger(tmp_path, [memory := MemoryTracker()]) as logger:
        for _ in range(2):
            with logger.timed("load"):
                clock.spend(2)
        logger.log({"a": 1}, 1)
        logger.log({"a": 2}, 2)
    assert [record.scalars for record in memory.records] == [{"a": 1, "timing/load": 4}, {"a": 2}]


def test_two_files_of_one_name_are_both_kept(tmp_path):
    source = tmp_path / "source"
    with TrackerLogger(tmp_path / "run") as logger:
        for text in ("one", "two"):
            source.write_text(text)
            logger.log_file(source, "../../notes.txt")
    assert sorted(path.read_text() for path in tmp_path.glob("run/attached/*")) == ["one", "two"]


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = torch.nn.BatchNorm1d(2), torch.nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return {"out": self.dropout(self.norm(x)) + torch.rand(2), "name": "counting"}


@pytest.mark.parametrize("inputs", [torch.ones(3, 2), (torch.ones(3, 2),), {"x": torch.ones(3, 2)}])
def test_the_graph_is_drawn_and_the_model_left_as_it_was(tmp_path, inputs):
    model = Counting()
    model.norm.eval()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with TensorboardLogger(tmp_path) as logger:
        logger.log_graph(model, inputs)
    assert any("BatchNorm1d" in node.name for node in EventAccumulator(str(tmp_path)).Reload().Graph().node)
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_arguments_of_ignites_logger(tmp_path):
    for purge_step, steps in ((None, [1, 2, 3]), (2, [3])):
        with TensorboardLogger(logdir=tmp_path, purge_step=purge_step, max_queue=1, filename_suffix=".x") as logger:
            for step in steps:
                logger.log({"a": step}, step)
    assert EventFiles(tmp_path).steps("a") == [1, 3]
    assert len(list(tmp_path.glob("*.x"))) == 2


def test_phases_as_sub_runs(tmp_path):
    trainer, evaluator = echo(), echo()
    with TrackerLogger(tmp_path, [TensorboardTracker(split_phases=True, filename_suffix=".x")]) as logger:
        logger.attach(trainer, MetricLoggingHandler("train"))
        logger.attach(evaluator, MetricLoggingHandler("val"), Events.COMPLETED)
        trainer.run([1])
        evaluator.run([2])
    assert [EventFiles(tmp_path / phase).scalars("loss/loss") for phase in ("train", "val")] == [[(1, 1)], [(1, 2)]]
    assert len(list(tmp_path.glob("*/*.x"))) == 2


def test_it_leaves_the_process_as_it_was(tmp_path):
    def surroundings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, sys.excepthook, logging.root.handlers[:], logging.root.level

    before = surroundings()
    with TrackerLogger(tmp_path, ["tensorboard", "jsonl", "console"], config={"a": 1}) as logger:
        logger.log({"a": 1}, 1)
        logger.flush()
        assert surroundings() == before
        with pytest.warns(TrackerWarning, match="pickled or copied"):
            pickle.loads(pickle.dumps(logger)).log({"never": lambda: pytest.fail("a copy writes nothing")}, 1)


def test_strict_raises_where_the_value_is_logged(tmp_path):
    with TrackerLogger(tmp_path, strict=True) as logger, pytest.raises(TrackerError, match="'bad'"):
        logger.log({"bad": object()}, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trackers": ["jsonl", "mlfow"]}, "Unknown tracker 'mlfow'. The known ones are: .*tensorboard.*mlflow"),
        ({"trackers": [object()]}, "write, flush and close"),
        ({"trackers": [MemoryTracker]}, "write, flush and close"),
        ({"config": [1]}, "config must"),
        ({"on_existing": "overwrite"}, "on_existing"),
        ({"rank": 0.5}, "rank"),
    ],
)
def test_wrong_arguments_raise_before_anything_is_created(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TrackerLogger(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_wrong_calls_raise_at_once(tmp_path):
    with TrackerLogger(tmp_path) as logger:
        with pytest.raises(TypeError, match="step must be an integer"):
            logger.log({"a": 1}, 5.7)
        with pytest.raises(TypeError, match="mapping"):
            logger.log(1.0, 1)
        with pytest.raises(ValueError, match="no step"):
            logger.attach(echo(), MetricLoggingHandler("t"), Events.TERMINATE)


def test_the_rest_of_the_writers_calls(tmp_path):
    with TrackerLogger(tmp_path, strict=True) as logger:
        writer = logger.writer
        writer.add_tensor("tensor", torch.ones(2), 1)
        writer.add_histogram_raw("raw", 0, 1, 2, 1, 1, [0.5, 1], [1, 1], 1)
        writer.add_pr_curve_raw("pr", *np.ones((6, 3)), 1, 3)
        writer.add_custom_scalars({"a": {"b": ["Multiline", ["c"]]}})
        writer.add_custom_scalars_multilinechart(["c"])
        writer.add_histogram("edges", torch.rand(9), 1, bins=np.linspace(0, 1, 5))
        writer.add_graph(torch.nn.ReLU(), torch.ones(1))
    assert EventFiles(tmp_path).keys() >= {"tensor", "raw", "pr", "edges", "custom_scalars__config__"}


def test_the_graph_of_a_model_in_eval_mode(tmp_path):
    model = Counting().eval()
    with TensorboardLogger(tmp_path, strict=True) as logger:
        logger.log_graph(model, torch.ones(3, 2))
    assert not any(module.training for module in model.modules())
    assert model.calls == 0


def test_pictures_are_encoded_off_the_training_thread(tmp_path, monkeypatch):
    save, threads = PIL.Image.Image.save, []
    monkeypatch.setattr(PIL.Image.Image, "save", lambda *a, **k: threads.append(threading.get_ident()) or save(*a, **k))
    with TrackerLogger(tmp_path) as logger:
        logger.log({"image": Image(torch.rand(3, 8, 8)), "video": Video(FRAMES)}, 1)
        logger.writer.add_image("other", torch.rand(3, 8, 8), 1)
    assert threads
    assert threading.get_ident() not in threads
