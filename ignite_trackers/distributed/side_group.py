"""The process group that logging uses, apart from the job's own, so that it can never pair with a gradient."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ignite_trackers.core.device import as_bytes, training_gpu, upload
from ignite_trackers.distributed.store import SealedStore
from ignite_trackers.distributed.wire import Packet

HOST = torch.device("cpu")

# NCCL's watchdog ends the process when a collective times out, so it gets no chance to. We keep the time ourselves.
_NEVER = timedelta(days=365)
_DESCRIPTORS_PER_RANK = 4  # The job's group and ours take one each, and the store's host two more.


def buffer_device(group: Any) -> torch.device:
    """The training's GPU if the group uses NCCL, else the CPU."""
    if "nccl" in str(dist.get_backend_config(group)) and torch.cuda.is_available():
        bound: torch.device | None = getattr(group, "bound_device_id", None)
        return bound or torch.device("cuda", training_gpu() or torch.cuda.current_device())
    return HOST


def has_room_for_gloo(size: int) -> bool:
    """Gloo opens a socket to each peer, which must not use up the files that a large job may open."""
    return not hasattr(os, "sysconf") or not 0 < os.sysconf("SC_OPEN_MAX") < _DESCRIPTORS_PER_RANK * size


class SideProcessGroup:
    """A backend built directly over the store. `new_group` would need every rank, and break if one is missing."""

    def __init__(self, name: str, store: Any, position: int, size: int, device: torch.device, timeout: float) -> None:
        self.name = name
        self._size = size
        self._device = device
        store = dist.PrefixStore(f"{name}/side group", store)  # type: ignore[attr-defined]
        self._store = store if device == HOST else SealedStore(store)  # The backend doesn't keep a Python store alive.
        backend = _connect(self._store, position, size, device, timedelta(seconds=timeout))
        self._backends = [backend]
        # Also at exit: a backend that outlives the interpreter can abort the process from its own threads.
        self._doubts: list[bool] = []
        self._finalizer = weakref.finalize(self, _disconnect, self._backends, self._doubts, os.getpid())

    def distrust(self) -> None:
        """A member may be gone, so that an orderly shutdown could wait for it without end."""
        self._doubts[:] = [True]

    def abort(self) -> None:
        """End it, and so free a stream that waits in its collective."""
        self.distrust()
        self._finalizer()

    def all_gather(self, packet: Packet, nbytes: int, timeout: float) -> torch.Tensor:
        """Every member's packet, padded to `nbytes`. As bytes they pass NCCL's check for NaN, if that is on."""
        padding = bytes(nbytes - packet.nbytes)
        mine = upload(torch.frombuffer(bytearray(packet.head + padding), dtype=torch.uint8), self._device)
        if packet.tensors:
            mine = as_bytes([mine[: len(packet.head)], *packet.tensors, mine[len(packet.head) :]])
        everyone = mine.new_empty((self._size, nbytes))
        _all_gather(self._backends[0], everyone, mine, timeout)
        return everyone


def _all_gather(backend: Any, everyone: torch.Tensor, mine: torch.Tensor, timeout: float) -> None:
    """The public functions of torch.distributed take only groups that all ranks made together."""
    c10d: Any = dist.distributed_c10d
    if mine.is_cpu:  # Gloo's all-gather goes round a ring, one rank after another. This gives the same in one step.
        options = c10d.AllToAllOptions()
        options.timeout = timedelta(seconds=timeout)
        work = backend.alltoall_base(everyone, mine.expand_as(everyone).contiguous(), [], [], options)
    else:
        work = backend._allgather_base(everyone.view(-1), mine, c10d.AllgatherOptions())
    if work:
        # On NCCL this holds the training's stream and not the host. So the next gradient's all-reduce can't run beside
        # our collective, which could deadlock.
        work.wait()


def _connect(store: Any, position: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    backends: Any = dist
    if device == HOST:
        return backends.ProcessGroupGloo(store, position, size, timeout)
    options = backends.ProcessGroupNCCL.Options()
    options._timeout = _NEVER
    backend = backends.ProcessGroupNCCL(store, position, size, options)
    with torch.cuda.device(device):
        backend.eager_connect_single_device(device)  # Here, under the caller's deadline, not in the first collective.
    return backend


def _disconnect(backends: list[Any], doubts: list[bool], owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has none of the threads that the backend would wait for.
        backend = backends.pop()
        names = ("abort", "_shutdown") if doubts else ("shutdown", "_shutdown")  # The second in older releases.
        if end := getattr(backend, names[0], None) or getattr(backend, names[1], None):
            end()
