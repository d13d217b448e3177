"""A window's all-gather on the job's own process group, and when it can be shown to be safe.

Collectives pair up by their order on a group, and NCCL deadlocks if ranks launch those of different groups in different
orders. Ours is safe if every rank launches it at the same point of all those orders. The roll call shows that, by
comparing for each group how many collectives its members have launched. All that were launched before ours then have
their partners launched before ours too, so nothing that we wait for can be waiting for us.

`find_obstacle` names the cases in which those counts can't show it. The window then goes through the store.
"""

import functools
import os
import sys
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.device import HostCopy, as_bytes, is_capturing, training_gpu, upload
from ignite_trackers.core.ranks import collectives_on
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.mailbox import Mailbox
from ignite_trackers.distributed.roll_call import OFF, Request, RollCall, Verdict, keys_of_roll_call
from ignite_trackers.distributed.store import Channel, Connection
from ignite_trackers.distributed.window import Arrival, Round, SharedWindow
from ignite_trackers.windows.stats import MetricStats, fold_pieces

Counts = dict[Any, dict[str, int]]

_LEAST_PATIENCE = 0.02
_MOST_DOUBLINGS = 7
_LIBRARIES_WITH_HARMLESS_THREADS = (
    *("torch.utils.data.", "torch._inductor.", "multiprocessing.queues", "multiprocessing.resource_sharer", "tqdm."),
    *(
        "tensorboard",
        "wandb.",
        "sentry_sdk.",
        "mlflow.",
        "clearml.",
        "ipykernel.",
        "IPython.",
        "zmq.",
        "ignite_trackers.",
    ),
)


class Collectives:
    """The roll calls and collectives of one exchange. After a miss it tries ever more rarely.

    Attributes:
        verdict: that of the last roll call.
    """

    def __init__(
        self, group: "weakref.ref[Any]", channel: Channel, mailbox: Mailbox, names: wire.Names, is_store_only: bool
    ) -> None:
        self.verdict = Verdict(in_step=True)
        self._group = group
        self._channel = channel
        self._mailbox = mailbox
        self._names = names
        self._obstacle = 'backend="gloo"' if is_store_only else ""
        self._misses = 0  # The roll calls in a row that were called off, or had an obstacle.

    def attempt(self, window: SharedWindow, may_be_read: bool, by_clock: bool, timeout: float) -> None:
        """Deliver the window if there can be a collective, and note its `way`."""
        channel = self._channel
        group = self._group()
        window.way = f"store, since {self._obstacle or self.verdict.obstacle or OFF.obstacle}"
        # Windows by the clock have to find out when the ranks are in step again, even if no collective follows.
        is_useful = not self._obstacle or (by_clock and not self.verdict.in_step)
        if not (is_useful and self._is_due(window.round) and group is not None and channel.is_usable()):
            return
        counts = count_collectives()
        if group not in counts:
            window.way = "store, since the process group has been destroyed"
            return
        device = device_of(group)
        obstacle = self._obstacle or find_obstacle(group, device, window.tensors, counts)
        packet = wire.pack([] if obstacle else window.pieces)
        by_name = {each.group_name: count for each, count in counts.items()}
        place = window.round.is_last
        request = Request(channel.member, place, obstacle, by_name, window.iteration, packet.nbytes, [*packet.names])
        call = RollCall(window.round.name, request, len(channel.ranks))
        gather = _AllGather(group, device, packet)
        names: dict[str, wire.Keys] = {}

        def attend(connection: Connection) -> None:
            self._names.publish(connection, packet.names)
            call.attend(connection, functools.partial(on_verdict, connection))
            if not call.verdict.obstacle:
                self._mailbox.release(connection, window.round, has_parts=False)

        def on_verdict(connection: Connection) -> None:
            if not call.verdict.obstacle and not call.verdict.digests:
                self._mailbox.let_others_finish(connection, window.round)
            elif not call.verdict.obstacle and may_be_read:
                names.update(self._names.look_up(connection, call.verdict.digests) or {})

        def launch() -> None:
            window.way = "nccl" if device.type == "cuda" else "gloo"
            if call.verdict.digests:
                gather.launch(call.verdict.nbytes)
                window.deliver(gather.arrival(names), call.verdict.iteration)
            else:
                window.deliver(Arrival(lambda: dict.fromkeys(range(len(channel.ranks)), fold_pieces([]))))

        self._hold(call, timeout, attend, launch)
        self._misses = self._misses + 1 if call.verdict.obstacle else 0
        if call.verdict.obstacle:
            window.way = f"store, since {call.verdict.obstacle}"

    def agree(self, round: Round, plan: Any, timeout: float) -> Any:
        """The first rank's plan, or None if the ranks are out of step."""
        channel = self._channel
        call = RollCall(round.name, Request(channel.member, "plan", "it has no window", plan=plan), len(channel.ranks))

        def attend(connection: Connection) -> None:
            call.attend(connection)
            if call.verdict.in_step:
                self._mailbox.release(connection, round, has_parts=False)
            else:
                self._mailbox.keep_track_of(*keys_of_roll_call(round.name))

        if channel.is_usable():
            self._hold(call, timeout, attend, tuple)
        self.verdict = call.verdict._replace(obstacle="") if call.verdict.in_step else OFF
        self._misses += not call.verdict.in_step
        return call.verdict.plan

    def _is_due(self, round: Round) -> bool:
        """At rounds that each rank can work out alone. Not at the interpreter's exit, when no thread can start."""
        rounds_between_tries = 2 ** min(self._misses + 1, _MOST_DOUBLINGS) if self._misses else 1
        return zlib.crc32(round.name.encode()) % rounds_between_tries == 0 and threading.main_thread().is_alive()

    def _hold(
        self, call: RollCall, timeout: float, attend: Callable[[Connection], object], launch: Callable[[], object]
    ) -> None:
        call.hold(self._channel, min(max(self._channel.patience(), _LEAST_PATIENCE), timeout / 2), attend, launch)
        if call.is_overdue:
            self._mailbox.keep_track_of(*keys_of_roll_call(call.name))
        self.verdict = call.verdict
        self._mailbox.absences.has_met |= call.verdict.in_step


def device_of(group: Any) -> torch.device:
    """The training's GPU if the group uses NCCL, else the CPU."""
    if "nccl" in str(dist.get_backend_config(group)) and torch.cuda.is_available():
        bound: torch.device | None = getattr(group, "bound_device_id", None)
        gpu = training_gpu()
        return bound or torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)
    return torch.device("cpu")


def count_collectives() -> Counts:
    """Those that this rank has launched on each of its groups. Only torch's private registry lists the groups."""
    return {group: collectives_on(group) for group in list(dist.distributed_c10d._world.pg_names)}


def find_obstacle(group: Any, device: torch.device, tensors: list[torch.Tensor], counts: Counts) -> str:
    """Why this rank must not launch a collective on `group` now, or "" if it may."""
    if not counts.get(group):
        return "the backend doesn't count its collectives"
    size = dist.get_world_size()
    # A member could be waiting for an outsider, and that one for a member that is waiting for us.
    if group.size() < size:
        return "the group is only a part of the job"
    if device.type == "cpu" and "cpu:gloo" not in str(dist.get_backend_config(group)):
        return "the backend is neither NCCL nor gloo"
    # NCCL, unlike gloo, doesn't count sends and receives. Those of a pipeline's stages may be in flight.
    has_stages = "torch.distributed.pipelining" in sys.modules or any(1 < other.size() < size for other in counts)
    if device.type != "cpu" and has_stages:
        return "a subgroup or a pipeline may have sends in flight"
    if device.type == "cuda" and not counts[group].get("cuda"):  # Ours would connect it, for hundreds of MB.
        return "the job hasn't used NCCL yet"
    if device.type == "cuda" and not (tensors or _is_surely_the_jobs(device, group)):
        return "nothing shows which GPU the group uses"
    if any(tensor.device != device for tensor in tensors):
        return "some numbers are on another device than the group's"
    if is_capturing():
        return "a CUDA graph is being captured"
    if thread := _thread_that_may_launch():
        return f"the thread {thread!r} may launch collectives"
    return ""


def _is_surely_the_jobs(device: torch.device, group: Any) -> bool:
    """On another GPU than its own, NCCL would wait for a new communicator that the other ranks never make."""
    is_bound = getattr(group, "bound_device_id", None) is not None
    return is_bound or torch.cuda.device_count() == 1 or os.environ.get("LOCAL_RANK") == str(device.index)


def _thread_that_may_launch() -> str:
    """Any other thread could launch one between the count and ours, unless it belongs to a library that never does."""
    frames = sys._current_frames()
    # A frame that held itself would keep all its callers' variables, a GPU's tensors too, until the next collection.
    del frames[threading.get_ident()]
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame and not isinstance(thread, BackgroundThread):
            modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
            outermost = next((module for module in reversed(modules) if module != "threading"), "")
            if not outermost.startswith(_LIBRARIES_WITH_HARMLESS_THREADS):
                return thread.name
    return ""


class _AllGather:
    """Every rank's packet, padded to one size. As bytes they pass NCCL's check for NaN, if that is on."""

    def __init__(self, group: Any, device: torch.device, packet: wire.Packet) -> None:
        self._everyone: torch.Tensor | None = None
        self._group = group
        self._device = device
        self._packet = packet
        self._count_before: dict[str, int] | None = None

    def launch(self, nbytes: int) -> None:
        """A second call launches only if the first was interrupted before it could."""
        count = collectives_on(self._group)
        if self._count_before not in (None, count):
            return
        self._count_before = count
        head = self._packet.head
        padded = bytearray(head + bytes(nbytes - self._packet.nbytes))
        mine = upload(torch.frombuffer(padded, dtype=torch.uint8), self._device)
        if self._packet.tensors:
            mine = as_bytes([mine[: len(head)], *self._packet.tensors, mine[len(head) :]])
        everyone = mine.new_empty(self._group.size() * nbytes)
        # On NCCL this holds the training's stream, and not the host. torch 2.13 has renamed it.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(everyone, mine, group=self._group)
        self._everyone = everyone.view(-1, nbytes)

    def arrival(self, names: dict[str, wire.Keys]) -> Arrival | None:
        """None on a rank that will never read it, and if Ctrl-C has come between the launch and its end."""
        if self._everyone is None or not names:
            return None
        copy = HostCopy(self._everyone)

        def read() -> dict[int, MetricStats]:
            return {member: wire.unpack([row], names) for member, row in enumerate(copy.read())}

        return Arrival(read, copy.ready)
