"""Where this process stands in the job. Nothing here talks to another rank."""

import contextlib
import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

# What launchers set for the rank and for the number of ranks: torchrun, Horovod, Open MPI, MVAPICH, MPICH and Slurm.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_IGNITE_BACKENDS = ("horovod", "xla-tpu")


class LauncherInfo(NamedTuple):
    """This process among those that a launcher started. `source` says how that is known."""

    rank: int = 0
    size: int = 1
    source: str = ""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def launcher_info() -> LauncherInfo:
    """For a process without a process group."""
    # Ignite's public functions first look for a backend, which is a collective if it didn't start the group.
    backend = getattr(sys.modules.get("ignite.distributed.utils"), "_model", None)
    if backend is not None and backend.backend() in _IGNITE_BACKENDS:
        return LauncherInfo(backend.get_rank(), backend.get_world_size(), f"Ignite's {backend.backend()} backend")
    for rank_name, size_name in _VARIABLES:
        rank = os.environ.get(rank_name, "")
        size = os.environ.get(size_name, "")
        # A batch script has Slurm's variables too, but it is one process, however many tasks were allocated.
        is_batch_script = rank_name == "SLURM_PROCID" and "SLURM_STEP_ID" not in os.environ and rank == "0"
        if rank.isdecimal() and size.isdecimal() and not is_batch_script:
            return LauncherInfo(int(rank), int(size), rank_name)
    return LauncherInfo()


def global_rank() -> int:
    """Also right before `init_process_group`, and in a job that has no process group."""
    return dist.get_rank() if is_distributed() else launcher_info().rank


def resolve_group(group: Any, local: bool = False) -> Any:
    """The process group to combine over, or None if this process is on its own."""
    if local or not is_distributed() or group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    group = group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def collectives_on(group: Any) -> dict[str, int]:
    """How many collectives this rank has launched on the group, by the type of device, from torch's private count."""
    counts = {}
    for device in getattr(group, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):  # Only NCCL, gloo and UCC keep it.
            counts[device.type] = group._get_backend(device)._get_sequence_number_for_group()
    return counts


def collectives_so_far(group: Any) -> int:
    """On the group and on the default one."""
    return sum(collectives_on(group).values()) + sum(collectives_on(dist.group.WORLD).values())
