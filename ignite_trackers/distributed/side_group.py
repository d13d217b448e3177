"""The process group that logging uses, apart from the job's own, so that it can never pair with a gradient."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ignite_trackers.core.device import HostCopy, stream_module, to_device
from ignite_trackers.core.gpu import training_gpu
from ignite_trackers.metrics.stats import MetricKey, MetricStats, combine, empty_stats

_HOST = torch.device("cpu")
_NOT_ARRIVED = -1.0


def buffer_device(group: Any) -> torch.device:
    """The training's GPU if the group uses NCCL, else the CPU."""
    if "nccl" in str(dist.get_backend_config(group)) and torch.cuda.is_available():
        bound: torch.device | None = getattr(group, "bound_device_id", None)
        return bound or torch.device("cuda", training_gpu() or torch.cuda.current_device())
    return _HOST


class SideProcessGroup:
    """A backend built directly over the store. `new_group` would need every rank, and break if one is missing."""

    def __init__(self, store: Any, position: int, size: int, device: torch.device, timeout: float) -> None:
        self._position = position
        self._size = size
        self._device = device
        self._backends = [_connect(store, position, size, device, timedelta(seconds=timeout))]
        # Also at exit: a backend that outlives the interpreter can abort the process from its own threads.
        self._doubts: list[bool] = []
        weakref.finalize(self, _disconnect, self._backends, self._doubts, os.getpid())
        streams = stream_module(device)
        # A stream of its own keeps the wait for the slowest rank out of the training's queue.
        self._stream = streams and streams.Stream(device)

    def distrust(self) -> None:
        """A member may be gone, so that an orderly shutdown could wait for it without end."""
        self._doubts[:] = [True]

    def all_gather(self, stats: list[MetricStats], keys: tuple[MetricKey, ...], timeout: float) -> HostCopy:
        """Every member's statistics, as (members, FIELDS, keys), in one collective."""
        mine = self._pack(stats, keys)
        # If NCCL gives up in the background, what is left in the buffer shows whose part is missing.
        everyone = mine.new_full((self._size, *mine.shape), _NOT_ARRIVED)
        everyone[self._position] = mine
        with self._side_stream(mine, everyone):
            _all_gather(self._backends[0], everyone, mine, timeout)
            return HostCopy(everyone)

    def _pack(self, stats: list[MetricStats], keys: tuple[MetricKey, ...]) -> torch.Tensor:
        if self._device == _HOST:
            stats = [part.on_host() for part in stats]
        else:
            stats = [MetricStats(part.keys, self._move(part.array)) for part in stats]
        return self._move(combine(stats).arranged(keys) if stats else empty_stats(len(keys))).contiguous()

    def _move(self, stats: Any) -> torch.Tensor:
        return stats.to(self._device) if isinstance(stats, torch.Tensor) else to_device(stats, self._device)

    @contextlib.contextmanager
    def _side_stream(self, *tensors: torch.Tensor) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        streams = stream_module(self._device)
        self._stream.wait_stream(streams.current_stream(self._device))
        for tensor in tensors:
            tensor.record_stream(self._stream)
        with streams.stream(self._stream):
            yield


def _all_gather(backend: Any, everyone: torch.Tensor, mine: torch.Tensor, timeout: float) -> None:
    """The public functions of torch.distributed take only groups that all ranks made together."""
    options = dist.distributed_c10d.AllToAllOptions() if mine.is_cpu else dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
    options.timeout = timedelta(seconds=timeout)
    if mine.is_cpu:  # Gloo's all-gather goes round a ring, one rank after another. This gives the same in one step.
        work = backend.alltoall_base(everyone, mine.expand_as(everyone).contiguous(), [], [], options)
    else:
        work = backend._allgather_base(everyone.view(-1), mine.view(-1), options)
    if work:
        work.wait()  # On NCCL this holds the stream and not the host.


def _connect(store: Any, position: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    backends: Any = dist
    if device == _HOST:
        return backends.ProcessGroupGloo(store, position, size, timeout)
    options = backends.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # Read once, by the constructor. By default NCCL's watchdog ends the process when a collective times out.
    with _environment(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_PROPAGATE_ERROR="0"
    ):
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


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
