"""The same calls on torch's `SummaryWriter`, on Ignite's logger and on ours, as TensorBoard's own loader reads them."""

import contextlib
import io
import sys

import ignite.handlers
import matplotlib.figure
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import tensorboardX
import torch
from ignite.engine import Events
from ignite.handlers import tensorboard_logger as stock
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter, summary

from ignite_trackers import TensorboardLogger, TrackerLogger, TrackerWarning, read_run
from ignite_trackers.cli import main
from tests.support.engines import echo

PIXELS = torch.arange(3 * 6 * 8, dtype=torch.uint8).reshape(3, 6, 8)
VALUES = torch.tensor([-0.5, 0.25, 0.5, 1.5, 2.5, 7.0])


def content(plugin, array):
    if plugin == "images":
        frames = PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(array[2])))
        return [np.asarray(frame.convert("RGB")).tolist() for frame in frames]
    if plugin == "histograms":
        return [bucket for bucket in array.tolist() if bucket[2]]
    return array.ravel().tolist() if plugin == "text" else array.tolist()


def as_tensorboard_reads(folder, times=False):
    """Each run's points by plugin and tag, and its graph."""
    loader = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()
    read = {}
    for run, found in loader.Runs().items():
        for tag in found["tensors"]:
            plugin = loader.SummaryMetadata(run, tag).plugin_data
            if plugin.plugin_name == "hparams":
                settings = HParamsPluginData.FromString(plugin.content).session_start_info.hparams
                read.update({(run, "hparams", name): value.number_value for name, value in settings.items()})
                continue
            if tag == "config":  # Ours alone shows the settings as text too.
                continue
            read[run, plugin.plugin_name, tag.removesuffix("/text_summary")] = [
                (point.step, times and point.wall_time, content(plugin.plugin_name, make_ndarray(point.tensor_proto)))
                for point in loader.Tensors(run, tag)
            ]
        if found["graph"]:
            read[run, "graph"] = sorted(node.op for node in loader.Graph(run).node)
    return read


def scalars(writer):
    steps = [1, 3.0, np.float32(4), torch.tensor(5), np.int64(6)]
    for step, value in zip(steps, [0.5, torch.tensor(2), np.float16(3), torch.tensor([4.0]), True], strict=True):
        writer.add_scalar("a/b c", value, step)
    writer.add_scalar(tag="named", scalar_value=1, global_step=7, new_style=True)


def in_a_with_block(writer):
    with writer as entered:
        entered.add_scalar("inside", 1, 1)
    writer.add_scalar("after", 2, 2)


def pictures(writer):
    writer.add_image("chw", PIXELS, 1)
    writer.add_image("hwc", PIXELS.permute(1, 2, 0).numpy(), 2, dataformats="HWC")
    writer.add_image("grey", (PIXELS[0] > 20).float(), 3, dataformats="HW")
    writer.add_images("one", PIXELS[None], 4)
    writer.add_image_with_boxes("boxes", PIXELS, torch.tensor([[1, 1, 4, 4]]), 5)
    writer.add_figure("figure", matplotlib.figure.Figure((0.2, 0.1), facecolor="red"), 6)


def histograms(writer):
    writer.add_histogram("list", VALUES, 1, bins=[-1, 0, 1, 3, 10])
    writer.add_histogram("narrow", VALUES, 1, bins=np.array([0.0, 1.0, 2.0]))
    writer.add_histogram("count", torch.arange(5.0), 1, bins=4)
    writer.add_histogram_raw("raw", 0, 2, 3, 3, 5, [1, 2], [1, 2], 1)


def for_tensorboard_alone(writer):
    writer.add_custom_scalars({"losses": {"both": ["Multiline", ["a", "b"]]}})
    writer.add_text("text", "**bold**", 1)
    writer.add_pr_curve("pr", torch.tensor([0, 1, 1]), torch.tensor([0.2, 0.7, 0.4]), 2, num_thresholds=5)
    writer.add_mesh("mesh", torch.eye(3)[None], faces=torch.tensor([[[0, 1, 2]]]), global_step=3)


def file_writer(writer):
    writer.file_writer.add_summary(summary.scalar("own", 3), 1)
    writer.file_writer.add_summary({"value": [{"tag": "fields", "simple_value": 0}]}, 2)
    writer.file_writer.add_event(Event(step=3, summary=summary.scalar("event", 4)))
    writer.file_writer.flush()


def monai(writer):
    from monai.visualize import plot_2d_or_3d_image  # At the top, it would cost each worker two seconds.

    volume = np.linspace(0, 1, 4 * 5 * 6).reshape(1, 1, 4, 5, 6)
    plot_2d_or_3d_image(volume, 1, writer, tag="volume")
    plot_2d_or_3d_image((volume[:, :, 0] > 0.1).astype(float), 2, writer, tag="slice")


def onnx_graph(writer):
    import onnx

    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "model", *ends)
    onnx.save(onnx.helper.make_model(graph), "model.onnx")
    writer.add_onnx_graph("model.onnx")


def named_trials(writer):
    for rate in (0.5, 0.25):
        writer.add_hparams({"lr": rate}, {"score": 1 / rate}, run_name=f"lr={rate}", global_step=3)


def with_times(writer):
    writer.add_scalar("scalar", 1, 1, 0.0)
    writer.add_image("image", PIXELS, 1, 20.0)
    writer.add_histogram("histogram", VALUES, 1, [-1, 10], 30.0)
    writer.add_text("text", "a", 1, 40.0)
    writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.7]), 1, walltime=50.0)
    writer.add_image_with_boxes("boxes", PIXELS, torch.zeros(0, 4), 1, 60.0)


@pytest.fixture
def ignites_logger(monkeypatch):
    with monkeypatch.context() as patch:

        def make(folder):
            patch.setitem(sys.modules, "tensorboardX", None)  # Ignite prefers it, and it rewrites tags.
            logger = ignite.handlers.TensorboardLogger(folder)
            patch.undo()
            return logger

        yield make


CALLS = [scalars, in_a_with_block, pictures, histograms, for_tensorboard_alone, file_writer, monai, onnx_graph]


@pytest.mark.parametrize("calls", [*CALLS, named_trials, with_times])
def test_tensorboard_reads_the_same(tmp_path, monkeypatch, ignites_logger, calls):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter("torch") as writer:
        calls(writer)
    for logger in (ignites_logger("ignite"), TensorboardLogger("ours", strict=True)):
        with logger:
            calls(logger.writer)
    expected, ignites, ours = (as_tensorboard_reads(name, calls is with_times) for name in ("torch", "ignite", "ours"))
    assert expected
    assert ours == expected == ignites


def test_ignites_handlers_write_the_same(tmp_path, ignites_logger):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    for logger in (ignites_logger(str(tmp_path / "ignite")), TensorboardLogger(tmp_path / "ours")):
        engine, every = echo(), Events.ITERATION_COMPLETED(every=2)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda e: e.state.metrics.update(v=torch.arange(2.0)))
        with logger:
            logger.attach_output_handler(engine, every, "training", "all", lambda loss: {"loss": loss})
            logger.attach_opt_params_handler(engine, Events.EPOCH_STARTED, torch.optim.SGD(model.parameters(), 0.5))
            for handler in (stock.WeightsScalarHandler, stock.GradsScalarHandler):
                logger.attach(engine, handler(model), Events.EPOCH_COMPLETED)
            engine.run([1.0, 2.0, 3.0], max_epochs=2)
    ours = as_tensorboard_reads(tmp_path / "ours")
    assert len(ours) == 8
    assert ours == as_tensorboard_reads(tmp_path / "ignite")


def trials_in(folder):
    read = as_tensorboard_reads(folder)
    return {read[run, "hparams", "lr"]: read[run, "scalars", "score"] for run, *_ in read}


def test_each_call_of_add_hparams_is_a_row_of_the_table_also_after_a_replay(tmp_path):
    with SummaryWriter(tmp_path / "torch") as theirs, TrackerLogger(tmp_path / "ours") as logger:
        for writer in (theirs, logger.writer):
            for rate in (0.5, 0.25, 0.125):
                writer.add_hparams({"lr": rate}, {"score": 1 / rate})
    assert len(trials_in(tmp_path / "ours")) == 3
    assert trials_in(tmp_path / "ours") == trials_in(tmp_path / "torch")
    assert read_run(tmp_path / "ours").scalars("score") == [(0, 2), (0, 4), (0, 8)]
    assert main(["replay", str(tmp_path / "ours"), "--to", "tensorboard", "--out", str(tmp_path / "again")]) == 0
    assert trials_in(tmp_path / "again") == trials_in(tmp_path / "torch")


def test_a_trials_name_stays_inside_the_folder(tmp_path):
    with TensorboardLogger(tmp_path / "run") as logger:
        logger.add_hparams({"lr": 1}, {"score": 2}, run_name="../outside")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert trials_in(tmp_path / "run") == {1: [(0, False, 2)]}


def test_the_numbers_and_pictures_of_a_summary_reach_every_tracker(tmp_path):
    with TrackerLogger(tmp_path, ["jsonl"], strict=True) as logger:
        monai(logger.writer)
        logger.file_writer.add_summary(tensorboardX.summary.scalar("theirs", 5), 2)
    run = read_run(tmp_path)
    assert run.scalars("theirs") == [(2, 5)]
    assert sorted(points[0][1]["kind"] for points in run.media.values()) == ["image", "video"]


def test_a_step_with_a_fraction_is_cut_as_torch_cuts_it_with_a_word(tmp_path):
    with TrackerLogger(tmp_path) as logger, pytest.warns(TrackerWarning, match="3.7 counts as 3"):
        logger.writer.add_scalar("a", 1, 3.7)
    assert read_run(tmp_path).scalars("a") == [(3, 1)]


def test_more_edges_than_a_destination_takes_are_joined_and_lose_no_value(tmp_path):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    with SummaryWriter(tmp_path / "torch") as theirs, TrackerLogger(tmp_path / "run", strict=True) as logger:
        logger.writer.add_histogram("fine", values, 1, theirs.default_bins)
        logger.writer.add_histogram("few", values, 1, torch.linspace(-9, 9, 100), max_bins=7)
        logger.writer.add_histogram("open", values, 1, [-np.inf, 0, np.inf])
    for key, most in {"fine": 512, "few": 7, "open": 2}.items():
        ((_, entry),) = read_run(tmp_path / "run").media[key]
        assert len(entry["counts"]) <= most
        assert entry["counts"] == np.histogram(values.double(), entry["edges"])[0].tolist()
        assert sum(entry["counts"]) == 1000


def test_the_differences_that_the_manual_lists(tmp_path):
    with contextlib.closing(TensorboardLogger(tmp_path)) as logger:
        logger.add_scalars("pair", {"a": 1}, 5)
        logger.add_scalar("stepless", 2)
        logger.add_histogram("default", torch.arange(64.0), 5)
    read = as_tensorboard_reads(tmp_path)
    assert read[".", "scalars", "pair/a"] == [(5, False, 1)]
    assert read[".", "scalars", "stepless"] == [(5, False, 2)]
    assert len(read[".", "histograms", "default"][0][2]) == 64


def test_the_calls_in_which_tensorboardx_differs_from_torch(tmp_path):
    with tensorboardX.SummaryWriter(tmp_path / "theirs") as theirs, TensorboardLogger(tmp_path / "ours") as logger:
        for writer in (theirs, logger.writer):
            writer.add_hparams({"lr": 1}, {"score": 2}, "one", 5)
            writer.add_hparams({"lr": 2}, {"score": 3}, name="two", global_step=6)
            writer.add_images("list", [PIXELS], 1, dataformats="CHW")
    ours = as_tensorboard_reads(tmp_path / "ours")
    assert len(ours) == 5
    assert ours == as_tensorboard_reads(tmp_path / "theirs")


@pytest.mark.parametrize("walltime", [float("nan"), float("inf"), 1.7e12, -1e18])
def test_a_walltime_that_is_no_date_costs_no_value(tmp_path, walltime):
    with TrackerLogger(tmp_path, ["jsonl", "console"]) as logger, pytest.warns(TrackerWarning, match="since 1970"):
        logger.writer.add_scalar("a", 1, 2, walltime)
    assert read_run(tmp_path).scalars("a") == [(2, 1)]


def test_a_replay_of_trials_masks_a_secret_that_was_stored_in_clear(tmp_path):
    with TrackerLogger(tmp_path / "run", "jsonl", config={"api_key": "s3cr3tValue"}, unmask="api_key") as logger:
        logger.add_hparams({"lr": 1}, {"score": 2}, run_name="trial")
    assert "s3cr3tValue" in (tmp_path / "run" / "metrics.jsonl").read_text()
    assert main(["replay", str(tmp_path / "run"), "--to", "jsonl", "--out", str(tmp_path / "again")]) == 0
    assert read_run(tmp_path / "again").config == {"api_key": "***", "lr": 1}
    assert "s3cr3tValue" not in (tmp_path / "again" / "metrics.jsonl").read_text()
