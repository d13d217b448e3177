"""`MetricLogger` as the scripts of the DETR family call it."""

import itertools
import json
import logging
from pathlib import Path

import pytest
import torch

from ignite_trackers import MetricLogger, SmoothedValue


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("Epoch: [1]",), {}),
        (("Epoch: [1]", 3), {}),
        ((3, "Epoch: [1]"), {}),
        ((None, "Epoch: [1]"), {}),
        ((), {"header": "Epoch: [1]"}),
        ((), {"iter_len": 3, "header": "Epoch: [1]"}),
    ],
)
def test_the_header_and_the_length_come_in_either_order(capsys, args, kwargs):
    metrics = MetricLogger(delimiter="  ")
    metrics.add_meter("class_error", SmoothedValue(window_size=1, fmt="{value:.2f}"))
    for size in metrics.log_every([1, 2, 3], 10, *args, **kwargs):
        metrics.update(loss=torch.tensor(size), class_error=50, loss_scale=None)
        metrics.meters["acc1"].update(100 / size, n=size)
    metrics.synchronize_between_processes()
    first, last, total = capsys.readouterr().out.splitlines()
    assert first.startswith("Epoch: [1]  [0/3]  eta: 0:00:00  class_error: 50.00  loss: 1.0000 (1.0000)")
    assert last.startswith("Epoch: [1]  [2/3]")
    assert total.startswith("Epoch: [1]  Total time")
    assert {name: meter.global_avg for name, meter in metrics.meters.items()} == dict(class_error=50, loss=2, acc1=50)  # noqa: C408
    assert metrics.global_avg() == "class_error: 50.0000  loss: 2.0000  acc1: 50.0000"


def test_an_endless_loader_that_is_resumed_as_in_dinov2(tmp_path, capsys):
    metrics = MetricLogger(delimiter="  ", output_file=tmp_path / "training_metrics.json")
    for item in metrics.log_every(itertools.count(), 10, "Training", 13, 9):
        metrics.update(loss=item)
    lines = [json.loads(line) for line in (tmp_path / "training_metrics.json").read_text().splitlines()]
    assert [(line["iteration"], line["loss"]) for line in lines] == [(10, 0), (12, 1)]
    assert capsys.readouterr().out.startswith("Training  [10/13]")
    assert list(metrics.log_every(itertools.count(), 10, n_iterations=2)) == [0, 1]
    assert list(metrics.log_every(itertools.count(), 10, "Training", 2)) == [0, 1]
    metrics.meters["weighed"].update(2, num=3)
    assert metrics.weighed.total == 6


def test_a_length_alone_cuts_nothing_off():
    assert list(MetricLogger().log_every(iter("abc"), 10, 2)) == ["a", "b", "c"]


def test_the_lines_can_go_to_a_logger(caplog, capsys):
    with caplog.at_level(logging.INFO):
        list(MetricLogger(" ").log_every([1], 10, "Test:", logger=logging.getLogger("mine")))
    assert caplog.messages[0].startswith("Test: [0/1]")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("args", [("a", "b"), (1.5,)])
def test_wrong_arguments_raise_at_the_call(args):
    with pytest.raises(TypeError):
        MetricLogger().log_every([], 10, *args)


@pytest.mark.parametrize("header", [3, Path("val")])
@pytest.mark.parametrize("length", [None, 20])
def test_a_header_of_any_type_as_released(capsys, header, length):
    assert len(list(MetricLogger(" ").log_every(range(20), 10, length, header=header))) == 20
    assert capsys.readouterr().out.startswith(f"{header} [ 0/20]")


@pytest.mark.parametrize(("options", "lines"), [({}, 4), ({"print_freq": None}, 1)])
def test_the_copy_in_torchvisions_optical_flow_script(capsys, options, lines):
    metrics = MetricLogger()
    metrics.add_meter("seen", fmt="{value:3d}", window_size=1)
    for index in metrics.log_every(range(8), **options):
        metrics.update(seen=index)
    assert (len(capsys.readouterr().out.splitlines()), str(metrics)) == (lines, "seen:   7")


def test_a_dict_in_place_of_keywords_is_no_weight():
    with pytest.raises(TypeError, match=r"\*\*values"):
        MetricLogger().update({"loss": 1.0})
