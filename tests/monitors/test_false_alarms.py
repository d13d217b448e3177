"""Findings use what the run knows: its learning rate, whether it is reinforcement learning, and how its curve ended."""

import math
import random

import pytest
from ignite.engine import Engine

from ignite_trackers import (
    AlertTracker,
    LoopEngine,
    TrackerLogger,
    read_run,
    record_loss,
    record_metric,
    setup_tracking,
)
from tests.monitors.schedules import findings_of, train
from tests.monitors.test_curves import noisy
from tests.support.engines import echo, our_warnings


def follows_the_rate(rates, fault_at=None):
    """A loss that falls, and that settles within some dozen steps at a level which the rate sets."""
    rng, level, points = random.Random(0), 2.3, []
    for step, rate in enumerate(rates):
        level += (0.05 + 2 * math.exp(-step / 100) + 3 * rate - level) / 20
        points.append((level * rng.gauss(1, 0.03) + 1.5 * (step >= (fault_at or math.inf)), rate))
    return points


RATES = {
    "warm restarts": [0.05 * (1 + math.cos(math.pi * (step % 1000) / 1000)) for step in range(3000)],
    "triangles": [0.001 + 0.1 * (1 - abs(step % 2000 / 1000 - 1)) for step in range(4000)],
    "steps that start again": [0.1 if step % 1000 < 600 else 0.01 for step in range(3000)],
}


@pytest.mark.parametrize("name", RATES)
def test_a_rise_that_follows_the_rate_is_expected(tmp_path, name):
    points = follows_the_rate(RATES[name])
    assert findings_of(points, tmp_path / "known") == [[], []]
    assert findings_of(points, tmp_path / "unknown", knows_rate=False)[0] != []


@pytest.mark.parametrize("name", RATES)
def test_a_fault_under_such_a_rate_is_still_found(tmp_path, name):
    assert all("diverged" in kinds for kinds in findings_of(follows_the_rate(RATES[name], fault_at=2200), tmp_path))


def test_a_rate_that_jumps_higher_than_ever_excuses_nothing(tmp_path):
    assert all("diverged" in kinds for kinds in findings_of(follows_the_rate([0.01] * 1000 + [0.3] * 600), tmp_path))


@pytest.mark.parametrize(("fault", "found"), [(None, False), ("wrong labels", True)])
def test_real_training_with_warm_restarts(tmp_path, fault, found):
    assert ["diverged" in kinds for kinds in findings_of(train("warm restarts", 0, fault), tmp_path)] == [found] * 2


def test_the_rate_may_come_from_the_step(folder):
    trainer = Engine(lambda engine, point: {"loss": point[0], "lr": point[1]})
    with setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run(follows_the_rate(RATES["warm restarts"]))
    assert read_run(folder).findings == []


RISING = [*noisy(2.5, 200), *(40 * n + value for n, value in enumerate(noisy(2.5, 300)))]


@pytest.mark.parametrize("key", ["rollout/ep_rew_mean", "charts/episodic_return", "losses/policy_loss", "reward"])
@pytest.mark.parametrize("way", ["returned", "recorded", "logged", "plain loop"])
def test_in_reinforcement_learning_a_loss_may_rise(folder, key, way):
    def step(engine, loss):
        if way == "recorded":
            record_metric(key, [1.0, 2.0])
        elif way == "logged":
            logger.log({key: 1}, engine.state.iteration)
        return {"loss": loss, key: 1.0} if way == "returned" else loss

    trainer = Engine(step)
    with setup_tracking(folder, trainer, trackers="jsonl") as logger:
        if way == "plain loop":
            for number, loss in enumerate(RISING):
                logger.log({"train/loss": loss, key: 1}, number)
        else:
            trainer.run(RISING)
    run = read_run(folder)
    assert (run.findings, "diverged" in run.checked, "nonfinite" in run.checked) == ([], False, True)


@pytest.mark.parametrize("key", ["rewards/chosen", "chosen_rewards", "reward_accuracy", "grad_clip_fraction"])
def test_not_every_reward_is_reinforcement_learning(folder, key):
    with TrackerLogger(folder, "jsonl") as logger:
        for step, loss in enumerate(RISING):
            logger.log({"loss": loss, key: 1}, step)
    assert "diverged" in [finding["kind"] for finding in read_run(folder).findings]


@pytest.mark.parametrize("key", ["bbox/APs", "segm/AP-bus", "train/explained_variance", "iou/car", "ep_rew_mean"])
def test_a_score_that_is_often_undefined_may_be_nan(folder, key):
    trainer, evaluator, alerts = echo(), echo(), []
    trackers = ["jsonl", AlertTracker(alerts.append)]
    with setup_tracking(folder, trainer, None, evaluator, trackers=trackers, strict=True) as logger:
        trainer.run([{"loss": 1.0, key: math.nan}])
        evaluator.run([{"metrics_dict": {key: math.nan}}])
        logger.log({key: math.nan}, 1)
    run = read_run(folder)
    assert (run.findings, alerts, math.isnan(run.scalars(key)[0][1])) == ([], [], True)


@pytest.mark.parametrize(("key", "blames_the_rate"), [("sparsity", False), ("val/dice_loss", True)])
def test_only_a_losss_nan_gets_advice_about_the_rate(folder, key, blames_the_rate):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({key: math.nan}, 1)
    (finding,) = read_run(folder).findings
    assert ("learning rate" in finding["message"]) == blames_the_rate


def both_ways(folder, values):
    trainer = echo()
    with setup_tracking(folder / "watched", trainer, trackers="jsonl"):
        trainer.run(values)
    with TrackerLogger(folder / "logged", "jsonl") as logger:
        for step, value in enumerate(values, 1):
            logger.log({"loss": value}, step)
    return [read_run(folder / name).findings for name in ("watched", "logged")]


def test_a_rise_that_has_passed_is_no_divergence(tmp_path):
    (watched,), logged = both_ways(tmp_path, noisy(2.5, 400) + noisy(4.8, 400) + noisy(2.3, 400))
    assert (watched["kind"], "came back to 2." in watched["message"], logged) == ("spike", True, [])


def test_a_second_rise_that_stays_is_one(tmp_path):
    for findings in both_ways(tmp_path, (noisy(2.5, 400) + noisy(4.8, 400)) * 2):
        assert [round(finding["step"], -2) for finding in findings if finding["kind"] == "diverged"] == [1200]


def test_a_loss_that_leaves_zero_again_did_not_stay_there(tmp_path):
    for (finding,) in both_ways(tmp_path, noisy(2.5, 200) + [0] * 50 + noisy(2.5, 300)):
        assert (finding["kind"], "came back" in finding["message"]) == ("collapsed", True)


def test_a_loop_engines_batches_are_numbered_within_the_evaluation(folder):
    trainer, evaluator = LoopEngine(), LoopEngine()
    with our_warnings() as warned, setup_tracking(folder, trainer, None, evaluator, trackers="jsonl"):
        for epoch in trainer.epochs(3):
            for _ in trainer.batches([1]):
                record_loss("loss", 1.0)
            for loss in evaluator.batches([math.nan if epoch == 3 else 1.0, 1.0]):
                record_loss("loss", loss)
    (finding,) = read_run(folder).findings
    assert "in batch 1 of 'val', after iteration 3" in finding["message"]
    assert ["at iteration 1 of 'val'" in message for message in warned] == [True]


@pytest.mark.parametrize("key", ["dice", "dice_ce", "iou"])
def test_a_loss_with_the_name_of_a_score_may_not_be_nan(folder, key):
    trainer = echo()
    with our_warnings() as warned, setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([{"loss_dict": {key: value}} for value in (1, math.nan)])
    assert ([(each["kind"], each["step"]) for each in read_run(folder).findings], len(warned)) == (
        [("nonfinite", 2)],
        1,
    )


@pytest.mark.parametrize("samples", [32, 0.25])
@pytest.mark.parametrize(("end", "kind"), [(4.8, "diverged"), (2.3, "spike")])
def test_the_ending_is_judged_whatever_the_steps_count(folder, samples, end, kind):
    trainer = echo()
    step = lambda engine, _: int(engine.state.iteration * samples)  # noqa: E731
    with setup_tracking(folder, trainer, trackers="jsonl", global_step_transform=step):
        trainer.run(noisy(2.5, 400) + noisy(4.8, 400) + noisy(end, 400))
    assert [finding["kind"] for finding in read_run(folder).findings] == [kind]
