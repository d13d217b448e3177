"""Which GPU this process trains on, and its memory, from torch's own books, which costs no call to the device."""

import torch

_found: dict[int, int] = {}


def training_gpu() -> int | None:
    """The current GPU, or another if only that holds tensors, as after `model.to("cuda:1")` without `set_device`."""
    if not torch.cuda.is_initialized():
        return None
    current = torch.cuda.current_device()
    if current not in _found:
        for index in (current, *range(torch.cuda.device_count())):
            if torch.cuda.memory_reserved(index):
                return _found.setdefault(current, index)
    return _found.get(current)


def peak_gpu_bytes() -> int | None:
    """The most that tensors have taken, or None if this process uses no GPU. Nothing is reset."""
    gpu = training_gpu()
    return None if gpu is None else torch.cuda.max_memory_allocated(gpu)


def used_gpus() -> list[int]:
    """The last answer of `training_gpu`, if it had one. Another thread can't ask: each has its own current GPU."""
    return list(_found.values())[-1:]
