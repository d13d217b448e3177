"""Files that release 0.1.0 (commit 7e01d8a) wrote. Never change them: every later release has to open them."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

from ignite_trackers import MetricLogger, SmoothedValue, read_run
from tests.compatibility.training import tracked_trainer
from tests.support.engines import our_warnings
from tests.support.events import EventFiles

FILES = Path(__file__).parent / "release_0_1"


@pytest.fixture(params=["pickle", "torch.save"])
def pickled(request):
    pytest.importorskip("numpy._core", reason="they hold arrays of NumPy 2, which this NumPy can't unpickle")
    if request.param == "pickle":
        return pickle.loads((FILES / "meters.pickle").read_bytes())
    return torch.load(FILES / "meters.pt", weights_only=False)


def test_a_pickled_meter_goes_on_counting(pickled):
    meter = pickled["meter"]
    assert type(meter) is SmoothedValue
    assert (list(meter.deque), meter.total, meter.count, str(meter)) == ([2, 6], 15, 4, "4.0 (3.8)")
    meter.update(5)
    assert (list(meter.deque), meter.global_avg) == ([6, 5], 4)


def test_a_pickled_metric_logger_goes_on_counting(pickled):
    metrics = pickled["metrics"]
    assert type(metrics) is MetricLogger
    assert str(metrics) == "loss: 1.0000 (2.0000) | accuracy: 0.5000 (0.5000)"
    with our_warnings() as warned:
        metrics.update(loss=8, fresh=1, other="no number")
    assert (metrics.loss.global_avg, metrics.fresh.value, len(warned)) == (4, 1, 1)
    assert pickle.loads(pickle.dumps(metrics)).loss.global_avg == 4


def test_a_killed_run_opens():
    run = read_run(FILES / "run")
    assert run.scalars("loss-train/loss") == [(4, 3), (8, pytest.approx(174 / 26))]
    assert run.scalars("grad-train/norm") == [(4, 7.5), (8, 19.5)]


def test_a_checkpoint_from_the_middle_of_a_window_gives_the_unbroken_curves(tmp_path):
    folder = Path(shutil.copytree(FILES / "run", tmp_path / "run"))
    saved = torch.load(FILES / "checkpoint.pt", weights_only=True)
    trainer, logger = tracked_trainer(folder)
    with logger:
        trainer.load_state_dict(saved["trainer"])
        logger.load_state_dict(saved["logger"])
        trainer.run([0] * 12)
    expected = {
        "loss-train/loss": [3, 174 / 26, 446 / 42],
        "range-train/loss/min": [1, 5, 9],
        "metrics-train/num_seen": [4, 4, 4],
        "grad-train/norm": [7.5, 19.5, 31.5],
        "grad-train/norm/bias": [2.5, 6.5, 10.5],
        "grad-train/norm_max": [12, 24, 36],
    }
    run = read_run(folder)
    for key, values in expected.items():
        points = [(step, pytest.approx(value)) for step, value in zip([4, 8, 12], values, strict=True)]
        assert run.scalars(key) == points
        assert EventFiles(folder).scalars(key) == points
    rates = {unit: dict(run.scalars(f"throughput-train/{unit}_per_sec"))[8] for unit in ("iters", "samples", "tokens")}
    assert rates["samples"] == pytest.approx(6.5 * rates["iters"])
    assert rates["tokens"] == pytest.approx(10 * rates["iters"])
    assert run.run_id == saved["logger"]["run_id"]
