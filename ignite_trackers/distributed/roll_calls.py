"""When an exchange holds a roll call, and how long training waits for one."""

import time
import zlib

from ignite_trackers.core.threads import Latch
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.channel import SECONDS_FOR_THE_STORE, Channel
from ignite_trackers.distributed.rendezvous import OUT_OF_STEP, Request, Verdict
from ignite_trackers.distributed.store import Connection
from ignite_trackers.distributed.window import IN_STEP_SECONDS, Round

_LEAST_PATIENCE = 0.02
_MOST_DOUBLINGS = 7


class RollCall:
    """One roll call, as the training thread and the sender share it."""

    def __init__(self, name: str, patience: float) -> None:
        self.name = name
        self.patience = patience
        self.verdict = OUT_OF_STEP
        self.names: dict[str, wire.Keys] | None = None
        self.is_abandoned = False
        self.answered = Latch()
        self.connected = Latch()


class RollCalls:
    """One exchange's roll calls. Ranks that are out of step try again ever more rarely."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._failed_in_a_row = 0

    @property
    def is_out_of_step(self) -> bool:
        return self._failed_in_a_row > 0

    def is_due(self, round: Round) -> bool:
        """At windows that each rank can work out alone."""
        rounds_between_tries = 2 ** min(self._failed_in_a_row + 1, _MOST_DOUBLINGS) if self.is_out_of_step else 1
        return zlib.crc32(round.name.encode()) % rounds_between_tries == 0

    def patience(self, waits: bool, timeout: float) -> float:
        """How long to give the other ranks. It is shorter if training `waits` meanwhile."""
        is_free = not waits and not self.is_out_of_step  # A new try holds up the windows behind it.
        return min(IN_STEP_SECONDS if is_free else max(self._channel.patience(), _LEAST_PATIENCE), timeout / 2)

    def attend(self, connection: Connection, call: RollCall, request: Request, deadline: float) -> None:
        """Runs in the sender's thread."""
        if not call.is_abandoned:
            call.verdict = self._channel.attend(connection, call.name, request, deadline)
            self._failed_in_a_row = 0 if call.verdict.in_step else self._failed_in_a_row + 1

    def wait_for(self, call: RollCall) -> Verdict:
        channel = self._channel
        deadline = time.monotonic() + (call.patience + SECONDS_FOR_THE_STORE if channel.is_usable() else 0)
        while not call.answered.wait(min(0.1, deadline - time.monotonic())):
            if time.monotonic() > deadline or channel.failure is not None:
                call.is_abandoned = True
                self._failed_in_a_row += 1
                return OUT_OF_STEP
        return call.verdict

    def back_off_fully(self) -> None:
        self._failed_in_a_row = _MOST_DOUBLINGS
