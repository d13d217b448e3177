"""`same_data` and `replicas_differ`: under DDP the ranks' batches must differ, and their weights must not.

Each rank puts checksums into the window, so the comparison costs no collective of its own.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_trackers.core.device import is_dtensor
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import rank_names
from ignite_trackers.core.libraries import if_imported, instances_of
from ignite_trackers.diagnosis.tensors import sample_of, stacked, tensors_in
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.monitors.checks.base import Check, guarded, weights_of
from ignite_trackers.monitors.gradients import norm_of_each
from ignite_trackers.windows.means import Means

_BATCHES = "batch checksums"
_WEIGHTS = "weight checksum"
_FIRST_BATCHES = 3
_MOST_TENSORS = 8
_FIRST_LOOKS = 32  # One in each iteration, so as to see the weights become equal again in local SGD.
_MOST_BETWEEN_LOOKS = 256
_ROUNDING = 2e-6  # Two kinds of GPU may add up the same weights differently.


class ReplicaCheck(Check):
    """Only DDP says which ranks are replicas. Those of tensor or pipeline parallelism share batches and not weights."""

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._ddp: Any = None
        self._iterations = self._epoch_began = 0
        self._next_look = 1
        self._looks: list[tuple[int, list[int]]] = []  # Each one's iteration, and the ranks that differ.
        self._batches: defaultdict[int, list[float]] = defaultdict(list)  # By rank.
        self._losses: defaultdict[int, float] = defaultdict(float)
        self._has_compared_batches = self._have_weights_differed = False
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)
        attachment.on(RUN_ENDS, self._end_run, Order.LAST_MEASURE)
        self.listen(Events.EPOCH_STARTED, lambda engine: setattr(self, "_epoch_began", engine.state.iteration))

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        self._iterations += 1
        if self._iterations == 1:
            self._ddp = self._find_ddp() if context_of(engine).exchange else None
            if self._ddp is None:
                self.finish()
                return
            self._began_at = engine.state.iteration - 1
            self._replicas = dist.get_process_group_ranks(self._ddp.process_group)
        if self._iterations <= _FIRST_BATCHES and (checksum := _checksum(engine.state.batch)) is not None:
            self.measure(_BATCHES, {str(self._iterations): checksum}, "last")
        # After a forward pass under `no_sync`, as in local SGD, the weights may differ by design.
        if self._iterations >= self._next_look and self._ddp.require_forward_param_sync:
            gap = 1 if self._iterations < _FIRST_LOOKS else min(self._iterations, _MOST_BETWEEN_LOOKS)
            self._next_look = self._iterations + gap
            # With uneven shards, ranks have taken as many steps only if all three are the same.
            place = f"{engine.state.iteration} {engine.state.epoch} {self._epoch_began}"
            self.measure(_WEIGHTS, {place: self._sum_of_norms()}, "last")

    def _find_ddp(self) -> DistributedDataParallel | None:
        """The user may have given the model that is inside it, or only the optimizer."""
        modules = list(self.model.modules()) if self.model is not None else []
        if given := [module for module in modules if isinstance(module, DistributedDataParallel)]:
            return given[0]
        weights = [weight for optimizer in self.optimizers.values() for weight in weights_of(optimizer)]
        weights += self.model.parameters() if self.model is not None else []
        known = {id(weight) for weight in weights if not is_dtensor(weight)}
        wrappers = instances_of(DistributedDataParallel) if known else []
        return next((each for each in wrappers if not known.isdisjoint(map(id, each.parameters()))), None)

    @torch.no_grad()
    def _sum_of_norms(self) -> torch.Tensor:
        """Buffers are left out, since batch norm's differ between two forward passes."""
        ignored = self._ddp.parameters_to_ignore
        named = self._ddp.module.named_parameters()
        weights = [w for name, w in named if w.requires_grad and name not in ignored and not is_dtensor(w)]
        return norm_of_each(weights).sum()

    @guarded
    def on_window(self, means: Means) -> None:
        if self._ddp is None or means.partial:
            return
        if means.section(_BATCHES) and not self._has_compared_batches:
            self._compare_batches(means)
        if means.section(_WEIGHTS) and not self._have_weights_differed:
            self._compare_weights(means)

    def _by_replica(self, means: Means, section: str, name: str) -> dict[int, float]:
        return {rank: value for rank, value in means.window.by_rank(section, name).items() if rank in self._replicas}

    def _compare_batches(self, means: Means) -> None:
        """Equal batches with different losses are split within the step, unless dropout explains the losses."""
        for name in means.section(_BATCHES):
            for rank, checksum in self._by_replica(means, _BATCHES, name).items():
                self._batches[rank].append(checksum)
        for name in means.losses:
            for rank, loss in self._by_replica(means, "loss", name).items():
                self._losses[rank] += loss
        if len(self._batches) < 2 or min(map(len, self._batches.values())) < _FIRST_BATCHES:
            return
        self._has_compared_batches = True
        self.note_checked("same_data")
        for rank, own in self._batches.items():
            same = [other for other, theirs in self._batches.items() if theirs == own]
            if not any(isinstance(each, nn.Dropout) and each.p for each in self._ddp.modules()):
                same = [other for other in same if math.isclose(self._losses[other], self._losses[rank], rel_tol=1e-3)]
            if len(same) > 1 and len(set(own)) > 1:
                message = (
                    f"The first batches are the same on {rank_names(same)}, which average their gradients, so all but "
                    "one of them work for nothing. Give the loader sampler=DistributedSampler(dataset), or split an "
                    "iterable data set by rank."
                )
                self.report("same_data", message, rank=same[1])
                return

    def _compare_weights(self, means: Means) -> None:
        first = self._replicas[0]
        for place in sorted(means.section(_WEIGHTS), key=lambda place: int(place.split()[0])):
            sums = self._by_replica(means, _WEIGHTS, place)
            if len(sums) > 1 and first in sums:
                others = [rank for rank, own in sums.items() if abs(own - sums[first]) > _ROUNDING * sums[first]]
                self._looks.append((int(place.split()[0]), others))
        if len(self._looks) >= _FIRST_LOOKS or means.iteration >= self._began_at + _FIRST_LOOKS:
            self.report_now(self._drift)

    def _end_run(self, engine: Engine) -> None:
        """For a run that is over before all the first looks are."""
        if self._ddp is not None and _FIRST_LOOKS / 4 <= self._iterations < _FIRST_LOOKS:
            self.note_checked("replicas_differ")
            self.report_later(self._drift)

    def _drift(self) -> Finding | None:
        if not self._looks or self._have_weights_differed:
            return None
        first = self._replicas[0]
        differing = list(itertools.dropwhile(lambda look: not look[1], self._looks))
        self.note_checked("replicas_differ")
        self._have_weights_differed = bool(differing)
        averager = if_imported("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager")
        if differing and all(others for _, others in differing) and not (averager and instances_of(averager)):
            iteration, others = differing[0]
            message = (
                f"The weights of {rank_names(others)} differ from those of rank {first} at iteration {iteration}, so "
                "the ranks train different models. Call the DistributedDataParallel model itself, as in model(x) and "
                "not model.module(x), and give all ranks the same optimizer, rate, clipping and loaded weights."
            )
            return Finding("replicas_differ", message, iteration, rank=others[0])
        return None


def _checksum(batch: Any) -> torch.Tensor | None:
    """Of all its tensors together, so that a constant mask alone makes no two batches equal."""
    tensors = [tensor for _, tensor in tensors_in(batch) if tensor.numel() and not tensor.is_complex()][:_MOST_TENSORS]
    if all(tensor.ndim < 2 for tensor in tensors):  # These may be indices into each rank's own shard.
        return None
    samples = [sample_of(tensor).nan_to_num(0, 0, 0) for tensor in tensors]
    return stacked([(each * torch.arange(1, len(each) + 1, device=each.device).sqrt()).sum() for each in samples]).sum()
