"""How much training gets done in a second."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_function
from ignite_trackers.core.errors import announce
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.engine.attachment import Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.monitors.base import SingleMonitor
from ignite_trackers.monitors.wall_clock import WallClock
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.parser import COUNTS
from ignite_trackers.windows.time_budget import CLOCK, iterations_by_rank
from ignite_trackers.windows.totals import COUNTED


class ThroughputMonitor(SingleMonitor):
    """Rates over all ranks, with data loading and handlers counted and a `TimeMonitor`'s evaluators left out.

    Keys: `throughput-{tag}/` and `iters_per_sec`, `samples_per_sec`, `tokens_per_sec` or `mfu`. A window that lacks
    a rank has only the first, since the others would seem to drop. `samples_seen` and `tokens_seen` are running totals
    over all ranks and, if the logger is in the checkpoint, over resumes.

    Args:
        tokens: `batch -> count`, which may be a tensor on the GPU.
        samples: the same, in place of the reducer's `batch_size`. If that counts tokens, samples need this.
        flops_per_sample, flops_per_token: the model's work, forward and backward. One of them gives `mfu`.
        peak_flops: what one device can do in a second, which `mfu` needs too.

    Example:
        >>> monitor = ThroughputMonitor(tokens=lambda batch: batch.numel(), flops_per_token=6e9, peak_flops=989e12)
        >>> logger = setup_tracking("runs/a", trainer, monitors=[monitor])
    """

    def __init__(
        self,
        *,
        tokens: Callable[[Any], Any] | None = None,
        samples: Callable[[Any], Any] | None = None,
        flops_per_sample: float | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        check_function(tokens, "tokens")
        check_function(samples, "samples")
        flops = {"samples": flops_per_sample, "tokens": flops_per_token}
        self._flops = {unit: count for unit, count in flops.items() if count is not None}
        if len(self._flops) != (peak_flops is not None) or (flops_per_token is not None and tokens is None):
            raise ValueError("mfu needs peak_flops, and either flops_per_sample or both flops_per_token and tokens")
        if not all(0 < figure < math.inf for figure in (*flops.values(), peak_flops) if figure is not None):
            raise ValueError("flops must be positive numbers")
        self._counters = {unit: count for unit, count in {"samples": samples, "tokens": tokens}.items() if count}
        self._peak_flops = peak_flops or 0.0
        self._has_said_unknown = False

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        WallClock.of(engine, attachment)
        if self._counters:
            attachment.on(Events.ITERATION_COMPLETED, self._count, Order.MEASURE)

    def _count(self, engine: Engine) -> None:
        if engine.state.iteration == context_of(engine).fed_early:
            return
        for unit in self._counters:
            context_of(engine).errors.attempt(f"ThroughputMonitor's {unit} function", self._count_unit, engine, unit)

    after_batch = _count

    def _count_unit(self, engine: Engine, unit: str) -> None:
        if (count := as_scalar(self._counters[unit](engine.state.batch))) is None:
            raise TypeError("the result is not one number")
        self.measure(COUNTED, {unit: count}, "sum")

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        return {f"throughput-{tag}": {**self._rates(means), **self._totals(means)}}

    def _totals(self, means: Means) -> dict[str, float]:
        if means.window.totals is None and not self._has_said_unknown:
            self._has_said_unknown = True
            announce(
                "samples_seen isn't logged: the checkpoint has no count. It gets one from the logger's state_dict."
            )
        seen = means.window.totals or {}
        tokens = seen.get("tokens") if "tokens" in self._counters else None
        samples = seen.get("samples") if "samples" in self._counters else seen.get("weight")
        totals = {"samples_seen": None if "samples" not in self._counters and samples == tokens else samples}
        return {key: total for key, total in {**totals, "tokens_seen": tokens}.items() if total is not None}

    def _rates(self, means: Means) -> dict[str, float]:
        clock = means.section(CLOCK.section)
        ranks = len(means.window.by_rank(CLOCK.section, "wall"))
        seconds = (clock["wall"] - clock["evaluation"]) / ranks if ranks else 0
        iterations = [count for count in iterations_by_rank(means.window).tolist() if count]
        if seconds <= 0 or not iterations:
            return {}
        rates = {"iters_per_sec": sum(iterations) / len(iterations) / seconds}
        if not means.partial:
            counts = means.section(COUNTED)
            weight = means.section(COUNTS.section)["samples"]
            if weight != counts.get("tokens"):  # Else the reducer weighs by tokens, and the samples are unknown.
                counts.setdefault("samples", weight)
            for unit, count in counts.items():
                rates[f"{unit}_per_sec"] = count / seconds
                if unit in self._flops:
                    rates["mfu"] = count / seconds * self._flops[unit] / (self._peak_flops * len(means.window.ranks))
        return rates
