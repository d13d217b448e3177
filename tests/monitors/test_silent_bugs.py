"""Planted bugs are named, healthy programs get no finding, and the checks only observe."""

import copy
import io
import logging
import math
import random

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch._dynamo.testing import CompileCounter

from ignite_trackers import (
    ActivationMonitor,
    AlertTracker,
    LoopEngine,
    SetupMonitor,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from ignite_trackers.cli import main
from tests.monitors import programs
from tests.monitors.programs import BUGS, HEALTHY, MODELS, Program
from tests.support.engines import echo

FAMILIES = ["cnn", "transformer", "rnn", "lora"]


@pytest.fixture(autouse=True)
def no_check_fails(caplog):
    caplog.set_level(logging.DEBUG, "ignite_trackers")
    yield
    assert [record.exc_info for record in caplog.get_records("call") if "has failed" in record.message] == []


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_named(folder, name):
    program, kind, words = BUGS[name]
    found = program(options={"strict": kind != "nonfinite"}).run(folder)
    assert found.keys() - {"spike", "diverged"} == {kind}
    assert [word for word in words if word not in found[kind]["message"]] == []
    assert kind in read_run(folder).checked


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "name", ["NoStep", "NoZeroGrad", "EvaluatesInTrainingMode", "StaysInEvalMode", "SoftmaxInTheStep"]
)
def test_also_in_other_models(folder, name, family):
    program, kind, _ = BUGS[name]
    assert kind in program(family, epochs=2).run(folder)


@pytest.mark.parametrize(
    "name", ["NoStep", "OptimizerOnAnOldCopy", "NoZeroGrad", "SoftmaxAsTheLastLayer", "NoSetEpoch"]
)
def test_also_without_the_model(folder, name):
    program, kind, _ = BUGS[name]
    assert kind in program(options={"model": None}).run(folder)
    assert "wrong_mode" not in read_run(folder).checked


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_gets_no_finding_and_no_warning(folder, name):
    program = HEALTHY[name]()
    assert (program.run(folder), program.warned) == ({}, [])


@pytest.mark.parametrize("family", MODELS)
def test_weights_and_random_states_are_those_of_an_untracked_run(folder, family):
    untracked = Program(family, epochs=2).build()
    untracked.train()
    states = torch.get_rng_state(), random.getstate()

    class Watched(Program):
        def prepare(self):
            self.options = {"monitors": [ActivationMonitor(self.model, keep_batch=True)]}

    tracked = Watched(family, epochs=2)
    assert (tracked.run(folder), tracked.warned) == ({}, [])
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert all(map(torch.equal, untracked.model.state_dict().values(), tracked.model.state_dict().values()))


def hooks_on(program):
    modules = sum(len(each._forward_pre_hooks) + len(each._forward_hooks) for each in program.model.modules())
    weights = sum(len(weight._backward_hooks or ()) for weight in program.model.parameters())
    return modules + weights + len(program.optimizer._optimizer_step_post_hooks)


def test_checks_that_are_done_remove_their_hooks_and_a_copy_never_has_any(folder):
    counts = []

    class Counting(Program):
        def begin_step(self):
            super().begin_step()
            counts.append(hooks_on(self))

        def predict(self, x):
            torch.save(copy.deepcopy(self.model), io.BytesIO())
            torch.save(self.model, io.BytesIO())
            return super().predict(x)

    program = Counting()
    assert (program.run(folder), program.warned) == ({}, [])
    assert (counts[0] > 0, set(counts[3:]), hooks_on(program)) == (True, {0}, 0)


@pytest.mark.parametrize(
    "part", ["the model", "a model that we aren't given", "in place", "each block", "the loss", "the step"]
)
def test_the_defaults_cost_no_graph_and_no_recompilation(folder, part):
    class Compiled(Program):
        def make_model(self):
            blocks = [programs.Lora(64) for _ in range(6 * (part == "each block"))]
            return torch.nn.Sequential(*blocks, torch.nn.Linear(64, 10)) if blocks else programs.Lora(10)

        def prepare(self):
            torch._dynamo.reset()
            self.counter = CompileCounter()
            compiled = lambda target, whole=True: torch.compile(target, backend=self.counter, fullgraph=whole)  # noqa: E731
            if part == "the model":
                self.model = compiled(self.model)
            elif part == "in place":
                self.model.compile(backend=self.counter, fullgraph=True)
            elif part == "each block":
                for block in self.model[:-1]:
                    block.compile(backend=self.counter, fullgraph=True)
            elif part == "the loss":
                self.loss = compiled(self.loss)
            elif part == "the step":
                self.update = compiled(self.update, whole=False)
            else:
                inner = compiled(self.model)
                self.loss = lambda x, y: torch.nn.functional.cross_entropy(inner(x), y)
                self.predict = lambda x: inner.eval()(x)

    ignored = ["no_update", "stale_gradients", "wrong_mode", "double_softmax"]
    without = Compiled(options={"monitors": [SetupMonitor()], "ignore_findings": ignored})
    without.run(folder / "without") if part == "the step" else without.build().train()
    tracked = Compiled()
    assert tracked.run(folder) == {}
    assert tracked.counter.frame_count == without.counter.frame_count > 0


def test_the_mode_of_a_compiled_model_is_checked(folder):
    class Compiled(programs.EvaluatesInTrainingMode):
        def prepare(self):
            self.model = torch.compile(self.model, backend="eager")

    assert "'1' (BatchNorm1d)" in Compiled(epochs=1).run(folder)["wrong_mode"]["message"]


@pytest.mark.parametrize("name", ["NoZeroGrad", "StaysInEvalMode", "NoSetEpoch", "SoftmaxInTheStep", "RateOfZero"])
def test_also_in_a_loop_of_ones_own(folder, name):
    program, kind, _ = BUGS[name]

    class Loop(program):
        def prepare(self):
            self.trainer, self.evaluator = LoopEngine(), LoopEngine()

        def train(self):
            for _ in range(self.epochs):
                for batch in self.trainer.batches(self.loader):
                    self.trainer.state.output = self.step(None, batch)
                for x, _ in self.evaluator.batches(self.val):
                    self.predict(x)

    assert kind in Loop().run(folder)


@pytest.mark.parametrize("name", ["StaysInEvalMode", "LearnsWrongLabelsByHeart", "NanInTheBatch"])
def test_an_ignored_kind_is_neither_found_nor_said_to_be_checked(folder, capsys, name):
    program, kind, _ = BUGS[name]
    alerts = []
    ignoring = program(
        options={"ignore_findings": [kind], "trackers": ["jsonl", AlertTracker(alerts.append, kinds=kind)]}
    )
    assert (kind in ignoring.run(folder), ignoring.warned, alerts) == (False, [], [])
    assert kind not in read_run(folder).checked
    assert main(["report", str(folder)]) == 0
    assert f"Not checked: for {kind}" in capsys.readouterr().out


def test_a_kind_that_does_not_exist_is_refused(folder):
    with pytest.raises(ValueError, match=r"wrong_mode.* and not 'wrong mode'"):
        setup_tracking(folder, echo(), ignore_findings="wrong mode")
    assert not folder.exists()


def test_only_what_could_have_been_found_is_listed_as_checked(folder):
    trainer, weight = echo(), torch.nn.Parameter(torch.ones(1))
    with setup_tracking(folder, trainer, torch.optim.SGD([weight], 0.1), trackers="jsonl"):
        trainer.run([1.0] * 320)
    unfindable = {"skipped_steps", "no_update", "stale_gradients", "double_softmax", "same_order", "overfitting"}
    assert unfindable.isdisjoint(read_run(folder).checked)


def test_the_report_has_a_neutral_table_of_the_model(folder, capsys):
    class Partly(Program):
        def prepare(self):
            self.model[0].unused = torch.nn.Linear(2, 2)
            self.model[0].forgotten = torch.nn.Linear(3, 1)
            self.optimizer.add_param_group({"params": self.model[0].unused.parameters()})

    assert Partly("lora", epochs=1).run(folder) == {}
    assert [tuple(row.values()) for row in read_run(folder).model] == [
        ("0.base", "frozen", 2080),
        ("0.down", "trained", 512),
        ("0.up", "trained", 256),
        ("0.unused", "no gradient in the first steps", 6),
        ("0.forgotten", "in no optimizer", 4),
        ("2", "trained", 330),
    ]
    assert main(["report", str(folder), "--html", str(folder / "page.html")]) == 0
    assert "in no optimizer" in capsys.readouterr().out
    assert "in no optimizer" in (folder / "page.html").read_text(encoding="utf-8")


def test_a_deep_models_blocks_share_rows(folder):
    model = torch.nn.Sequential(*[programs.Lora(64) for _ in range(50)])
    trainer = echo()
    with setup_tracking(folder, trainer, trackers="jsonl", model=model):
        trainer.run([1.0])
    rows = [(row["module"], row["state"]) for row in read_run(folder).model]
    assert rows == [("*.base", "frozen"), ("*.down", "trainable"), ("*.up", "trainable")]


@pytest.mark.parametrize(
    ("event", "name", "seconds", "is_found"),
    [
        (Events.ITERATION_COMPLETED, "draw", 0.08, True),
        (Events.ITERATION_COMPLETED, "draw", 0.02, False),
        (Events.ITERATION_COMPLETED, "save_checkpoint", 0.08, True),
        (Events.ITERATION_COMPLETED(every=10), "upload_metrics", 1, True),
        (Events.EPOCH_COMPLETED, "draw", 5, True),
        (Events.EPOCH_COMPLETED, "save_checkpoint", 5, False),
        (Events.EPOCH_COMPLETED, "save_checkpoint", 50, True),
        (Events.EPOCH_COMPLETED(once=2), "draw", 500, False),
    ],
)
def test_a_slow_handler_is_named(folder, clock, event, name, seconds, is_found):
    trainer = Engine(lambda engine, batch: clock.spend(0.1) or 1.0)
    evaluator = Engine(lambda engine, batch: clock.spend(0.3) or 1.0)

    def handler():
        clock.spend(seconds)

    handler.__name__ = name
    trainer.add_event_handler(event, lambda: clock.spend(0.003))
    trainer.add_event_handler(event, handler)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1]))
    with setup_tracking(folder, trainer, None, evaluator, 25, trackers="jsonl"):
        trainer.run(range(20), max_epochs=6)
    named = [f"The handler {name} (test_silent_bugs.py, line" in each["message"] for each in read_run(folder).findings]
    assert named == [True] * is_found


def test_neither_an_evaluation_nor_a_short_runs_checkpoints_are_a_slow_handler(folder, clock):
    trainer = Engine(lambda engine, batch: clock.spend(0.01) or 1.0)
    evaluator = Engine(lambda engine, batch: clock.spend(100) or 1.0)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1]))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: clock.spend(3) or torch.save(1, io.BytesIO()))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, Checkpoint({"trainer": trainer}, lambda *_: clock.spend(2), n_saved=None)
    )
    with setup_tracking(folder, trainer, None, evaluator, 25, trackers="jsonl"):
        trainer.run(range(20), max_epochs=6)
    assert read_run(folder).findings == []


RISES = [2.0, 1.2, 1.0, 1.05, 1.2, 1.4, 1.6, 1.8]
FALLS = [2 / step for step in range(1, 9)]


@pytest.mark.parametrize(
    ("curves", "is_found"),
    [
        ({"train_loss": FALLS, "val_loss": RISES}, True),
        ({"train/loss": FALLS, "eval/loss": RISES, "eval/accuracy": [-loss for loss in RISES]}, True),
        ({"train_loss": FALLS, "val_loss": RISES, "val_accuracy": [-loss for loss in FALLS]}, False),
        ({"train_loss": FALLS, "val_loss": RISES, "val_wer": FALLS}, False),
        ({"loss": FALLS, "eval_loss": RISES, "eval_samples_per_second": FALLS}, True),
        ({"train_loss": [1] * 8, "val_loss": RISES}, False),
        ({"loss_g": FALLS, "loss_d": FALLS, "val_loss": RISES}, False),
        ({"train_loss": FALLS, "val_loss": [2, 1.6, 0.6, 1.7, 0.9, 1.8, 1.1, 1.5]}, False),
        ({"train_loss": [*FALLS, 0.2], "val_loss": [*RISES, 0.9]}, False),
    ],
)
def test_overfitting_in_stored_curves(folder, curves, is_found):
    with TrackerLogger(folder, "jsonl") as logger:
        for key, values in curves.items():
            for epoch, value in enumerate(values):
                logger.log({key: value}, epoch)
    assert [(each["kind"], each["step"]) for each in read_run(folder).findings] == [("overfitting", 2)] * is_found


class Functional(torch.nn.Module):
    """Its own code, between two modules, takes a logarithm."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.shift = torch.nn.Linear(64, 32), torch.nn.Linear(32, 10), 1

    def forward(self, x):
        return self.second((self.first(x).abs() + self.shift).log())


class InOwnCode(Program):
    def make_model(self):
        return torch.nn.Sequential(Functional())

    def begin_step(self):
        self.model[0].shift = -1 if self.iteration == 30 else 1


class InTheLoss(Program):
    def loss(self, x, y):
        return super().loss(x, y) * (math.inf if self.iteration == 30 else 1)


class BehindAMask(programs.NanInTheForwardPass):
    def make_model(self):
        model = super().make_model()
        masking = torch.nn.Threshold(0.1, -math.inf)
        model[0] = torch.nn.Sequential(model[0], torch.nn.ConstantPad1d((0, 1), 1.0), masking, torch.nn.Softmax(1))
        model[2] = torch.nn.Linear(33, 10)
        return model


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (programs.NanInTheForwardPass, "forward pass of '1' (Root)"),
        (BehindAMask, "forward pass of '1' (Root)"),
        (InOwnCode, "forward pass of '0', in the code that makes the input of '0.second' (Linear)"),
        (InTheLoss, "in the loss"),
        (programs.NanInTheBatch, "with the batch, in batch[0]"),
        (programs.NanInTheBackwardPass, "backward pass"),
    ],
)
def test_the_activation_monitor_names_the_module_and_keeps_the_batch(folder, program, words):
    batches = {}

    class Watched(program):
        def prepare(self):
            super().prepare()
            self.monitor = ActivationMonitor(self.model, keep_batch=True)
            self.options = {"monitors": [self.monitor]}

        def step(self, engine, batch):
            batches[self.iteration] = copy.deepcopy(batch)
            assert len(self.monitor._batches) <= 11
            return super().step(engine, batch)

    finding = Watched().run(folder)["nonfinite"]
    assert (finding["step"], words in finding["message"]) == (30, True), finding
    torch.testing.assert_close(torch.load(folder / "attached/nonfinite_batch.pt"), batches[30], equal_nan=True)


def test_each_modules_scale_is_logged_at_the_windows_end(folder):
    model = torch.nn.Sequential(torch.nn.Threshold(0, -math.inf), torch.nn.ReLU(), torch.nn.Tanh())
    trainer = Engine(lambda engine, size: model(torch.tensor([-9.0, size])).sum())
    with setup_tracking(
        folder, trainer, None, None, 2, trackers="jsonl", monitors=[ActivationMonitor(model)], strict=True
    ):
        trainer.run([7, 2, 5, 30])
    run = read_run(folder)
    assert run.scalars("health-train/activation_max/0") == [(2, 2), (4, 30)]
    assert (run.scalars("health-train/activation_max/2")[1], run.findings) == ((4, 1), [])


def test_a_mask_in_the_batch_is_not_blamed(folder):
    mask = torch.tensor([0, -math.inf])
    model = torch.nn.Linear(1, 1)
    trainer = Engine(lambda engine, batch: math.nan)
    with pytest.warns(match="NaN"), setup_tracking(folder, trainer, trackers="jsonl", model=model):
        trainer.run([(torch.ones(1), mask)])
    assert "with the batch" not in read_run(folder).findings[0]["message"]
