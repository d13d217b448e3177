"""Decides, through the c10d store, which ranks take part in a window's collective.

Ranks that each timed out alone would disagree, and a collective that some of them skip hangs the others. So each
round has one result, set once with `compare_set`, and every rank obeys it. The store holds:

    result         the latest one, with all that a rank needs to join the next round
    keys           lines of new metric keys, which only grow; a result says how many lines count
    requests/{n}   a line from each rank that came to round n
    count/{n}      how many came, so that only the last to come has to read the requests
    left/{n}       how many have read the last result of a run

The last three are deleted by the time that round n + 1 is over.
"""

import json
import time
from typing import Any, NamedTuple

from ignite_trackers.metrics.stats import MetricKey

_POLL_SECONDS_PER_RANK = 20e-6  # Spreads a large job's polls, which one store has to answer.
_LONGEST_POLL = 0.05
_NO_VALUE = "-"


class Plan(NamedTuple):
    """For windows that last a number of seconds: whether to close one now, and the iteration of the next round."""

    closes: bool
    next_round: int


class RendezvousRequest(NamedTuple):
    """What one rank says when it comes to a round.

    Attributes:
        member: its position in the group.
        place: the number of its run and of the round within that run.
        iteration: its engine's iteration.
        ended: whether its run is over.
        has_values: whether its window holds anything.
        side_group: the name of the side group that it holds, and the `membership` of that.
        new_keys: keys of its own that are not yet agreed.
        plan: its proposal, if windows close by the clock.
    """

    member: int
    place: list[int]
    iteration: int
    ended: bool
    has_values: bool
    side_group: list[str]
    new_keys: list[MetricKey]
    plan: Plan | None


class RendezvousResult(NamedTuple):
    """What all ranks do in round `number`. `absent` ranks take no part, and the next round doesn't wait for them."""

    number: int
    place: list[int]
    absent: list[int]
    ended: bool = False
    exchange: bool = False
    side_group: str = ""
    key_lines: int = 0
    plan: Plan | None = None
    iteration: int = 0


_BEFORE_THE_FIRST = json.dumps(RendezvousResult(0, [0, 0], []))


def membership(absent: list[int]) -> str:
    """A short name for a set of members. The hash of a tuple of integers is the same in every process."""
    return f"{hash(tuple(absent)):x}"


class Rendezvous:
    """One rank's side of the rounds of one reducer. Each method is given the store, so that none is kept alive."""

    def __init__(self, name: str, member: int, size: int) -> None:
        self._name = name
        self._member = member
        self._size = size
        self.keys: tuple[MetricKey, ...] = ()
        self._key_lines = 0
        self._announced = self._runs_missed = 0
        self._last_attended: tuple[str, RendezvousResult] | None = None

    def attend(self, store: Any, request: RendezvousRequest, patience: float) -> tuple[RendezvousResult, bool]:
        """The latest result, and whether this rank is a member of its round."""
        deadline = time.monotonic() + patience
        # The latest result is nearly always that of our last round, so the first try assumes it and saves a round trip.
        text, result = self._last_attended or self._latest(store)
        tries = 2 if self._last_attended else 1
        self._last_attended = None
        for _ in range(tries):
            if result.place >= request.place:
                break
            number = result.number + 1
            self._announce(store, result)
            store.append(f"requests/{number}", json.dumps(request) + "\n")
            count = store.add(f"count/{number}", 1)
            if count <= 1:  # The first to come has time to spare.
                self._forget(store, result.number)
            complete = count >= self._size - len(result.absent)
            text, result = self._await_result(store, text, result, 0 if complete else deadline)
            if result.number == number and self._member not in result.absent:
                self._last_attended = (text, result)
                self._runs_missed = 0
                self._learn_keys(store, result)
                if result.ended and not result.exchange and 0 not in result.absent:
                    self._leave(store, result, deadline)
                return result, True
            self._forget(store, number)  # Coming late may have made its keys again.
        # A rank that is a whole run behind every time counts its runs differently, and is not worth waiting for.
        self._runs_missed += request.ended and result.ended
        if self._runs_missed < 2:
            self._announce(store, result)
        return result, False

    def _latest(self, store: Any) -> tuple[str, RendezvousResult]:
        # A read in one round trip that can't block, unlike `get`; and unlike `wait`, it prints nothing on a timeout.
        text = store.compare_set("result", "", _BEFORE_THE_FIRST).decode()
        return text, RendezvousResult(*json.loads(text))

    def _announce(self, store: Any, latest: RendezvousResult) -> None:
        """If the others have stopped waiting for this rank, make the next round wait for it again."""
        number = latest.number + 1
        if self._member in latest.absent and self._announced != number:
            self._announced = number
            store.add(f"count/{number}", -1)
            if self._latest(store)[1].number >= number:
                self._forget(store, number)

    def _await_result(
        self, store: Any, text: str, previous: RendezvousResult, deadline: float
    ) -> tuple[str, RendezvousResult]:
        pause = min(_POLL_SECONDS_PER_RANK * self._size, _LONGEST_POLL)
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 1.25, _LONGEST_POLL)
            now, result = self._latest(store)
            if now != text:
                return now, result
        lines = store.compare_set(f"requests/{previous.number + 1}", _NO_VALUE, _NO_VALUE).decode()
        if lines in (_NO_VALUE, ""):  # Another rank has decided and cleaned up.
            return self._latest(store)
        proposal = self._decide(store, previous, [RendezvousRequest(*json.loads(line)) for line in lines.splitlines()])
        text = store.compare_set("result", text, json.dumps(proposal)).decode()
        return text, RendezvousResult(*json.loads(text))

    def _decide(self, store: Any, previous: RendezvousResult, requests: list[RendezvousRequest]) -> RendezvousResult:
        number = previous.number + 1
        place = max(request.place for request in requests)
        present = sorted(request for request in requests if request.place == place)
        absent = sorted(set(range(self._size)) - {request.member for request in present})
        side_group = present[0].side_group
        if side_group[1] != membership(absent) or any(request.side_group != side_group for request in present):
            side_group = [f"{self._name}/{number}"]
        lines = previous.key_lines
        if new_keys := dict.fromkeys(MetricKey(*key) for request in present for key in request.new_keys):
            store.append("keys", json.dumps(list(new_keys)) + "\n")
            lines = store.get("keys").count(b"\n")
        running = [request for request in present if not request.ended]
        plan = running[0].plan if running else None
        exchange = any(request.has_values for request in present) and (plan is None or plan[0])
        iteration = max(request.iteration for request in present)  # That of the rank with the most batches.
        return RendezvousResult(number, place, absent, not running, exchange, side_group[0], lines, plan, iteration)

    def _learn_keys(self, store: Any, result: RendezvousResult) -> None:
        if result.key_lines != self._key_lines:
            lines = store.get("keys").splitlines()[: result.key_lines]
            self.keys = tuple(dict.fromkeys(MetricKey(*key) for line in lines for key in json.loads(line)))
            self._key_lines = result.key_lines

    def _leave(self, store: Any, result: RendezvousResult, deadline: float) -> None:
        """With no collective to hold it, the first rank could take its store down before the rest have the result."""
        key = f"left/{result.number}"
        pause = _POLL_SECONDS_PER_RANK * self._size
        if self._member:
            store.add(key, 1)
            return
        while store.add(key, 0) < self._size - len(result.absent) - 1 and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.25, _LONGEST_POLL)
        store.delete_key(key)

    def _forget(self, store: Any, number: int) -> None:
        store.delete_key(f"requests/{number}")
        store.delete_key(f"count/{number}")
