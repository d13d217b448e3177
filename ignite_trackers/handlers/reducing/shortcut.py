"""Reads an iteration's numbers in a few microseconds, if it has the same keys as the last one."""

import operator
from typing import Any

import torch

from ignite_trackers.handlers.outputs import SECTIONS
from ignite_trackers.meters.window import Layout
from ignite_trackers.values.entries import PLAIN_TENSORS

_PLAIN = {float, int, *PLAIN_TENSORS}
_WHOLE_OUTPUT = ""
_MANY = 8
_is_cpu = operator.attrgetter("is_cpu")


class Shortcut:
    """The keys of an iteration that held nothing but plain numbers on the host, and the layout of their row."""

    def __init__(self, output: dict[Any, Any], names: list[str], times: list[str], layout: Layout) -> None:
        self.layout, self._entries, self._times = layout, [*output], times
        self._groups = [(name, [*(output[name] if name else output)]) for name in names]

    @classmethod
    def learn(cls, output: dict[Any, Any], times: list[str], layout: Layout) -> "Shortcut | None":
        """None unless the full reading found exactly the times, these values and the weight."""
        names = [name for name in SECTIONS if name in output] or [_WHOLE_OUTPUT]
        groups = [output[name] if name else output for name in names]
        plain = all(type(group) is dict and _PLAIN.issuperset(map(type, group.values())) for group in groups)
        whole = plain and sum(map(len, groups)) + len(times) + 1 == len(layout.meters)
        return cls(output, names, times, layout) if whole else None

    def read(self, output: dict[Any, Any], times: dict[str, float]) -> list[float] | None:
        """The row without its weight, or None if this iteration is different.

        Right after a step the processor's caches are cold, and there plain loops beat calls and comprehensions.
        """
        if [*output] != self._entries or len(times) != len(self._times):
            return None
        row: list[Any] = []
        try:
            for key in self._times:
                row.append(times[key])
            for name, keys in self._groups:
                group = output[name] if name else output
                if type(group) is not dict or len(group) != len(keys):
                    return None
                if len(keys) > _MANY and [*group] == keys and _are_cpu_tensors(values := group.values()):
                    row += map(torch.Tensor.item, values)
                    if type(sum(row)) is complex:
                        return None
                    continue
                for key in keys:
                    value = group[key]
                    if type(value) in PLAIN_TENSORS and value.is_cpu:
                        value = value.item()
                    if type(value) is not float:
                        if not isinstance(value, int):
                            return None
                        value = float(value)
                    row.append(value)
        except (KeyError, RuntimeError, OverflowError):  # The second: a tensor has several elements.
            return None
        return row


def _are_cpu_tensors(values: Any) -> bool:
    return PLAIN_TENSORS.issuperset(map(type, values)) and all(map(_is_cpu, values))
