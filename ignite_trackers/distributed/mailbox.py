"""Ranks that are out of step leave their parts of a window in the store, where those that read it fetch them.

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
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.attendance import Absence, Attendance
from ignite_trackers.distributed.rendezvous import keys_of_round
from ignite_trackers.distributed.store import Connection
from ignite_trackers.distributed.window import IN_STEP_SECONDS, Delivery, Parts, Round, SharedWindow

_GIVEN_UP = b"given up"
_ITERATION_BYTES = 8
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
    """One rank's side of the late windows of one exchange. One thread posts, and another collects.

    Args:
        on_missing: called with the members that a window lacks, and why.
    """

    def __init__(
        self,
        member: int,
        size: int,
        names: wire.Names,
        attendance: Attendance,
        on_missing: Callable[[dict[int, Absence]], None],
    ) -> None:
        self._name = attendance.exchange
        self._last_released: tuple[bytes | None, float] = (None, time.monotonic())
        self._member = member
        self._size = size
        self._names = names
        self._attendance = attendance
        self._on_missing = on_missing
        self._expected: deque[_Expected] = deque()
        self._unreleased: deque[tuple[float, list[str]]] = deque()
        self._runs: list[str] = []
        self._lingering: tuple[str, float] | None = None

    def windows(self) -> list[SharedWindow]:
        return [expected.window for expected in list(self._expected)]

    def is_busy(self) -> bool:
        if len(self._expected) > 1 or self._lingering is not None:
            return True
        return any(window.is_wanted for window in self.windows())

    def post(self, connection: Connection, window: SharedWindow, may_be_read: bool, timeout: float) -> bool:
        """False if the others have already given up on this rank's part."""
        round = window.round
        packet = wire.pack([window.own_stats()])
        self._names.publish(connection, packet.names)
        data = window.iteration.to_bytes(_ITERATION_BYTES, "little", signed=True) + packet.head
        keys = [f"{round.name}/{self._member}", f"{round.name}/released", *keys_of_round(round.name)]
        is_accepted = connection.set_once(keys[0], data) != _GIVEN_UP
        if round.is_last:
            keys.append(f"{round.run}/end/{self._member}")
            connection.store.set(keys[-1], str(round.number))
        if round.run not in self._runs[-1:]:
            self._runs = [*self._runs[-_MOST_KEPT:], round.run]
        if may_be_read and is_accepted:
            self._expected.append(_Expected(window, deque(m for m in range(self._size) if m != self._member)))
        else:
            self._release(connection, round)
        self._unreleased.append((time.monotonic(), keys))
        self._tidy(connection, min(_MOST_KEPT, _MOST_KEPT_BYTES // (len(data) * self._size)), timeout)
        return is_accepted

    def _tidy(self, connection: Connection, most_kept: int, timeout: float) -> None:
        """Delete old keys, unless other ranks still release windows: then they are behind, and may need them."""
        while len(self._unreleased) > most_kept:
            posted_at, keys = self._unreleased[0]
            if time.monotonic() < posted_at + timeout:
                return
            if len(keys) > 1 and connection.peek(keys[1]) is None:  # All ranks have released it.
                keys = keys[-1:]
            elif len(keys) > 1 and self._is_anyone_behind(connection, timeout):
                return
            self._unreleased.popleft()
            connection.delete(*keys)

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
        self._release(connection, window.round)
        if window.round.is_last and self._member == 0 and not expected.missing:
            self._lingering = (f"{window.round.name}/released", time.monotonic() + IN_STEP_SECONDS)
        self._expected.popleft()
        window.deliver(window.alone(self._member, self._size))
        return True

    def _linger(self, connection: Connection) -> None:
        """The first rank usually hosts the store, so after a run it stays busy until the other readers are done."""
        if self._lingering and (time.monotonic() > self._lingering[1] or not connection.peek(self._lingering[0])):
            self._lingering = None

    def _fetch_all(self, connection: Connection, expected: _Expected, timeout: float) -> bool:
        window = expected.window
        while expected.awaited:
            member = expected.awaited[0]
            if not self._fetch(connection, expected, member):
                later_runs = [*itertools.takewhile(window.round.run.__ne__, reversed(self._runs))]
                number = window.round.number + len(expected.packets[member])
                absence = self._attendance.judge(connection, member, window, number, later_runs, timeout)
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
                expected.missing[member] = giving_up or self._attendance.likely_cause(member)
                self._attendance.give_up(member, expected.missing[member])
                break
            giving_up = None
            self._attendance.has_answered(member)
            iteration = int.from_bytes(data[:_ITERATION_BYTES], "little", signed=True)
            expected.iteration = max(expected.iteration, iteration)
            packets.append(np.frombuffer(data, np.uint8, offset=_ITERATION_BYTES))
        return True

    def _give_up(self, connection: Connection, key: str, absence: Absence) -> bytes:
        """The mark makes all readers agree, and keeps a rank that is a whole run behind from mixing up two runs."""
        if absence in (Absence.NOT_ATTACHED, Absence.LEFT):
            return connection.peek(key) or _GIVEN_UP
        self._unreleased.append((time.monotonic(), [key]))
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
        own = expected.window
        member = self._member

        def read() -> Parts:
            parts = {each: wire.unpack(packets[each], names) for each in packets if each not in expected.missing}
            return [own.own_stats() if each == member else parts.get(each) for each in range(self._size)]

        if expected.missing:
            self._on_missing(expected.missing)
        # Only a last window reaches beyond this rank's own iterations.
        expected.window.deliver(Delivery(read), expected.iteration if expected.window.round.is_last else 0)
        return True

    def _release(self, connection: Connection, round: Round) -> None:
        if connection.store.add(f"{round.name}/released", 1) == self._size:
            parts = [f"{round.name}/{member}" for member in range(self._size)]
            connection.delete(*parts, *keys_of_round(round.name), f"{round.name}/released")
            connection.store.set(f"{self._name}/released", round.name)
