"""What holds for each kind of finding: when it is checked, how it is ignored, and where it stands."""

import math
import re

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import ActivationMonitor, AlertTracker, Finding, SetupMonitor, read_run, setup_tracking
from ignite_trackers.cli import main
from tests.monitors.programs import BUGS, OF_TIME, NanInTheForwardPass, NoStep, Program
from tests.support.engines import echo, our_warnings

OF_THE_SETUP = {"no_update", "stale_gradients", "wrong_mode", "double_softmax"}


def test_a_finding_is_a_tuple_of_five():
    assert Finding._fields == ("kind", "message", "step", "key", "rank")
    assert Finding("spike", "It jumped.") == ("spike", "It jumped.", None, None, None)


@pytest.mark.parametrize(
    ("given", "checked"),
    [
        ((), set()),
        (("model",), {"wrong_mode", "double_softmax"}),
        (("optimizer",), {"no_update", "stale_gradients", "double_softmax"}),
        (("model", "optimizer"), OF_THE_SETUP),
    ],
)
def test_the_setup_monitor_checks_what_it_is_given_enough_for(folder, given, checked):
    program = Program(epochs=2).build()
    monitor = SetupMonitor(**{name: getattr(program, name) for name in given})
    with setup_tracking(folder, program.trainer, None, program.evaluator, trackers="jsonl", monitors=[monitor]):
        program.train()
    assert OF_THE_SETUP.intersection(read_run(folder).checked) == checked


@pytest.mark.parametrize("name", ["NoStep", "NoZeroGrad", "StaysInEvalMode", "SoftmaxInTheStep", "NoSetEpoch"])
def test_the_setup_monitor_needs_no_logger(name):
    make, kind, _ = BUGS[name]
    program = make().build()
    monitor = SetupMonitor(program.model, program.optimizer)
    with monitor.attach(program.trainer):
        program.train()
    assert kind in [finding.kind for finding in monitor.findings]


@pytest.mark.parametrize(
    "name", ["NoStep", "RateOfZero", "NoZeroGrad", "EvaluatesInTrainingMode", "SoftmaxInTheStep", "NoSetEpoch"]
)
def test_each_silent_bug_can_be_ignored(folder, capsys, name):
    program, kind, _ = BUGS[name]
    assert kind not in program(options={"ignore_findings": [kind]}).run(folder)
    assert kind not in read_run(folder).checked
    assert main(["report", str(folder)]) == 0
    assert f"Not checked: for {kind}" in capsys.readouterr().out


@pytest.mark.parametrize(("ignored", "found"), [([], ["slow_handler"]), (["slow_handler"], [])])
def test_a_slow_handler_raises_nothing_under_strict_and_can_be_ignored(folder, clock, ignored, found):
    trainer = Engine(lambda engine, batch: clock.spend(0.1) or 1.0)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: clock.spend(0.08))
    with setup_tracking(folder, trainer, None, None, 25, trackers="jsonl", strict=True, ignore_findings=ignored):
        trainer.run(range(20), max_epochs=6)
    run = read_run(folder)
    assert [finding["kind"] for finding in run.findings if finding["kind"] == "slow_handler"] == found
    assert ("slow_handler" in run.checked) == bool(found)


def test_an_optimizer_that_never_steps_is_not_said_to_be_checked_for_skipped_steps(folder):
    assert "no_update" in NoStep(epochs=6).run(folder)
    assert "skipped_steps" not in read_run(folder).checked


@pytest.mark.parametrize("born_at", [1, 99, 100, 101, 130])
def test_a_nan_of_the_backward_pass_has_its_iteration_in_any_window(folder, born_at):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(engine, batch):
        output = model(torch.ones(1))
        loss = output.square() + (0 * output + (engine.state.iteration != born_at)).sqrt()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer = Engine(step)
    with our_warnings(), setup_tracking(folder, trainer, optimizer, model=model, trackers="jsonl"):
        trainer.run(range(140))
    (finding,) = [each for each in read_run(folder).findings if each["kind"] == "nonfinite"]
    assert finding["step"] == born_at
    assert f"backward pass of iteration {born_at}" in finding["message"]


@pytest.mark.parametrize("is_chosen", [False, True])
def test_activations_are_watched_by_choice_and_no_batch_is_kept_unasked(folder, is_chosen):
    class Watched(NanInTheForwardPass):
        def prepare(self):
            self.options = {"monitors": [ActivationMonitor(self.model)] * is_chosen}

    message = Watched(epochs=2).run(folder)["nonfinite"]["message"]
    assert ("'1' (Root)" in message) == read_run(folder).has("health-train/activation_max/1") == is_chosen
    assert list(folder.rglob("*.pt")) == []


@pytest.mark.parametrize(("kind", "loss"), [("spike", 500), ("nonfinite", math.nan)])
@pytest.mark.parametrize("samples", [32, 0.25])
def test_a_finding_counts_iterations_and_its_message_has_the_curves_step(folder, caplog, samples, kind, loss):
    trainer, alerts = echo(), []
    trackers = ["jsonl", AlertTracker(alerts.append)]
    options = {"global_step_transform": lambda engine, _: int(engine.state.iteration * samples)}
    with our_warnings(), setup_tracking(folder, trainer, None, None, 20, trackers=trackers, **options):
        trainer.run([loss if iteration == 72 else 1 + 1 / iteration for iteration in range(1, 101)])
    (finding,) = [each for each in read_run(folder).findings if each["kind"] == kind]
    assert finding["step"] == 72
    remark = f"(On the curves, that is about step {72 * samples:.0f}.)"
    assert finding["message"].count(remark) == 1
    assert any(remark in alert.message for alert in alerts)
    assert caplog.text.count(remark) == 1 + (kind == "spike")  # At the end, and at once unless a warning says it.


def test_the_curves_step_is_that_of_its_own_time_and_of_the_present_logger(tmp_path, caplog):
    trainer, losses = echo(), [500 if iteration == 72 else 1 + 1 / iteration for iteration in range(1, 1011)]
    options = {"global_step_transform": lambda engine, _: (engine.state.iteration + 3) // 4, "ignore_findings": OF_TIME}
    with setup_tracking(tmp_path / "a", trainer, None, None, 20, trackers="jsonl", **options):
        trainer.run(losses)
    assert re.findall(r"about step (-?\d+)", caplog.text) == ["18", "18"]
    caplog.clear()
    with setup_tracking(tmp_path / "b", trainer, None, None, 20, trackers="jsonl"):
        trainer.run(losses)
    assert (caplog.text.count("spike"), "On the curves" in caplog.text) == (2, False)
