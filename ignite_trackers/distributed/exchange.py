"""Combines a reducer's windows over the ranks: in one collective where that is safe, and else through the store."""

import functools
import json
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from ignite_trackers.core import at_exit
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.formatting import rank_names
from ignite_trackers.core.ranks import collectives_so_far
from ignite_trackers.core.threads import start_ticking, stop_ticking, wait_until
from ignite_trackers.distributed import wire
from ignite_trackers.distributed.absence import Absence, Status, read_status, status_key
from ignite_trackers.distributed.collective import Collectives
from ignite_trackers.distributed.mailbox import Mailbox
from ignite_trackers.distributed.messages import Messages
from ignite_trackers.distributed.roll_call import HOST_IS_GONE
from ignite_trackers.distributed.store import IN_STEP_SECONDS, Channel, Connection, delete_once_all_have_left
from ignite_trackers.distributed.window import Round, SharedWindow
from ignite_trackers.windows.stats import Piece

UNPAIRED_RUN = "unpaired run"  # The topic of `offer_run`.
_SECONDS_BETWEEN_PULSES = 0.25
_PULSES_PER_TIMEOUT = 4
_MOST_PLACES = 100

# Counted for the whole process, since torchrun's store outlives a group that is destroyed and made again.
_attached: Counter[object] = Counter()
_numbered: Counter[object] = Counter()
_runs_begun: Counter[str] = Counter()
_runs_at_attach: dict[object, int] = {}
_open: "weakref.WeakSet[Exchange]" = weakref.WeakSet()


class Exchange:
    """One rank's side of combining windows. It pairs with the exchange of the same `reducer` and number on the others.

    It takes the next number when it is opened: at its first run, or once its trial of a sweep is over.

    Attributes:
        name: the reducer's name and that number, once it is open.
        may_be_read: False if only windows that are closed with `is_wanted` will be, so that no other is fetched.
        by_clock: whether its windows close by the clock, so that it has to know whether the ranks are in step.
        is_after_error: set if the logger closes for an error. The other ranks may then be anywhere.
        pulse: gives something that changes while this process's training moves.
    """

    def __init__(
        self, reducer: str, group: Any, timeout: float, errors: ErrorReporter, backend: str | None = None
    ) -> None:
        self.timeout = timeout
        self.errors = errors
        self.group = weakref.ref(group)  # So that `destroy_process_group` frees the store and its port.
        self.channel = channel = Channel.of(group)
        self.ranks = channel.ranks
        self.name = self.run = ""
        self.may_be_read = True
        self.by_clock = self.is_after_error = False
        self.pulse: Callable[[], object] = tuple
        self._reducer = (channel.prefix, channel.member, reducer)
        self._is_store_only = backend == "gloo"
        self._collectives_before = collectives_so_far(group)
        self._runs_within: dict[str, int] = {}  # How many began at each of the enclosing run's latest places.
        self._runs = self._windows = self._plans = 0
        self._goes_on = self._has_left = self._is_leaving = self._has_taken_leave = self._has_writer_run = False
        self._last_sent = Round("", 0)
        self._unsent: dict[SharedWindow, None] = {}
        self._told: tuple[object, float] = (None, 0)
        self._leftovers: set[str] = set()
        if _runs_at_attach.get(self._reducer) != _runs_begun[channel.prefix]:  # A new trial, after earlier runs.
            earlier = [each for each in list(_open) if each._reducer == self._reducer]
            for each in sorted(earlier, key=lambda each: each._ordinal):
                each.open()
            _numbered[self._reducer] = max(_numbered[self._reducer], _attached[self._reducer])
        _runs_at_attach[self._reducer] = _runs_begun[channel.prefix]
        self._ordinal = _attached[self._reducer] = _attached[self._reducer] + 1
        first_status = status_key(f"{reducer}/{self._ordinal}", channel.member)
        channel.send(lambda connection: connection.set_once(first_status, json.dumps(Status()).encode()))
        _open.add(self)

    @property
    def is_out_of_step(self) -> bool:
        """Whether the last roll call was called off. Most windows then go straight to the store."""
        return not self._collectives.verdict.in_step

    def open(self) -> None:
        if not self.name:
            _numbered[self._reducer] += 1
            self.name = f"{self._reducer[-1]}/{_numbered[self._reducer]}"
            self.messages = Messages(self.channel, self.name, self._leftovers)
            self._names = wire.Names(self.name, self._leftovers)
            self._mailbox = Mailbox(self.name, self.channel.member, len(self.ranks), self._names, self._report_missing)
            self._collectives = Collectives(self.group, self.channel, self._mailbox, self._names, self._is_store_only)

    def begin_run(self, within: str = "", goes_on: bool = False) -> None:
        """Runs pair up by their order `within` the same place of another run, so that one too many offsets no later.

        It `goes_on` if its iterations carry on from an earlier run's, as those of later runs then may too.
        """
        self.open()
        self.is_after_error = False
        _runs_begun[self.channel.prefix] += 1
        self._goes_on = goes_on and bool(self.run)
        if within:
            count = self._runs_within[within] = self._runs_within.pop(within, 0) + 1
            if len(self._runs_within) > _MOST_PLACES:
                del self._runs_within[next(iter(self._runs_within))]
            self.run = f"{self.name}/{zlib.crc32(within.encode()):x}.{count}"
        else:
            self._runs += 1
            self.run = f"{self.name}/{self._runs}"
        self._windows = self._plans = 0
        self._ticked_at = time.monotonic()
        self.channel.in_a_run.add(self)
        start_ticking(self._tick, self.errors)

    def next_window(self, pieces: list[Piece], iteration: int, is_last: bool, is_wanted: bool) -> SharedWindow:
        """Give it to `send` next."""
        self._windows += 1
        self._plans = 0
        self._ticked_at = time.monotonic()
        window = self._new_window(pieces, Round(self.run, self._windows, is_last), iteration, is_wanted)
        if self._goes_on:  # It must not move on to where the next run's windows will stand.
            window.last_iteration = iteration + (not pieces)
        return window

    def send(self, window: SharedWindow) -> None:
        """Call it on the training thread. If there is a roll call, it waits for that."""
        try:
            self._collectives.attempt(window, self.may_be_read or window.is_wanted, self.by_clock, self.timeout)
        finally:
            if window.has_arrived():
                self._last_sent = window.round
            else:
                window.start_copy()
                window.is_known_late = self.is_out_of_step or self._mailbox.is_behind()
                self._unsent[window] = None
                self.channel.send(functools.partial(self._post, window=window), first=window.wait_for_device)
            if window.round.is_last:
                self.channel.in_a_run.discard(self)
                stop_ticking(self._tick)

    def agree(self, plan: Any) -> Any:
        """The first rank's plan, or None if the ranks are out of step."""
        self._plans += 1
        return self._collectives.agree(Round(f"{self.run}/{self._windows}/plan", self._plans), plan, self.timeout)

    def share(self, iteration: int, content: Any, gathers: bool) -> dict[int, Any]:
        """By their position in the group, what the ranks give in the same window at the same iteration."""
        return self.messages.share(f"{self.run}/{self._windows}/{iteration}", content, gathers)

    def has_seen_run_on(self, rank: int) -> bool:
        return self._mailbox.absences.has_met or self._has_writer_run or rank not in self.ranks

    def offer_run(self, writer: int, content: Any, first: Callable[[], object]) -> None:
        """If the writing rank has never run this engine, tell it that the last run's window is in the store."""
        run = self.run

        def offer(connection: Connection) -> None:
            status = read_status(connection, self.name, self.ranks.index(writer))
            self._has_writer_run = bool(status and status.run)
            if status and status.has_left and not status.run:
                message = f"This engine has run here after rank {writer}, which writes, had closed its logger."
                self.errors.report(
                    ("ranks", self.name, "unwritten"), f"{message} So it isn't logged. Run it on every rank."
                )
            elif status and not status.run and connection.store.add(f"{run}/offers", 1) == 1:
                self._leftovers.add(f"{run}/offers")
                self.messages.put(connection, json.dumps([UNPAIRED_RUN, [run, content]]))

        self.channel.send(offer, first)

    def adopt_run(self, run: str) -> SharedWindow:
        """The window of a run that another rank has offered. This rank adds nothing to it."""
        window = self._new_window([], Round(run, 1, is_last=True), 0, is_wanted=True)
        window.way = "store, since only other ranks ran it"
        self._unsent[window] = None
        self.channel.send(functools.partial(self._post, window=window))
        return window

    def settle(self) -> None:
        """Wait for the windows that will be read. After an error the others may be anywhere, so not for long."""
        deadline = self.channel.closing_deadline(self.is_after_error)
        self._mailbox.absences.is_closing = True
        for window in [*self._unsent, *self._mailbox.windows()]:
            if window.is_wanted and not window.wait_up_to(deadline - time.monotonic()):
                window.deliver()
        self._mailbox.absences.is_closing = False

    def leave(self) -> None:
        """Tell the others that no more windows will come. The last rank to leave deletes what is left in the store."""
        self._begin_to_leave()
        self.channel.in_a_run.discard(self)
        wait_until(
            lambda: not self._is_leaving or self._mailbox.has_work() or not self.channel.is_usable(), IN_STEP_SECONDS
        )
        self.channel.flush()

    def _begin_to_leave(self) -> None:
        if not self._has_left:
            self._has_left = self._is_leaving = True
            self.open()
            stop_ticking(self._tick)
            self.channel.send(self._take_leave)
            self.channel.flush()

    def _has_store_work(self) -> bool:
        return (self._is_leaving or self._mailbox.is_busy()) and self.channel.is_usable()

    def _new_window(self, pieces: list[Piece], round: Round, iteration: int, is_wanted: bool) -> SharedWindow:
        window = SharedWindow(pieces, round, iteration, self.ranks, self.channel.member)
        window.is_wanted = is_wanted
        window.has_synced = collectives_so_far(self.group()) != self._collectives_before
        window.on_wait = self._on_wait
        window.on_settle = self.settle
        return window

    def _tick(self) -> None:
        """Between windows that are far apart, show that this rank is moving. It may be behind without knowing it."""
        if time.monotonic() > self._ticked_at + self.timeout / _PULSES_PER_TIMEOUT and self.channel.is_usable():
            self._ticked_at = time.monotonic()
            self.channel.send(functools.partial(self._tell, run=self.run))

    def _on_wait(self, window: SharedWindow) -> None:
        """A reader can't count on threads that have failed, or are stuck in the store."""
        error = self.channel.failure
        if isinstance(error, (HOST_IS_GONE, OSError)):
            cause = f"The process that hosts the job's store, usually rank 0, has ended or died ({_brief(error)})."
        elif error:
            cause = (
                f"Combining a window failed. A store of your own needs append, check and compare_set ({_brief(error)})."
            )
        elif self.channel.stuck_seconds() > self.timeout + IN_STEP_SECONDS:
            cause = "The process that hosts the job's store, usually rank 0, is frozen."
        else:
            if self._mailbox.is_busy():
                self.channel.poll(self._collect)
            return
        try:
            self._report("store", cause)
        finally:
            window.deliver()

    # These run in the sender's and the collector's threads.

    def _post(self, connection: Connection, window: SharedWindow) -> None:
        if not self._mailbox.post(connection, window, self.may_be_read or window.is_wanted, self.timeout):
            self._report(
                "late",
                f"This rank, rank {window.own_rank}, came after the others had stopped waiting for it, or has run this "
                "engine less often than they have.",
            )
            window.deliver()
        if self.run:  # Else it has adopted another rank's run.
            self._last_sent = window.round
            self._tell(connection, window.round.run, at_once=window.round.number == 1)
        self._unsent.pop(window, None)
        if self._mailbox.is_busy():
            self.channel.poll(self._collect)

    def _tell(self, connection: Connection, run: str, at_once: bool = False) -> None:
        pulse = [self.pulse(), self._windows]
        if at_once or (pulse != self._told[0] and time.monotonic() > self._told[1] + _SECONDS_BETWEEN_PULSES):
            self._told = (pulse, time.monotonic())
            sent = self._last_sent.number if self._last_sent.run == run else 0
            status = Status(run, sent, pulse, self._has_left and not self._unsent)
            connection.store.set(status_key(self.name, self.channel.member), json.dumps(status))

    def _take_leave(self, connection: Connection) -> None:
        """The collector may delete this rank's keys only after this last status, which would else outlive them."""
        self._tell(connection, self.run, at_once=True)
        self._has_taken_leave = True
        self.channel.poll(self._collect)

    def _collect(self, connection: Connection) -> bool | None:
        if self._is_leaving and self._has_taken_leave and not self._unsent and not self._mailbox.has_work():
            keys = [*self._mailbox.leftovers(connection), *self._leftovers, status_key(self.name, self.channel.member)]
            delete_once_all_have_left(connection, self.name, keys, len(self.ranks))
            self._is_leaving = False
        return self._mailbox.collect(connection, self.timeout) if self._mailbox.is_busy() else None

    def _report_missing(self, missing: dict[int, Absence]) -> None:
        for absence in dict.fromkeys(missing.values()):
            ranks = [self.ranks[member] for member in sorted(missing) if missing[member] is absence]
            message = absence.value.format(who=rank_names(ranks), timeout=self.timeout)
            # One mistake, such as a rank guard, concerns all of the logger's engines.
            self._report(tuple(ranks), message, of="" if absence is Absence.NOT_ATTACHED else self.name)

    def _report(self, subject: Any, what: str, of: str | None = None) -> None:
        effect = "Training goes on, and windows are marked partial while this lasts. Look at that rank's output."
        self.errors.report(("ranks", self.name if of is None else of, subject), f"{what} {effect}")


def _brief(error: Exception) -> str:
    return describe(error).partition("\n")[0][:200]


@at_exit.after_the_loggers
def _leave_all() -> None:
    exchanges = [exchange for exchange in list(_open) if exchange.channel.is_usable()]
    for exchange in exchanges:
        exchange._begin_to_leave()
        exchange.is_after_error = at_exit.scripts_error() is not None
    for exchange in exchanges:
        exchange.settle()
    wait_until(lambda: not any(exchange._has_store_work() for exchange in exchanges), IN_STEP_SECONDS)
