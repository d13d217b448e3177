"""`stale_gradients`: nothing clears the gradients between the optimizer's steps."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.device import HostCopy
from ignite_trackers.core.finding import Finding
from ignite_trackers.diagnosis.tensors import local_part
from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.optimizers import hookable
from ignite_trackers.monitors.checks.base import Check, guarded, optimizer_name, probes_among, weights_of

_KIND = "stale_gradients"
_STEPS = 4
_MOST_PASSES = 256
_MOST_ITERATIONS = 1000


@dataclass
class _Probe:
    """One weight whose gradient has not been seen cleared.

    Attributes:
        version: that of its gradient after the last step, until the next backward pass.
        is_adding: whether the last pass has yet to add to it. `autograd.grad` never does, and the program then sets it.
        was_left: for each backward pass, whether it found anything but zeros there.
    """

    prefix: str
    weight: torch.Tensor
    version: int | None = None
    steps: int = 0
    is_cleared: bool = False
    is_adding: bool = False
    was_left: list[HostCopy] = field(default_factory=list)


class StaleGradientCheck(Check):
    """Every backward pass between two steps must find a gradient. In a GAN only the first does, which is no fault."""

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._probes: dict[str, list[_Probe]] = {}
        self._iterations = 0
        self._stepping = {prefix: inner for prefix, each in self.optimizers.items() if (inner := hookable(each))}
        for prefix, optimizer in self._stepping.items():
            self.hook(optimizer.register_step_post_hook, functools.partial(self._after_step, prefix))
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)

    @guarded
    def _after_step(self, prefix: str, optimizer: Any, *_: Any) -> None:
        if prefix not in self._probes:
            dense = [each for each in weights_of(optimizer) if each.grad is not None and not each.grad.is_sparse]
            self._probes[prefix] = [_Probe(prefix, weight) for weight in probes_among(dense)]
            for probe in self._probes[prefix]:
                weight = probe.weight
                self.hook_gradient(weight.register_hook, functools.partial(self._before_gradient, probe))
                self.hook_gradient(weight.register_post_accumulate_grad_hook, functools.partial(self._added, probe))
        for probe in self._probes[prefix]:
            gradient = probe.weight.grad
            probe.is_cleared |= gradient is None or probe.is_adding
            probe.steps += probe.version is None and bool(probe.was_left)
            probe.version = None if gradient is None else gradient._version

    @guarded
    def _before_gradient(self, probe: _Probe, _: torch.Tensor) -> None:
        """Zeroing through `.data` leaves the version as it is, so the numbers have to confirm it."""
        gradient = probe.weight.grad
        if gradient is None or probe.version not in (None, gradient._version):
            probe.is_cleared = True
        elif not probe.is_cleared:
            probe.was_left.append(HostCopy(local_part(gradient).any()))
            probe.is_cleared = len(probe.was_left) > _MOST_PASSES
        probe.version = None
        probe.is_adding = True

    def _added(self, probe: _Probe, _: torch.Tensor) -> None:
        probe.is_adding = False

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        self._iterations += 1
        probes = [probe for each in self._probes.values() for probe in each]
        if any(probe.is_cleared or probe.steps for probe in probes):
            self.note_checked(_KIND)
        if stale := [probe for probe in probes if probe.steps >= _STEPS and not probe.is_cleared]:
            self.finish()
            self.report_later(functools.partial(self._confirm, stale, engine.state.iteration))
        has_all_stepped = len(self._probes) == len(self._stepping)
        if (has_all_stepped and all(probe.is_cleared for probe in probes)) or self._iterations > _MOST_ITERATIONS:
            self.finish()

    def _confirm(self, stale: list[_Probe], iteration: int) -> Finding | None:
        for probe in stale:
            if all(copy.read() for copy in probe.was_left):
                message = (
                    f"The gradient of {self.name_of(probe.weight)} wasn't cleared between {probe.steps + 1} steps of "
                    f"{optimizer_name(probe.prefix)}, so each step uses the sum of all earlier gradients. Call "
                    "optimizer.zero_grad() after optimizer.step()."
                )
                return Finding(_KIND, message, iteration)
        return None
