"""Which parts of the model are trained. Frozen and unused ones are often meant, so this is a table and no finding."""

import itertools
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.keys import plain_name
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.optimizers import hookable
from ignite_trackers.monitors.checks.base import Check, guarded, weights_of

_STEPS = 3
_MOST_ITERATIONS = 1000
_MOST_ROWS = 40


class ModelTable(Check):
    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._with_gradient: set[int] = set()
        self._iterations = 0
        self._is_noted = False
        stepping = list(filter(None, map(hookable, self.optimizers.values())))
        self._steps = dict.fromkeys(map(id, stepping), 0)
        for optimizer in stepping:
            self.hook(optimizer.register_step_post_hook, self._after_step)
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)
        attachment.on(RUN_ENDS, self._note, Order.MEASURE)

    @guarded
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._steps[id(optimizer)] += 1
        if self._steps[id(optimizer)] <= _STEPS:
            self._with_gradient.update(id(weight) for weight in weights_of(optimizer) if weight.grad is not None)

    def _after_iteration(self, engine: Engine) -> None:
        self._iterations += 1
        if all(steps >= _STEPS for steps in self._steps.values()) or self._iterations >= _MOST_ITERATIONS:
            self._note(engine)

    @guarded
    def _note(self, engine: Engine) -> None:
        assert self.model is not None
        if self._is_noted:
            return
        self._is_noted = True
        self.finish()
        # For each weight that an optimizer holds, whether that has been seen to step.
        held: dict[int, bool] = {}
        for optimizer in self.optimizers.values():
            has_stepped = bool(self._steps.get(id(hookable(optimizer))))
            held |= {id(weight): has_stepped or held.get(id(weight), False) for weight in weights_of(optimizer)}
        named = [(name, each) for name, each in self.model.named_parameters() if not torch.nn.parameter.is_lazy(each)]
        weights = [(plain_name(name), self._state(weight, held), weight.numel()) for name, weight in named]
        self.note("model", _rows(weights))

    def _state(self, weight: torch.Tensor, held: dict[int, bool]) -> str:
        if not weight.requires_grad:
            return "frozen"
        if self.optimizers and id(weight) not in held:
            return "in no optimizer"
        if not held.get(id(weight)):
            return "trainable"
        return "trained" if id(weight) in self._with_gradient else "no gradient in the first steps"


def _rows(weights: list[tuple[str, str, int]]) -> list[dict[str, Any]]:
    """One for each module and state, as far down the names as few rows allow. Numbered blocks are joined if need be."""
    rows: dict[tuple[str, str], int] = {}
    deepest = max((name.count(".") for name, _, _ in weights), default=0)
    for depth, joins_blocks in itertools.product(range(max(deepest, 1), 0, -1), (False, True)):
        rows = {}
        for name, state, count in weights:
            parts = (name.split(".")[:-1] or [name])[:depth]
            part = ".".join("*" if joins_blocks and each.isdecimal() else each for each in parts)
            rows[part, state] = rows.get((part, state), 0) + count
        if len(rows) <= _MOST_ROWS:
            break
    return [{"module": part, "state": state, "parameters": count} for (part, state), count in rows.items()]
