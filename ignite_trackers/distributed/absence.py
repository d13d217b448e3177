"""Whether a rank whose part of a window hasn't come is still worth waiting for.

Each rank keeps its `Status` up to date under `{exchange}/status/{rank}`, for the others to judge by.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Collection
from enum import Enum
from typing import Any, NamedTuple

from ignite_trackers.distributed.store import IN_STEP_SECONDS, Connection
from ignite_trackers.distributed.window import SharedWindow

# Without a collective of the job's, nothing shows whether a rank is only slow to start. Closing gives it this long.
_SECONDS_TO_ATTACH = 4.0
_MOST_STRIKES = 2


class Absence(Enum):
    """Why a rank's part isn't coming, as the warning says it."""

    NOT_ATTACHED = (
        "No answer from {who}. Most likely the reducer is not attached there: call setup_tracking, or attach the "
        "reducer, on every rank and not under `if rank == 0`, or pass local=True. If the ranks' step functions have "
        "different names, pass the same name=. If it is only slow to start, put a barrier before the run."
    )
    NOT_RUNNING = (
        "No answer from {who} within the reducer's {timeout:g} s. Most likely this engine doesn't run there, or not as "
        "often: run it on every rank, or pass local=True or local_evaluators=."
    )
    SKIPPED = (
        "This engine's run has no counterpart on {who}. Run it as often on every rank, or pass local=True or "
        "local_evaluators=."
    )
    LEFT = (
        "The reducer on {who} was closed before this window, as after an error, or because the engine never ran there."
    )
    LOST = "A window's part from {who} was lost on its way."
    SILENT = (
        "No answer from {who} within the reducer's {timeout:g} s. Most likely it has died or is stalled, as by a slow "
        "disk or data loader."
    )


class Status(NamedTuple):
    """A rank's run, the last window that it sent, and a pulse that changes as it trains. It has one once attached."""

    run: str = ""
    sent: int = 0
    pulse: Any = None
    has_left: bool = False


def status_key(exchange: str, member: int) -> str:
    return f"{exchange}/status/{member}"


def read_status(connection: Connection, exchange: str, member: int) -> Status | None:
    text = connection.peek(status_key(exchange, member))
    return Status(*json.loads(text)) if text else None


class Absences:
    """What one rank knows about the others of one exchange.

    Attributes:
        has_met: whether all ranks have been in step before.
        is_closing: whether the user is waiting for the last windows, to close the logger or to exit.
    """

    def __init__(self, exchange: str) -> None:
        self.has_met = self.is_closing = False
        self._exchange = exchange
        self._began = time.monotonic()
        self._statuses: dict[int, Status | None] = {}
        self._moved_at: dict[int, float] = {}
        self._absent: dict[int, Absence] = {}
        self._strikes: Counter[int] = Counter()

    def has_answered(self, member: int) -> None:
        self._absent.pop(member, None)
        self._strikes.pop(member, None)

    def likely_cause(self, member: int) -> Absence:
        """For a member that another reader has given up on."""
        has_run = self.has_met or (self._statuses.get(member) or Status()).run
        return self._absent.get(member, Absence.SILENT if has_run else Absence.NOT_RUNNING)

    def give_up(self, member: int, absence: Absence) -> None:
        """Later windows wait for it only briefly, until it shows itself again."""
        if absence not in (Absence.SKIPPED, Absence.LOST) and member not in self._absent:
            self._absent[member] = absence
            self._strikes[member] += 1

    def judge(
        self,
        connection: Connection,
        member: int,
        window: SharedWindow,
        number: int,
        later_runs: Collection[str],
        timeout: float,
    ) -> Absence | None:
        """None while the member's part of that `number` may still come."""
        status = self._read_status(connection, member, window)
        run, sent, _, has_left = status or Status()
        waited = time.monotonic() - window.began
        if run in later_runs:
            return Absence.SKIPPED
        if run == window.round.run and sent >= number:
            return Absence.LOST
        if member in self._absent:
            # It may be back, and only a moment behind. Waiting for that is free unless the user is waiting too.
            is_hurried = window.is_urgent or self.is_closing
            return self._absent[member] if is_hurried or waited > min(2 * IN_STEP_SECONDS, timeout) else None
        if has_left:
            return Absence.LEFT
        # A rank that is behind but moving, as with uneven shards, is waited for however far behind it is.
        is_overdue = min(waited, time.monotonic() - self._moved_at.get(member, -math.inf)) > timeout
        if status is None:
            had_its_chance = window.has_synced and waited > IN_STEP_SECONDS
            is_last_chance = self.is_closing and time.monotonic() > self._began + _SECONDS_TO_ATTACH
            return Absence.NOT_ATTACHED if is_overdue or had_its_chance or is_last_chance else None
        return self.likely_cause(member) if is_overdue else None

    def _read_status(self, connection: Connection, member: int, window: SharedWindow) -> Status | None:
        status = read_status(connection, self._exchange, member)
        run = status.run if status else ""
        if status != self._statuses.get(member):
            self._statuses[member] = status
            if run == window.round.run:
                self._moved_at[member] = time.monotonic()
            # A rank that is in another run every time counts its runs differently, and is not worth waiting for.
            if run == window.round.run or self._strikes[member] < _MOST_STRIKES:
                self._absent.pop(member, None)
        return status
