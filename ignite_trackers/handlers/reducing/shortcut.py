"""Feeds an iteration's numbers in a few microseconds, if it has the same keys as the last one."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import State

from ignite_trackers.core.flatten import PLAIN_TENSORS
from ignite_trackers.handlers.context import EngineContext
from ignite_trackers.handlers.outputs import SECTIONS
from ignite_trackers.metrics.accumulator import Layout, MetricAccumulator, Weight
from ignite_trackers.metrics.batches import count_samples

_PLAIN = {float, int, *PLAIN_TENSORS}
_WHOLE_OUTPUT = ""
_MANY = 8
_is_cpu = operator.attrgetter("is_cpu")


class Shortcut:
    """Remembers the keys of an iteration that held nothing but plain numbers on the host, and the layout of its row.

    Args:
        weigh: the user's `batch_size`, if there is one.
    """

    def __init__(
        self, context: EngineContext, window: MetricAccumulator, weigh: Callable[[Any], Weight] | None
    ) -> None:
        self._context, self._add_row, self._weigh = context, window.add_row, weigh
        self._layout: Layout | None = None

    def learn(self, output: Any, times: list[str], layout: Layout) -> None:
        """Only if the full reading, which gave `layout`, found exactly the times, these values and the weight."""
        output = output if type(output) is dict else {"loss": output}
        names = [name for name in SECTIONS if name in output] or [_WHOLE_OUTPUT]
        groups = [output[name] if name else output for name in names]
        plain = all(type(group) is dict and _PLAIN.issuperset(map(type, group.values())) for group in groups)
        self._layout = None
        if plain and sum(map(len, groups)) + len(times) + 1 == len(layout.meters):
            self._groups = [(name, [*group]) for name, group in zip(names, groups, strict=True)]
            self._entries, self._times, self._layout = [*output], times, layout

    def take(self, state: State) -> bool:
        """Feed the iteration. False, with nothing done, if it is different.

        Right after a step the processor's caches are cold, and there one function of plain loops is quickest.
        """
        context, layout = self._context, self._layout
        if layout is None or context.fresh or not context.timer_keys.issuperset(state.times):
            return False
        output: Any = state.output
        batch: Any = state.batch
        times = context.fresh_times
        if type(output) is not dict:
            output = {"loss": output}
        if [*output] != self._entries or len(times) != len(self._times):
            return False
        row: list[Any] = []
        try:
            for key in self._times:
                row.append(times[key])
            for name, keys in self._groups:
                group = output[name] if name else output
                if type(group) is not dict or len(group) != len(keys):
                    return False
                if len(keys) > _MANY and [*group] == keys and _are_cpu_tensors(values := group.values()):
                    row += map(torch.Tensor.item, values)
                    if type(sum(row)) is complex:
                        return False
                    continue
                for key in keys:
                    value = group[key]
                    if type(value) in PLAIN_TENSORS and value.is_cpu:
                        value = value.item()
                    if type(value) is not float:
                        if not isinstance(value, int):
                            return False
                        value = float(value)
                    row.append(value)
            if self._weigh:
                weight = self._weigh(batch)
            elif type(batch) is list and type(batch[0]) is torch.Tensor:  # As from a DataLoader.
                weight = batch[0].shape[0]
            else:
                weight = count_samples(batch)
        except (LookupError, RuntimeError, OverflowError):  # The second: a tensor has several elements.
            return False
        if type(weight) is not int and type(weight) is not float:
            return False
        row.append(weight)
        self._add_row((layout, row, weight, state.iteration))
        times.clear()
        return True


def _are_cpu_tensors(values: Any) -> bool:
    return PLAIN_TENSORS.issuperset(map(type, values)) and all(map(_is_cpu, values))
