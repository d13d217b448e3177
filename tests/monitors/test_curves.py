"""What the detectors find in a loss, while training and in the stored curve."""

import math
import random

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import MetricLoggingHandler, TrackerLogger, read_run, setup_tracking
from ignite_trackers.core.system import host_memory
from tests.support.engines import echo, our_warnings
from tests.support.processes import run_ranks


def noisy(level, count, seed=0):
    rng = random.Random(seed)
    return [level + rng.gauss(0, 0.03) for _ in range(count)]


def planted(values, **at):
    return [at.get(f"at_{step}", value) for step, value in enumerate(values, 1)]


CURVES = {
    "healthy": (noisy(2.5, 600), []),
    "a spike and a NaN in one window": (planted(noisy(2.5, 300), at_210=9, at_250=math.nan), ["spike", "nonfinite"]),
    "a spike after a steep fall": (planted([1 + 1e4 * 0.7**n for n in range(100)], at_90=20), ["spike"]),
    "a hard batch once the loss has all but vanished": (
        planted([2 * 0.9**n + 0.01 * 1.25 ** (n % 3) ** 2 for n in range(300)], at_250=0.12),
        [],
    ),
    "a jump that stays": (noisy(2.5, 400) + noisy(4.8, 200), ["diverged"]),
    "a climb": (list(range(1, 200)), ["diverged"]),
    "a short climb": (list(range(1, 200, 2)), ["diverged"]),
    "an explosion in the first window": ([2.3, 40, 1e5, 1e9, *[3e16] * 40], ["diverged"]),
    "zero from then on": (noisy(2.5, 200) + [0] * 50, ["collapsed"]),
    "dwindling to a rounded zero": ([round(0.97**n, 4) for n in range(500)], []),
    "warm restarts": ([x + 2.5 * (1 - n % 300 / 300) for n, x in enumerate(noisy(2.5, 1500))], []),
    "a regulariser every 16th step": ([x + 10 * (n % 16 == 15) for n, x in enumerate(noisy(2.5, 1500))], []),
    "a regulariser every 300th step": ([x + 10 * (n % 300 == 299) for n, x in enumerate(noisy(2.5, 1500))], ["spike"]),
    "a term that is mostly zero": ([float(n % 40 == 0) for n in range(500)], []),
}


def kinds(folder):
    return [finding["kind"] for finding in read_run(folder).findings]


@pytest.mark.parametrize("name", CURVES)
def test_the_monitor_and_the_reader_find_the_same(tmp_path, name):
    values, expected = CURVES[name]
    trainer = echo()
    with our_warnings(), setup_tracking(tmp_path / "watched", trainer, trackers="jsonl"):
        trainer.run(values)
    with TrackerLogger(tmp_path / "logged", "jsonl") as logger:
        for step, value in enumerate(values, 1):
            logger.log({"train/loss": value, "val/error": step}, step)
    watched, logged = (read_run(tmp_path / name).findings for name in ("watched", "logged"))
    assert [finding["kind"] for finding in watched] == expected
    assert [(f["kind"], f["step"]) for f in logged] == [(f["kind"], f["step"]) for f in watched]


def test_a_nan_that_a_handler_logged_alone_is_found(folder):
    trainer = echo()
    with TrackerLogger(folder, "jsonl") as logger:
        logger.attach(trainer, MetricLoggingHandler("train"))
        trainer.run([1, 2, math.nan, math.nan])
    assert [(f["kind"], f["step"], f["key"]) for f in read_run(folder).findings] == [
        ("nonfinite", 3, "loss-train/loss")
    ]


def test_numbers_that_are_no_losses_give_no_false_alarm(folder, caplog):
    trainer = Engine(
        lambda engine, n: {
            "loss": 1.0,
            "reward": 500 if n == 150 else 1 + n,
            "kl": n,
            "grad_norm": 1 if n % 90 else math.inf,
        }
    )
    with setup_tracking(folder, trainer, trackers="jsonl", strict=True):
        trainer.run(range(1, 400))
    (finding,) = read_run(folder).findings
    assert (finding["key"], "AMP" in finding["message"]) == ("grad_norm", True)


def test_the_detectors_go_on_after_a_resume(folder, tmp_path):
    values = planted(noisy(2.5, 400) + noisy(4.8, 200), at_403=30)
    for done in (0, 400):
        trainer = Engine(lambda engine, _: values[engine.state.iteration - 1])
        with setup_tracking(folder, trainer, trackers="jsonl") as logger:
            if done:
                trainer.load_state_dict({"iteration": done, "epoch_length": 200, "max_epochs": 3})
                logger.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
            trainer.run(range(200), max_epochs=None if done else 2)
        torch.save(logger.state_dict(), tmp_path / "state.pt")
    assert sorted((f["kind"], f["step"] // 50) for f in read_run(folder).findings) == [("diverged", 7), ("spike", 8)]


def spike_on_rank_1(rank, folder):
    trainer = echo()
    with setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run(planted(noisy(2.5, 200, rank), **({"at_180": 9} if rank else {})))


def test_a_spike_on_another_rank_reaches_the_writer(folder):
    run_ranks(spike_on_rank_1, 2, folder)
    assert [(f["kind"], f["step"], f["rank"]) for f in read_run(folder).findings] == [("spike", 180, 1)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("overflows", "every", "found"),
    [(range(40, 140), 1, True), (range(200), 1, True), ([1, 2, 3, 50, 51, 120], 1, False), ([], 64, False)],
)
def test_steps_that_amp_skips(folder, overflows, every, found, fused):
    model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu", 2.0**100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)

    def step(engine, n):
        scaler.scale(model(torch.ones(1)).sum() * (math.inf if n in overflows else 1e-30)).backward()
        if n % every == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return 1.0

    trainer = Engine(step)
    with setup_tracking(folder, trainer, optimizer, None, 200, trackers="jsonl"):
        trainer.run(range(1, 200))
    scaler._enabled = False  # The traceback of a failed test may keep it alive.
    assert kinds(folder) == ["skipped_steps"] * found


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([0.1] * 100 + [0.3] * 60, ["slowdown"]),
        ([5] + [0.1] * 99 + [9] + [0.1] * 60, []),
        ([0.3] * 60 + [0.1] * 60, []),
    ],
)
def test_a_slowdown_has_to_last(folder, clock, seconds, expected):
    trainer = Engine(lambda engine, batch: clock.spend(batch) or 1.0)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=[80, 90, 100]), lambda: clock.spend(50))
    with setup_tracking(folder, trainer, None, None, 10, trackers="jsonl", ignore_findings="slow_handler"):
        trainer.run(seconds)
    assert kinds(folder) == expected
    assert all("iteration 101 an iteration takes 300 ms" in f["message"] for f in read_run(folder).findings)


@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:cpu,memory:/docker/x", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_memory_is_a_share_of_the_cgroups_limit(tmp_path, own, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(own + "\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("1000\n")
    (group / "memory.stat").write_text(f"anon 5\n{files[2]} 10\n")
    assert host_memory(tmp_path).percent == 99


def findings_in(folder, outputs):
    trainer = echo()
    with our_warnings() as warned, setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run(outputs)
    return [finding["message"] for finding in read_run(folder).findings], warned


def test_a_nan_in_the_same_window_does_not_cost_a_spike_its_value(folder):
    (spike, _), _ = findings_in(folder, CURVES["a spike and a NaN in one window"][0])
    assert "jumped to 9 at iteration 210" in spike


def test_a_rare_regulariser_gets_one_remark_that_fits(folder):
    (message,), warned = findings_in(folder, CURVES["a regulariser every 300th step"][0])
    assert ("added only now and then" in message, warned) == (True, [])


def test_an_infinite_gradient_norm_among_the_metrics_gets_one_remark_that_fits(folder):
    norms = [1, math.inf, 1] * 100
    (message,), warned = findings_in(folder, [{"loss": 1.0, "metrics_dict": {"grad_norm": norm}} for norm in norms])
    assert ("AMP" in message, warned) == (True, [])
