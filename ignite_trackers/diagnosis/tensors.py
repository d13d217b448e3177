"""The tensors in a batch or a module's output, and cheap looks at them that never wait for a device."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ignite_trackers.core.device import is_dtensor
from ignite_trackers.core.shapes import named_values

T = TypeVar("T")

_DEEPEST = 4
_MOST_ITEMS = 64
_SAMPLE_SIZE = 512


def tensors_in(value: Any, name: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, torch.Tensor]]:
    """The dense ones, each with the way to it, such as `batch[0]['image']`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.tensor(value.astype(float))
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized):
            yield name, value
    elif depth and value is not None and not isinstance(value, (str, bytes, int, float)):
        items = enumerate(value) if isinstance(value, (list, tuple)) else (named_values(value) or {}).items()
        for key, item in itertools.islice(items, _MOST_ITEMS):
            yield from tensors_in(item, f"{name}[{key!r}]", depth - 1)


def local_part(tensor: Any) -> torch.Tensor:
    """Detached, and of a DTensor only this rank's shard, so that looking at it is no collective."""
    detached: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return detached


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of some hundred of its numbers. The stride is odd, so that it doesn't keep to one column."""
    flat = local_part(tensor).reshape(-1)
    return flat[:: len(flat) // _SAMPLE_SIZE | 1].to(torch.float32, copy=True)


def stacked(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the accelerator if any is, since the way from there to the host would wait for it."""
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), "cpu")
    return torch.stack([scalar.to(device, non_blocking=True) for scalar in scalars])


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most that many, evenly from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]
