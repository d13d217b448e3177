import math
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from pytest import approx  # noqa: PT013

from ignite_trackers import (
    DistributedReducer,
    GradientMonitor,
    MetricLoggingHandler,
    SystemMonitor,
    ThroughputMonitor,
    TimeMonitor,
    TrackerLogger,
    add_time_handlers,
    read_run,
    setup_tracking,
    timed,
)
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.processes import needs_fully_shard, run_ranks

ITERATION = Events.ITERATION_COMPLETED

FILES = {"trackers": ["jsonl", "tensorboard"]}


def last(folder, prefix):
    run = read_run(folder)
    keys = run.keys()
    return {key.removeprefix(prefix): run.scalars(key)[-1][1] for key in keys if key.startswith(prefix)}


@pytest.mark.parametrize("evaluates", ["after each epoch", "inside the step"])
def test_time_adds_up_and_throughput_counts_data_but_not_evaluation(tmp_path, clock, evaluates):
    def step(engine, batch):
        with timed(engine, "forward"):
            clock.spend(0.004)
        clock.spend(0.006)
        if evaluates == "inside the step" and engine.state.iteration % 10 == 0:
            evaluator.run([0])

    trainer, evaluator = Engine(step), Engine(lambda engine, batch: clock.spend(3))
    if evaluates == "after each epoch":
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    trainer.add_event_handler(Events.COMPLETED, lambda: clock.spend(2))
    monitor = ThroughputMonitor(tokens=torch.numel, flops_per_token=5, peak_flops=8000)
    with setup_tracking(tmp_path, trainer, None, evaluator, 10, monitors=[monitor, TimeMonitor()], **FILES):
        trainer.run(clock.loader(0.04, [torch.zeros(8, 4)] * 10), max_epochs=2)
    rates = {"iters_per_sec": 20, "samples_per_sec": 160, "tokens_per_sec": 640, "mfu": 0.4}
    rates |= {"samples_seen": 160, "tokens_seen": 640}
    assert last(tmp_path, "throughput-train/") == approx(rates)
    seconds = {"wall": 9, "data": 0.8, "step": 0.2, "step/forward": 0.08, "evaluation": 6, "handlers": 2, "logging": 0}
    assert read_run(tmp_path).seconds == approx(seconds, abs=1e-6)
    shares = last(tmp_path, "health-train/time_share/")
    assert sum(share for part, share in shares.items() if "/" not in part) == approx(1)
    assert evaluates == "inside the step" or last(tmp_path, "timing-train/")["num_iter_per_sec"] == approx(100)


@pytest.mark.parametrize(
    ("options", "keys"), [({}, {}), ({"samples": len}, {"samples_per_sec": 2, "samples_seen": 2, "mfu": 0.2})]
)
def test_a_loss_that_is_weighted_by_tokens_gives_no_false_sample_rate(tmp_path, clock, options, keys):
    trainer = Engine(lambda engine, batch: clock.spend(1))
    monitor = ThroughputMonitor(tokens=torch.numel, flops_per_sample=1, peak_flops=10, **options)
    with setup_tracking(tmp_path, trainer, batch_size=torch.numel, monitors=[monitor], **FILES):
        trainer.run([torch.zeros(2, 5)])
    assert last(tmp_path, "throughput-train/") == {"iters_per_sec": 1, "tokens_per_sec": 10, "tokens_seen": 10, **keys}


def test_our_own_cost_is_counted(tmp_path, clock):
    trainer = echo()
    with setup_tracking(tmp_path, trainer, log_every_iters=2, **FILES) as logger:
        logger.attach(trainer, lambda engine, logger, event: clock.spend(1))
        trainer.run([0] * 3)
    assert read_run(tmp_path).seconds["logging"] == approx(3)


def test_monitors_work_alone_and_leave_the_losses_unreduced(logger, written, clock):
    trainer = Engine(lambda engine, loss: clock.spend(0.5) or loss)
    for _ in range(2):
        ThroughputMonitor().attach(trainer)
    TimeMonitor().attach(trainer).remove()
    logger.attach(trainer, MetricLoggingHandler("t"), Events.ITERATION_COMPLETED(every=2))
    trainer.run([1, 2, 3, 4])
    run = written()
    assert run.scalars("throughput-t/iters_per_sec") == [(2, 2), (4, 2)]
    assert run.scalars("loss-t/loss") == [(2, 2), (4, 4)]
    assert not run.keys("health-")


def two_ranks(rank, folder):
    trainer = echo()
    with setup_tracking(folder, trainer, log_every_iters=5, **FILES):
        trainer.run([torch.zeros(3 + rank)] * 5)


def test_throughput_covers_all_ranks(tmp_path):
    run_ranks(two_ranks, 2, tmp_path)
    rates = last(tmp_path, "throughput-train/")
    assert rates["samples_per_sec"] == approx(7 * rates["iters_per_sec"])
    assert read_run(tmp_path).environment["world_size"] == 2


def linear():
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, 2)
    torch.nn.init.constant_(model.bias, 0)
    return model


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_under_loss_scaling_and_accumulation(tmp_path, fused):
    model, scaler = linear(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, fused=fused)

    def step(engine, factor):
        scaler.scale(factor * model(torch.tensor([2.0, 2.0]))[0]).backward()  # The norm is 3 x the factor.
        if engine.state.iteration % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    trainer = Engine(step)
    monitor = GradientMonitor(model, optimizer, per_layer=True, histograms=True, include="bias")
    with setup_tracking(tmp_path, trainer, optimizer, log_every_iters=6, monitors=[monitor], **FILES):
        trainer.run([1, 1, math.inf, 1, 1, 3])
    expected = {"norm": 9, "norm_max": 12, "norm/bias": 3, "weight_norm": 4, "weight_norm/bias": 0}
    assert last(tmp_path, "grad-train/") == approx(expected)
    events = EventFiles(tmp_path)
    assert events.histogram("grad-train/histogram/bias").max == 2
    assert events.keys("grad-train/weight_h") == {"grad-train/weight_histogram/bias"}
    assert not optimizer._optimizer_step_pre_hooks


def test_several_optimizers_sparse_gradients_and_half_weights(tmp_path):
    model = torch.nn.ModuleList([torch.nn.Embedding(3, 1, sparse=True), torch.nn.Linear(4, 1, bias=False).half()])
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.0) for name, part in zip("ab", model, strict=True)}

    def step(engine, batch):
        model[0](torch.tensor([1, 1])).sum().backward()
        model[1].weight.grad = torch.full((1, 4), 50_000, dtype=torch.half)
        for optimizer in optimizers.values():
            optimizer.step()

    trainer = Engine(step)
    with setup_tracking(tmp_path, trainer, optimizers, model=model, **FILES):
        trainer.run([0])
    norms = last(tmp_path, "grad-train/")
    assert (norms["a/norm"], norms["b/norm"]) == (2, approx(100_000, rel=1e-3))


def sharded(rank, folder):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(linear(), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(engine, batch):
        model(torch.tensor([2.0, 2.0]))[0].backward()
        optimizer.step()

    trainer = Engine(step)
    with setup_tracking(folder, trainer, optimizer, model=model, **FILES):
        trainer.run([0])


@needs_fully_shard
def test_the_norms_of_a_sharded_model_are_those_of_the_whole(tmp_path):
    assert run_ranks(sharded, 2, tmp_path) == [(None, [])] * 2
    assert last(tmp_path, "grad-train/") == approx({"norm": 3, "weight_norm": 4})


def test_system_keys_and_no_thread_left(tmp_path):
    trainer, threads = echo(), threading.active_count()
    with setup_tracking(tmp_path, trainer, **FILES):
        trainer.run([0] * 20_000)
    system = last(tmp_path, "system/")
    assert system.keys() == {"process_memory_gib", "host_memory_percent", "cpu_percent"}
    assert 0.01 < system["process_memory_gib"] < 50
    assert threading.active_count() == threads


SCRIPT = """
from ignite.engine import Engine
from ignite_trackers import setup_tracking
trainer = Engine(lambda engine, batch: batch)
with setup_tracking("run", trainer):
    trainer.run([1])
"""


def test_the_environment(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    (tmp_path / "train.py").write_text("")
    git("init", "--quiet"), git("add", "."), git("commit", "--quiet", "--message=Start")
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    subprocess.run([sys.executable, "train.py", "--note", "a b"], cwd=tmp_path, check=True)
    environment = read_run(tmp_path / "run").environment
    assert environment["command"].endswith(" train.py --note 'a b'")
    assert environment["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": True}
    assert environment["versions"]["torch"] in torch.__version__
    assert environment["hardware"]["cpus"] > 0
    assert "hunter2" not in (tmp_path / "run" / "metrics.jsonl").read_text()
    assert "train.py" in EventFiles(tmp_path / "run").text("environment")


def test_quantized_weights_are_left_out_and_a_failing_monitor_only_warns(tmp_path):
    class Broken(SystemMonitor):
        before_close = examine = report = None

    model, trainer = linear(), echo()
    model.packed = torch.nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
    with our_warnings() as warned, setup_tracking(tmp_path, trainer, model=model, monitors=[Broken()], **FILES):
        trainer.run([1])
    assert (last(tmp_path, "grad-train/"), last(tmp_path, "loss-train/")) == ({"weight_norm": 4}, {"loss": 1})
    assert {text.partition(",")[0] for text in warned} == {"Broken failed"}


def test_a_failing_token_count_only_warns(tmp_path):
    trainer = echo()
    with our_warnings() as warned, setup_tracking(tmp_path, trainer, monitors=[ThroughputMonitor(tokens=len)], **FILES):
        trainer.run([1, 2])
    assert len(warned) == 1
    assert last(tmp_path, "throughput-train/").keys() == {"iters_per_sec", "samples_per_sec", "samples_seen"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: ThroughputMonitor(peak_flops=1),
        lambda: ThroughputMonitor(flops_per_token=1, peak_flops=1),
        lambda: ThroughputMonitor(flops_per_sample=-1, peak_flops=1),
        lambda: GradientMonitor(None),
        lambda: TimeMonitor([3]),
        lambda: setup_tracking("unused", echo(), monitors=["time"]),
    ],
)
def test_wrong_arguments_raise_at_once(make):
    with pytest.raises((TypeError, ValueError)):
        make()


def monitors_on_rank_0(rank, folder):
    now = [0.0]
    time.perf_counter = lambda: now[0]
    engine, every = Engine(lambda engine, batch: now.append(now.pop() + 0.5) or 1.0), ITERATION(every=4)
    add_time_handlers(engine)
    DistributedReducer().attach(engine, every)
    with TrackerLogger(folder, ["jsonl"]) as logger:
        if rank == 0:
            ThroughputMonitor().attach(engine)
            TimeMonitor().attach(engine)
            logger.attach(engine, MetricLoggingHandler("t"), every)
        engine.run([0] * 4)


def test_monitors_on_rank_0_only(tmp_path):
    warned = [outcome.warnings for outcome in run_ranks(monitors_on_rank_0, 2, tmp_path)]
    run = read_run(tmp_path)
    got = [run.scalars(key)[0][1] for key in ("throughput-t/iters_per_sec", "health-t/time_share/step")]
    assert (got, warned) == ([2, 1], [[], []])


def test_the_first_window_has_the_processors_load_too(tmp_path):
    trainer = Engine(lambda engine, batch: float(sum(range(batch))))
    with setup_tracking(tmp_path, trainer, trackers="jsonl"):
        trainer.run([2_000_000])
    ((_, percent),) = read_run(tmp_path).scalars("system/cpu_percent")
    assert percent > 1
