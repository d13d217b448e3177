"""The job's c10d store, as our threads use it."""

import contextlib
import math
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ignite_trackers.core.threads import wait_until

_NO_VALUE = "-"


def store_of(group: Any) -> Any:
    """torch.distributed has no public accessor for a group's store in the older releases that we support."""
    return dist.distributed_c10d._get_process_group_store(group)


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
        """A read that can't block, unlike `get`, and that prints nothing, unlike a `wait` that runs out."""
        value: bytes = self.store.compare_set(key, _NO_VALUE, _NO_VALUE)
        return None if value in (_NO_VALUE.encode(), b"") else value

    def set_once(self, key: str, value: bytes) -> bytes:
        """Gives the value that was set first."""
        first: bytes = self.store.compare_set(key, "", value)
        return first

    def wait_for(self, key: str) -> bytes:
        """For a key that some thread is sure to set soon."""
        if not self._is_own:
            wait_until(lambda: self.peek(key), math.inf)
        value: bytes = self.store.get(key)
        return value

    def delete(self, *keys: str) -> None:
        for key in keys:
            with contextlib.suppress(NotImplementedError):
                self.store.delete_key(key)


class SealedStore(dist.Store):  # type: ignore[name-defined, misc]
    """A store that hides the one behind it.

    When a collective fails, NCCL's watchdog unwraps every `PrefixStore` and sets a key at the root, upon which the
    job's own group aborts all ranks. It can't unwrap this one.
    """

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self._inner = inner

    def set(self, key: str, value: bytes) -> None:
        self._inner.set(key, value)

    def get(self, key: str) -> Any:
        return self._inner.get(key)

    def add(self, key: str, amount: int) -> Any:
        return self._inner.add(key, amount)

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> Any:
        return self._inner.compare_set(key, expected, desired)

    def check(self, keys: list[str]) -> Any:
        return self._inner.check(keys)

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._inner.wait(keys, *timeout)

    def delete_key(self, key: str) -> Any:
        return self._inner.delete_key(key)

    def clone(self) -> "SealedStore":
        return self
