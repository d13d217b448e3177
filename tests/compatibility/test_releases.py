"""Files that releases 0.1.0 (7e01d8a) and 0.2.0 (f8a10b0) wrote. Never change them: later ones have to open them."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

from ignite_trackers import LoopEngine, MetricLogger, SmoothedValue, read_run
from tests.compatibility.training import rarely_writing_trainer, run_loop, tracked_loop, tracked_trainer
from tests.support.engines import our_warnings
from tests.support.events import EventFiles

RELEASE_0_2 = Path(__file__).parent / "release_0_2"


@pytest.fixture(params=["release_0_1", "release_0_2"])
def files(request):
    return Path(__file__).parent / request.param


@pytest.fixture(params=["pickle", "torch.save"])
def pickled(request, files):
    pytest.importorskip("numpy._core", reason="they hold arrays of NumPy 2, which this NumPy can't unpickle")
    if request.param == "pickle":
        return pickle.loads((files / "meters.pickle").read_bytes())
    return torch.load(files / "meters.pt", weights_only=False)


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


@pytest.mark.parametrize(
    ("name", "iteration", "rest"), [("midway", 5, ["2c", "3a", "3b", "3c"]), ("done", 6, ["3a", "3b", "3c"])]
)
def test_a_pickled_loop_engine_goes_on(name, iteration, rest):
    trainer = pickle.loads((RELEASE_0_2 / f"engine_{name}.pickle").read_bytes())
    assert (type(trainer), trainer.state.iteration, trainer.state.metrics["best"]) == (LoopEngine, iteration, 0.5)
    trainer = pickle.loads(pickle.dumps(trainer))
    assert [f"{epoch}{batch}" for epoch in trainer.epochs(3) for batch in trainer.batches("abc")] == rest
    assert trainer.state.iteration == 9


def test_a_killed_run_opens(files):
    run = read_run(files / "run")
    assert run.scalars("loss-train/loss") == [(4, 3), (8, pytest.approx(174 / 26))]
    assert run.scalars("grad-train/norm") == [(4, 7.5), (8, 19.5)]


def test_a_checkpoint_from_the_middle_of_a_window_gives_the_unbroken_curves(files, tmp_path):
    folder = Path(shutil.copytree(files / "run", tmp_path / "run"))
    saved = torch.load(files / "checkpoint.pt", weights_only=True)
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


def resumed(name, make, tmp_path):
    folder = Path(shutil.copytree(RELEASE_0_2 / name, tmp_path / name))
    saved = torch.load(RELEASE_0_2 / f"{name}.pt", weights_only=True)
    trainer, logger = make(folder)
    trainer.load_state_dict(saved["trainer"])
    logger.load_state_dict(saved["logger"])
    return trainer, logger


def test_an_interrupted_loop_opens_with_its_status():
    run = read_run(RELEASE_0_2 / "loop")
    assert (run.status, run.scalars("loss-train/loss")) == ("interrupted", [(4, 2.5), (8, 6.5), (10, 9.5)])


def test_a_loop_that_was_checkpointed_inside_a_step_goes_on_with_the_next_batch(tmp_path):
    trainer, logger = resumed("loop", tracked_loop, tmp_path)
    steps = []
    with logger:
        run_loop(trainer, steps.append)
    run = read_run(logger.log_dir)
    assert (steps, run.status) == ([8, 9, 10, 11, 12], "finished")
    assert run.scalars("loss-train/loss") == [(4, 2.5), (8, 6.5), (12, 10.5)]
    assert EventFiles(logger.log_dir).scalars("loss-train/loss") == [(4, 2.5), (8, 6.5), (12, 10.5)]


def test_closed_windows_in_a_checkpoint_are_written_after_the_resume(tmp_path):
    trainer, logger = resumed("rare", rarely_writing_trainer, tmp_path)
    with logger:
        trainer.run([0] * 18)
    assert read_run(logger.log_dir).scalars("loss-train/loss") == [(6, 3.5), (12, 9.5), (18, 15.5)]


def test_a_plain_loop_that_was_resumed_opens_without_what_was_replaced():
    run = read_run(RELEASE_0_2 / "plain_loop")
    assert run.scalars("loss") == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2)]
    assert run.config == {"value": 2}
