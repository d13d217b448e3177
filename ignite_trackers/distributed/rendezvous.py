"""A roll call in the store, which decides whether all ranks are in step for a window's collective.

Ranks that each timed out alone would disagree, and a collective that some of them skip hangs the others. So each
round has one verdict, set once, and every rank obeys it. Under the round's name the store holds:

    requests    a line from each rank that came
    count       how many came, so that only the last to come has to read the requests
    verdict     set by the last to come, or by the first that runs out of patience
    left        how many have read the verdict of a run's last round
"""

import json
from typing import Any, NamedTuple

from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed.store import Connection


class Request(NamedTuple):
    """What one rank says when it comes to a round.

    Attributes:
        member: its position in the group.
        place: where it stands. Ranks are in step if this is the same for all.
        iteration: its engine's iteration.
        nbytes, digests: the size of its packet, and the keys in it.
        side_group: the name of the side group that it holds, "" if it has none, or None if it can't have one.
        plan: its proposal, if windows close by the clock.
    """

    member: int
    place: Any
    iteration: int = 0
    nbytes: int = 0
    digests: Any = ()
    side_group: str | None = ""
    plan: Any = None


class Verdict(NamedTuple):
    """What holds for all ranks: the highest iteration and size, all digests, and the first rank's plan."""

    in_step: bool
    iteration: int = 0
    nbytes: int = 0
    digests: Any = ()
    side_group: str = ""
    plan: Any = None


OUT_OF_STEP = Verdict(False)


class Rendezvous:
    """One rank's side of the roll calls of a group."""

    def __init__(self, member: int, size: int) -> None:
        self._member = member
        self._size = size
        self._last_in_step: str | None = None

    def attend(self, connection: Connection, name: str, request: Request) -> Verdict:
        """It waits for the verdict, so another thread must `call_off` the round when the time is up."""
        connection.store.append(f"{name}/requests", json.dumps(request) + "\n")
        is_last_to_come = connection.store.add(f"{name}/count", 1) == self._size
        if is_last_to_come:
            requests = [Request(*json.loads(line)) for line in connection.store.get(f"{name}/requests").splitlines()]
            text = _propose(connection, name, _decide(name, requests))
        else:
            text = connection.wait_for(f"{name}/verdict")
        verdict = Verdict(*json.loads(text))
        if verdict.in_step:
            if is_last_to_come and self._last_in_step:  # Only now is it certain that all have read that verdict.
                connection.delete(*keys_of_round(self._last_in_step))
            self._last_in_step = name
        return verdict

    def leave(self, connection: Connection, name: str, seconds: float) -> None:
        """After a run's last round. The first rank could else take its store down before the rest have the verdict."""
        self._last_in_step = None
        if self._member:
            connection.store.add(f"{name}/left", 1)
        elif wait_until(lambda: connection.store.add(f"{name}/left", 0) == self._size - 1, seconds):
            connection.delete(f"{name}/left", *keys_of_round(name))


def call_off(connection: Connection, name: str) -> None:
    _propose(connection, name, OUT_OF_STEP)


def keys_of_round(name: str) -> list[str]:
    return [f"{name}/requests", f"{name}/count", f"{name}/verdict"]


def _propose(connection: Connection, name: str, verdict: Verdict) -> bytes:
    """Gives the verdict that holds."""
    text = connection.set_once(f"{name}/verdict", json.dumps(verdict).encode())
    connection.store.set(f"{name}/verdict", text)  # Without libuv, a TCPStore wakes those who wait only at a `set`.
    return text


def _decide(name: str, requests: list[Request]) -> Verdict:
    first = min(requests, key=lambda request: request.member)
    if any(request.place != first.place or request.side_group is None for request in requests):
        return OUT_OF_STEP
    is_shared = all(request.side_group == first.side_group for request in requests)
    return Verdict(
        in_step=True,
        iteration=max(request.iteration for request in requests),
        nbytes=max(request.nbytes for request in requests),
        digests=sorted({digest for request in requests for digest in request.digests}),
        side_group=first.side_group if is_shared and first.side_group else name,
        plan=first.plan,
    )
