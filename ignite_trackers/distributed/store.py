"""The job's c10d store, and the two threads that use it. Training never calls it: a frozen host would block that."""

import contextlib
import functools
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.threads import Latch, Wakeup, Worker, wait_until

IN_STEP_SECONDS = 1.0  # Ranks that are further apart than this are out of step.
SECONDS_FOR_THE_STORE = 3.0  # A store that takes longer over one call is taken for frozen, and isn't waited for.
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_SHARE_OF_TIME_FOR_WAITING = 0.01
_NO_VALUE = "-"


class Connection:
    """One thread's way to our keys in the store.

    A `TCPStore` serves one call at a time, so on the job's own connection we and the user would hold each other up.
    """

    def __init__(self, job_store: Any, prefix: str) -> None:
        innermost = job_store
        while isinstance(innermost, dist.PrefixStore):  # type: ignore[attr-defined]
            innermost = innermost.underlying_store
        self._is_own = isinstance(innermost, dist.TCPStore) and hasattr(job_store, "clone")  # type: ignore[attr-defined]
        # torchrun keeps its store when it restarts the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = job_store.clone() if self._is_own else job_store
        self.store: Any = dist.PrefixStore(f"ignite_trackers/{attempt}/{prefix}", store)  # type: ignore[attr-defined]

    def peek(self, key: str) -> bytes | None:
        """A read that can't block, unlike `get`, and that prints nothing, unlike a `wait` that runs out.

        With libuv it wakes those who `wait_for` the key, who then have to poll.
        """
        value: bytes = self.store.compare_set(key, _NO_VALUE, _NO_VALUE)
        return None if value in (_NO_VALUE.encode(), b"") else value

    def set_once(self, key: str, value: bytes) -> bytes:
        """Gives the value that was set first."""
        first: bytes = self.store.compare_set(key, "", value)
        return first

    def wait_for(self, key: str) -> bytes:
        """For a key that some thread is sure to set soon."""
        value: bytes | None = self.store.get(key) if self._is_own else None
        while not value and not (value := self.peek(key)):
            time.sleep(_FIRST_PAUSE)
        return value

    def delete(self, *keys: str) -> None:
        for key in keys:
            with contextlib.suppress(NotImplementedError):
                self.store.delete_key(key)


StoreJob = Callable[[Connection], Any]


def delete_once_all_have_left(connection: Connection, name: str, keys: Iterable[str], size: int) -> None:
    """Another rank may still need this rank's `keys`. So it hands them in, and the last to leave deletes them all."""
    connection.store.append(f"{name}/leftovers", json.dumps(list(keys)) + "\n")
    if connection.store.add(f"{name}/left", 1) == size:
        handed_in = connection.store.get(f"{name}/leftovers").splitlines()
        connection.delete(*{key for line in handed_in for key in json.loads(line)}, f"{name}/leftovers", f"{name}/left")


class _StoreThread(Worker):
    """A thread with a connection of its own."""

    connection: Connection | None = None
    busy_since = math.inf


class Channel:
    """This rank's way to the others of one group. All exchanges of the group share it.

    The sender takes this rank's windows in order, and may be blocked by a device or in a roll call. The collector waits
    for neither: it calls off roll calls whose time is up, fetches late windows, and carries messages.

    Attributes:
        member: this rank's position in `ranks`.
        failure: the error that has made the store useless, if any.
        in_a_run: the exchanges whose run has not come to its end.
    """

    def __init__(self, store: Any, ranks: list[int], member: int) -> None:
        self.ranks = ranks
        self.member = member
        self.failure: Exception | None = None
        self.in_a_run: weakref.WeakSet[object] = weakref.WeakSet()
        self.prefix = f"{hash(tuple(ranks)):x}"  # The hash of a tuple of integers is the same in every process.
        self._store = store
        self._pid = os.getpid()
        self._sender = _StoreThread("sender")
        self._collector = _StoreThread("collector")
        self._polled: dict[StoreJob, None] = {}
        self._is_poll_queued = False
        self._wakeup = Wakeup()
        self._closing_deadline = -math.inf
        self._patience = (IN_STEP_SECONDS, time.monotonic())

    @classmethod
    def of(cls, group: Any) -> "Channel":
        if group not in _channels:
            store = dist.distributed_c10d._get_process_group_store(group)  # Older releases have no public accessor.
            made = cls(store, dist.get_process_group_ranks(group), dist.get_rank(group))
            channel = _channels.setdefault(group, made)  # Another thread may have been quicker.
            weakref.finalize(group, channel._on_group_destroyed).atexit = False
        return _channels[group]

    def send(self, job: StoreJob, first: Callable[[], object] = tuple) -> None:
        """Have the sender call `first`, which may wait for a device, and then the job."""
        if self._pid == os.getpid():
            self._sender.submit(lambda: self._attempt(self._sender, job, first))

    def ask(self, job: StoreJob) -> None:
        """Have the collector do a job that never waits."""
        if self._pid == os.getpid():
            self._collector.submit(lambda: self._attempt(self._collector, job))
            self._wakeup.set()

    def ask_and_wait(self, job: StoreJob) -> Any:
        """Gives the job's result, or None if the store has failed or is frozen."""
        results = []
        done = Latch()

        def answer(connection: Connection) -> None:
            results.append(job(connection))
            done.open()

        self.ask(answer)
        wait_until(lambda: done.wait(0.01) or not self.is_usable(), SECONDS_FOR_THE_STORE)
        return results[0] if results else None

    def peek(self, key: str) -> Any:
        return self.ask_and_wait(lambda connection: connection.peek(key))

    def poll(self, job: StoreJob) -> None:
        """Have the collector repeat a job until it gives None. It gives True if it got on, False if it must wait."""
        if self._pid == os.getpid():
            self._polled[job] = None
            self._wakeup.set()
            self._queue_poll(_FIRST_PAUSE)

    def stuck_seconds(self) -> float:
        """How long one of the threads has been in one job."""
        return time.monotonic() - min(self._sender.busy_since, self._collector.busy_since)

    def is_usable(self) -> bool:
        return self.failure is None and self.stuck_seconds() < SECONDS_FOR_THE_STORE and self._pid == os.getpid()

    def patience(self) -> float:
        """How long training may wait for a roll call. What has been waited in vain comes back only slowly."""
        seconds, since = self._patience
        return min(IN_STEP_SECONDS, seconds + _SHARE_OF_TIME_FOR_WAITING * (time.monotonic() - since))

    def note_wait_in_vain(self, seconds: float) -> None:
        self._patience = (max(self.patience() - seconds, 0), time.monotonic())

    def closing_deadline(self, after_an_error: bool) -> float:
        """If a run was cut short, the other ranks may be anywhere. All exchanges then share a short wait."""
        if not self.in_a_run and not after_an_error:
            return math.inf
        if time.monotonic() > self._closing_deadline + IN_STEP_SECONDS:
            self._closing_deadline = time.monotonic() + 2 * IN_STEP_SECONDS
        return self._closing_deadline

    def flush(self) -> None:
        """Wait until all that was sent has left this rank, so that it may exit, and end the threads without work."""
        if self._pid != os.getpid():
            return
        seconds = IN_STEP_SECONDS + SECONDS_FOR_THE_STORE
        jobs = self._sender.jobs
        waiting = math.inf
        while 0 < len(jobs) < waiting:  # For as long as the sender gets on.
            waiting = len(jobs)
            wait_until(lambda: not jobs or self.stuck_seconds() > seconds, seconds)
        is_idle = not jobs and not self._polled
        for thread in (self._sender, self._collector):
            thread.finish(2 * _LONGEST_PAUSE if is_idle else 0)

    def _attempt(self, thread: _StoreThread, job: StoreJob, first: Callable[[], object] = tuple) -> Any:
        try:
            first()
            thread.busy_since = time.monotonic()
            if self.failure is None:
                thread.connection = thread.connection or Connection(self._store, self.prefix)
                return job(thread.connection)
        except Exception as error:  # A store of the user's own can fail in any way.
            self.failure = self.failure or error.with_traceback(None)
        finally:
            thread.busy_since = math.inf
        return None

    def _queue_poll(self, pause: float) -> None:
        if not self._is_poll_queued:
            self._is_poll_queued = True
            self._collector.submit(functools.partial(self._poll_once, pause))

    def _poll_once(self, pause: float) -> None:
        """Then it goes to the end of the collector's queue, so that no other job waits for long."""
        self._is_poll_queued = False
        has_moved = False
        for job in list(self._polled):
            del self._polled[job]
            if (result := self._attempt(self._collector, job)) is not None:
                self._polled[job] = None
                has_moved |= result
        if self._polled:
            has_moved = has_moved or self._wakeup.wait(pause)
            self._queue_poll(_FIRST_PAUSE if has_moved else min(2 * pause, _LONGEST_PAUSE))
        elif not self.in_a_run:
            self._collector.finish(0)

    def _on_group_destroyed(self) -> None:
        """The store's port must then be free, but not while windows are on their way."""

        def let_go() -> None:
            wait_until(lambda: not self._sender.jobs and not self._collector.jobs)
            self.failure = self.failure or RuntimeError("the process group has been destroyed")
            self._store = self._sender.connection = self._collector.connection = None

        if self._sender.jobs or self._collector.jobs:
            with contextlib.suppress(RuntimeError):  # At the interpreter's exit no thread can start, or needs to.
                BackgroundThread(let_go, "leaving the store").start()
        else:
            let_go()


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()
