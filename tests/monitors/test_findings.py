import math

import pytest
from ignite.engine import Events

from ignite_trackers import read_run, setup_tracking
from ignite_trackers.diagnosis.memory import _rises_steadily
from tests.monitors import trials
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles


@pytest.mark.parametrize("fault", [None, "spike", "nonfinite"])
@pytest.mark.parametrize(("trial", "seeds"), [(trials.made_up, 5), (trials.digits, 2)])
def test_faults_of_the_loss_are_placed_exactly_and_healthy_runs_have_none(trial, seeds, fault):
    for seed in range(seeds):
        found, expected = trial(seed, fault)
        # On a busy machine, these tiny steps really can wait for their data.
        assert [finding for finding in found if finding[0] != "data_bound"] == expected


def test_a_leak():
    assert "memory_growth" in trials.digits(0, "memory_growth")[0]


@pytest.mark.parametrize(
    ("seed", "fault", "where"), [(0, "straggler", "data"), (1, "straggler", "augment"), (0, None, "handler")]
)
def test_the_rank_that_the_others_wait_for_and_never_one_that_waits(seed, fault, where):
    found, expected = trials.ranks(seed, fault, where)
    assert found == expected


def test_each_finding_is_said_once_stored_and_summed_up(tmp_path, clock, caplog):
    trainer, losses = echo(), [1.0, 1.1] * 40
    losses[12], losses[56], losses[70] = 1000.0, math.nan, math.nan
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: clock.spend(0.01))
    with (
        our_warnings() as warned,
        setup_tracking(tmp_path, trainer, log_every_iters=10, trackers=["jsonl", "tensorboard"]),
    ):
        trainer.run(clock.loader(0.04, losses))
    findings = read_run(tmp_path).findings
    assert [(f["kind"], f["step"], f["key"], f["rank"]) for f in findings] == [
        ("spike", 13, "loss", 0),
        ("data_bound", 20, None, None),
        ("nonfinite", 57, "loss", 0),
    ]
    assert findings[1]["message"].startswith("Training spent 81% of its time waiting for batches, 40 ms for each.")
    *while_training, summary = [record.message for record in caplog.records if record.name == "ignite_trackers"]
    assert [line.partition(":")[0] for line in while_training] == ["spike", "data_bound"]
    assert len(warned) == 1
    assert all(finding["message"] in summary for finding in findings)
    assert EventFiles(tmp_path).steps("findings") == [13, 20, 57]


@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize("blow_up", [[20, 25, 9], [2 * 1.5**n for n in range(20)]], ids=["short", "gradual"])
def test_a_spike_that_takes_several_iterations_is_one_finding(blow_up, every):
    losses = [2, 2.1] * 170 + blow_up + [blow_up[-1] if len(blow_up) > 3 else 2] * 200
    found = trials.findings_of(echo(), losses, every)
    assert sorted(kind for kind, _ in found) == ["diverged"] * (len(blow_up) > 3) + ["spike"]
    assert 340 < dict(found)["spike"] <= 340 + len(blow_up)


def test_nan_in_an_evaluation_is_found_and_does_not_hide_one_in_the_loss(tmp_path):
    trainer, evaluator = echo(), echo()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: evaluator.run([1, math.nan]))
    with our_warnings() as warned, setup_tracking(tmp_path, trainer, None, evaluator, 2, trackers=["jsonl"]):
        trainer.run([1] * 6 + [math.nan] * 3)
    assert [(f["kind"], f["step"]) for f in read_run(tmp_path).findings] == [("nonfinite", 3), ("nonfinite", 7)]
    assert warned[0].startswith("'loss' was NaN or infinite at iteration 2 of 'val' on rank 0.")


def test_a_loaders_start_and_a_falling_loss_are_no_findings(tmp_path, clock):
    def loader():
        clock.spend(30)
        for iteration in range(100):
            yield {"falling": 1e6 * 0.5**iteration + 1, "switched on": float(iteration > 60)}

    trainer = echo()
    with setup_tracking(tmp_path, trainer, log_every_iters=50, trackers=["jsonl"]):
        trainer.run(loader())
    assert read_run(tmp_path).findings == []


@pytest.mark.parametrize(
    ("sizes", "leak"),
    [
        ([1 + step / 50 + (step % 3) / 10 for step in range(40)], True),
        ([1] * 20 + [3] * 20, False),
        ([3 - 2 * 0.8**step for step in range(40)], False),
        ([1 + step % 10 for step in range(40)], False),
    ],
)
def test_only_a_steady_rise_is_growth(sizes, leak):
    assert _rises_steadily(sizes) == leak
