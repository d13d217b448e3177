"""A real DDP model whose gradient shows whether anything else has touched its all-reduce."""

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.nn.parallel import DistributedDataParallel

from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed import collective, store


def ddp_engine(device="cpu"):
    """An engine that returns its batch. Its step checks the averaged gradient."""
    rank, world = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))

    def step(engine, batch):
        model.zero_grad()
        model(torch.tensor([rank + 1.0], device=device)).sum().backward()
        assert model.module.weight.grad.item() == (world + 1) / 2
        return batch

    return Engine(step)


def summary(windows):
    return [(window.iteration, window.losses, window.missing_ranks) for window in windows]


def watch_collectives(before=lambda nbytes: None):
    """Gives a list that gains the size of each of our collectives."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    sizes, all_gather = [], getattr(dist, name)

    def watched(everyone, mine, **options):
        before(mine.nbytes)
        all_gather(everyone, mine, **options)
        sizes.append(mine.nbytes)

    setattr(dist, name, watched)
    return sizes


def set_patience(seconds=20):
    """So that a busy machine can't put the ranks out of step. A roll call is held for every window."""
    store.Channel.patience = lambda channel: seconds
    collective._MOST_DOUBLINGS = 0


def keys_in_the_store():
    dist.barrier()
    count = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return count


def keys_left(before, allowed=0):
    """How many keys have been added. Background threads delete ours, so a busy machine gets time for that."""
    dist.barrier()
    wait_until(lambda: dist.distributed_c10d._get_default_store().num_keys() <= before + allowed, 10)
    return keys_in_the_store() - before
