import json
import math

import pytest
import tensorboardX
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from ignite_trackers import TrackerWarning, read_run, read_runs
from ignite_trackers.cli import main
from ignite_trackers.core.directions import Directions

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
    (tmp_path / "run-1.wandb").touch()
    with pytest.raises(FileNotFoundError, match=r"run-1\.wandb: a W&B run"):
        read_run(tmp_path)


def write(folder, steps=(1, 2), suffix="", **values):
    with SummaryWriter(folder, filename_suffix=suffix) as writer:
        for step in steps:
            for tag, value in values.items():
                writer.add_scalar(tag, value, step)


@pytest.mark.parametrize("name", ["PPO_{}", "test_{}", "group/seed{}", "fit{}/train"])
def test_a_stray_file_does_not_merge_the_runs_beside_it(tmp_path, name):
    write(tmp_path, reward=0)
    for number in (1, 2, 10):
        write(tmp_path / name.format(number), reward=number)
    assert [list(run.last_values.values()) for run in read_runs(tmp_path)] == [[0], [1], [2], [10]]
    assert "read apart from it" in read_run(tmp_path).remarks[0]


@pytest.mark.parametrize("make_writer", [SummaryWriter, tensorboardX.SummaryWriter])
def test_the_folders_of_one_writer_stay_one_run(tmp_path, make_writer):
    with make_writer(str(tmp_path)) as writer:
        for step in (1, 2):
            writer.add_scalars("all/loss", {"a": 1, "b": 2}, step)
    with SummaryWriter(tmp_path) as writer:
        writer.add_hparams({"depth": 2}, {"acc": 1}, run_name="best")
    write(tmp_path / "eval", acc=0.5)
    (run,) = read_runs(tmp_path)
    assert (len(run.keys()), run.config, run.remarks) == (4, {"depth": 2}, [])


def test_one_file_is_read_alone(tmp_path, capsys):
    write(tmp_path, suffix=".first", a=1)
    write(tmp_path, b=2)
    (path,) = tmp_path.glob("*.first")
    assert read_run(path).keys() == ["a"]
    assert main(["ls", str(path), "--json"]) == 0
    assert [row["values"] for row in json.loads(capsys.readouterr().out)] == [{"a": 1}]


def test_what_later_launches_hide_is_said_and_can_be_seen(tmp_path, capsys):
    for launch in (1, 2, 3):
        write(tmp_path / "new", steps=range(5 - launch), loss=launch)
        next((tmp_path / "new").iterdir()).rename(tmp_path / f"events.out.tfevents.{launch}")
    assert main(["report", str(tmp_path)]) == 0
    assert "hides 7 of 9 points. To see them, give --with-hidden" in " ".join(capsys.readouterr().out.split())
    assert list(read_run(tmp_path, with_hidden=True).curve("loss")[1]) == [1] * 4 + [2] * 3 + [3] * 2


def test_a_run_that_ultralytics_calls_train_is_no_phase(tmp_path):
    write(tmp_path / "detect" / "train", **{"train/box_loss": 1, "val/box_loss": 2})
    (run,) = read_runs(tmp_path)
    assert (run.folder.name, run.keys()) == ("train", ["train/box_loss", "val/box_loss"])


@pytest.mark.parametrize("key", ["rollout/ep_rew_mean", "bbox/APl", "metrics/mAP50(B)", "coco/bbox_mAP_s", "segm/AP50"])
def test_main_scores_have_a_direction_and_lead(tmp_path, capsys, monkeypatch, key):
    monkeypatch.setenv("COLUMNS", "200")
    write(tmp_path, **dict.fromkeys(["train/loss", "val/a_loss", "val/b_loss", "val/recall", key], 1))
    assert Directions().best_of(key) == "highest"
    assert main(["ls", str(tmp_path)]) == 0
    assert key in capsys.readouterr().out.split()[4:6]


@pytest.mark.parametrize("key", ["loss_dice", "train_loss_iou", "decode.loss_dice"])
def test_a_loss_that_is_named_after_a_score_is_better_when_lower(key):
    assert Directions().best_of(key) == "lowest"


def test_the_report_of_one_file_has_that_file_alone(tmp_path, capsys):
    write(tmp_path, suffix=".first", mine=1)
    write(tmp_path, other=2)
    (path,) = tmp_path.glob("*.first")
    assert main(["report", str(path)]) == 0
    assert {"mine", "other"}.intersection(capsys.readouterr().out.split()) == {"mine"}


def test_compare_finds_the_best_run_beside_a_stray_file(tmp_path, capsys):
    for name, reward in {".": 26.5, "PPO_1": -50, "PPO_2": 340.25}.items():
        write(tmp_path / name, **{"rollout/ep_rew_mean": reward, "train/loss": 1})
    assert main(["compare", str(tmp_path), "--json"]) == 0
    assert [row["mean"] for row in json.loads(capsys.readouterr().out)] == [340.25, 26.5, -50]


@pytest.mark.parametrize("has_reward", [True, False])
def test_a_loss_may_rise_with_the_reward_as_in_ppo(tmp_path, has_reward):
    with SummaryWriter(tmp_path) as writer:
        for update in range(300):
            rise = max(0, update - 150)
            writer.add_scalar("train/loss", 2 + math.sin(update) / 10 + rise, 2048 * update)
            writer.add_scalar("train/value_loss", 4 + math.sin(update) / 5 + 2 * rise, 2048 * update)
            if has_reward:
                writer.add_scalar("rollout/ep_rew_mean", update - 100, 2048 * update)
                writer.add_scalar("train/explained_variance", 0.5 if update else math.nan, 2048 * update)
    assert (read_run(tmp_path).findings == []) == has_reward
