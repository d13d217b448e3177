"""`no_update`: the optimizer never steps, steps without gradients, or has a rate of 0.

Each is only a suspicion, since a program may update its weights by hand. It counts if a sample of them hasn't moved.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.device import HostCopies, HostCopy
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import plain_name
from ignite_trackers.diagnosis.skipped_steps import has_scaler_backed_off
from ignite_trackers.diagnosis.tensors import local_part, sample_of, spread
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.optimizers import hookable
from ignite_trackers.monitors.checks.base import (
    Check,
    guarded,
    optimizer_name,
    probes_among,
    weights_of,
)

_KIND = "no_update"
_EMPTY_STEPS = 20
_CLEARS = 50  # A new scaler skips up to 16 steps to find its scale.
_LONGEST_ACCUMULATION = 4096
_SHORTEST_RUN = 10
_NO_RATE = 1e-12
_SAMPLED_WEIGHTS = 16


class _Snapshot:
    """A sample of some optimizers' weights, as they are now."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        weights = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
        trainable = [weight for weight in weights if weight.requires_grad] or weights
        self._copies = HostCopies([sample_of(weight) for weight in spread(trainable, _SAMPLED_WEIGHTS)])

    def equals(self, other: "_Snapshot") -> bool:
        """It waits for the device."""
        mine, others = self._copies.read(), other._copies.read()
        return len(mine) == len(others) and all(map(np.array_equal, mine, others))


class _WeightsCheck(Check):
    """Its last verdict comes when the run ends, or at the logger's close if that was one epoch of perhaps many."""

    _has_ended = _is_closing = False

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        attachment.on(Events.STARTED, lambda _: setattr(self, "_has_ended", False))
        attachment.on(RUN_ENDS, self._end_run, Order.MEASURE)
        attachment.on_remove(self._close)

    def judge_at_the_end(self) -> None:
        raise NotImplementedError

    def report_if_unmoved(
        self, before: _Snapshot, optimizers: Iterable[Any], message: str, any_of: Sequence[HostCopy] = ()
    ) -> None:
        """And only if one of those flags is set, if there are some."""
        after = _Snapshot(optimizers)
        finding = Finding(_KIND, message[0].upper() + message[1:], self.iteration())

        def confirm() -> Finding | None:
            return finding if before.equals(after) and (not any_of or any(flag.read() for flag in any_of)) else None

        (self.report_now if self._is_closing else self.report_later)(confirm)

    def _end_run(self, engine: Engine) -> None:
        self._has_ended = True
        if (engine.state.max_epochs or 1) > 1:
            self.judge_at_the_end()

    def _close(self) -> None:
        self._is_closing = True
        if self._has_ended:
            self.judge_at_the_end()


@dataclass
class _Untrained:
    """An optimizer that has yet to step with a gradient.

    Attributes:
        clears: the iterations in which one of its gradients came anew, after it had been set to None.
        were_not_zero: for some of its gradients. A term that is switched off by a factor of 0 gives only zeros.
    """

    optimizer: Any
    before: _Snapshot | None = None
    has_trained: bool = False
    has_gradients: bool = False
    was_cleared: bool = False
    empty_steps: int = 0
    clears: int = 0
    were_not_zero: list[HostCopy] = field(default_factory=list)


class StepCheck(_WeightsCheck):
    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._untrained: dict[str, _Untrained] = {}
        self._iterations = 0
        self._has_any_trained = False
        self.at_the_first_step(self._begin)

    @guarded
    def _begin(self) -> None:
        for prefix, optimizer in self.optimizers.items():
            if (inner := hookable(optimizer)) is not None:
                watched = self._untrained[prefix] = _Untrained(inner)
                self.hook(inner.register_step_post_hook, functools.partial(self._after_step, watched))
                for weight in probes_among(weights_of(inner)):
                    self.hook_gradient(weight.register_hook, functools.partial(self._before_gradient, watched, weight))
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)

    @guarded
    def _after_step(self, watched: _Untrained, optimizer: Any, *_: Any) -> None:
        watched.has_trained = watched.has_trained or any(weight.grad is not None for weight in weights_of(optimizer))
        watched.empty_steps += not watched.has_trained

    @guarded
    def _before_gradient(self, watched: _Untrained, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        # From the second step on, so that a healthy run has no such work.
        if self._iterations and len(watched.were_not_zero) < _SAMPLED_WEIGHTS and not gradient.is_sparse:
            watched.were_not_zero.append(HostCopy(local_part(gradient).any()))
        watched.has_gradients = True
        watched.was_cleared |= weight.grad is None

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        self._iterations += 1
        epochs = self._iterations / max(engine.state.epoch_length or _LONGEST_ACCUMULATION, 2 * _CLEARS)
        for prefix, watched in list(self._untrained.items()):
            if watched.has_trained or watched.has_gradients or watched.empty_steps:
                self.note_checked(_KIND)
            if watched.has_trained:
                self._has_any_trained = True
                del self._untrained[prefix]
                continue
            watched.before = watched.before or _Snapshot([watched.optimizer])
            watched.clears += watched.was_cleared
            watched.was_cleared = False
        # If another optimizer trains, this one may be waiting for a later phase. Only the run's end can tell.
        for prefix, watched in [] if self._has_any_trained else list(self._untrained.items()):
            is_overdue = watched.has_gradients and (epochs > 2 or self._iterations > _LONGEST_ACCUMULATION)
            if watched.empty_steps >= _EMPTY_STEPS or watched.clears >= _CLEARS or is_overdue:
                self._judge(prefix)
        if not self._untrained:
            self.finish()

    @guarded
    def judge_at_the_end(self) -> None:
        for prefix, watched in list(self._untrained.items()):
            is_long = watched.has_gradients and self._iterations >= 2 * _CLEARS
            shortest = 2 * _CLEARS if self._has_any_trained else _SHORTEST_RUN  # A trial may end before a later phase.
            if max(watched.empty_steps, watched.clears) >= shortest or is_long:
                self._judge(prefix)

    def _judge(self, prefix: str) -> None:
        watched = self._untrained.pop(prefix)
        name = optimizer_name(prefix)
        if watched.empty_steps:
            message = (
                f"{name} has stepped {watched.empty_steps} times, but none of its parameters had a gradient, so "
                f"nothing is learned. {self._why_no_gradient(watched.optimizer)}"
            )
        elif has_scaler_backed_off(max(watched.clears, _SHORTEST_RUN) // 2):  # That is `skipped_steps`.
            return
        else:
            weight = self.name_of(probes_among(weights_of(watched.optimizer))[-1])
            message = (
                f"{name} hasn't stepped in {self._iterations} iterations, although there are gradients, so {weight} "
                "and the other weights are as they began. Call optimizer.step() after loss.backward()."
            )
        if watched.before:
            self.report_if_unmoved(watched.before, [watched.optimizer], message, watched.were_not_zero)

    def _why_no_gradient(self, optimizer: Any) -> str:
        weights = weights_of(optimizer)
        held = set(map(id, weights))
        named = dict(self.model.named_parameters()) if self.model is not None else {}
        build = "optimizer = torch.optim.…(model.parameters(), …)"
        if named and held.isdisjoint(map(id, named.values())):
            return (
                f"It holds another model's parameters, and not this one's {plain_name(next(iter(named)))!r}. Make it "
                f"after the model has been copied, loaded or wrapped: {build}."
            )
        if not any(weight.requires_grad for weight in weights):
            return f"All are frozen, such as {self.name_of(weights[0])}. Call requires_grad_(True) on those to train."
        order = "Call optimizer.zero_grad(), loss.backward() and optimizer.step() in that order, and detach no output."
        return order if named else f"{order} If the model was copied or loaded since, make the optimizer anew: {build}."


class RateCheck(_WeightsCheck):
    """It looks when an epoch begins and when a window ends."""

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._zero: tuple[int, _Snapshot] | None = None  # Since how many iterations, and the weights then.
        self._iterations = self._last_iteration = 0
        self._has_had_a_rate = self._is_found = False
        attachment.on(Events.EPOCH_STARTED, self.before_close, Order.LAST_MEASURE)

    @guarded
    def before_close(self, engine: Engine) -> None:
        self._count(engine.state.iteration)
        if self._is_found:
            return
        if self._highest_rate() > _NO_RATE:
            self._zero = None
            self._has_had_a_rate = True
        elif self._zero is None:
            self._zero = (self._iterations, _Snapshot(self.optimizers.values()))
        elif self._iterations - self._zero[0] > self._longest_pause(engine):
            self._judge()

    def _count(self, iteration: int) -> None:
        """The engine's own count starts again with each run, and anywhere after a resume."""
        if self._zero or self._has_had_a_rate:
            self._iterations += max(iteration - self._last_iteration, 0)
        self._last_iteration = iteration

    def _highest_rate(self) -> float:
        """One that is on a device, or that the optimizer works out itself, counts as 1."""
        rates = [group.get("lr") for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        known = [
            float(rate) if isinstance(rate, (int, float)) or getattr(rate, "is_cpu", False) else 1 for rate in rates
        ]
        return max(map(abs, known), default=1)

    def _longest_pause(self, engine: Engine) -> float:
        """A schedule by epochs may be at 0 for a whole one, first or last. Others end with some steps there."""
        state = engine.state
        epoch = state.epoch_length or _LONGEST_ACCUMULATION
        if self._has_had_a_rate:
            is_one_of_many = self._iterations > state.iteration
            by_epoch = 1.5 * epoch if state.max_epochs != 1 or is_one_of_many else 0
            return max(_CLEARS, by_epoch, epoch * (state.max_epochs or 1) / 10)
        is_scheduled = any(getattr(optimizer, "defaults", {}).get("lr") for optimizer in self.optimizers.values())
        return max(2 * _CLEARS, 1.5 * epoch if is_scheduled or state.max_epochs != 1 else 0)

    @guarded
    def judge_at_the_end(self) -> None:
        self._count(self.iteration())
        is_zero = self._zero and not self._has_had_a_rate and self._highest_rate() <= _NO_RATE
        if is_zero and self._iterations >= _SHORTEST_RUN:
            self._judge()

    def _judge(self) -> None:
        assert self._zero
        since, before = self._zero
        self._zero = None
        self._is_found = True
        message = (
            f"The learning rate of every parameter group of the optimizer has been {number(self._highest_rate())} for "
            f"{self._iterations - since} iterations, so the weights don't move. Check the optimizer's lr=, the "
            "scheduler's number of steps, and whether scheduler.step() is meant for each iteration or each epoch."
        )
        self.report_if_unmoved(before, self.optimizers.values(), message)
