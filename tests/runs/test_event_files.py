import math

import pytest
import tensorboardX
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from ignite_trackers import TrackerWarning, read_run, read_runs

LOSSES = [500 if step == 150 else 1 + 1 / step for step in range(1, 301)]


@pytest.mark.parametrize("make_writer", [SummaryWriter, tensorboardX.SummaryWriter])
def test_a_folder_of_another_writer_is_read_and_diagnosed(tmp_path, make_writer):
    with make_writer(str(tmp_path)) as writer:
        for step, loss in enumerate(LOSSES, 1):
            writer.add_scalar("train/loss", loss, step)
        writer.add_scalar("odd", math.nan, 2**40)
    run = read_run(tmp_path)
    assert [value for _, value in run.scalars("train/loss")] == pytest.approx(LOSSES)
    assert run.scalars("odd") == [(2**40, pytest.approx(math.nan, nan_ok=True))]
    assert ("spike", 150) in [(finding["kind"], finding["step"]) for finding in run.findings]
    assert run.status == "unknown"


def test_the_layout_of_keras_is_one_run(tmp_path):
    for phase, loss in (("train", 0.5), ("validation", 0.75)):
        value = Summary.Value(tag="epoch_loss", tensor=make_tensor_proto(loss))
        value.metadata.plugin_data.plugin_name = "scalars"
        with SummaryWriter(tmp_path / "fit" / phase) as writer:
            writer.file_writer.add_summary(Summary(value=[value]), 3)
    (run,) = read_runs(tmp_path)
    assert [run.scalars(f"{phase}/epoch_loss") for phase in ("train", "validation")] == [[(3, 0.5)], [(3, 0.75)]]


def test_the_layout_of_lightning_is_a_run_for_each_version(tmp_path):
    for version in (9, 10):
        with SummaryWriter(tmp_path / "lightning_logs" / f"version_{version}") as writer:
            writer.add_scalar("hp_metric", -1, 0)
            writer.add_scalar("loss", version, 1)
    runs = read_runs(tmp_path)
    assert runs.table()["loss"].tolist() == [9, 10]
    assert not runs[0].has("hp_metric")


@pytest.mark.parametrize("make_writer", [SummaryWriter, tensorboardX.SummaryWriter])
def test_hparams_are_settings_and_their_metrics_have_one_key(tmp_path, make_writer):
    for depth in (2, 4):
        with make_writer(str(tmp_path / f"depth{depth}")) as writer:
            writer.add_hparams({"depth": depth}, {"acc": depth / 8})
    table = read_runs(tmp_path).table()
    assert (table["depth"].tolist(), table["acc"].tolist()) == ([2, 4], [0.25, 0.5])


def test_a_torn_file_keeps_its_whole_events(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("loss", 1, step)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(TrackerWarning):
        assert read_run(tmp_path).scalars("loss") == [(0, 1), (1, 1)]


def test_another_format_is_named(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,loss\n")
    with pytest.raises(FileNotFoundError, match=r"metrics\.csv: a CSV file"):
        read_run(tmp_path)
