"""How many samples a batch holds, and whether a loader repeats some."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

_MAX_DEPTH = 8


def count_samples(batch: Any) -> int:
    """The length of the first tensor in the batch, else 1."""
    length = _first_length(batch, _MAX_DEPTH)
    return 1 if length is None else length


def _first_length(batch: Any, depth: int) -> int | None:
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return batch.shape[0] if batch.ndim else None
    if isinstance(batch, (list, tuple)):
        items: Any = batch
    elif isinstance(batch, Mapping):
        items = batch.values()
    elif is_dataclass(batch):
        items = (getattr(batch, field.name, None) for field in fields(batch))
    else:
        return None
    for item in items if depth else ():
        if (length := _first_length(item, depth - 1)) is not None:
            return length
    return None


def padding_sampler(loader: Any) -> "DistributedSampler[Any] | None":
    """The loader's sampler, if it repeats samples to give each rank as many."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None) or getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset):  # type: ignore[arg-type]
        return sampler
    return None
