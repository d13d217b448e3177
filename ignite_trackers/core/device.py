"""Which GPU training uses, and how numbers move between a device and the host without making the caller wait."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from ignite_trackers.core.libraries import is_instance

Array = npt.NDArray[Any]
Key = TypeVar("Key")

MAX_VALUE_BYTES = 2**31
_WHAT_CAN = "Log a number, a text, an array or media"
_MAX_AXES = 16
_HUGE_BYTES = 2**22
_MOST_REUSED_BYTES = 2**16
_FLOATS_THAT_NUMPY_HAS = (torch.float16, torch.float32, torch.float64)

_latest_copies: "weakref.WeakValueDictionary[torch.device, HostCopy]" = weakref.WeakValueDictionary()
_found: dict[int, int] = {}  # The training GPU, by the current one.


def stream_module(device: torch.device) -> Any:
    """`torch.cuda` or its like for another accelerator; None if the device has no streams to queue work on."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "current_stream") else None


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_dtensor(value: object) -> bool:
    if type(value) is torch.Tensor or not isinstance(value, torch.Tensor):  # Nearly all values, and quick to tell.
        return False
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
            if isinstance(data, str):
                raise TypeError("it takes numbers, not a str. Convert it, or give a text to the logger's `log`")
            detail = f" of {array.dtype}" if isinstance(data, np.ndarray) else ""
            raise TypeError(f"a value of type {type(data).__name__}{detail} can't be logged. {_WHAT_CAN}")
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
            raise TypeError(f"a {form} Tensor ({tensor.dtype}) can't be logged. Log a dense tensor of real numbers")
    return tensor


@functools.lru_cache(maxsize=64)
def _spares_for(*kind_of_tensor: Any) -> "deque[tuple[Any, Any]]":
    """Pinned buffers that are free again, each with its event. Making either is a call to the driver."""
    return deque(maxlen=256)


class HostCopy:
    """The numbers of a tensor or array as they are now, to be read later from any thread.

    From an accelerator the copy goes into pinned memory in stream order, so the caller may overwrite or free the
    tensor at once. Only `read` waits for it.
    """

    _event: Any = None
    _has_arrived = True
    _spares: "deque[tuple[Any, Any]] | None" = None

    def __init__(self, data: torch.Tensor | Array) -> None:
        self.nbytes = data.nbytes
        self.shape = tuple(data.shape)
        if self.nbytes > MAX_VALUE_BYTES:
            raise ValueError(
                f"it takes {self.nbytes:,} bytes, and the limit for one value is {MAX_VALUE_BYTES:,}. Log a part"
            )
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
            self._start(data, streams)

    def _start(self, data: torch.Tensor, streams: Any) -> None:
        if self.nbytes <= _MOST_REUSED_BYTES:
            self._spares = _spares_for(data.device, data.dtype, self.shape, torch.is_inference_mode_enabled())
        try:
            buffer, event = (self._spares or []).pop()
            buffer.copy_(data, non_blocking=True)
        except IndexError:
            buffer = data.to("cpu", non_blocking=True)
            # With `blocking` the reader sleeps and does not spin. Other devices' events lack the option.
            event = streams.Event(blocking=True) if data.is_cuda else streams.Event()
        event.record(streams.current_stream(data.device))
        self._data = buffer
        self._event = event
        self._has_arrived = False
        _latest_copies[data.device] = self

    def __del__(self) -> None:
        if self._spares is not None and self._event is not None and self._has_arrived:
            self._spares.append((self._data, self._event))

    def ready(self) -> bool:
        self._has_arrived = self._has_arrived or bool(self._event.query())
        return self._has_arrived

    def wait(self) -> None:
        if not self.ready():
            self._event.synchronize()
            self._has_arrived = True

    def read(self) -> Array:
        self.wait()
        data = self._data
        if isinstance(data, np.ndarray):
            return data
        if data.is_floating_point() and data.dtype not in _FLOATS_THAT_NUMPY_HAS:
            data = data.float()
        return data.numpy() if self._spares is None else data.numpy().copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostCopy, (self.read(),)  # A device's event can't be pickled.


def latest_copies() -> list[HostCopy]:
    """The last copy from each device that is still in use. Those before it on its stream arrive before it."""
    return list(_latest_copies.values())


def to_device(array: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """As the device's widest floats."""
    if isinstance(array, torch.Tensor):
        return array.to(device, widest_float(device))
    return upload(torch.from_numpy(array).to(widest_float(device)), device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory may wait for the stream.
    return tensor.to(device, non_blocking=stream_module(device) is not None)


@torch.no_grad()
def gather(scalars: Mapping[Key, torch.Tensor]) -> list[tuple[tuple[Key, ...], torch.Tensor]]:
    """Copy 0-d tensors into one vector for each device and dtype. Promotion would round an int64 to a bfloat16."""
    groups: dict[tuple[torch.device, torch.dtype], dict[Key, torch.Tensor]] = {}
    for key, tensor in scalars.items():
        groups.setdefault((tensor.device, tensor.dtype), {})[key] = tensor
    return [(tuple(group), torch.stack(list(group.values()))) for group in groups.values()]


def as_bytes(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Tensors of any dtypes as one vector, so that one copy or collective carries them all."""
    flat = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def from_bytes(data: Array, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Array:
    """One of the tensors in `data`, as float64."""
    own = data[start : start + math.prod(shape) * dtype.itemsize]
    if dtype is torch.float64:
        return own.view(np.float64).reshape(shape)
    return torch.from_numpy(own.copy()).view(dtype).double().numpy().reshape(shape)


class HostCopies:
    """Like `HostCopy`, for tensors of real numbers that nobody will change, with one copy for each device."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        self._places = []
        for tensor in tensors:
            before = by_device.setdefault(tensor.device, [])
            self._places.append((tensor.device, sum(each.nbytes for each in before), tensor.dtype, tensor.shape))
            before.append(tensor)
        self._copies = {device: HostCopy(as_bytes(its_tensors)) for device, its_tensors in by_device.items()}

    def ready(self) -> bool:
        return all(copy.ready() for copy in self._copies.values())

    def read(self) -> list[Array]:
        """As float64, in the order of the tensors."""
        data = {device: copy.read() for device, copy in self._copies.items()}
        return [from_bytes(data[device], start, dtype, shape) for device, start, dtype, shape in self._places]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured on this thread's stream. Work queued now would become part of it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gpu_bytes(figure: str, gpu: int) -> int | None:
    """One of `torch.cuda`'s figures, such as "memory_allocated". A pluggable allocator, such as RMM's, has none."""
    try:
        return int(getattr(torch.cuda, figure)(gpu))
    except RuntimeError:
        return None


def training_gpu() -> int | None:
    """The current GPU, or another if only that holds tensors, as after `model.to("cuda:1")` without `set_device`."""
    if not torch.cuda.is_initialized():
        return None
    current = torch.cuda.current_device()
    if current not in _found:
        for index in (current, *range(torch.cuda.device_count())):
            if gpu_bytes("memory_reserved", index) != 0:
                return _found.setdefault(current, index)
    return _found.get(current)


def peak_gpu_bytes() -> int | None:
    """The most that tensors have taken, or None if that isn't known. Nothing is reset."""
    gpu = training_gpu()
    return None if gpu is None else gpu_bytes("max_memory_allocated", gpu)


def used_gpus() -> list[int]:
    """The last answer of `training_gpu`, if it had one. Another thread can't ask: each has its own current GPU."""
    return list(_found.values())[-1:]
