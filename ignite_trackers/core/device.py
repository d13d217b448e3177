"""Moves numbers between a device and the host without making the caller wait for the device."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from ignite_trackers.core.libraries import is_instance

Array = npt.NDArray[Any]
Key = TypeVar("Key")

MAX_VALUE_BYTES = 2**31
_MAX_AXES = 16
_HUGE_BYTES = 2**22
_FLOATS_THAT_NUMPY_HAS = (torch.float16, torch.float32, torch.float64)


def stream_module(device: torch.device) -> Any:
    """`torch.cuda` or its like for another accelerator; None if the device has no streams to queue work on."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "current_stream") else None


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_dtensor(value: object) -> bool:
    # Before torch 2.5 the class was in `_tensor`.
    return any(is_instance(value, f"torch.distributed.{module}", "DTensor") for module in ("tensor", "_tensor"))


def is_masked(value: Any) -> bool:
    """Whether a NumPy array has entries marked as missing. Read as a plain one, it would show their filling."""
    return is_instance(value, "numpy.ma", "MaskedArray") and bool(np.any(value.mask))


def _check_nested_lists(data: Any) -> None:
    """NumPy would try to fill the memory with a list that contains itself twice."""
    size = 8
    for _ in range(_MAX_AXES):
        if not isinstance(data, (list, tuple)) or not data or size > MAX_VALUE_BYTES:
            break
        size *= len(data)
        data = data[0]
    if size > MAX_VALUE_BYTES or (isinstance(data, (list, tuple)) and data):
        raise ValueError("the list contains itself, or is too deep or too large for one value")


def real_array(data: Any) -> torch.Tensor | Array:
    """`data` as a dense tensor or array of real numbers, without a copy where it already is one."""
    _check_nested_lists(data)
    if callable(getattr(type(data), "compute", None)) and hasattr(data, "update"):
        raise TypeError(f"a value of type {type(data).__name__} is a metric and no number: log its compute()")
    if isinstance(data, (list, tuple)) and data and all(isinstance(item, torch.Tensor) for item in data):
        data = torch.stack([item.detach() for item in data])
    if not isinstance(data, torch.Tensor):
        array = np.asarray(data)
        if array.dtype.kind not in "biuf":
            detail = f" of {array.dtype}" if isinstance(data, np.ndarray) else ""
            raise TypeError(f"a value of type {type(data).__name__}{detail} can't be logged")
        return array
    tensor: torch.Tensor = data.detach()
    if is_dtensor(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    for form, present in (
        ("complex", tensor.is_complex()),
        ("nested", tensor.is_nested),
        ("sparse", tensor.layout != torch.strided),
        ("quantized", tensor.is_quantized),
        ("meta", tensor.is_meta),
    ):
        if present:
            raise TypeError(f"a {form} Tensor ({tensor.dtype}) can't be logged")
    return tensor


class HostCopy:
    """The numbers of a tensor or array as they are now, to be read later from any thread.

    From an accelerator the copy goes into pinned memory in stream order, so the caller may overwrite or free the
    tensor at once. Only `read` waits for it.
    """

    def __init__(self, data: torch.Tensor | Array) -> None:
        self.nbytes = data.nbytes
        self.shape = tuple(data.shape)
        if self.nbytes > MAX_VALUE_BYTES:
            raise ValueError(f"it takes {self.nbytes:,} bytes, and the limit for one value is {MAX_VALUE_BYTES:,}")
        self._arrived: Any = None
        self._data: torch.Tensor | Array
        if isinstance(data, np.ndarray):
            self._data = data.copy(order="K")
        elif self.nbytes >= _HUGE_BYTES and data.is_cpu and data.is_contiguous():
            # NumPy asks the system for huge pages, which makes the first write to new memory several times quicker.
            memory = torch.from_numpy(np.empty(self.nbytes, np.uint8))
            self._data = memory.view(data.dtype).view(self.shape).copy_(data)
        elif (streams := stream_module(data.device)) is None:
            self._data = data.to("cpu", copy=True)
        else:
            self._data = data.to("cpu", non_blocking=True)
            self._arrived = streams.Event(blocking=True)  # The reader sleeps and does not spin.
            self._arrived.record(streams.current_stream(data.device))

    def ready(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def read(self) -> Array:
        if not self.ready():
            self._arrived.synchronize()
        data = self._data
        if isinstance(data, np.ndarray):
            return data
        if data.is_floating_point() and data.dtype not in _FLOATS_THAT_NUMPY_HAS:
            data = data.float()
        return data.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostCopy, (self.read(),)  # A device's event can't be pickled.


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array).to(widest_float(device))
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory may wait for the stream.
    return tensor.to(device, non_blocking=stream_module(device) is not None)


@torch.no_grad()
def gather(scalars: Mapping[Key, torch.Tensor]) -> list[tuple[tuple[Key, ...], torch.Tensor]]:
    """Copy 0-d tensors into one wide vector for each device, with a number of kernels that depends on dtypes only."""
    groups: dict[torch.device, dict[torch.dtype, dict[Key, torch.Tensor]]] = {}
    for key, tensor in scalars.items():
        groups.setdefault(tensor.device, {}).setdefault(tensor.dtype, {})[key] = tensor
    vectors = []
    for device, by_dtype in groups.items():
        # Stacked by dtype, because promotion would round an int64 count to a neighbour's bfloat16.
        parts = [torch.stack(list(group.values())).to(widest_float(device)) for group in by_dtype.values()]
        keys = tuple(key for group in by_dtype.values() for key in group)
        vectors.append((keys, parts[0] if len(parts) == 1 else torch.cat(parts)))
    return vectors
