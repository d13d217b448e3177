"""A window's collective, for ranks that a roll call has found in step."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ignite_trackers.core.device import HostCopy
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.channel import Channel
from ignite_trackers.distributed.rendezvous import Verdict
from ignite_trackers.distributed.side_group import HOST, SideProcessGroup, has_room_for_gloo
from ignite_trackers.distributed.store import Connection
from ignite_trackers.distributed.window import Delivery, Parts, SharedWindow


class _InFlight(NamedTuple):
    copy: HostCopy
    deadline: float
    failed: list[bool]


class Collective:
    """One exchange's collectives on one device. A call raises `RuntimeError` or `OSError` if the side group fails."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.device = device
        self.in_flight: deque[_InFlight] = deque()
        self._channel = channel
        if device == HOST and not has_room_for_gloo(len(channel.ranks)):
            channel.side_groups[device] = None

    @property
    def side_group_name(self) -> str | None:
        """As a `Request` has it."""
        if self.device not in self._channel.side_groups:
            return ""
        side_group = self._channel.side_groups[self.device]
        return side_group.name if side_group else None

    def connect(self, connection: Connection, verdict: Verdict, timeout: float) -> None:
        channel = self._channel
        if self.side_group_name != verdict.side_group:
            self.distrust()
            channel.side_groups[self.device] = None  # If it can't be made, the windows go through the store for good.
            channel.side_groups[self.device] = SideProcessGroup(
                verdict.side_group, connection.store, channel.member, len(channel.ranks), self.device, timeout
            )

    def run(
        self,
        window: SharedWindow,
        packet: wire.Packet,
        verdict: Verdict,
        names: Mapping[str, wire.Keys] | None,
        timeout: float,
    ) -> None:
        """Deliver the window. `names` is None on a rank that will never read it."""
        channel = self._channel
        alone = window.alone(channel.member, len(channel.ranks))
        side_group = channel.side_groups.get(self.device)
        if side_group is None:
            raise RuntimeError("the ranks' logging group is gone")
        everyone = side_group.all_gather(packet, verdict.nbytes, timeout)
        failed: list[bool] = []
        # One byte is enough to see when a device has got through the collective.
        copy = None if self.device == HOST else HostCopy(everyone[0, :1] if names is None else everyone)
        on_host = everyone.numpy() if copy is None else None
        if copy:
            self.in_flight.append(_InFlight(copy, time.monotonic() + timeout, failed))

        def read() -> Parts:
            rows = copy.read() if copy else on_host
            if failed or names is None or rows is None:
                return alone.read()
            return [wire.unpack([row], names) for row in rows]

        window.deliver(
            alone if names is None else Delivery(read, copy.ready if copy else alone.ready), verdict.iteration
        )

    def is_overdue(self) -> bool:
        """Whether a device is stuck in one. Those in flight then fail, and their buffers aren't read."""
        while self.in_flight and self.in_flight[0].copy.ready():
            self.in_flight.popleft()
        if not self.in_flight or time.monotonic() < self.in_flight[0].deadline:
            return False
        while self.in_flight:
            self.in_flight.popleft().failed.append(True)
        return True

    def distrust(self) -> None:
        if side_group := self._channel.side_groups.get(self.device):
            side_group.distrust()

    def abort(self) -> None:
        """After a failure the side group is dead on every rank. The next round that is in step makes a new one."""
        if side_group := self._channel.side_groups.get(self.device):
            del self._channel.side_groups[self.device]
            side_group.abort()
