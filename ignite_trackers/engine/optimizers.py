"""Optimizers, whatever wraps them, and the learning rates that they really use."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ignite_trackers.core.device import is_capturing

_MOST_WRAPPERS = 8


def as_optimizers(optimizer: Any) -> dict[str, Any]:
    """Optimizers by the prefix of their keys: "" for a single one, and "{name}/" for those in a mapping or a list."""
    if optimizer is None:
        return {}
    named: Mapping[Any, Any] = {None: optimizer}
    if isinstance(optimizer, Mapping) or (hasattr(optimizer, "items") and hasattr(optimizer, "keys")):
        named = dict(optimizer.items())
    elif isinstance(optimizer, (list, tuple)):
        named = dict(enumerate(optimizer))
    for candidate in named.values():
        if not hasattr(candidate, "param_groups"):
            raise TypeError(f"expected an optimizer or a dict of optimizers, not {type(candidate).__name__}")
    return {"" if name is None else f"{name}/": candidate for name, candidate in named.items()}


def hookable(optimizer: Any) -> Any:
    """The innermost optimizer with the same parameters, since a wrapper's `step` runs no hook. None if none does."""
    for _ in range(_MOST_WRAPPERS):
        parts = getattr(optimizer, "__dict__", {}).values()
        inner = [part for part in parts if hasattr(part, "step") and _parameters(part) == _parameters(optimizer)]
        if not inner:
            break
        optimizer = inner[0]
    return optimizer if hasattr(optimizer, "_optimizer_step_pre_hooks") else None


def _parameters(optimizer: Any) -> set[int]:
    return {id(weight) for group in getattr(optimizer, "param_groups", ()) for weight in group.get("params", ())}


class LearningRates:
    """The rates of each optimizer's last step. A scheduler has often set the next ones by the time of a write."""

    def __init__(self, optimizers: Mapping[str, Any]) -> None:
        self._optimizers = optimizers
        self._used: dict[str, list[tuple[Any, Any]]] = {}
        for prefix, optimizer in optimizers.items():
            if (inner := hookable(optimizer)) is not None:
                hook = inner.register_step_pre_hook(functools.partial(_note_rates, self._used, prefix))
                weakref.finalize(self, hook.remove)

    def __reduce__(self) -> tuple[Any, ...]:
        return LearningRates, (self._optimizers,)

    def values(self) -> dict[str, Any]:
        rates = {}
        for prefix, optimizer in self._optimizers.items():
            groups = optimizer.param_groups
            used = self._used.get(prefix, [])
            for index, group in enumerate(groups):
                name = group.get("name")
                key = f"{prefix}{index if name is None else name}"
                key = f"{key}-{index}" if key in rates else key
                rate, scale = used[index] if index < len(used) else _rate_and_scale(group)
                rates[key] = rate
                # A schedule-free optimizer works its warm-up out within the step.
                if (effective := group.get("scheduled_lr") if scale is None else scale * rate) is not None:
                    rates[f"{key}/effective"] = effective
        return rates


def _note_rates(used: dict[str, Any], prefix: str, optimizer: Any, args: Any, kwargs: Any) -> None:
    # The replays of a CUDA graph run no hook, so from its capture on the rates are read when they are written.
    used[prefix] = [] if is_capturing() else [_rate_and_scale(group) for group in optimizer.param_groups]


def _rate_and_scale(group: Mapping[str, Any]) -> tuple[Any, Any]:
    """Prodigy and D-Adaptation learn a factor `d` for their rate. Adafactor's `d` is something else."""
    rate = group.get("lr")
    scale = group.get("d") if "growth_rate" in group or "d0" in group else None
    return rate.clone() if isinstance(rate, torch.Tensor) else rate, scale
