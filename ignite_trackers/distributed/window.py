"""A window that this rank has closed, and to which the other ranks' parts have yet to come."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ignite_trackers.core.callers import in_background
from ignite_trackers.core.threads import Latch
from ignite_trackers.distributed.store import IN_STEP_SECONDS
from ignite_trackers.windows.stats import MetricStats, Piece
from ignite_trackers.windows.window import Window

_SECONDS_BETWEEN_CHECKS = 0.1


class Round(NamedTuple):
    """Which window it is. The ranks' windows of the same number in the same run belong together."""

    run: str
    number: int
    is_last: bool = False

    @property
    def name(self) -> str:
        return f"{self.run}/{self.number}"


class Arrival(NamedTuple):
    """The ranks' parts by their position in the group, which aren't unpacked until someone reads them."""

    read: Callable[[], dict[int, MetricStats]] = dict
    ready: Callable[[], bool] = lambda: True


class SharedWindow(Window):
    """A window of several ranks.

    Attributes:
        began: when this rank's part was there to be sent.
        is_wanted, is_urgent: whether someone will read it, and whether the user is waiting for it.
        is_known_late: whether the ranks were out of step when it closed.
        has_synced: whether the job has run a collective since the reducer was attached.
        last_iteration: the furthest that its `iteration` may move on.
        on_wait, on_settle: set by the exchange. The first is called now and then while a reader waits.
    """

    def __init__(self, pieces: Sequence[Piece], round: Round, iteration: int, ranks: list[int], member: int) -> None:
        super().__init__(pieces, iteration, ranks, ranks[member])
        self.round = round
        self.began = time.monotonic()
        self.is_wanted = self.is_urgent = self.is_known_late = self.has_synced = False
        self.last_iteration: float = math.inf
        self.on_wait: Callable[[SharedWindow], object] = id
        self.on_settle: Callable[[], object] = tuple
        self._member = member
        self._arrivals: dict[None, tuple[Arrival, int]] = {}  # `setdefault` is atomic, so the first one stays.
        self._arrived = Latch()

    def deliver(self, arrival: Arrival | None = None, iteration: int = 0) -> None:
        """The first delivery counts. Without an `arrival`, all other ranks are missing."""
        _, iteration = self._arrivals.setdefault(None, (arrival or Arrival(), iteration))
        self.iteration = int(max(self.iteration, min(iteration, self.last_iteration)))
        self._arrived.open()

    def wait_for_device(self) -> None:
        if not super().ready():
            self.own_stats()
            self.began = time.monotonic()

    def has_arrived(self) -> bool:
        return self._arrived.is_open

    def ready(self) -> bool:
        return self.has_arrived() and super().ready() and self._arrivals[None][0].ready()

    def turns_out_late(self) -> bool:
        if not self.has_arrived() and not self.is_known_late:
            self.wait_for_device()
            self.wait_up_to(self.began + IN_STEP_SECONDS - time.monotonic())
        return not self.has_arrived()

    def want(self) -> None:
        self.is_wanted = True
        if not self.has_arrived():
            self.on_wait(self)

    def wait(self) -> None:
        self.wait_up_to(math.inf)

    def wait_up_to(self, seconds: float) -> bool:
        """Whether it arrived in time."""
        deadline = time.monotonic() + seconds
        while not self.has_arrived() and time.monotonic() < deadline:
            self.want()
            self._arrived.wait(min(_SECONDS_BETWEEN_CHECKS, deadline - time.monotonic()))
        return self.has_arrived()

    def settle(self) -> None:
        self.on_settle()

    def _stats_of_each_rank(self) -> Sequence[MetricStats | None]:
        self.is_urgent |= not in_background()
        self.wait()
        parts = self._arrivals[None][0].read()
        own = parts.get(self._member) or self.own_stats()
        return [own if member == self._member else parts.get(member) for member in range(len(self.ranks))]
