"""How many samples a batch holds, and whether a loader repeats some."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ignite_trackers.core.device import gather
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import as_scalar

_MAX_DEPTH = 8


def weigh(batch: Any, batch_size: Callable[[Any], Any], errors: ErrorReporter) -> float | torch.Tensor:
    """The user's count of the batch. One that is on a device stays there, as a copy."""
    try:
        size = batch_size(batch)
        weight = as_scalar(size)
        if isinstance(weight, torch.Tensor):
            return gather({0: weight})[0][1][0]
        if weight is not None and 0 <= weight < math.inf:
            return weight
        fault = f"returned {size!r:.80}, which is no number of samples"
    except Exception as error:
        fault = f"failed: {describe(error)}"
    errors.report(("batch_size", id(batch_size)), f"The reducer's batch_size {fault}. It uses the default weight.")
    return count_samples(batch)


def count_samples(batch: Any) -> int:
    """The length of the first tensor in the batch, else 1."""
    try:
        if type(batch) is list and batch and type(batch[0]) is torch.Tensor and batch[0].ndim:
            return batch[0].size(0)  # The usual batch of a DataLoader, in half the time.
        length = _first_length(batch, _MAX_DEPTH)
    except Exception:  # A container of the user's own can fail in any way, and then has no first tensor.
        length = None
    return 1 if length is None else length


def _first_length(batch: Any, depth: int) -> int | None:
    if isinstance(batch, (list, tuple)):
        items: Any = batch
    elif isinstance(batch, torch.Tensor):
        return batch.size(0) if batch.ndim else None
    elif isinstance(batch, np.ndarray):
        return len(batch) if batch.ndim else None
    elif isinstance(batch, (int, float, str)):
        return None
    elif isinstance(batch, Mapping):
        items = batch.values()
    elif is_dataclass(batch):
        items = (getattr(batch, field.name, None) for field in fields(batch))
    else:
        return None
    if not depth:
        return None
    for item in items:
        if (length := _first_length(item, depth - 1)) is not None:
            return length
    return None


def padding_sampler(loader: Any) -> "DistributedSampler[Any] | None":
    """The loader's sampler, if it repeats samples to give each rank as many."""
    for owner in (getattr(loader, "batch_sampler", None), loader):
        sampler: Any = getattr(owner, "sampler", None)
        # A subclass may have no total, or a dataset with no length.
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
            if isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset):  # type: ignore[arg-type]
                return sampler
    return None
