"""A stand-in for a GPU, on which any wait of the training thread is an error.

Its tensors hold their numbers on the CPU. Like a real device's, a copy to the host without blocking holds garbage
until its event has been waited for. Registering it changes torch for good, so it needs a process of its own.
"""

import threading
import types

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map, tree_map_only

from ignite_trackers.core import flatten
from ignite_trackers.distributed import collective

if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
    pytest.skip("this torch can't have a device written in Python", allow_module_level=True)

# These read a number or a shape back from a real device.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "histc", "_unique2", "equal", "is_nonzero"}
_in_flight, _finishing = [], threading.Lock()
stats = types.SimpleNamespace(
    kernels=0, copies=0, buffers=0, events=0, collectives=0, waits=[], seconds=0.0, idle=False
)


def _wait(how):
    if threading.current_thread() is threading.main_thread():
        stats.waits.append(how)  # Noted and not raised, because the package turns errors into warnings.


class Standin(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="standin:0", **shape)
        self.numbers = inner
        return self

    def __repr__(self):
        return f"Standin({self.numbers})"

    def tolist(self):
        _wait("tolist")
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__.split(".")[0]
        if name in _WAITING or (name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])):
            _wait(name)
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return _to_host(args[0].numbers, kwargs.get("non_blocking"))
        if name == "copy_" and not isinstance(args[0], cls):
            return _to_host(args[1].numbers, args[2:] == (True,), args[0])
        if name == "copy_" and not (isinstance(args[1], cls) or args[2:] == (True,) or args[1].ndim == 0):
            _wait("a blocking copy to the device")
        elif name != "copy_":
            tree_map_only(torch.Tensor, lambda tensor: _check_device(func, tensor), args)
        stats.kernels += not func.is_view
        kwargs.pop("device", None)
        args_inside, kwargs_inside = tree_map(
            lambda item: item.numbers if isinstance(item, cls) else item, (args, kwargs)
        )
        result = func(*args_inside, **kwargs_inside)
        return args[0] if name.endswith("_") and not name.endswith("__") else tree_map_only(torch.Tensor, cls, result)


def _check_device(func, tensor):
    assert isinstance(tensor, Standin) or tensor.ndim == 0, f"{func} mixes devices"


def _to_host(inner, non_blocking, buffer=None):
    stats.copies += 1
    if not non_blocking:
        _wait("a blocking copy to the host")
        return inner.clone() if buffer is None else buffer.copy_(inner)
    stats.buffers += buffer is None
    garbage = torch.full_like(inner, 77) if buffer is None else buffer.fill_(77)
    _in_flight.append((garbage, inner.clone()))
    return garbage


class Event:
    def __init__(self, enable_timing=False):  # Like an Intel GPU's, it has no `blocking`.
        stats.events += 1
        self._copies, self._done = [], False

    def record(self, stream=None):
        self._copies, _in_flight[:] = _in_flight[:], []
        self._seconds, self._done = stats.seconds, False

    def query(self):
        if stats.idle:
            self._finish()
        return self._done

    def synchronize(self):
        _wait("synchronize")
        self._finish()

    def _finish(self):
        with _finishing:
            while self._copies:
                target, numbers = self._copies.pop()
                target.copy_(numbers)
            self._done = True

    def elapsed_time(self, end):
        assert self._done
        assert end._done
        return (end._seconds - self._seconds) * 1000


class Module(backend_registration._DummyBackendModule):
    Event = Event

    def Stream(self, device=None):
        return types.SimpleNamespace(wait_stream=lambda other: None)

    current_stream = Stream


def _all_gather(everyone, mine, group):
    """Gloo, with the stand-in's tensors, as NCCL has CUDA's."""
    stats.collectives += 1
    _all_gather_on_the_host(everyone.numbers, mine.numbers, group=group)


_all_gather_on_the_host = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)
_libraries = []


def install():
    """Gives a function that puts a tensor on the device."""
    backend_registration._setup_privateuseone_for_python_backend("standin", Module())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **_: Standin(torch.empty_strided(size, stride, dtype=dtype)),
        "PrivateUse1",
    )
    library.impl(
        "empty.memory_format", lambda size, dtype=None, **_: Standin(torch.empty(size, dtype=dtype)), "PrivateUse1"
    )
    flatten.PLAIN_TENSORS.add(Standin)
    collective.device_of = lambda group: torch.device("standin:0")
    torch.distributed.all_gather_single = _all_gather
    for name, value in {"is_initialized": True, "is_current_stream_capturing": False, "current_device": 0}.items():
        setattr(torch.cuda, name, lambda value=value: value)
    for name in ("max_memory_allocated", "memory_allocated", "memory_reserved"):
        setattr(torch.cuda, name, lambda device=None: 2**30)
    torch.cuda.Event, torch.cuda.get_device_name = Event, lambda device=None: "stand-in"
    torch.cuda.current_stream = lambda device=None: None
    torch.cuda.utilization = lambda device=None: 50
    return lambda data, **options: Standin(torch.as_tensor(data, **options))
