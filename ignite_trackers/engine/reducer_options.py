"""The reducer's options, and the warnings that a job's set-up doesn't fit them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine

from ignite_trackers.core.checks import check_function, check_name, check_seconds
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.ranks import is_distributed, launcher_info
from ignite_trackers.windows.batches import padding_sampler
from ignite_trackers.windows.outputs import OutputTransform
from ignite_trackers.windows.parser import Reductions


@dataclass(frozen=True)
class ReducerOptions:
    """The arguments of `DistributedReducer`. Making it checks them."""

    group: Any = None
    local: bool = False
    timeout: float = 60.0
    batch_size: Callable[[Any], Any] | None = None
    reductions: Mapping[str, str] | None = None
    strict: bool = False
    output_transform: OutputTransform | None = None
    name: str | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        check_seconds(self.timeout, "timeout")
        check_function(self.batch_size, "batch_size")
        check_function(self.output_transform, "output_transform")
        Reductions(self.reductions)
        if self.name is not None:
            check_name(self.name, "name")
        if self.group is not None and (self.local or not (hasattr(self.group, "rank") or self.group == -100)):
            raise ValueError("group must be a torch.distributed process group, and can't be combined with local=True")
        if self.backend not in (None, "gloo"):
            raise ValueError(f'backend must be "gloo", or None for that of the job, not {self.backend!r}')


def check_launch(errors: ErrorReporter) -> None:
    """For a reducer that has no process group."""
    if not is_distributed() and (job := launcher_info()).size > 1 and job.rank == 0:
        errors.report(
            "no process group",
            f"By {job.source} this is one of {job.size} processes, but torch.distributed isn't initialized, so the "
            "logged means cover this process alone. Call init_process_group (gloo will do) before the run. If the "
            "processes are separate runs, this needs no action.",
        )


def check_writer_in_group(group: Any, writer: int, errors: ErrorReporter) -> None:
    """Said by the writer, and by the group's first rank, since the writer may not come here at all."""
    if group is None or not is_distributed():
        return
    ranks = [] if group == dist.GroupMember.NON_GROUP_MEMBER else dist.get_process_group_ranks(group)
    if writer not in ranks and dist.get_rank() in (writer, *ranks[:1]):
        errors.report(
            "group",
            f"Rank {writer} writes the logs, but it isn't in the group=, so that group's means are logged nowhere. "
            f"Pass rank={ranks[0] if ranks else '<a rank of the group>'}.",
        )


def check_padding(engine: Engine, by_iteration: bool, errors: ErrorReporter) -> None:
    sampler = padding_sampler(engine.state.dataloader)
    # A few repeats do no harm in training, which has several epochs, or shuffles and logs by iteration.
    if sampler is not None and engine.state.max_epochs == 1 and not (by_iteration and sampler.shuffle):
        size = len(sampler.dataset)  # type: ignore[arg-type]
        errors.report(
            ("padding", size),
            f"DistributedSampler pads {size:,} samples to {sampler.total_size:,}, so {sampler.total_size - size} "
            "of them are counted twice in this evaluation. For exact results use "
            "sampler=range(rank, len(dataset), world_size): the reducer takes uneven shards.",
        )


def check_writer(rank: int, errors: ErrorReporter) -> None:
    """Slurm and MPI also start processes that have nothing to do with each other, and each of those needs a log."""
    job = launcher_info()
    if not is_distributed() and job.rank != rank and job.source.startswith(("SLURM", "OMPI", "MV2", "PMI")):
        errors.report(
            "writer",
            f"By {job.source} this process is rank {job.rank} of a job, so it writes nothing and leaves that to rank "
            f'{rank}. If it is a run of its own, pass rank=int(os.environ["{job.source}"]).',
        )
