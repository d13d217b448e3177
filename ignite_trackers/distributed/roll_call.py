"""A roll call in the store, which decides whether all ranks launch a window's collective, or none.

Our collective runs on the job's own group. If one rank launched it and another didn't, it would pair with that rank's
next gradient. This can't happen, for three reasons:

1. A roll call has one verdict, since it is stored by one `compare_set`. The last rank to come proposes to launch, if
   all stand at the same place. Any rank whose patience ends proposes to call it off. The first proposal holds.
2. The verdict can be to launch only once every rank of this launch of the job has been counted. So a rank that hasn't
   been counted may withdraw, and one that may have been is bound: it doesn't go on until it has read the verdict.
3. A bound rank that reads a verdict to launch does so. Ctrl-C and other errors wait until then. One that can't read
   the verdict raises, and so never comes to its next gradient.

There is one exception. If the store's host is rank 0 and dies, no collective of the job can complete any more, so a
bound rank goes on alone. A signal handler that launches a collective is beyond all this, as it is for the job's own.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from ignite_trackers.core.errors import TrackerError, describe
from ignite_trackers.core.threads import Latch
from ignite_trackers.distributed.store import SECONDS_FOR_THE_STORE, Channel, Connection

HOST_IS_GONE = getattr(dist, "DistNetworkError", OSError)
_SECONDS_FOR_A_FROZEN_STORE = 600  # As long as NCCL waits for a rank.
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
        time: when it came, in seconds since 1970.
    """

    member: int
    place: Any
    obstacle: str = ""
    collectives: Any = None
    iteration: int = 0
    nbytes: int = 0
    digests: Any = ()
    plan: Any = None
    time: float = 0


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
        is_overdue: whether the collector was asked to call it off. That may make the verdict's key again, after all
            ranks have released it.
    """

    def __init__(self, name: str, request: Request, size: int) -> None:
        self.name = name
        self.verdict = OFF
        self.is_overdue = False
        self._request = request._replace(time=request.time or time.time())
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
        launches = 0
        while True:
            try:
                if not errors:
                    channel.send(attend)
                self._wait(channel, 0 if errors else began + patience, is_impatient=len(errors) > 1)
                if not self.verdict.obstacle:
                    launches += 1
                    launch()
                break
            except BaseException as error:  # A signal's handler can raise anything.
                errors.append(error)
                if launches > 2:  # Then the error is the launch's own.
                    break
        if self._error and not self._has_rank_0_died():
            raise TrackerError(
                f"The job's store failed in the middle of a roll call ({describe(self._error)}). The other ranks may "
                'be in a collective for logging, so this one must not go on. With backend="gloo" there is none.'
            ) from (errors[0] if errors else self._error)
        if errors:
            raise errors[0]
        if not self.verdict.in_step:
            channel.note_wait_in_vain(time.monotonic() - began)

    def _wait(self, channel: Channel, deadline: float, is_impatient: bool) -> None:
        while not self._answered.wait(min(_SECONDS_BETWEEN_CHECKS, deadline - time.monotonic())):
            if time.monotonic() < deadline and channel.failure is None:
                continue
            if self.withdraw():
                channel.send(self.call_off)  # So that the others needn't wait, should `attend` never run.
                return
            self.is_overdue = True
            channel.ask(self.call_off)
            # It counts its waits, since the clock also runs while this very process is frozen.
            for _ in range(int(_SECONDS_FOR_A_FROZEN_STORE / SECONDS_FOR_THE_STORE)):
                if self._answered.wait(SECONDS_FOR_THE_STORE) or self._request.obstacle:
                    return
                if channel.failure or is_impatient:
                    break
            self._error = channel.failure or TimeoutError("it doesn't answer")
            return

    def _has_rank_0_died(self) -> bool:
        """Under torchrun the store's host is the launcher, and rank 0 can outlive that."""
        is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return isinstance(self._error, HOST_IS_GONE) and self._request.member != 0 and not is_launchers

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
                text = self._propose(connection, _decide([Request(*json.loads(line)) for line in lines], self._size))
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
    """The first is there for as long as any is."""
    return [f"{name}/verdict", f"{name}/requests", f"{name}/count"]


@functools.cache
def _start_of_process(pid: int) -> float:
    try:
        return float(psutil.Process(pid).create_time())
    except (psutil.Error, OSError):  # A sandbox may hide it.
        return 0


def _decide(requests: list[Request], size: int) -> Verdict:
    first = min(requests, key=lambda request: request.member)
    # torchrun keeps its store over a restart, with the requests of the ranks that it has killed.
    is_everyone = sorted(request.member for request in requests) == list(range(size))
    is_stale = min(request.time for request in requests) < _start_of_process(os.getpid())
    if not is_everyone or is_stale or any(request.place != first.place for request in requests):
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
