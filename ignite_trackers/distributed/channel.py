"""The two threads that talk to the other ranks of a group, and what they share."""

import functools
import json
import math
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ignite_trackers.core import at_exit
from ignite_trackers.core.threads import Wakeup, Worker, wait_until
from ignite_trackers.distributed.attendance import attached_key
from ignite_trackers.distributed.rendezvous import Rendezvous, Request, Verdict, call_off
from ignite_trackers.distributed.side_group import SideProcessGroup
from ignite_trackers.distributed.store import Connection, store_of
from ignite_trackers.distributed.window import IN_STEP_SECONDS
from ignite_trackers.distributed.wire import Names

SECONDS_FOR_THE_STORE = 3.0  # A store that takes longer over one call is taken for frozen, and isn't waited for.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_SHARE_OF_TIME_FOR_WAITING = 0.01


class Client(Protocol):
    """What the channel asks of an exchange."""

    def tend(self) -> bool: ...
    def is_busy(self) -> bool: ...
    def is_running(self) -> bool: ...
    def on_failure(self, error: Exception) -> None: ...
    def settle(self) -> None: ...


class _Line:
    """A thread with a connection of its own."""

    def __init__(self, name: str) -> None:
        self.worker = Worker(name)
        self.connection: Connection | None = None
        self.busy_since = math.inf


class Channel:
    """All exchanges of a group share one, since each side group costs GPU memory or a socket for each peer.

    The sender takes this rank's windows in order, and may be blocked in a roll call or a collective. The collector
    never waits for a rank: it calls off roll calls whose time is up, and fetches late windows. Training itself never
    calls the store, where a frozen host would block it whatever the store's timeout says.

    Attributes:
        failure: the error that has made the store useless, if any.
        side_groups: by device. None stands for one that couldn't be made.
    """

    def __init__(self, store: Any, ranks: list[int], member: int) -> None:
        self.ranks = ranks
        self.member = member
        self.names = Names()
        self.rendezvous = Rendezvous(member, len(ranks))
        self.side_groups: dict[torch.device, SideProcessGroup | None] = {}
        self.clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self.failure: Exception | None = None
        self.prefix = f"{hash(tuple(ranks)):x}"  # The hash of a tuple of integers is the same in every process.
        self._store = store
        self._is_orphaned = False
        self._pid = os.getpid()
        self._sender = _Line("reducer")
        self._collector = _Line("collector")
        self._wakeup = Wakeup()
        self._watch_until = 0.0
        self._closing_deadline = -math.inf
        self._busy: list[Client] = []  # They outlive their reducers until their windows are dealt with.
        self._roll_call: tuple[str, float] | None = None
        self._patience = (IN_STEP_SECONDS, time.monotonic())
        self._attached: Counter[str] = Counter()
        self._still_attached: Counter[str] = Counter()

    @classmethod
    def of(cls, group: Any) -> "Channel":
        if group not in _channels:
            made = cls(store_of(group), dist.get_process_group_ranks(group), dist.get_rank(group))
            channel = _channels.setdefault(group, made)  # Another thread may have been quicker.
            weakref.finalize(group, channel._orphan).atexit = False
            _open.add(channel)
        return _channels[group]

    def count_reducer(self, name: str, is_attached: bool) -> int:
        """Tell the others of a reducer that comes or goes. Gives how many of that name have come."""
        self._attached[name] += is_attached
        self._still_attached[name] += 1 if is_attached else -1
        counts = json.dumps([self._attached[name], self._still_attached[name]])
        self.send(lambda connection: connection.store.set(attached_key(name, self.member), counts))
        return self._attached[name]

    def send(self, job: Callable[[Connection], object], first: Callable[[], object] = tuple) -> None:
        """Have the sender call `first`, which may wait for a device, and then the job."""
        if self._pid == os.getpid():
            self._sender.worker.submit(lambda: self._attempt(self._sender, job, first))

    def on_collector(self, job: Callable[[Connection], object]) -> None:
        """For a client's `tend`."""
        self._attempt(self._collector, job)

    def attend(self, connection: Connection, name: str, request: Request, deadline: float) -> Verdict:
        """For the sender."""
        self._roll_call = (name, deadline)
        self.watch(at_once=deadline < time.monotonic() + _LONGEST_PAUSE)
        began = time.monotonic()
        try:
            verdict = self.rendezvous.attend(connection, name, request)
        finally:
            self._roll_call = None
        if not verdict.in_step:
            now = time.monotonic()
            self._patience = (max(self.patience() - (now - began), 0), now)
        return verdict

    def watch(self, at_once: bool = False) -> None:
        """Have the collector look for work for a while."""
        self._watch_until = time.monotonic() + IN_STEP_SECONDS
        if at_once:
            self._wakeup.set()
        if len(self._collector.worker.jobs) < 2:  # The first may be just about to end.
            self._collector.worker.submit(self._watch)

    def stuck_seconds(self) -> float:
        """How long one of the threads has been in one call."""
        return time.monotonic() - min(self._sender.busy_since, self._collector.busy_since)

    def is_usable(self) -> bool:
        return self.failure is None and self.stuck_seconds() < SECONDS_FOR_THE_STORE

    def closing_deadline(self) -> float:
        """If a run was cut short, the other ranks may be anywhere. All exchanges then share a short wait."""
        if not any(client.is_running() for client in list(self.clients)):
            return math.inf
        if time.monotonic() > self._closing_deadline + IN_STEP_SECONDS:
            self._closing_deadline = time.monotonic() + 2 * IN_STEP_SECONDS
        return self._closing_deadline

    def patience(self) -> float:
        """How long training may wait for a roll call. What has been waited in vain comes back only slowly."""
        seconds, since = self._patience
        return min(IN_STEP_SECONDS, seconds + _SHARE_OF_TIME_FOR_WAITING * (time.monotonic() - since))

    def rest(self, seconds: float = IN_STEP_SECONDS + SECONDS_FOR_THE_STORE) -> None:
        """Wait until this rank's parts have left it, so that it may exit, and end the threads that have no work."""
        if self._pid != os.getpid():
            return
        jobs = self._sender.worker.jobs
        waiting = math.inf
        while 0 < len(jobs) < waiting:  # For as long as the sender gets on.
            waiting = len(jobs)
            wait_until(lambda: not jobs or self.stuck_seconds() > seconds, seconds)
        self._watch_until = 0
        self._wakeup.set()
        is_idle = not self._sender.worker.jobs and not any(client.is_busy() for client in list(self.clients))
        for line in (self._sender, self._collector):
            line.worker.finish(2 * _LONGEST_PAUSE if is_idle else 0)

    def _attempt(self, line: _Line, job: Callable[[Connection], object], first: Callable[[], object] = tuple) -> None:
        try:
            first()
            line.busy_since = time.monotonic()
            if self.failure is None:
                line.connection = line.connection or Connection(self._store, self.prefix)
                job(line.connection)
        except Exception as error:  # A store of the user's own can fail in any way.
            self.failure = self.failure or error.with_traceback(None)
        finally:
            line.busy_since = math.inf
        if self.failure is not None:
            for client in list(self.clients):
                client.on_failure(self.failure)

    def _watch(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            roll_call = self._roll_call
            if roll_call and time.monotonic() >= roll_call[1]:
                self.on_collector(functools.partial(call_off, name=roll_call[0]))
            has_moved = sum(client.tend() for client in list(self.clients)) > 0
            self._busy = [client for client in list(self.clients) if client.is_busy()]
            if not (self._busy or self._roll_call or time.monotonic() < self._watch_until):
                self._let_go()
                return
            pause = _FIRST_PAUSE if has_moved else min(2 * pause, _LONGEST_PAUSE)
            if not has_moved and self._wakeup.wait(pause):
                pause = _FIRST_PAUSE

    def _orphan(self) -> None:
        self._is_orphaned = True
        self._let_go()

    def _let_go(self) -> None:
        """After `destroy_process_group` the store's port must be free, but not while windows are on their way."""
        if self._is_orphaned and not self._sender.worker.jobs and not any(c.is_busy() for c in list(self.clients)):
            self.failure = self.failure or RuntimeError("the process group has been destroyed")
            self._store = self._sender.connection = self._collector.connection = None
            self.side_groups = {}

    def _close(self) -> None:
        if self._pid == os.getpid() and self.failure is None:
            for name in list(+self._still_attached):
                self._still_attached[name] = 1
                self.count_reducer(name, is_attached=False)
            for client in list(self.clients):
                client.settle()
            wait_until(lambda: not any(client.is_busy() for client in list(self.clients)), IN_STEP_SECONDS)
            self.rest()


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()
_open: weakref.WeakSet[Channel] = weakref.WeakSet()


@at_exit.after_the_loggers
def _close_channels() -> None:
    for channel in list(_open):
        channel._close()
