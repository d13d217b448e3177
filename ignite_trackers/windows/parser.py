"""Turns a step's numbers into rows for the accumulator."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ignite_trackers.core.device import gather
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import DUPLICATE, FlatValues, read_plain
from ignite_trackers.core.keys import key_text, matches
from ignite_trackers.windows.accumulator import Layout, MetricAccumulator, Weight
from ignite_trackers.windows.observations import Observations
from ignite_trackers.windows.outputs import TIMING, Group, OutputTransform, find_groups
from ignite_trackers.windows.stats import MetricKey

COUNTS = MetricKey("counts", reduction="sum")
_SAMPLES = (COUNTS, "samples")
REDUCTIONS = ("mean", "sum", "min", "max", "last")

# The reducer serves handlers with any tag, so a pattern copied from a curve, "loss-train/a", counts as "loss/a".
_TAG = re.compile(r"^(loss|metrics|timing)-[^/]*/")


class Reductions:
    def __init__(self, patterns: Mapping[str, str] | None) -> None:
        if not isinstance(patterns or {}, Mapping):
            raise TypeError(f"reductions must map key patterns to one of {REDUCTIONS}, not be {patterns!r}")
        self._patterns = dict(patterns or {})
        for pattern, reduction in self._patterns.items():
            if not isinstance(pattern, str) or reduction not in REDUCTIONS:
                raise ValueError(f"reductions maps patterns to one of {REDUCTIONS}, not {pattern!r} to {reduction!r}")

    def __call__(self, section: str, key: str) -> str:
        reduction = "mean"
        for pattern, chosen in self._patterns.items():
            if matches(key, [pattern]) or matches(f"{section}/{key}", [_TAG.sub(r"\1/", pattern)]):
                reduction = chosen
                break
        if section == "timing" and key.endswith("_per_sec") and reduction in ("mean", "sum"):
            return "rate"  # A sum of rates means nothing, and a pattern such as "num_*" matches num_iter_per_sec.
        return "each" if section == "timing" and reduction == "mean" else reduction


class OutputParser:
    """Turns a step's output into rows of numbers, for the accumulator.

    Steps return the same keys again and again, so it caches their layout, wherever the values are.
    """

    def __init__(self, accumulator: MetricAccumulator, reductions: Reductions) -> None:
        self._accumulator = accumulator
        self._reductions = reductions
        self._layout_of = functools.lru_cache(maxsize=256)(self._new_layout)
        self._last: tuple[list[Any], Layout] = ([], Layout(()))
        self._batch_keys: set[Any] = set()
        self._non_scalars: dict[tuple[str, str, str], tuple[int, str]] = {}

    def find_groups(self, state: Any, transform: OutputTransform | None, errors: ErrorReporter) -> list[Group]:
        """The losses, metrics and timings in `state.output`, each only if it has them."""
        return find_groups(state, transform, self._batch_keys, errors)

    def feed(
        self, state: Any, times: dict[str, float], groups: list[Group], weight: Weight | None, errors: ErrorReporter
    ) -> Weight:
        """Give the accumulator the `times` of our timers and the numbers in `groups`, and empty `times`.

        A step has a `weight`, which is counted too. Numbers on a device are copied there, and so is the weight, which
        is returned.
        """
        taken = times.copy()  # A signal handler may feed them too, in the middle of this.
        times.clear()
        names: list[Any] = [TIMING, *taken]  # Each group's key, followed by the names of its numbers.
        on_host = [*taken.values()]
        on_device: dict[int, torch.Tensor] = {}
        self._read(groups, names, on_host, on_device, state.iteration, errors)
        if weight is None:
            weight = 1
        elif type(weight) is int:
            names += _SAMPLES
            on_host.append(weight)
        else:
            names += _SAMPLES
            _add_scalar(weight, on_host, on_device)
        last_names, layout = self._last
        if names != last_names:
            layout = self._layout_of(tuple(names), errors)
            self._last = (names, layout)
        if on_device:
            return self._add_row(layout, on_host, on_device, weight, state.iteration)
        if on_host:
            self._accumulator.add(layout, on_host, weight, state.iteration)
        return weight

    def feed_row(self, groups: Iterable[Group], weight: Weight, iteration: int, errors: ErrorReporter) -> None:
        """Numbers that count as a further observation at that iteration."""
        names: list[Any] = []
        on_host: list[float] = []
        on_device: dict[int, torch.Tensor] = {}
        self._read(groups, names, on_host, on_device, iteration, errors)
        self._add_row(self._layout_of(tuple(names), errors), on_host, on_device, weight, iteration)

    def feed_observations(self, recorded: Observations, weight: Weight, iteration: int, errors: ErrorReporter) -> None:
        """Call it after `feed`. Those without a weight of their own get the step's `weight`."""
        returned = self._last[1].names
        for row in recorded.rows:
            for group, values in row.groups.items():
                for name in [name for name in values if (group.section, name) in returned]:
                    errors.report_value(
                        name, "the step both returns and records it, and the returned value was kept. Rename one"
                    )
                    del values[name]
            self.feed_row(row.groups.items(), weight if row.weight is None else row.weight, iteration, errors)
        for key, values, weights in recorded.vectors:
            layout = self._layout_of((key._replace(name=""), key.name), errors)
            self._accumulator.add_many(layout, values, weights, iteration)

    def _read(
        self,
        groups: Iterable[Group],
        names: list[Any],
        on_host: list[float],
        on_device: dict[int, torch.Tensor],
        iteration: int,
        errors: ErrorReporter,
    ) -> None:
        for group, values in groups:
            if read_plain(values, on_host, on_device):
                names.append(group)
                names += values
                continue
            for flat_group, name, scalar in self._flatten(group, values, iteration, errors):
                names += [flat_group, name]
                _add_scalar(scalar, on_host, on_device)

    def _add_row(
        self, layout: Layout, on_host: list[float], on_device: dict[int, torch.Tensor], weight: Weight, iteration: int
    ) -> Weight:
        if on_device:
            vectors = gather(on_device)
            for positions, vector in vectors:
                if on_device[positions[-1]] is weight:  # A step's weight is the last of its numbers.
                    weight = vector[-1]
            for positions, vector in vectors:
                self._accumulator.add(layout.part(positions, vector.device), vector, weight, iteration)
            layout = layout.part(tuple(at for at in range(len(layout.keys)) if at not in on_device), None)
        if on_host:
            self._accumulator.add(layout, on_host, weight, iteration)
        return weight

    def report_mixed_types(self, iteration: int, errors: ErrorReporter) -> None:
        """Warn of keys that were no number at some iterations. The window's last one is left to the handler."""
        non_scalars = self._non_scalars
        if not non_scalars:
            return
        self._non_scalars = {}
        for key in [key for part in self._accumulator.stats() for key in part.keys]:
            seen_at, kind = non_scalars.get((key.section, key.name, key.view), (iteration, ""))
            if seen_at != iteration:
                message = f"{key.name!r} was no real number at iteration {seen_at}, but of type {kind}."
                errors.report(
                    ("mixed types", key.name),
                    f"{message} Its mean covers the other iterations. Return a number, or None.",
                )

    def _flatten(
        self, group: MetricKey, values: Mapping[Any, Any], iteration: int, errors: ErrorReporter
    ) -> Iterable[tuple[MetricKey, str, Any]]:
        """The scalars of a mapping that is nested, or holds other things too. Those are left to the handlers."""
        try:
            flat = FlatValues(values)
        except Exception as error:  # A mapping of the user's own can fail in any way.
            errors.report_value(f"{group.section}/*", describe(error))
            return
        for name, value in flat.non_scalars.items():
            self._non_scalars.setdefault((group.section, name, group.view), (iteration, type(value).__name__))
        for name, scalar in flat.scalars.items():
            if name in flat.partial:
                yield group._replace(is_share=True), name, scalar * _share_scale(name, flat.partial[name], errors)
            else:
                yield group, name, scalar

    def _new_layout(self, names: tuple[Any, ...], errors: ErrorReporter) -> Layout:
        keys: dict[Any, MetricKey] = {}
        for name in names:
            if isinstance(name, MetricKey):
                group = name
                continue
            name = key_text(name)
            identity = (group.section, name, group.view)
            if identity in keys:
                errors.report_value(f"{group.section}/{name}", DUPLICATE)
                keys[len(keys)] = MetricKey("repeated", str(len(keys)), "last")  # No handler reads that section.
            else:
                reduction = group.reduction or self._reductions(group.section, name)
                keys[identity] = group._replace(name=name, reduction=reduction)
        return Layout(tuple(keys.values()))


def _add_scalar(scalar: Any, on_host: list[float], on_device: dict[int, torch.Tensor]) -> None:
    if isinstance(scalar, torch.Tensor):
        on_device[len(on_host) + len(on_device)] = scalar
    else:
        on_host.append(scalar)


def _share_scale(name: str, dtensor: Any, errors: ErrorReporter) -> int:
    """The factor that makes the mean of the ranks' shares the whole number, so that it needs no collective."""
    partial = {axis: placement for axis, placement in enumerate(dtensor.placements) if placement.is_partial()}
    if not all(type(p).__name__ == "Partial" and p.reduce_op in ("sum", "avg") for p in partial.values()):
        errors.report(
            ("share", name),
            f"{name!r} is a partial DTensor that is no sum or mean, so the mean of its shares is logged. "
            "Return its full_tensor() from the step.",
        )
        return 1
    return math.prod(dtensor.device_mesh.size(axis) for axis, p in partial.items() if p.reduce_op == "sum")
