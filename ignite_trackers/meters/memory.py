"""GPU memory, from torch's own books, which costs no call to the device."""

import torch


def peak_gpu_bytes() -> int | None:
    """The most that tensors have taken on the current GPU, or None if this process uses none. Nothing is reset."""
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
