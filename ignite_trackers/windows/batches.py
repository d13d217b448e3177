"""How many samples a batch holds, and whether a loader repeats some."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.shapes import named_values

_MAX_DEPTH = 8
_MOST_PARTS = 256
_ADVICE = "It weighs the means and counts the samples. To settle it, pass batch_size=lambda batch: ..."


def weigh(batch: Any, batch_size: Callable[[Any], Any], errors: ErrorReporter) -> float | torch.Tensor:
    """The user's count of the batch. One that is on a device stays there, and is still the user's own."""
    try:
        size = batch_size(batch)
        weight = as_scalar(size)
        if isinstance(weight, torch.Tensor) or (weight is not None and 0 <= weight < math.inf):
            return weight
        fault = f"returned {size!r:.80}, which is no number of samples"
    except Exception as error:
        fault = f"failed: {describe(error)}"
    errors.report(
        ("batch_size", id(batch_size)),
        f"The reducer's batch_size {fault}. It uses the default weight. Have it return a count.",
    )
    return count_samples(batch)


def count_samples(batch: Any) -> int:
    """The size that the batch states, or the length of its first tensor, else 1."""
    if type(batch) is list and batch and type(batch[0]) is torch.Tensor and batch[0].ndim:
        return batch[0].size(0)  # The usual batch of a DataLoader, in half the time.
    if batch is None or type(batch) in (int, float):
        return 1
    return next((shape[0] for shape, is_array in _shapes(batch) if is_array), 1)


class BatchSizes:
    """Guesses the sizes of one loader's batches, checks them against the loader's, and says if they are in doubt."""

    def __init__(self, loader: Any, errors: ErrorReporter) -> None:
        self._errors = errors
        self._expected = _sizes_of_loader(loader)
        self._usual = self._expected[0] if self._expected else None
        self._is_in_doubt = False

    def of(self, batch: Any) -> int:
        guess = count_samples(batch)
        if guess == self._usual or self._is_in_doubt:
            return guess
        return self._check_with_loader(batch, guess) if self._expected else self._check_alone(batch, guess)

    def _check_with_loader(self, batch: Any, guess: int) -> int:
        """Lists of samples and sequences with time first have the loader's size elsewhere than the guess looks."""
        shapes = list(_shapes(batch))
        first_axes = [shape[0] for shape, _ in shapes[1:]]
        second_axes = [shape[1] for shape, _ in shapes if len(shape) > 1]
        has_array = any(is_array for _, is_array in shapes)
        is_split = isinstance(batch, list) and all(isinstance(item, Mapping) for item in batch)
        sizes = [len(batch)] if is_split else []
        if has_array:
            sizes.append(guess)
        sizes += first_axes + second_axes + [shape[0] for shape, _ in shapes[:1]]
        for size in sizes:
            if size in self._expected:
                return size
        # A loader without a length may end, in each worker, with a batch of any smaller size.
        smaller = [size for size in sizes if size < self._expected[0]]
        if len(self._expected) == 1 and smaller:
            return smaller[0]
        if self._expected[0] > 1:  # Else the data set may make the batches itself.
            self._doubt(
                f"The loader makes batches of {self._expected[0]}, but one seems to hold {guess}, which is used."
            )
        return guess

    def _check_alone(self, batch: Any, guess: int) -> int:
        """While the guess stays the same, the weights are equal and can't be wrong."""
        if self._usual is not None:
            lengths = sorted({shape[0] for shape, is_array in _shapes(batch) if is_array})
            if len(lengths) > 1:
                self._doubt(f"A batch has tensors of the lengths {lengths[:6]}, and {guess} is used as its size.")
        self._usual = guess
        return guess

    def _doubt(self, message: str) -> None:
        self._is_in_doubt = True
        self._errors.report("batch size", f"{message} {_ADVICE}")


def _sizes_of_loader(loader: Any) -> tuple[int, ...]:
    """The size of a full batch and, if the loader has a length, that of its last."""
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(sampler, "batch_size", None) or getattr(loader, "batch_size", None)
    if type(size) is not int or size < 1:
        return ()
    try:
        return size, len(sampler.sampler) % size or size  # type: ignore[union-attr]
    except (AttributeError, TypeError, NotImplementedError):
        return (size,)


def _shapes(batch: Any) -> Iterator[tuple[tuple[int, ...], bool]]:
    """The shape of each array and the length of each list in the batch, and whether it is an array's."""
    with contextlib.suppress(Exception):  # A container of the user's own can fail in any way.
        yield from itertools.islice(_walk(batch, _MAX_DEPTH), _MOST_PARTS)


def _walk(part: Any, depth: int) -> Iterator[tuple[tuple[int, ...], bool]]:
    if isinstance(part, (torch.Tensor, np.ndarray)):
        if part.ndim:
            is_ragged = isinstance(part, torch.Tensor) and part.is_nested
            yield (torch.Tensor.size(part, 0),) if is_ragged else tuple(part.shape), True  # type: ignore[arg-type]
        return
    if part is None or isinstance(part, (int, float, str, bytes)) or not depth:
        return
    if isinstance(part, (list, tuple)) and not hasattr(part, "batch_sizes"):
        yield (len(part),), False
        items: Any = part
    elif stated := _stated_size(part):
        yield (stated,), True
        return
    else:
        fields = named_values(part)
        items = (getattr(part, "__dict__", {}) if fields is None else fields).values()
    for item in itertools.islice(items, _MOST_PARTS):
        yield from _walk(item, depth - 1)


def _stated_size(part: Any) -> int | None:
    """Batches of graphs and the like join their samples into one tensor, and say how many there are."""
    if type(part) is dict:
        return None
    if isinstance(part, torch.nn.utils.rnn.PackedSequence):
        return int(part.batch_sizes[0])
    size = getattr(part, "batch_size", None)
    if isinstance(size, torch.Size):
        return size[0] if size else None
    return size if type(size) is int else None


def padding_sampler(loader: Any) -> "DistributedSampler[Any] | None":
    """The loader's sampler, if it repeats samples to give each rank as many."""
    for owner in (getattr(loader, "batch_sampler", None), loader):
        sampler: Any = getattr(owner, "sampler", None)
        # A subclass may have no total, or a dataset with no length.
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
            if isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset):  # type: ignore[arg-type]
                return sampler
    return None
