import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.checkpoint import checkpoint

from ignite_trackers import (
    MemoryTracker,
    MetricLogger,
    MetricLoggingHandler,
    ThroughputMonitor,
    TrackerError,
    TrackerLogger,
    read_run,
    record_loss,
    record_metric,
    setup_tracking,
)
from tests.support.engines import echo, our_warnings, reduced
from tests.support.processes import run_ranks


def means_of(step, batches):
    engine = Engine(lambda engine, batch: step(batch) and None)
    windows = reduced(engine, Events.COMPLETED)
    engine.run(batches)
    return {**windows[0].losses, **windows[0].metrics}


def test_each_call_is_one_observation():
    def step(batch):
        value = batch[0].clone()
        record_loss("by batch", value)
        record_loss("by weight", value, weight=torch.tensor(1))
        value += 2  # Changing it afterwards changes nothing that was recorded.
        record_loss("by batch", value)
        record_metric("nothing", None)
        for reduction in ("sum", "min", "max", "last"):
            for each in (value, 100, -value):
                record_metric(reduction, each, reduction=reduction)

    expected = {"by batch": 2, "by weight": 5, "sum": 200, "min": -12, "max": 100, "last": -12}
    assert means_of(step, [torch.zeros(9), torch.full((1,), 10.0)]) == expected


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_vector_is_as_many_observations_whatever_the_batch(make):
    returns = iter([[10, 20, 30], [], [100]])
    assert means_of(lambda _: record_metric("return", make(next(returns))), [torch.ones(64)] * 3) == {"return": 40}
    assert means_of(lambda _: record_metric("a", make([1, 5]), weight=make([3, 1])), [0]) == {"a": 2}


def test_bad_values_warn_and_bad_arguments_raise():
    def step(batch):
        record_loss("text", "a")
        record_loss("weight", 1, weight=-1)
        record_loss("lengths", [1, 2], weight=[1, 2, 3])
        record_loss("good", 1)

    with our_warnings() as warned:
        assert means_of(step, [0, 0]) == {"good": 1}
    assert [text.split()[0] for text in warned] == ["'text'", "'weight'", "'lengths'"]
    with pytest.raises(ValueError, match="reduction must be"):
        record_metric("a", 1, reduction="median")
    with pytest.raises(TypeError, match="key must be"):
        record_loss(1, 1)


def test_only_the_innermost_running_step_is_fed():
    def fail(engine, batch):
        record_loss("failed", 1)
        raise KeyError

    def step(engine, batch):
        evaluator.run([0])
        with contextlib.suppress(KeyError):
            failing.run([0])
        with ThreadPoolExecutor() as pool:
            pool.submit(record_loss, "thread", 2).result()
        record_loss("outer", 1)

    trainer, evaluator, failing = Engine(step), Engine(lambda engine, batch: record_loss("inner", 3)), Engine(fail)
    outer, inner, _ = (reduced(engine, Events.COMPLETED) for engine in (trainer, evaluator, failing))
    trainer.add_event_handler(Events.ITERATION_COMPLETED | Events.EPOCH_STARTED, lambda: record_loss("handler", 1))
    record_loss("before", 1)
    trainer.run([0, 0])
    assert (outer[0].losses, inner[0].losses) == ({"outer": 1, "thread": 2}, {"inner": 3})


def test_a_key_that_is_also_returned_counts_once():
    engine = Engine(lambda engine, batch: record_loss("loss", 9) or 1.0)
    windows = reduced(engine, Events.COMPLETED)
    with our_warnings() as warned:
        engine.run([0])
    assert (windows[0].losses, len(warned)) == ({"loss": 1}, 1)


def test_without_a_reducer_on_every_logger(logger, written):
    engine = Engine(lambda engine, batch: record_metric("deep", batch) or batch)
    derived = {"sum": lambda means: means.losses["loss"] + means.metrics.get("deep", 0)}
    logger.attach(engine, MetricLoggingHandler("t", derived=derived), Events.ITERATION_COMPLETED(every=2))
    engine.run([1, 2, 3, 4])
    assert written().last_scalars() == {"loss-t/loss": 4, "metrics-t/deep": 3.5, "metrics-t/sum": 7.5}


class Block(torch.nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        record_metric("calls", 1, reduction="sum")
        with torch.no_grad():
            record_metric("input", inputs.sum(), weight=len(inputs), reduction="sum")
        return outputs.sin()


@pytest.mark.parametrize(
    ("reentrant", "backend"), [(True, None), (False, None), (False, "eager"), (False, "aot_eager"), (None, "aot_eager")]
)
def test_checkpointing_counts_once_and_compiling_breaks_no_graph(reentrant, backend):
    block = Block(2, 2)
    block.weight.register_hook(lambda gradient: record_metric("hook", 1, reduction="sum"))

    def forward(inputs):
        return block(inputs) if reentrant is None else checkpoint(block, inputs, use_reentrant=reentrant)

    torch.compiler.reset()
    run = torch.compile(forward, backend=backend, fullgraph=True) if backend else forward
    batches = [torch.full((size, 2), 1.0, requires_grad=True) for size in (3, 4, 5)]
    means = means_of(lambda batch: run(batch).sum().backward(), batches)
    assert (means["calls"], means["input"], means.get("hook", 3 * bool(reentrant))) == (3, 24, 3)
    assert run(batches[0]).shape == (3, 2)


def test_derived_values_come_from_the_means_of_each_engine_that_has_the_keys(folder):
    trainer, evaluators = echo(), {"val": echo(), "test": echo()}
    derived = {
        "perplexity": lambda means: math.exp(means.losses["ce"]),
        "typo": lambda means: means.losses["ec"],
        "broken": lambda means: 1 / 0,
    }
    with our_warnings() as warned, setup_tracking(folder, trainer, None, evaluators, trackers="jsonl", derived=derived):
        trainer.run([{"ce": 1}, {"ce": 3}])
        evaluators["val"].run([{"ce": 1000}])
        evaluators["test"].run([{"other": 1}])
    run = read_run(folder)
    assert {key: run.scalars(key) for key in run.keys() if key.startswith("metrics")} == {  # noqa: SIM118
        "metrics-train/perplexity": [(2, math.exp(2))],
        "metrics-val/perplexity": [(2, math.inf)],
    }
    assert ["ZeroDivisionError" in warned[0], "no window had the key 'ec'" in warned[1], len(warned)] == [True, True, 2]


def count_with_a_resume(rank, folder, saved_at, stops):
    saved = {}
    for _ in range(2):
        trainer = Engine(lambda engine, batch: 1.0)
        tokens = ThroughputMonitor(tokens=lambda _, trainer=trainer: (rank + 1) * trainer.state.iteration)
        with setup_tracking(folder, trainer, None, None, 4, trackers="jsonl", monitors=[tokens]) as logger:
            parts = {"trainer": trainer, "logger": logger}
            at = Events.ITERATION_COMPLETED(once=saved_at)
            for name, state in saved.items():
                parts[name].load_state_dict(state)
            if not saved:
                save = lambda _, parts=parts: saved.update({name: parts[name].state_dict() for name in parts})  # noqa: E731
                trainer.add_event_handler(Events.COMPLETED if stops else at, save)
                trainer.add_event_handler(at, lambda engine: engine.terminate() if stops else None)
            trainer.run([torch.ones(rank + 2)] * 12)


@pytest.mark.parametrize(("saved_at", "stops"), [(4, False), (6, False), (6, True)])
@pytest.mark.parametrize("world", [1, 2])
def test_totals_are_exact_over_ranks_and_resumes(folder, world, saved_at, stops):
    run_ranks(count_with_a_resume, world, folder, saved_at, stops)
    run = read_run(folder)
    steps = [step for step, _ in run.scalars("loss-train/loss")]
    assert {4, 8, 12} <= set(steps)
    assert run.scalars("throughput-train/samples_seen") == [(step, step * [2, 5][world - 1]) for step in steps]
    assert run.scalars("throughput-train/tokens_seen") == [(n, n * (n + 1) / 2 * [1, 3][world - 1]) for n in steps]


def test_totals_that_are_unknown_are_not_logged(folder, caplog):
    trainer = echo()
    with setup_tracking(folder, trainer, None, None, 1, trackers="jsonl"):
        trainer.load_state_dict({"iteration": 2, "epoch_length": 4, "max_epochs": 1})
        trainer.run([1] * 4)
    assert "throughput-train/samples_seen" not in read_run(folder).keys()  # noqa: SIM118
    assert caplog.text.count("samples_seen isn't logged") == 1


def send_meters(rank):
    metrics = MetricLogger()
    with TrackerLogger("unused", [memory := MemoryTracker()]) as logger:
        for step, (value, weight) in enumerate([(1, 3), (math.nan, 1), (2, 1)]):
            metrics.update(weight, n=value + 4 * rank)
            metrics.meters["n"].update(5)
            metrics.log_to(logger, step, "train/")
    return [value for _, value in memory.scalars("train/n")], metrics.n.count


def test_a_metric_logger_sends_its_weighted_means_since_the_last_time():
    assert send_meters(0) == (pytest.approx([2, math.nan, 3.5], nan_ok=True), 8)
    assert run_ranks(send_meters, 2)[0].value == (pytest.approx([3.5, math.nan, 4.5], nan_ok=True), 8)


@pytest.mark.parametrize(
    ("value", "derive", "cause"), [("a", lambda means: 1, "'recorded'"), (1, lambda means: 1 / 0, "ZeroDivisionError")]
)
def test_strict_raises_for_a_recorded_or_derived_value(folder, value, derive, cause):
    trainer = Engine(lambda engine, batch: record_metric("recorded", value) or 1.0)
    with (
        pytest.raises(TrackerError, match=cause),
        setup_tracking(folder, trainer, trackers="jsonl", derived={"derived": derive}, strict=True),
    ):
        trainer.run([0])


def record_on_two_ranks(rank, folder):
    def step(engine, batch):
        record_loss("ce", (1, 3)[rank])
        record_metric("return", ([10, 20, 30], [100])[rank])

    trainer = Engine(step)
    with setup_tracking(folder, trainer, trackers="jsonl", derived={"square": lambda means: means.losses["ce"] ** 2}):
        trainer.run([torch.zeros((3, 1)[rank])])


def test_recorded_values_are_weighted_over_the_ranks_before_anything_is_derived(folder):
    assert run_ranks(record_on_two_ranks, 2, folder) == [(None, [])] * 2
    keys = ("loss-train/ce", "metrics-train/square", "metrics-train/return")
    assert [read_run(folder).scalars(key) for key in keys] == [[(1, 1.5)], [(1, 2.25)], [(1, 40)]]


def record_a_nan_on_rank_1(rank, folder):
    def step(engine, batch):
        value = math.nan if (rank, engine.state.iteration) == (1, 3) else 1.0
        record_loss("ce", value)
        record_metric("most", [0, value], reduction="max")

    trainer = Engine(step)
    with setup_tracking(folder, trainer, log_every_iters=2, trackers="jsonl"):
        trainer.run([0] * 6)


def test_one_recorded_nan_on_one_rank_is_the_value_of_its_window_alone(folder):
    run_ranks(record_a_nan_on_rank_1, 2, folder)
    run = read_run(folder)
    for key in ("loss-train/ce", "metrics-train/most"):
        np.testing.assert_equal(run.scalars(key), [(2, 1), (4, math.nan), (6, 1)])
    assert {(finding["kind"], finding["step"], finding["rank"]) for finding in run.findings} == {("nonfinite", 3, 1)}


def test_inductor_is_told_to_keep_the_operator_out_of_cuda_graphs(monkeypatch):
    config = pytest.importorskip("torch._inductor.config")
    if not hasattr(config, "custom_should_partition_ops"):
        pytest.skip("this torch can't leave an operator out of a CUDA graph")
    monkeypatch.setattr(config, "custom_should_partition_ops", ["mine::op"])
    torch.compiler.reset()
    torch.compile(lambda x: record_loss("a", x.sum()) or x + 1, backend="aot_eager", fullgraph=True)(torch.ones(2))
    assert config.custom_should_partition_ops == ["mine::op", "ignite_trackers::record"]
