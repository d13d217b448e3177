"""Where a loss's first NaN was born: in the batch, the forward pass, or the backward pass before it."""

import contextlib
import math
from collections import deque
from typing import Any, Protocol

import torch

from ignite_trackers.core.device import HostCopy
from ignite_trackers.core.finding import Cause
from ignite_trackers.core.formatting import some_of
from ignite_trackers.diagnosis.losses import counts_as_a_loss
from ignite_trackers.diagnosis.tensors import local_part, tensors_in
from ignite_trackers.windows.stats import BAD_AT, MetricKey
from ignite_trackers.windows.tap import Row
from ignite_trackers.windows.window import Window

GRADIENT_SUMS = "gradient sums"  # The section of the norms in a window. Checkpoints store this name.

_MOST_KEPT = 1000
_NAME_THE_MODULE = "ActivationMonitor(model) names the module."


class Activations(Protocol):
    def explain(self, iteration: int, has_bad_batch: bool) -> str | None: ...
    def store_batch(self, iteration: int) -> str: ...


class NanOrigin:
    """Collects what costs nothing: the norms of gradients, which are measured anyway, and one look at one batch."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._sees_gradients = False
        self._bad_gradients: deque[float] = deque(maxlen=_MOST_KEPT)  # Their iterations.
        self._steps: deque[int] = deque(maxlen=_MOST_KEPT)  # The iterations in which the optimizer has stepped.
        self._batch: tuple[int, dict[str, HostCopy]] | None = None

    def see_gradients(self, rows: list[Row], window: Window | None = None) -> None:
        """Call it before the losses are looked at, since a device's rows come behind the host's."""
        columns = {layout: _gradient_column(layout.keys) for layout in {row[0] for row in rows}}
        for layout, numbers, _, iteration in rows:
            if (column := columns[layout]) is not None:
                self._sees_gradients = True
                self._steps.append(iteration)
                if not math.isfinite(numbers[column]):
                    self._bad_gradients.append(iteration)
        if window and (column := _gradient_column(window.keys)) is not None:
            self._sees_gradients = True
            self._bad_gradients.extend(filter(math.isfinite, [window.stats[BAD_AT, column]]))

    def look_at_batch(self, rows: list[Row], batch: Any) -> int | None:
        """On the training thread, for rows with a NaN. Gives the iteration of the first in a loss, once."""
        for layout, numbers, weight, iteration in rows if self._batch is None else ():
            losses = {key.name: each for key, each in zip(layout.keys, numbers, strict=True) if key.section == "loss"}
            if weight and any(not math.isfinite(losses[name]) and counts_as_a_loss(name, losses) for name in losses):
                self._batch = (-1, {})
                with contextlib.suppress(Exception):  # A batch of the user's own can fail in any way.
                    floats = [(name, each) for name, each in tensors_in(batch, "batch") if each.is_floating_point()]
                    self._batch = (iteration, {name: HostCopy(_is_bad(name, each)) for name, each in floats})
                return iteration
        return None

    def cause(self, iteration: int, is_own: bool, knows_all_ranks: bool, module: Activations | None) -> Cause | None:
        """For the iteration of the first NaN in a loss, which `is_own` if this rank had it.

        A bad gradient may come from another rank's bad loss. So the backward pass is blamed only if this rank
        `knows_all_ranks` and their losses.
        """
        if iteration - 1 in self._bad_gradients:
            first = max((step for step in self._steps if step < iteration - 1), default=iteration - 2) + 1
            cause = _in_the_backward_pass(first, iteration - 1) if knows_all_ranks else None
        else:
            cause = self._in_this_iteration(iteration, module) if is_own else None
        if cause and module:
            return cause._replace(details=f"{cause.details} {module.store_batch(cause.iteration)}".rstrip())
        return cause

    def _in_this_iteration(self, iteration: int, module: Activations | None) -> Cause | None:
        opening = "{key} first became NaN or infinite at {where}."
        has_looked = self._batch is not None and self._batch[0] == iteration
        bad = [name for name, flag in self._batch[1].items() if flag.read()] if self._batch and has_looked else []
        if module and (explanation := module.explain(iteration, bool(bad))):
            return Cause(iteration, opening, explanation)
        if bad:
            advice = "Check that sample and its preprocessing, such as a division by a deviation of 0."
            return Cause(iteration, opening, f"It came with the batch, in {some_of(bad, 3)}. {advice}")
        if not self._sees_gradients:
            return None
        if not has_looked:
            where = "The last gradients were finite, so it came with the batch or was born in the forward pass."
            return Cause(iteration, opening, f"{where} {_NAME_THE_MODULE}")
        details = (
            "It was born in the forward pass: the inputs and the last gradients were finite. Look at divisions, "
            f"logarithms and exponentials, and whether the last update has blown the weights up. {_NAME_THE_MODULE}"
        )
        return Cause(iteration, opening, details)


def _in_the_backward_pass(first: int, iteration: int) -> Cause:
    opening = "A NaN or infinity was born in the backward pass of {where}, and reached {key} through the weights."
    details = (
        "That iteration's loss was still finite. Look for a sqrt, norm, log or division at 0, or a torch.where over "
        "such a term; torch.autograd.detect_anomaly() names the operation."
    )
    if first < iteration:
        details = f"Its step added up the gradients of iterations {first} to {iteration}, so it may be any. {details}"
    return Cause(iteration, opening, details)


def _gradient_column(keys: tuple[MetricKey, ...]) -> int | None:
    """That of the total norm, which comes before those of the layers."""
    return next((column for column, key in enumerate(keys) if key.section == GRADIENT_SUMS), None)


def _is_bad(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Minus infinity is no fault in a mask, which is known by its name, or by having only zeros beside it."""
    tensor = local_part(tensor)
    is_mask = ((tensor == 0) | tensor.isneginf()).all() | ("mask" in name.lower())
    return (tensor.isnan() | tensor.isposinf()).any() | (tensor.isneginf().any() & ~is_mask)
