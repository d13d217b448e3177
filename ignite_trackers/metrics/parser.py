"""Finds the numbers in what a step returned, and touches nothing else there."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ignite_trackers.core.device import gather
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import DUPLICATE, PLAIN_TENSORS, FlatValues, as_scalar, read_plain
from ignite_trackers.core.keys import key_text
from ignite_trackers.metrics.accumulator import Layout, MetricAccumulator, Weight
from ignite_trackers.metrics.reductions import Reductions
from ignite_trackers.metrics.stats import MetricKey

OutputTransform = Callable[[Any], Any]
Group = tuple[MetricKey, Mapping[Any, Any]]

LOSS = MetricKey("loss")
METRICS = MetricKey("metrics")
TIMING = MetricKey("timing")
COUNTS = MetricKey("counts", reduction="sum")
_SAMPLES = (COUNTS, "samples")
SECTIONS = {"loss_dict": LOSS, "metrics_dict": METRICS, "timings_dict": TIMING}
_SECTION_ITEMS = tuple(SECTIONS.items())


class OutputParser:
    """Turns a step's output into rows of numbers, for the accumulator.

    Steps return the same keys again and again, so it caches their layout, wherever the values are.
    """

    def __init__(self, accumulator: MetricAccumulator, reductions: Reductions) -> None:
        self._accumulator = accumulator
        self._reductions = reductions
        self._layout_of = functools.lru_cache(maxsize=64)(self._new_layout)
        self._last: tuple[list[Any], Layout] = ([], Layout(()))
        self._batch_keys: set[Any] = set()
        self._non_scalars: dict[tuple[str, str, str], tuple[int, str]] = {}

    def find_groups(self, state: Any, transform: OutputTransform | None, errors: ErrorReporter) -> list[Group]:
        """The losses, metrics and timings in `state.output`, each only if it has them."""
        output = state.output
        if transform is not None and output is not None:
            try:
                output = transform(output)
            except Exception as error:
                errors.report(("transform", transform), f"output_transform failed: {describe(error)}", error)
                return []
        if type(output) is not dict and not isinstance(output, Mapping):
            return [(LOSS, {"loss": output})] if _is_scalar(output) else []
        groups: list[Group] = []
        has_sections = False
        for name, group in _SECTION_ITEMS:
            if name in output:
                has_sections = True
                values = output[name]
                if type(values) is dict or isinstance(values, Mapping):
                    groups.append((group, values))
                elif values is not None:
                    errors.report_value(name, f"it must be a mapping, not a {type(values).__name__}")
        if has_sections or output is state.metrics:
            return groups
        return [(LOSS, self._scalar_entries(output))]

    def feed(
        self, state: Any, times: dict[str, float], groups: list[Group], weight: Weight | None, errors: ErrorReporter
    ) -> None:
        """Give the accumulator the `times` of our timers and the numbers in `groups`, and empty `times`.

        A step has a `weight`, which is counted too. Numbers on a device are copied there, as one vector.
        """
        taken = times.copy()  # A signal handler may feed them too, in the middle of this.
        times.clear()
        names: list[Any] = [TIMING, *taken]  # Each group's key, followed by the names of its numbers.
        on_host = [*taken.values()]
        on_device: dict[int, torch.Tensor] = {}
        for group, values in groups:
            if read_plain(values, on_host, on_device):
                names.append(group)
                names += values
                continue
            for flat_group, name, scalar in self._flatten(group, values, state.iteration, errors):
                names += [flat_group, name]
                _add_scalar(scalar, on_host, on_device)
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
            for positions, vector in gather(on_device):
                self._accumulator.add(layout.part(positions, vector.device), vector, weight, state.iteration)
            layout = layout.part(tuple(at for at in range(len(layout.keys)) if at not in on_device), None)
        if on_host:
            self._accumulator.add(layout, on_host, weight, state.iteration)

    def report_mixed_types(self, iteration: int, errors: ErrorReporter) -> None:
        """Keys that were numbers at some of a window's iterations only. Of the last one, the handler tells."""
        non_scalars = self._non_scalars
        if not non_scalars:
            return
        self._non_scalars = {}
        for key in [key for part in self._accumulator.stats() for key in part.keys]:
            seen_at, kind = non_scalars.get((key.section, key.name, key.view), (iteration, ""))
            if seen_at != iteration:
                message = f"{key.name!r} was no real number at iteration {seen_at}, but of type {kind}."
                errors.report(("mixed types", key.name), f"{message} Its mean covers the other iterations.")

    def _scalar_entries(self, output: Mapping[Any, Any]) -> dict[Any, Any]:
        """A key that has held a whole batch is no loss, even when the last batch has one sample."""
        scalars = {}
        for key, value in output.items():
            if key in self._batch_keys:
                continue
            if _is_scalar(value):
                scalars[key] = value
            elif hasattr(value, "shape"):
                self._batch_keys.add(key)
        return scalars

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


def _is_scalar(value: Any) -> bool:
    """The usual cases come first, because `as_scalar` takes microseconds."""
    if type(value) is float or (type(value) in PLAIN_TENSORS and not value.ndim and value.is_floating_point()):
        return True
    return value is not None and as_scalar(value) is not None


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
