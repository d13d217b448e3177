"""Where this process stands in the job. Nothing here talks to another rank."""

import os
from typing import Any

import torch.distributed as dist


def is_distributed() -> bool:
    # Never ask Ignite: with a group that it did not start, its first answer is a collective.
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    """Also right before `init_process_group`, under a launcher that sets RANK and WORLD_SIZE."""
    if is_distributed():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "WORLD_SIZE" in os.environ else 0


def resolve_group(group: Any, local: bool = False) -> Any:
    """The process group to combine over, or None if this process is on its own."""
    if local or not is_distributed() or group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    group = group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None
