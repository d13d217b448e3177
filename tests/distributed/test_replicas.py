"""The silent bugs of DDP, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ignite_trackers import ActivationMonitor, HealthMonitor, read_run, setup_tracking
from ignite_trackers.engine.context import context_of
from tests.distributed.training import set_patience
from tests.monitors.programs import MODELS, OF_TIME, NanInTheBackwardPass, NanInTheBatch, NanInTheForwardPass, Program
from tests.support.engines import our_warnings
from tests.support.processes import needs_fully_shard, run_ranks
from tests.support.waiting import eventually


class Ddp(Program):
    """With batch norm, whose buffers differ between the ranks."""

    def make_model(self):
        return DistributedDataParallel(super().make_model())

    def make_loader(self):
        return DataLoader(self.data, 8, sampler=DistributedSampler(self.data))

    def train(self):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.trainer.add_event_handler(
                Events.EPOCH_STARTED, lambda each: self.loader.sampler.set_epoch(each.state.epoch)
            )
        super().train()


class NoSampler(Ddp):
    make_loader = Program.make_loader


class NoSamplerAndOnlyTheOptimizer(NoSampler):
    def prepare(self):
        self.options = {"model": None, "log_every_iters": 1}


class PastTheWrapper(Ddp):
    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self.model.module(x), y)


class ARateForEachRank(Ddp):
    def prepare(self):
        self.epochs = 1
        self.options = {"model": self.model.module}
        self.optimizer.param_groups[0]["lr"] *= 1 + dist.get_rank()


class LocalSgd(PastTheWrapper):
    def prepare(self):
        self.averager = PeriodicModelAverager(7)

    def update(self, loss):
        super().update(loss)
        self.averager.average_parameters(self.model.parameters())


class LocalSgdByHand(Ddp):
    def step(self, engine, batch):
        with self.model.no_sync():
            return super().step(engine, batch)


class LocalSgdPastTheWrapper(PastTheWrapper):
    def update(self, loss):
        super().update(loss)
        for weight in self.model.parameters() if self.iteration % 5 == 0 else ():
            dist.all_reduce(weight.data.div_(2))


class SplitsTheBatchItself(NoSampler):
    def make_model(self):
        return DistributedDataParallel(MODELS["plain"]())

    def loss(self, x, y):
        return super().loss(x[dist.get_rank() :: 2], y[dist.get_rank() :: 2])


class AConstantMask(Ddp):
    def make_loader(self):
        collate = lambda samples: [torch.ones(8, 8), *torch.utils.data.default_collate(samples)]  # noqa: E731
        return DataLoader(self.data, 8, sampler=DistributedSampler(self.data), collate_fn=collate)

    def step(self, engine, batch):
        return super().step(engine, batch[1:])


class UnevenShards(Ddp):
    def train(self):
        with self.model.join():
            self.trainer.run(list(self.loader)[: 20 - 7 * dist.get_rank()], max_epochs=4)

    def prepare(self):
        set_patience(1)  # These ranks are never in step, so each wait is in vain.
        self.evaluator.run = lambda _: None  # Ignite's metrics would launch collectives within the join.


class SharesBatchesAndNotWeights(Program):
    """As the ranks of tensor or pipeline parallelism do."""

    def prepare(self):
        self.model[0].weight.data += dist.get_rank() / 10


class Sharded(Ddp):
    def make_model(self):
        return dist.fsdp.fully_shard(Program.make_model(self))


def ranks_run(rank, folder, programs):
    import torch.distributed.fsdp  # noqa: F401

    for kind in programs:
        set_patience()
        program = kind().build()
        options = {"model": program.model, "trackers": "jsonl", **program.options}
        place = folder / kind.__name__
        with our_warnings(), setup_tracking(place, program.trainer, program.optimizer, **options):
            program.train()


def found_by(folder, *programs):
    run_ranks(ranks_run, 2, folder, programs, deadline=240)
    runs = [read_run(folder / program.__name__) for program in programs]
    return [[finding for finding in run.findings if finding["kind"] not in (*OF_TIME, "spike")] for run in runs]


def test_the_bugs_are_named_with_their_rank(tmp_path):
    found = found_by(tmp_path, NoSampler, NoSamplerAndOnlyTheOptimizer, PastTheWrapper, ARateForEachRank)
    kinds = [[(finding["kind"], finding["rank"]) for finding in findings] for findings in found]
    assert kinds == [[("same_data", 1)]] * 2 + [[("replicas_differ", 1)]] * 2


def test_healthy_programs_get_no_finding(tmp_path):
    programs = [
        Ddp,
        LocalSgdByHand,
        LocalSgdPastTheWrapper,
        SplitsTheBatchItself,
        AConstantMask,
        UnevenShards,
        SharesBatchesAndNotWeights,
        LocalSgd,
    ]
    assert found_by(tmp_path, *programs) == [[]] * len(programs)
    assert {"same_data", "replicas_differ"} <= set(read_run(tmp_path / "Ddp").checked)
    assert "same_data" not in read_run(tmp_path / "SharesBatchesAndNotWeights").checked


@needs_fully_shard
def test_nor_does_a_sharded_one(tmp_path):
    assert found_by(tmp_path, Sharded) == [[]]
    assert "no_update" in read_run(tmp_path / "Sharded").checked


class WaitsForTheCause(Ddp):
    """Rank 1 sends it in the background, and this run would be over in a moment."""

    def train(self):
        (health,) = [each for each in context_of(self.trainer).monitors if isinstance(each, HealthMonitor)]
        has_come = lambda: any((each.rank, each.step) == (1, 30) for each in health.findings)  # noqa: E731
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=31), lambda: eventually(has_come))
        super().train()


class BadBatch(WaitsForTheCause):
    def prepare(self):
        if dist.get_rank():
            NanInTheBatch.prepare(self)


class BadModule(WaitsForTheCause, NanInTheForwardPass):
    def prepare(self):
        self.options = {"monitors": [ActivationMonitor(self.model, keep_batch=True)]}

    def begin_step(self):
        self.model.module[1].shift = 2 * (self.iteration == 30 and dist.get_rank())


class BadGradient(Ddp):
    def loss(self, x, y):
        return (NanInTheBackwardPass if dist.get_rank() else Program).loss(self, x, y)


@pytest.mark.parametrize(
    ("program", "rank", "words"),
    [(BadBatch, 1, "with the batch"), (BadModule, 1, "'1' (Root)"), (BadGradient, None, "backward pass")],
)
def test_where_another_ranks_nan_was_born(tmp_path, program, rank, words):
    (findings,) = found_by(tmp_path, program)
    assert [(each["step"], each["rank"], words in each["message"]) for each in findings] == [(30, rank, True)], findings


class StrictWithNoSampler(NoSampler):
    def prepare(self):
        self.epochs = 1
        self.options = {"strict": True}


class StrictPastTheWrapper(PastTheWrapper):
    prepare = StrictWithNoSampler.prepare


class IgnoresBoth(NoSampler, ARateForEachRank):
    def prepare(self):
        super().prepare()
        self.options["ignore_findings"] = ["same_data", "replicas_differ"]


def test_the_bugs_raise_nothing_under_strict_and_can_be_ignored(tmp_path):
    found = found_by(tmp_path, StrictWithNoSampler, StrictPastTheWrapper, IgnoresBoth)
    assert [[finding["kind"] for finding in findings] for findings in found] == [["same_data"], ["replicas_differ"], []]
    assert {"same_data", "replicas_differ"}.isdisjoint(read_run(tmp_path / "IgnoresBoth").checked)
