"""An optimizer that no longer steps, as when AMP finds an overflow in every gradient."""

import math
from collections import deque
from typing import Any

import torch

from ignite_trackers.core.device import HostCopy, is_capturing
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.libraries import instances_of

_FEWEST_SKIPPED = 50  # A new scaler takes up to 16 to find its scale.
_STEPS_PER_SAMPLE = 8


class SkippedSteps:
    """Told of each optimizer step by the training thread, and of each iteration with a loss by another."""

    def __init__(self) -> None:
        self.has_seen_a_step = False
        self._steps: deque[tuple[int, HostCopy | None]] = deque(maxlen=2**16)
        self._fused_calls = 0
        self._taken = 0
        self._idle = self._longest_idle = 0  # Iterations without a step.
        self._idle_from = self._last_iteration = 0
        self._is_unseen = self._found = False

    def on_step(self, iteration: int, optimizer: Any) -> None:
        """A fused optimizer is called even after an overflow, and told of it by a flag. Some of the flags are read."""
        # The replays of a CUDA graph run no hook, so nothing shows whether they step.
        groups = optimizer.param_groups
        if self._is_unseen or is_capturing() or (groups and groups[0].get("capturable")):
            self._is_unseen = True
            return
        self.has_seen_a_step = True
        overflowed = optimizer.__dict__.get("found_inf")
        if overflowed is None:
            self._steps.append((iteration, None))
            return
        if self._fused_calls % _STEPS_PER_SAMPLE == 0:
            self._steps.append((iteration, HostCopy(overflowed)))
        self._fused_calls += 1

    def see(self, iteration: int) -> Finding | None:
        if iteration == self._last_iteration or self._found or self._is_unseen:
            return None
        self._last_iteration = iteration
        has_stepped = False
        while self._steps and self._steps[0][0] <= iteration:
            overflowed = self._steps.popleft()[1]
            has_stepped |= overflowed is None or not overflowed.read().any()
        if has_stepped:
            # Gradients may be accumulated over any number of iterations, so the gaps so far set the limit.
            self._longest_idle = max(self._longest_idle, self._idle if self._taken else 0)
            self._taken += 1
            self._idle = 0
            return None
        self._idle_from = self._idle_from if self._idle else iteration
        self._idle += 1
        if self._idle < max(_FEWEST_SKIPPED, 10 * self._longest_idle):
            return None
        is_due = self._idle % _FEWEST_SKIPPED == 0 and (self._idle // _FEWEST_SKIPPED).bit_count() == 1
        if not (self._taken > 1 or (is_due and has_scaler_backed_off(30))):
            return None
        self._found = True
        message = (
            f"The optimizer has taken no step for {self._idle} iterations, since iteration {self._idle_from}, so the "
            "model isn't learning. Under AMP that means that every gradient overflows: look for the NaN with "
            "torch.autograd.detect_anomaly(), or try bfloat16."
        )
        return Finding("skipped_steps", message, self._idle_from)


def has_scaler_backed_off(skips: int) -> bool:
    """Before the first step, only the user's scaler can tell skipping from accumulating. Each skip halves its scale."""
    scalers = instances_of(torch.amp.GradScaler)
    return any(each.is_enabled() and not each.get_scale() > math.ldexp(each._init_scale, -skips) for each in scalers)
