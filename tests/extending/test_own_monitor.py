"""A user's monitors, which import only public names."""

import math
import threading

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    DistributedReducer,
    Finding,
    GradientMonitor,
    MetricLoggingHandler,
    Monitor,
    ThroughputMonitor,
    TrackerError,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from ignite_trackers.windows import pipeline
from tests.support.engines import echo, our_warnings
from tests.support.processes import run_ranks

FILES = {"trackers": ["jsonl"], "log_every_iters": 2}


class Entropy(Monitor):
    def __init__(self, key="entropy"):
        self.key, self.seen, self.threads = key, [], set()

    def on_window(self, means):
        self.seen.append(means.iteration)
        self.threads.add(threading.current_thread())
        if means.metrics[self.key] < 0.1:
            self.report("low_entropy", "The policy has stopped exploring.", key=self.key)
        return {f"policy/{self.key}": math.exp(means.metrics[self.key])}


def entropies(*values):
    return [{"metrics_dict": {"entropy": value, "other": 0.0}} for value in values]


def test_keys_and_findings_of_two_monitors_of_one_kind(tmp_path, caplog):
    trainer, monitors = echo(), [Entropy(), Entropy("other")]
    with setup_tracking(tmp_path, trainer, monitors=monitors, **FILES):
        trainer.run(entropies(1, 3, 0, 0, 0))
    run = read_run(tmp_path)
    assert run.scalars("policy/entropy") == [(2, math.exp(2)), (4, 1), (5, 1)]
    assert [(found["key"], found["step"]) for found in run.findings] == [("other", 2), ("entropy", 4)]
    assert monitors[0].findings == [Finding("low_entropy", "The policy has stopped exploring.", 4, "entropy")]
    assert caplog.text.count("stopped exploring") == 4  # Each when it is found, and at the end.
    assert run.scalars("throughput-train/iters_per_sec")


def test_each_window_is_seen_once_off_the_training_thread_whoever_writes(logger, written, tmp_path_factory):
    trainer, monitor = echo(), Entropy()
    DistributedReducer().attach(trainer, Events.ITERATION_COMPLETED)
    monitor.attach(trainer)
    with TrackerLogger(folder := tmp_path_factory.mktemp("second")) as second:
        logger.attach(trainer, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED(every=20))
        second.attach(trainer, MetricLoggingHandler("t"))
        trainer.run(entropies(*[1] * 39, 0))
    assert monitor.seen == list(range(1, 41))
    assert threading.current_thread() not in monitor.threads
    assert written().scalars("policy/entropy") == [(20, pytest.approx(math.e)), (40, 1)]
    assert len(read_run(folder).scalars("policy/entropy")) == 40


class Longest(Monitor):
    def on_attach(self, engine, attachment):
        attachment.on(Events.ITERATION_STARTED, lambda _: self.measure("lengths", {"most": engine.state.batch}, "max"))
        attachment.on(Events.ITERATION_STARTED(once=1), lambda _: self.report("begun", "It has begun.", step=1))

    def summarize(self, means, tag, notes):
        return {f"lengths-{tag}": means.section("lengths")}


def longest_on_two_ranks(rank, folder):
    trainer = echo()
    with setup_tracking(folder, trainer, monitors=[Longest()], **FILES):
        trainer.run([3, 9 * rank, 4 - rank, 1])


def test_it_can_measure_over_the_ranks_and_report_from_an_event(tmp_path):
    assert run_ranks(longest_on_two_ranks, 2, tmp_path) == [(None, [])] * 2
    assert read_run(tmp_path).scalars("lengths-train/most") == [(2, 9), (4, 4)]
    assert [found["kind"] for found in read_run(tmp_path).findings] == ["begun"]


@pytest.mark.parametrize("hook", [lambda self, means: 1 / 0, lambda self, means: 3, lambda self, means: exit()])
def test_a_failing_monitor_warns_once_or_raises_if_strict(tmp_path, hook):
    def train(strict):
        trainer, monitor = echo(), type("Broken", (Monitor,), {"on_window": hook})()
        with setup_tracking(tmp_path / str(strict), trainer, monitors=[monitor], strict=strict, **FILES):
            trainer.run([1, 2, 3, 4])

    with our_warnings() as warned:
        train(strict=False)
    assert [text.partition(",")[0] for text in warned] == ["Broken failed"]
    assert read_run(tmp_path / "False").scalars("loss-train/loss") == [(2, 1.5), (4, 3.5)]
    with pytest.raises(TrackerError, match="Broken failed"):
        train(strict=True)


def test_a_monitor_that_hangs_costs_no_loss(tmp_path, monkeypatch):
    released, trainer = threading.Event(), echo()
    monkeypatch.setattr(pipeline, "PATIENCE_SECONDS", 0.2)
    hung = type("Hung", (Monitor,), {"on_window": lambda self, means: released.wait() and None})()
    with our_warnings() as warned, setup_tracking(tmp_path, trainer, monitors=[hung], **FILES) as logger:
        trainer.run([1, 2, 3, 4])
        logger.flush()
        assert read_run(tmp_path).scalars("loss-train/loss") == [(2, 1.5), (4, 3.5)]
        released.set()
    assert ["lack its values" in text for text in warned] == [True]


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (lambda name, optimizer: {"optimizers": optimizer, "name": name}, "g/", "d/"),
        (lambda name, optimizer: {"optimizers": optimizer}, "model_1/", ""),
        (lambda name, optimizer: {"optimizers": {name: optimizer}}, "g/", "d/"),
    ],
)
def test_a_generator_and_a_discriminator(tmp_path, options, first, second):
    models = {name: torch.nn.Linear(1, 1, bias=False) for name in "gd"}
    optimizers = {name: torch.optim.SGD(model.parameters(), 0.0) for name, model in models.items()}

    def step(engine, batch):
        for name, norm in {"g": 3.0, "d": 5.0}.items():
            models[name].weight.grad = torch.tensor([[norm]])
            optimizers[name].step()

    trainer = Engine(step)
    monitors = [GradientMonitor(models[name], histograms=True, **options(name, optimizers[name])) for name in "gd"]
    with setup_tracking(tmp_path, trainer, model=models["g"], monitors=monitors, **FILES):
        trainer.run([0])
    run = read_run(tmp_path)
    assert [run.scalars(f"grad-train/{prefix}norm") for prefix in (first, second)] == [[(1, 3)], [(1, 5)]]
    weight_norms = [run.scalars(key)[0][1] for key in run.keys() if key.endswith("weight_norm")]  # noqa: SIM118
    assert sorted(weight_norms) == pytest.approx(sorted(abs(model.weight.item()) for model in models.values()))
    assert len(run.media) == 4


def test_two_monitors_with_the_same_fixed_keys_are_not_dropped_silently(tmp_path):
    with our_warnings() as warned:
        setup_tracking(tmp_path, echo(), monitors=[ThroughputMonitor(tokens=len), ThroughputMonitor()]).close()
    assert ["only the later one" in text for text in warned] == [True]
