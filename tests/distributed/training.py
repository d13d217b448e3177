"""A real DDP model whose gradient shows whether anything else has touched its all-reduce."""

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.nn.parallel import DistributedDataParallel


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
