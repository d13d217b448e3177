"""The way through the store: each rank leaves its part of a window there, and those that read the window fetch them.

{run}/{number}/{rank}      a part, or a mark that the readers have given up on it. Whichever is set first stays.
{run}/{number}/released    how many ranks are done with the window. The last of them deletes its keys.
{run}/end/{rank}           the number of the rank's last window in that run
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ignite_trackers.core.device import Array
from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.absence import Absence, Absences
from ignite_trackers.distributed.roll_call import keys_of_roll_call
from ignite_trackers.distributed.store import IN_STEP_SECONDS, Connection
from ignite_trackers.distributed.window import Arrival, Round, SharedWindow
from ignite_trackers.windows.stats import MetricStats

_GIVEN_UP = b"given up"
_ITERATION_BYTES = 8
_ENDS_THE_RUN = 2**32  # Added to the count of releases by each rank for which the window is the last.
# A window that a missing rank never releases is deleted once it is older than the timeout and beyond these limits.
_MOST_KEPT = 1000
_MOST_KEPT_BYTES = 2**25
_TIMEOUTS_FOR_A_WINDOW = 10  # How long the slowest rank may take over a window, if the others are that far ahead.


@dataclass
class _Expected:
    """A window of this rank's, and what has been fetched for it."""

    window: SharedWindow
    awaited: deque[int]
    iteration: int = 0
    packets: defaultdict[int, list[Array]] = field(default_factory=lambda: defaultdict(list))
    missing: dict[int, Absence] = field(default_factory=dict)


class Mailbox:
    """One rank's side of one exchange. The sender posts, and the collector fetches.

    Args:
        on_missing: called with the members that a window lacks, and why.
    """

    def __init__(
        self,
        exchange: str,
        member: int,
        size: int,
        names: wire.Names,
        on_missing: Callable[[dict[int, Absence]], None],
    ) -> None:
        self.absences = Absences(exchange)
        self._name = exchange
        self._last_released: tuple[bytes | None, float] = (None, time.monotonic())
        self._member = member
        self._size = size
        self._names = names
        self._on_missing = on_missing
        self._expected: deque[_Expected] = deque()
        self._unreleased: deque[tuple[float, list[str]]] = deque()
        self._runs: list[str] = []
        self._lingering: tuple[str, float] | None = None

    def windows(self) -> list[SharedWindow]:
        return [expected.window for expected in list(self._expected)]

    def has_work(self) -> bool:
        return len(self._expected) > 1 or any(window.is_wanted for window in self.windows())

    def is_busy(self) -> bool:
        return self.has_work() or self._lingering is not None

    def is_behind(self) -> bool:
        """Whether an earlier window is late."""
        oldest = self.windows()[:1]
        return any(window.is_wanted and time.monotonic() > window.began + IN_STEP_SECONDS for window in oldest)

    def post(self, connection: Connection, window: SharedWindow, may_be_read: bool, timeout: float) -> bool:
        """False if the others have already given up on this rank's part."""
        round = window.round
        packet = wire.pack([window.own_stats()])
        self._names.publish(connection, packet.names)
        data = window.iteration.to_bytes(_ITERATION_BYTES, "little", signed=True) + packet.head
        part = f"{round.name}/{self._member}"
        is_accepted = connection.set_once(part, data) != _GIVEN_UP
        self.keep_track_of(part, f"{round.name}/released", *keys_of_roll_call(round.name))
        if round.is_last:
            connection.store.set(f"{round.run}/end/{self._member}", str(round.number))
            self.keep_track_of(f"{round.run}/end/{self._member}")
        if round.run not in self._runs[-1:]:
            self._runs = [*self._runs[-_MOST_KEPT:], round.run]
        if may_be_read and is_accepted:
            self._expected.append(_Expected(window, deque(m for m in range(self._size) if m != self._member)))
        else:
            self.release(connection, round)
        self._tidy(connection, min(_MOST_KEPT, _MOST_KEPT_BYTES // (len(data) * self._size)), timeout)
        return is_accepted

    def keep_track_of(self, *keys: str) -> None:
        """For keys that may never be released by all ranks. Once the first of them is gone, the others are too."""
        self._unreleased.append((time.monotonic(), list(keys)))

    def leftovers(self, connection: Connection) -> list[str]:
        """For a rank that leaves: its keys that are still there."""
        while self._expected:
            self.release(connection, self._expected[0].window.round)
            self._expected.popleft().window.deliver()
        left = [keys for _, keys in self._unreleased if connection.peek(keys[0])]
        return [f"{self._name}/released", *itertools.chain(*left)]

    def _tidy(self, connection: Connection, most_kept: int, timeout: float) -> None:
        """Delete old keys, unless other ranks still release windows: then they are behind, and may need them."""
        while len(self._unreleased) > most_kept:
            posted_at, keys = self._unreleased[0]
            if time.monotonic() < posted_at + timeout:
                return
            is_there = connection.peek(keys[0]) is not None
            if is_there and self._is_anyone_behind(connection, timeout):
                return
            self._unreleased.popleft()
            connection.delete(*keys if is_there else ())

    def _is_anyone_behind(self, connection: Connection, timeout: float) -> bool:
        """Windows are released in order, so the progress of the slowest rank shows in the last that was."""
        released = connection.peek(f"{self._name}/released")
        if released != self._last_released[0]:
            self._last_released = (released, time.monotonic())
        return time.monotonic() < self._last_released[1] + _TIMEOUTS_FOR_A_WINDOW * timeout

    def collect(self, connection: Connection, timeout: float) -> bool:
        """Deal with the oldest window, if it can be. Gives whether it could."""
        self._linger(connection)
        if not self._expected:
            return False
        expected = self._expected[0]
        window = expected.window
        if window.is_wanted and not window.has_arrived():
            if not (self._fetch_all(connection, expected, timeout) and self._deliver(connection, expected, timeout)):
                return False
        elif len(self._expected) == 1 and not window.has_arrived():  # The latest may yet be asked for.
            return False
        self.release(connection, window.round)
        if window.round.is_last and self._member == 0 and not expected.missing:
            self._lingering = (f"{window.round.name}/released", time.monotonic() + IN_STEP_SECONDS)
        self._expected.popleft()
        window.deliver()
        return True

    def _linger(self, connection: Connection) -> None:
        """The first rank usually hosts the store, so after a run it stays busy until the other readers are done."""
        if self._lingering and (time.monotonic() > self._lingering[1] or not connection.peek(self._lingering[0])):
            self._lingering = None

    def let_others_finish(self, connection: Connection, round: Round) -> None:
        """The same after an empty window, which has no collective to show that all ranks have read the verdict."""
        if round.is_last and self._member == 0:
            key = f"{round.name}/released"
            wait_until(lambda: connection.store.add(key, 0) % _ENDS_THE_RUN == self._size - 1, IN_STEP_SECONDS)

    def _fetch_all(self, connection: Connection, expected: _Expected, timeout: float) -> bool:
        window = expected.window
        while expected.awaited:
            member = expected.awaited[0]
            if not self._fetch(connection, expected, member):
                later_runs = [*itertools.takewhile(window.round.run.__ne__, reversed(self._runs))]
                number = window.round.number + len(expected.packets[member])
                absence = self.absences.judge(connection, member, window, number, later_runs, timeout)
                if absence is None:
                    return False
                if not self._fetch(connection, expected, member, giving_up=absence):
                    continue
            expected.awaited.popleft()
        return True

    def _fetch(
        self, connection: Connection, expected: _Expected, member: int, giving_up: Absence | None = None
    ) -> bool:
        """Whether nothing more is to come from the member. A run's last window takes all that it has left."""
        round = expected.window.round
        packets = expected.packets[member]
        while round.is_last or not packets:
            number = round.number + len(packets)
            key = f"{round.run}/{number}/{member}"
            data = connection.peek(key)
            if data is None:
                end = connection.peek(f"{round.run}/end/{member}")
                if end is not None and int(end) < number:
                    break
                if giving_up is None:
                    return False
                data = self._give_up(connection, key, giving_up)
            if data == _GIVEN_UP:
                expected.missing[member] = giving_up or self.absences.likely_cause(member)
                self.absences.give_up(member, expected.missing[member])
                break
            giving_up = None
            self.absences.has_answered(member)
            iteration = int.from_bytes(data[:_ITERATION_BYTES], "little", signed=True)
            expected.iteration = max(expected.iteration, iteration)
            packets.append(np.frombuffer(data, np.uint8, offset=_ITERATION_BYTES))
        return True

    def _give_up(self, connection: Connection, key: str, absence: Absence) -> bytes:
        """The mark makes all readers agree, and keeps a rank that is a whole run behind from mixing up two runs."""
        if absence in (Absence.NOT_ATTACHED, Absence.LEFT):
            return connection.peek(key) or _GIVEN_UP
        self.keep_track_of(key)
        return connection.set_once(key, _GIVEN_UP)

    def _deliver(self, connection: Connection, expected: _Expected, timeout: float) -> bool:
        packets = expected.packets
        digests = {digest for each in packets.values() for packet in each for digest in wire.digests_in(packet)}
        names = self._names.look_up(connection, digests)
        if names is None and time.monotonic() < expected.window.began + timeout:
            return False
        if names is None:  # The rank that was to store them has died.
            expected.missing.update(dict.fromkeys(packets, Absence.SILENT))
            names = {}
        missing = expected.missing

        def read() -> dict[int, MetricStats]:
            return {member: wire.unpack(packets[member], names) for member in packets if member not in missing}

        if expected.missing:
            self._on_missing(expected.missing)
        # Only a last window reaches beyond this rank's own iterations.
        expected.window.deliver(Arrival(read), expected.iteration if expected.window.round.is_last else 0)
        return True

    def release(self, connection: Connection, round: Round, has_parts: bool = True) -> None:
        """Each rank does so once for each round, also after a collective, when there are only the roll call's keys."""
        last_for, count = divmod(
            connection.store.add(f"{round.name}/released", 1 + round.is_last * _ENDS_THE_RUN), _ENDS_THE_RUN
        )
        if count < self._size:
            return
        connection.delete(*keys_of_roll_call(round.name), f"{round.name}/released")
        if has_parts:
            connection.delete(*(f"{round.name}/{member}" for member in range(self._size)))
            connection.store.set(f"{self._name}/released", round.name)
        if has_parts and last_for == self._size:
            connection.delete(*(f"{round.run}/end/{member}" for member in range(self._size)))
