"""A window that this rank has closed, and to which the other ranks' parts have yet to come."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.threads import Latch
from ignite_trackers.windows.stats import MetricStats, Piece
from ignite_trackers.windows.window import Window

IN_STEP_SECONDS = 1.0  # Ranks that are further apart than this are out of step.
_SECONDS_FOR_THE_COLLECTIVE = 0.5
_SECONDS_BETWEEN_CHECKS = 0.1

Parts = Sequence[MetricStats | None]


class Round(NamedTuple):
    """Which window it is. The ranks' windows of the same number in the same run belong together."""

    run: str
    number: int
    is_last: bool = False

    @property
    def name(self) -> str:
        return f"{self.run}/{self.number}"


class Delivery(NamedTuple):
    """The ranks' parts, which aren't unpacked until someone reads them."""

    read: Callable[[], Parts]
    ready: Callable[[], bool] = lambda: True


class SharedWindow(Window):
    """A window of several ranks. Our threads fill it in.

    Args:
        on_wait: called now and then while a reader waits. It may deliver the window.
        settle: waits for all windows of the exchange.

    Attributes:
        began: when this rank's part was there to be sent.
        is_wanted, is_urgent: whether someone will read it, and whether the user is waiting for it.
        has_synced: whether the job has run a collective since the reducer was attached.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        round: Round,
        iteration: int,
        ranks: Sequence[int],
        own_rank: int,
        on_wait: Callable[["SharedWindow"], None],
        settle: Callable[[], None],
    ) -> None:
        super().__init__(pieces, iteration, ranks, own_rank)
        self._settle = settle
        self.round = round
        self.began = time.monotonic()
        self.is_wanted = self.is_urgent = self.has_synced = False
        self._on_wait = on_wait
        self._deliveries: dict[None, Delivery] = {}
        self._decided = Latch()
        self._arrived = Latch()

    def mark_late(self) -> None:
        self._decided.open()

    def deliver(self, delivery: Delivery, iteration: int = 0) -> None:
        """The first delivery counts."""
        if self._deliveries.setdefault(None, delivery) is delivery:
            self.iteration = max(self.iteration, iteration)
            self._arrived.open()
            self._decided.open()

    def alone(self, member: int, size: int) -> Delivery:
        """This rank's part, with all others missing."""
        return Delivery(super()._stats_of_each_rank, super().ready)

    def wait_for_device(self) -> None:
        if not super().ready():
            self.own_stats()
            self.began = time.monotonic()

    def settle(self) -> None:
        self._settle()

    def has_arrived(self) -> bool:
        return self._arrived.is_open

    def is_late(self) -> bool:
        if not self._decided.is_open:
            self.wait_for_device()
            self._decided.wait(self.began + IN_STEP_SECONDS + _SECONDS_FOR_THE_COLLECTIVE - time.monotonic())
        return not self.has_arrived()

    def ready(self) -> bool:
        return self.has_arrived() and self._deliveries[None].ready()

    def want(self) -> None:
        self.is_wanted = True
        if not self.has_arrived():
            self._on_wait(self)

    def wait(self) -> None:
        self.wait_up_to(math.inf)

    def wait_up_to(self, seconds: float) -> bool:
        """Whether it arrived in time."""
        deadline = time.monotonic() + seconds
        while not self.has_arrived() and time.monotonic() < deadline:
            self.want()
            self._arrived.wait(_SECONDS_BETWEEN_CHECKS)
        return self.has_arrived()

    def _stats_of_each_rank(self) -> Parts:
        self.is_urgent |= not isinstance(threading.current_thread(), BackgroundThread)
        self.wait()
        return self._deliveries[None].read()
