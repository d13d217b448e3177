"""A roll call in the store, which decides whether all ranks launch a window's collective, or none.

Our collective runs on the job's own group. If one rank launched it and another didn't, it would pair with that rank's
next gradient. This can't happen, for three reasons:

1. A roll call has one verdict, since it is stored by one `compare_set`. The last rank to come proposes to launch, if
   all stand at the same place. Any rank whose patience ends proposes to call it off. The first proposal holds.
2. The verdict can be to launch only once every rank has been counted. So a rank that hasn't been counted may withdraw,
   and one that may have been is bound: its training thread does nothing else until it has read the verdict.
3. A bound rank that reads a verdict to launch does so. Ctrl-C and other errors wait until then.

If the store's host dies under a bound rank, that rank can't learn the verdict. The host is rank 0 or its launcher, so
no collective of the job can complete any more, and the rank goes on alone. Any other failure then is raised.
"""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from ignite_trackers.core.errors import TrackerError, describe
from ignite_trackers.core.threads import Latch
from ignite_trackers.distributed.store import SECONDS_FOR_THE_STORE, Channel, Connection

HOST_IS_GONE = (getattr(dist, "DistNetworkError", OSError), OSError)
_SECONDS_BETWEEN_CHECKS = 0.05


class Request(NamedTuple):
    """What one rank says when it comes to a roll call.

    Attributes:
        member: its position in the group.
        place: ranks are in step if this is the same for all.
        obstacle: why it can't take part in a collective, if it can't.
        collectives: how many it has launched, by the name of each process group that it is in.
        iteration: its engine's.
        nbytes, digests: the size of its packet, and the keys in it.
        plan: its proposal, if windows close by the clock.
    """

    member: int
    place: Any
    obstacle: str = ""
    collectives: Any = None
    iteration: int = 0
    nbytes: int = 0
    digests: Any = ()
    plan: Any = None


class Verdict(NamedTuple):
    """What holds for all ranks: any obstacle, the highest iteration and size, all digests, and the first's plan."""

    in_step: bool
    obstacle: str = ""
    iteration: int = 0
    nbytes: int = 0
    digests: Any = ()
    plan: Any = None


OFF = Verdict(False, "the ranks are out of step")


class RollCall:
    """One rank's side of one roll call. The sender calls `attend`, and the training thread `hold`.

    Attributes:
        verdict: OFF until another has been read.
    """

    def __init__(self, name: str, request: Request, size: int) -> None:
        self.name = name
        self.verdict = OFF
        self._request = request
        self._size = size
        self._choice: dict[None, bool] = {}  # Whether it is bound. `setdefault` is atomic, so the first to choose wins.
        self._error: Exception | None = None
        self._answered = Latch()

    def hold(
        self, channel: Channel, patience: float, attend: Callable[[Connection], object], launch: Callable[[], object]
    ) -> None:
        """Have the sender call `attend`, wait for the verdict, and call `launch` if it has no obstacle.

        `launch` is called again if it was interrupted, and must then know whether it has launched.
        """
        began = time.monotonic()
        errors: list[BaseException] = []
        while True:
            try:
                if not errors:
                    channel.send(attend)
                self._wait(channel, 0 if errors else began + patience)
                if not self.verdict.obstacle:
                    launch()
                break
            except BaseException as error:
                # A signal's handler can raise anything. But an ordinary error that comes again is the launch's own.
                if isinstance(error, Exception) and any(isinstance(earlier, Exception) for earlier in errors):
                    break
                errors.append(error)
        if errors:
            raise errors[0]
        if self._error and not isinstance(self._error, HOST_IS_GONE):
            raise TrackerError(
                f"The job's store failed in the middle of a roll call ({describe(self._error)}). The other ranks may "
                'be in a collective for logging, so this one must not go on. With backend="gloo" there is none.'
            ) from self._error
        if not self.verdict.in_step:
            channel.note_wait_in_vain(time.monotonic() - began)

    def _wait(self, channel: Channel, deadline: float) -> None:
        while not self._answered.wait(min(_SECONDS_BETWEEN_CHECKS, deadline - time.monotonic())):
            if time.monotonic() < deadline and channel.failure is None:
                continue
            if self.withdraw():
                channel.send(self.call_off)  # So that the others needn't wait, should `attend` never run.
                return
            channel.ask(self.call_off)
            # A roll call that can't lead to a collective needn't outwait a frozen store.
            while not self._answered.wait(SECONDS_FOR_THE_STORE) and not self._request.obstacle:
                continue
            return

    def withdraw(self) -> bool:
        """Whether that was in time, so that this rank will never be counted."""
        return not self._choice.setdefault(None, False)

    def attend(self, connection: Connection, on_verdict: Callable[[], object] = tuple) -> None:
        """`on_verdict` is called before training goes on."""
        try:
            # This first call also shows that the store answers, while training is still free to withdraw.
            if connection.store.check([f"{self.name}/verdict"]):
                return
            connection.store.append(f"{self.name}/requests", json.dumps(self._request) + "\n")
            if not self._choice.setdefault(None, True):
                self.call_off(connection)
                return
            self.verdict = self._answer_as_bound(connection)
            on_verdict()
        finally:
            self._answered.open()

    def _answer_as_bound(self, connection: Connection) -> Verdict:
        try:
            if connection.store.add(f"{self.name}/count", 1) == self._size:
                lines = connection.store.get(f"{self.name}/requests").splitlines()
                text = self._propose(connection, _decide([Request(*json.loads(line)) for line in lines]))
            else:
                text = connection.wait_for(f"{self.name}/verdict")
            return Verdict(*json.loads(text))
        except Exception as error:
            self._error = None if self._request.obstacle else error
            raise

    def call_off(self, connection: Connection) -> None:
        if not self._answered.is_open:  # Else its keys may be gone, and would be made again.
            self._propose(connection, OFF)

    def _propose(self, connection: Connection, verdict: Verdict) -> bytes:
        """Gives the verdict that holds."""
        text = connection.set_once(f"{self.name}/verdict", json.dumps(verdict).encode())
        connection.store.set(f"{self.name}/verdict", text)  # Without libuv, only a `set` wakes those who wait.
        return text


def keys_of_roll_call(name: str) -> list[str]:
    return [f"{name}/requests", f"{name}/count", f"{name}/verdict"]


def _decide(requests: list[Request]) -> Verdict:
    first = min(requests, key=lambda request: request.member)
    if any(request.place != first.place for request in requests):
        return OFF
    obstacle = max(request.obstacle for request in requests)
    counts: dict[str, Any] = {}
    for request in requests:
        for group, count in (request.collectives or {}).items():
            if counts.setdefault(group, count) != count:
                obstacle = obstacle or "some ranks have launched a collective that others have yet to"
    return Verdict(
        in_step=True,
        obstacle=obstacle,
        iteration=max(request.iteration for request in requests),
        nbytes=max(request.nbytes for request in requests),
        digests=sorted({digest for request in requests for digest in request.digests}),
        plan=first.plan,
    )
