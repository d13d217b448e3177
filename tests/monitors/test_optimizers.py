"""Every optimizer step counts, with the rate that it really used."""

import pytest
import torch
from ignite.engine import Engine

from ignite_trackers import read_run, record_metric, setup_tracking
from tests.support.engines import our_warnings
from tests.support.processes import needs_fully_shard, run_ranks


def last_values(folder, model, optimizer, step, iterations=1):
    trainer = Engine(lambda engine, batch: (step(), 0.0)[1])
    with setup_tracking(folder, trainer, optimizer, model=model, trackers="jsonl"):
        trainer.run([0] * iterations)
    run = read_run(folder)
    return {key: run.scalars(key)[-1][1] for key in run.keys()}  # noqa: SIM118


@pytest.fixture
def model():
    return torch.nn.Linear(1, 1, bias=False)


def backward(model, norm):
    model.zero_grad()
    loss = (model.weight * norm).sum()
    loss.backward()
    return loss


def test_two_steps_in_one_iteration_and_the_norm_before_clipping(folder, model):
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def step():
        for norm in (10765, 1):
            backward(model, norm)
            record_metric("grad_norm", torch.nn.utils.clip_grad_norm_(model.parameters(), 1000), reduction="max")
            optimizer.step()

    last = last_values(folder, model, optimizer, step)
    norms = [last[key] for key in ("grad-train/norm", "grad-train/norm_max", "metrics-train/grad_norm")]
    assert norms == pytest.approx([500.5, 1000, 10765])


class Lookahead(torch.optim.Optimizer):
    """Like timm's, it never calls the base class's constructor."""

    def __init__(self, inner):
        self._inner, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        return self._inner.step(closure)


def accelerated(optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)


def of_mmengine(optimizer):
    return pytest.importorskip("mmengine.optim").OptimWrapper(optimizer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [Lookahead, accelerated, of_mmengine, lambda inner: Lookahead(accelerated(inner))])
def test_wrappers(folder, model, wrap):
    optimizer = wrap(torch.optim.SGD(model.parameters(), 0.5))
    last = last_values(folder, model, optimizer, lambda: (backward(model, 3), optimizer.step()))
    assert (last["grad-train/norm"], last["lr-train/0"]) == (3, 0.5)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_closures(folder, model, kind, by_keyword):
    optimizer, norms = kind(model.parameters()), iter(range(3, 1000))

    def closure():
        return backward(model, next(norms))

    step = (lambda: optimizer.step(closure=closure)) if by_keyword else lambda: optimizer.step(closure)
    assert last_values(folder, model, optimizer, step)["grad-train/norm"] == 3


def test_an_optimizer_that_shows_no_step_gives_one_warning(folder, model):
    class Own:
        param_groups = ({"params": list(model.parameters()), "lr": 2},)

    with our_warnings() as warned:
        assert last_values(folder, model, Own(), lambda: backward(model, 1), 3)["lr-train/0"] == 2
    assert ["No gradient norm was logged" in text for text in warned] == [True]


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_a_window_has_the_rate_that_its_last_iteration_used(folder, model, rate):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
    last = last_values(folder, model, optimizer, lambda: (backward(model, 1), optimizer.step(), scheduler.step()), 10)
    assert last["lr-train/0"] == pytest.approx(0.00245, abs=1e-5)


def test_prodigys_real_rate(folder, model):
    optimizer, used = pytest.importorskip("prodigyopt").Prodigy(model.parameters(), 0.5), []

    def step():
        used.append(optimizer.param_groups[0]["d"] * 0.5)
        backward(model, 1)
        optimizer.step()

    last = last_values(folder, model, optimizer, step, 20)
    assert (last["lr-train/0"], last["lr-train/0/effective"]) == (0.5, used[-1])
    assert used[-1] > used[0]


def sharded_after_a_forward(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(model.weight, 2)
    optimizer = torch.optim.SGD(fully_shard(model, mesh=init_device_mesh("cpu", (2,))).parameters(), 0)
    with torch.no_grad():
        model(torch.ones(1, 2))

    def step(engine, batch):
        model.zero_grad()
        model(torch.full((1, 2), 3.0)).sum().backward()
        optimizer.step()
        if engine.state.iteration == 2:  # This window ends with the whole parameters in place.
            model(torch.ones(1, 2))
        return 1.0

    trainer = Engine(step)
    with setup_tracking(folder, trainer, optimizer, None, 1, model=model, trackers="jsonl"):
        trainer.run([0] * 2)


@needs_fully_shard
def test_fully_shard_after_a_forward_pass_without_a_backward(folder):
    assert [outcome.warnings for outcome in run_ranks(sharded_after_a_forward, 2, folder)] == [[], []]
    run = read_run(folder)
    assert (run.scalars("grad-train/norm"), run.scalars("grad-train/weight_norm")) == (
        [(1, pytest.approx(6)), (2, pytest.approx(6))],
        [(1, pytest.approx(4)), (2, pytest.approx(4))],
    )
