"""Combines a reducer's windows over the ranks: in one collective if they are in step, and else through the store."""

import functools
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.formatting import rank_names
from ignite_trackers.core.ranks import collectives_so_far
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.attendance import Absence, Attendance
from ignite_trackers.distributed.channel import Channel
from ignite_trackers.distributed.collective import Collective
from ignite_trackers.distributed.mailbox import Mailbox
from ignite_trackers.distributed.rendezvous import Request, Verdict
from ignite_trackers.distributed.roll_calls import RollCall, RollCalls
from ignite_trackers.distributed.side_group import HOST, buffer_device
from ignite_trackers.distributed.store import Connection
from ignite_trackers.distributed.window import IN_STEP_SECONDS, Delivery, Round, SharedWindow
from ignite_trackers.windows.stats import Piece, fold_pieces
from ignite_trackers.windows.window import Window

_SECONDS_BETWEEN_PULSES = 0.25
_PULSES_PER_TIMEOUT = 4

# Counted for the whole process, since torchrun's store outlives a group that is destroyed and made again.
_uses: Counter[object] = Counter()


class Exchange:
    """One rank's side of combining windows. The nth exchange of a `name` to run pairs with the nth on the other ranks.

    Attributes:
        may_be_read: False if only windows that are closed with `is_wanted` will be, so that no other is fetched.
        pulse: gives something that changes while this process's training moves.
    """

    def __init__(
        self, name: str, group: Any, timeout: float, errors: ErrorReporter, backend: str | None = None
    ) -> None:
        self.timeout = timeout
        self.errors = errors
        self.group = weakref.ref(group)  # So that `destroy_process_group` frees the store and its port.
        self.may_be_read = True
        self.pulse: Callable[[], object] = tuple
        self.run = ""
        self._channel = Channel.of(group)
        self._calls = RollCalls(self._channel)
        self.ranks = self._channel.ranks
        self.reducer_name = name
        self._backend = backend
        self._ordinal = self._channel.count_reducer(name, is_attached=True)
        self._collectives_before = collectives_so_far(group)
        self._name = ""
        self._outer = ("", 0)  # Where the enclosing run stood when the last run began, and how many began there.
        self._runs = self._windows = self._plans = 0
        self._is_running = False
        self._last_sent = Round("", 0)
        self._unsent: dict[SharedWindow, None] = {}
        self._told: tuple[object, float] = (None, 0)

    @property
    def is_out_of_step(self) -> bool:
        """Whether the last roll call failed. Most windows then go straight to the store."""
        return self._calls.is_out_of_step

    def begin_run(self, within: str = "") -> None:
        """Runs pair up by their order `within` the same place of another run, so that one too many offsets no later."""
        if not self._name:
            self._open()
        if within:
            self._outer = (within, self._outer[1] + 1 if within == self._outer[0] else 1)
            self.run = f"{self._name}/{zlib.crc32(within.encode()):x}.{self._outer[1]}"
        else:
            self._runs += 1
            self.run = f"{self._name}/{self._runs}"
        self._windows = self._plans = 0
        self._is_running = True
        self._ticked_at = time.monotonic()
        start_ticking(self._tick, self.errors)

    def close(self, pieces: list[Piece], iteration: int, *, is_last: bool, is_wanted: bool, waits: bool) -> Window:
        """Send this rank's part. With `waits`, and on NCCL, it returns only after the roll call."""
        self._windows += 1
        self._plans = 0
        self._is_running = not is_last
        self._ticked_at = time.monotonic()
        if is_last:
            stop_ticking(self._tick)
        window = SharedWindow(
            pieces,
            Round(self.run, self._windows, is_last),
            iteration,
            self.ranks,
            self.ranks[self._channel.member],
            self._on_wait,
            self.settle,
        )
        window.is_wanted = is_wanted
        collectives = collectives_so_far(self.group())
        window.has_synced = collectives != self._collectives_before
        self._unsent[window] = None
        if self._collective.device == HOST or any(t.device != self._collective.device for t in window.tensors):
            window.start_copy()
        if self._collective.device == HOST:
            self._close_on_host(window, waits)
        else:
            self._close_on_device(window, collectives)
        return window

    def agree(self, plan: Any) -> Any:
        """The first rank's plan, or None if the ranks are out of step."""
        self._plans += 1
        call = RollCall(f"{self.run}/{self._windows}/plan {self._plans}", self._patience(waits=True))
        request = Request(self._channel.member, "plan", plan=plan)
        deadline = time.monotonic() + call.patience
        self._channel.send(lambda connection: self._attend(connection, call, request, deadline))
        return self._calls.wait_for(call).plan

    def rest(self) -> None:
        self._channel.rest()

    def settle(self) -> None:
        """Wait for the windows that will be read. After an error the others may be anywhere, so not for long."""
        if not self._name:
            return
        deadline = self._channel.closing_deadline()
        self._attendance.is_closing = True
        for window in [*self._unsent, *self._mailbox.windows()]:
            if window.is_wanted and not window.wait_up_to(deadline - time.monotonic()):
                self._leave_alone(window)
        self._attendance.is_closing = False

    def leave(self) -> None:
        """Tell the others that no more windows will come."""
        self._is_running = False
        stop_ticking(self._tick)
        self._channel.count_reducer(self.reducer_name, is_attached=False)
        self._channel.rest()

    def _tick(self) -> None:
        """Between windows that are far apart, show that this rank is moving. It may be behind without knowing it."""
        if time.monotonic() > self._ticked_at + self.timeout / _PULSES_PER_TIMEOUT and self._channel.is_usable():
            self._ticked_at = time.monotonic()
            run = self.run
            self._channel.send(lambda connection: self._tell(connection, run))

    def _open(self) -> None:
        channel = self._channel
        use = (channel.prefix, channel.member, self.reducer_name)
        _uses[use] += 1
        self._name = f"{self.reducer_name}/{_uses[use]}"
        self._collective = Collective(channel, HOST if self._backend == "gloo" else buffer_device(self.group()))
        self._attendance = Attendance(self._name, self.reducer_name, self._ordinal)
        self._mailbox = Mailbox(channel.member, len(self.ranks), channel.names, self._attendance, self._report_missing)
        channel.clients.add(self)

    def _close_on_host(self, window: SharedWindow, waits: bool) -> None:
        """Gloo's collective needs no place among the job's own, so the sender does all of it."""
        call = RollCall(window.round.name, self._patience(waits))

        def send(connection: Connection) -> None:
            is_combined = False
            if self._calls.is_due(window.round):
                call.patience = self._patience(waits)  # An earlier window may have used some of it up by now.
                packet = wire.pack([window.own_stats()])
                self._call_roll(connection, call, window, packet, [window.round.is_last, "gloo"])
                is_combined = self._combine(window, packet, call)
            call.answered.open()
            if not is_combined:
                self._post(connection, window)
            self._unsent.pop(window, None)

        self._channel.send(send, first=window.wait_for_device)
        if waits:
            self._calls.wait_for(call)

    def _close_on_device(self, window: SharedWindow, collectives: object) -> None:
        """Two NCCL groups deadlock unless all ranks launch their collectives in one order.

        So the training thread launches ours, and only if all ranks are at the same place among the job's own.
        """
        is_on_one_device = all(t.device == self._collective.device for t in window.tensors)
        if is_on_one_device and self._calls.is_due(window.round) and self._channel.stuck_seconds() < IN_STEP_SECONDS:
            call = RollCall(window.round.name, self._patience(waits=True))
            packet = wire.pack(window.pieces)
            place = [window.round.is_last, window.iteration, collectives]
            self._channel.send(lambda connection: self._call_roll(connection, call, window, packet, place))
            if self._calls.wait_for(call).in_step and call.connected.wait(self.timeout):
                self._combine(window, packet, call)
                self._channel.watch()
        if window.has_arrived():
            self._unsent.pop(window, None)
        else:
            window.start_copy()
            window.mark_late()
            self._channel.send(functools.partial(self._post, window=window), first=window.wait_for_device)

    def _patience(self, waits: bool) -> float:
        return self._calls.patience(waits, self.timeout)

    def _combine(self, window: SharedWindow, packet: wire.Packet, call: RollCall) -> bool:
        """Whether the other ranks have this one's part."""
        if call.verdict.in_step and not call.verdict.digests:
            window.deliver(Delivery(lambda: [fold_pieces([])] * len(self.ranks)))
        elif call.verdict.in_step and self._collective.side_group_name:
            try:
                self._collective.run(window, packet, call.verdict, call.names, self.timeout)
            except (RuntimeError, OSError) as error:
                self._collective_failed(_brief(error))
                return False
        else:
            return False
        self._last_sent = window.round
        return True

    def _on_wait(self, window: SharedWindow) -> None:
        """A reader can't count on threads that are stuck in the store."""
        if self._channel.failure is not None:
            self.on_failure(self._channel.failure)
            self._leave_alone(window)
        elif self._channel.stuck_seconds() > self.timeout + IN_STEP_SECONDS:
            self._report("store", "The process that hosts the job's store, usually rank 0, is frozen.")
            self._leave_alone(window)
        elif window not in self._unsent:
            self._channel.watch(at_once=window.is_urgent)

    def _leave_alone(self, window: SharedWindow) -> None:
        window.deliver(window.alone(self._channel.member, len(self.ranks)))

    # These run in the sender's thread.

    def _attend(self, connection: Connection, call: RollCall, request: Request, deadline: float) -> None:
        self._calls.attend(connection, call, request, deadline)
        self._attendance.has_met |= call.verdict.in_step
        call.answered.open()

    def _call_roll(
        self, connection: Connection, call: RollCall, window: SharedWindow, packet: wire.Packet, place: Any
    ) -> None:
        channel = self._channel
        try:
            channel.names.publish(connection, packet.names)
            side_group = self._collective.side_group_name
            request = Request(channel.member, place, window.iteration, packet.nbytes, list(packet.names), side_group)
            self._attend(connection, call, request, window.began + call.patience)
            if not call.verdict.in_step:
                return
            if self.may_be_read or window.is_wanted:
                call.names = channel.names.look_up(connection, call.verdict.digests)
            if call.verdict.digests:
                self._connect(connection, call.verdict)
            if window.round.is_last:
                channel.rendezvous.leave(connection, call.name, IN_STEP_SECONDS)
        finally:
            call.connected.open()

    def _connect(self, connection: Connection, verdict: Verdict) -> None:
        try:
            self._collective.connect(connection, verdict, self.timeout)
        except (RuntimeError, OSError) as error:
            message = f"The ranks couldn't connect for logging ({_brief(error)}), so their numbers take a slower way."
            self.errors.report("side group", message, error)

    def _post(self, connection: Connection, window: SharedWindow) -> None:
        window.mark_late()
        self._collective.distrust()
        if not self._mailbox.post(connection, window, self.may_be_read or window.is_wanted, self.timeout):
            rank = self.ranks[self._channel.member]
            self._report(
                "late",
                f"This rank, rank {rank}, came after the others had stopped waiting for it, or has run this engine "
                "less often than they have.",
            )
            self._leave_alone(window)
        self._last_sent = window.round
        self._tell(connection, window.round.run, at_once=window.round.number == 1)
        self._unsent.pop(window, None)
        self._channel.watch(at_once=window.is_wanted)

    def _tell(self, connection: Connection, run: str, at_once: bool = False) -> None:
        pulse = [self.pulse(), self._windows]
        if at_once or (pulse != self._told[0] and time.monotonic() > self._told[1] + _SECONDS_BETWEEN_PULSES):
            self._told = (pulse, time.monotonic())
            sent = self._last_sent.number if self._last_sent.run == run else 0
            self._attendance.tell(connection, self._channel.member, run, sent, pulse)

    # These are for the channel.

    def is_running(self) -> bool:
        return self._is_running

    def is_busy(self) -> bool:
        return bool(self._collective.in_flight) or (self._mailbox.is_busy() and self._channel.failure is None)

    def tend(self) -> bool:
        """Runs in the collector's thread. Gives whether a window was dealt with."""
        if self.errors.attempt("Watching a collective", self._collective.is_overdue):
            self._collective_failed(f"no end within {self.timeout:g} s")
        moved: list[bool] = []
        if self._mailbox.is_busy():
            self._channel.on_collector(lambda connection: moved.append(self._mailbox.collect(connection, self.timeout)))
        return any(moved)

    def on_failure(self, error: Exception) -> None:
        windows = [window for window in [*self._unsent, *self._mailbox.windows()] if not window.has_arrived()]
        self._unsent = {}
        self._calls.back_off_fully()
        if any(window.is_wanted for window in windows):
            self._collective.distrust()
            if isinstance(error, (getattr(dist, "DistNetworkError", OSError), OSError)):
                cause = "The process that hosts the job's store, usually rank 0, has ended or died"
            else:
                cause = "Combining a window failed. If the job's store is your own, it needs append and compare_set"
            self._report("store", f"{cause} ({_brief(error)}).")
        for window in windows:
            self._leave_alone(window)

    def _collective_failed(self, how: str) -> None:
        # The abort comes last, since it frees readers who may then close the logger before a strict error is held.
        try:
            self._report("collective", f"A rank died or stalled in the middle of combining a window ({how}).")
        finally:
            self._collective.abort()

    def _report_missing(self, missing: dict[int, Absence]) -> None:
        for absence in dict.fromkeys(missing.values()):
            ranks = [self.ranks[member] for member in sorted(missing) if missing[member] is absence]
            message = absence.value.format(who=rank_names(ranks), timeout=self.timeout)
            # One mistake, such as a rank guard, concerns all of the logger's engines.
            self._report(tuple(ranks), message, of="" if absence is Absence.NOT_ATTACHED else self._name)

    def _report(self, subject: Any, what: str, of: str | None = None) -> None:
        effect = "Training goes on, and windows are marked partial while this lasts. Look at that rank's output."
        self.errors.report(("ranks", self._name if of is None else of, subject), f"{what} {effect}")


def _brief(error: Exception) -> str:
    return describe(error).partition("\n")[0][:200]
