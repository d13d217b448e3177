"""Decides, through the c10d store, which ranks take part in a window's collective.

Ranks that each timed out alone would disagree, and a collective that some of them skip hangs the others. So each
round has one verdict, set once with `compare_set`, and every rank obeys it. The keys are:

    verdict      the latest one; it holds all that a rank needs to join the next round
    meters       lines of new meter names, which only grow; a verdict says how many lines count
    roll/{n}     a line from each rank that came to round n
    count/{n}    how many came, so that only the last to come has to read the roll
    left/{n}     how many have read the last verdict of a run

The last three are deleted by the time that round n + 1 is over.
"""

import json
import time
from typing import Any, NamedTuple

from ignite_trackers.metrics.stats import MetricKey

_POLL_SECONDS_PER_RANK = 20e-6  # Spreads a large job's polls, which one store has to answer.
_LONGEST_POLL = 0.05
_NO_VALUE = "-"


class RendezvousRequest(NamedTuple):
    """What one rank says when it comes to a round.

    Attributes:
        member: its position in the group.
        place: the number of its run and of the round within that run.
        iteration: its engine's iteration.
        ended: whether its run is over.
        has_values: whether its window holds anything.
        link: the name of the process group that it holds, and of that group's members.
        new_meters: meters of its own that are not yet agreed.
        plan: its proposal, if windows close by the clock: whether to close now, and the iteration of the next round.
    """

    member: int
    place: list[int]
    iteration: int
    ended: bool
    has_values: bool
    link: list[str]
    new_meters: list[MetricKey]
    plan: tuple[bool, int] | None


class RendezvousResult(NamedTuple):
    """What all ranks do in round `number`. `absent` ranks take no part, and the next round doesn't wait for them."""

    number: int
    place: list[int]
    absent: list[int]
    ended: bool = False
    exchange: bool = False
    link: str = ""
    meter_lines: int = 0
    plan: tuple[bool, int] | None = None
    iteration: int = 0


_BEFORE_THE_FIRST = json.dumps(RendezvousResult(0, [0, 0], []))


def membership(absent: list[int]) -> str:
    """A short name for a set of members. The hash of a tuple of integers is the same in every process."""
    return f"{hash(tuple(absent)):x}"


class Rendezvous:
    """One rank's side of the rounds of one reducer. Each method is given the store, so that none is kept alive."""

    def __init__(self, name: str, member: int, size: int) -> None:
        self._name, self._member, self._size = name, member, size
        self.meters: tuple[MetricKey, ...] = ()
        self._meter_lines = 0
        self._announced = self._runs_missed = 0
        self._last_attended: tuple[str, RendezvousResult] | None = None

    def attend(self, store: Any, answer: RendezvousRequest, patience: float) -> tuple[RendezvousResult, bool]:
        """The latest verdict, and whether this rank is a member of its round."""
        deadline = time.monotonic() + patience
        # It is nearly always still the verdict of the last round, and asking would cost the job a round trip.
        text, verdict = self._last_attended or self._latest(store)
        tries, self._last_attended = 2 if self._last_attended else 1, None
        for _ in range(tries):
            if verdict.place >= answer.place:
                break
            number = verdict.number + 1
            self._announce(store, verdict)
            store.append(f"roll/{number}", json.dumps(answer) + "\n")
            count = store.add(f"count/{number}", 1)
            if count <= 1:  # The first to come has time to spare.
                self._forget(store, verdict.number)
            complete = count >= self._size - len(verdict.absent)
            text, verdict = self._await_verdict(store, text, verdict, 0 if complete else deadline)
            if verdict.number == number and self._member not in verdict.absent:
                self._last_attended, self._runs_missed = (text, verdict), 0
                self._learn_meters(store, verdict)
                if verdict.ended and not verdict.exchange and 0 not in verdict.absent:
                    self._leave(store, verdict, deadline)
                return verdict, True
            self._forget(store, number)  # Coming late may have made its keys again.
        # A rank that is a whole run behind every time counts its runs differently, and is not worth waiting for.
        self._runs_missed += answer.ended and verdict.ended
        if self._runs_missed < 2:
            self._announce(store, verdict)
        return verdict, False

    def _latest(self, store: Any) -> tuple[str, RendezvousResult]:
        # A read in one round trip that can't block, unlike `get`; and unlike `wait`, it prints nothing on a timeout.
        text = store.compare_set("verdict", "", _BEFORE_THE_FIRST).decode()
        return text, RendezvousResult(*json.loads(text))

    def _announce(self, store: Any, latest: RendezvousResult) -> None:
        """If the others have stopped waiting for this rank, make the next round wait for it again."""
        number = latest.number + 1
        if self._member in latest.absent and self._announced != number:
            self._announced = number
            store.add(f"count/{number}", -1)
            if self._latest(store)[1].number >= number:
                self._forget(store, number)

    def _await_verdict(
        self, store: Any, text: str, previous: RendezvousResult, deadline: float
    ) -> tuple[str, RendezvousResult]:
        pause = min(_POLL_SECONDS_PER_RANK * self._size, _LONGEST_POLL)
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 1.25, _LONGEST_POLL)
            now, verdict = self._latest(store)
            if now != text:
                return now, verdict
        roll = store.compare_set(f"roll/{previous.number + 1}", _NO_VALUE, _NO_VALUE).decode()
        if roll in (_NO_VALUE, ""):  # Another rank has decided and cleaned up.
            return self._latest(store)
        proposal = self._decide(store, previous, [RendezvousRequest(*json.loads(line)) for line in roll.splitlines()])
        text = store.compare_set("verdict", text, json.dumps(proposal)).decode()
        return text, RendezvousResult(*json.loads(text))

    def _decide(self, store: Any, previous: RendezvousResult, answers: list[RendezvousRequest]) -> RendezvousResult:
        number, place = previous.number + 1, max(answer.place for answer in answers)
        present = sorted(answer for answer in answers if answer.place == place)
        absent = sorted(set(range(self._size)) - {answer.member for answer in present})
        link = present[0].link
        if link[1] != membership(absent) or any(answer.link != link for answer in present):
            link = [f"{self._name}/{number}"]
        lines = previous.meter_lines
        if new_meters := dict.fromkeys(MetricKey(*meter) for answer in present for meter in answer.new_meters):
            store.append("meters", json.dumps(list(new_meters)) + "\n")
            lines = store.get("meters").count(b"\n")
        running = [answer for answer in present if not answer.ended]
        plan = running[0].plan if running else None
        exchange = any(answer.has_values for answer in present) and (plan is None or plan[0])
        return RendezvousResult(
            number, place, absent, not running, exchange, link[0], lines, plan, max(a.iteration for a in present)
        )

    def _learn_meters(self, store: Any, verdict: RendezvousResult) -> None:
        if verdict.meter_lines != self._meter_lines:
            lines = store.get("meters").splitlines()[: verdict.meter_lines]
            self.meters = tuple(dict.fromkeys(MetricKey(*meter) for line in lines for meter in json.loads(line)))
            self._meter_lines = verdict.meter_lines

    def _leave(self, store: Any, verdict: RendezvousResult, deadline: float) -> None:
        """With no collective to hold it, the first rank could take its store down before the rest have the verdict."""
        key, pause = f"left/{verdict.number}", _POLL_SECONDS_PER_RANK * self._size
        if self._member:
            store.add(key, 1)
            return
        while store.add(key, 0) < self._size - len(verdict.absent) - 1 and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.25, _LONGEST_POLL)
        store.delete_key(key)

    def _forget(self, store: Any, number: int) -> None:
        store.delete_key(f"roll/{number}")
        store.delete_key(f"count/{number}")
