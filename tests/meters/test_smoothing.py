import copy
import math
import tracemalloc

import pytest
import torch

from ignite_trackers import MetricLogger, SmoothedValue, TrackerWarning


def test_statistics():
    meter = SmoothedValue(window_size=4)
    for value, n in [(100, 4), (torch.tensor(1.0, requires_grad=True), 1), (4, 1), (3, 1), (2, 3)]:
        meter.update(value, n)
    for each in (meter, copy.deepcopy(meter)):
        assert (each.median, each.avg, each.max, each.value) == (2, 2.5, 4, 2)
        assert (each.total, each.count, each.global_avg) == (414, 10, 41.4)
        assert str(each) == "2.0000 (41.4000)"


def test_an_empty_meter_prints():
    assert str(SmoothedValue(fmt="{median} {avg} {global_avg} {max} {value}")) == "nan nan nan nan nan"


def test_nan_shows_in_every_statistic():
    meter = SmoothedValue()
    for value in (1, math.nan, 2):
        meter.update(value)
    assert all(map(math.isnan, (meter.median, meter.avg, meter.max, meter.global_avg)))


def test_memory_is_constant():
    meter = SmoothedValue()
    tracemalloc.start()
    for value in range(20_000):
        meter.update(value)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100_000


def test_metric_logger():
    metrics = MetricLogger(delimiter=" | ")
    metrics.add_meter("lr", SmoothedValue(1, "{value:.1e}"))
    with pytest.warns(TrackerWarning, match="'bad'"):
        metrics.update(bad=torch.ones(2), lr=2.5e-8, loss=torch.tensor([2.0]), skipped=None)
    metrics.synchronize_between_processes()
    assert str(metrics) == "lr: 2.5e-08 | loss: 2.0000 (2.0000)"
    assert metrics.loss is metrics.meters["loss"]
    assert not hasattr(metrics, "absent")


@pytest.mark.parametrize(
    ("length", "starts"),
    [
        (4, ["Train [0/4] eta: 0:03:00", "Train [2/4] eta: 0:01:00", "Train [3/4] eta: 0:00:00"]),
        (None, ["Train [0] eta: ?", "Train [2] eta: ?"]),
    ],
)
def test_log_every(clock, capsys, length, starts):
    metrics = MetricLogger(" ")
    for loss in metrics.log_every(clock.loader(10, [1] * 4), 2, length, "Train"):
        clock.spend(50)
        metrics.update(loss=loss)
    lines = [f"{start} loss: 1.0000 (1.0000) time: 60.0000 data: 10.0000" for start in starts]
    assert capsys.readouterr().out.splitlines() == [*lines, "Train Total time: 0:04:00 (60.0000 s / it)"]


def test_log_every_of_nothing(capsys):
    assert list(MetricLogger().log_every([], 10)) == []
    assert capsys.readouterr().out.startswith("Total time: 0:00:00")
