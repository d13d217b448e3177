"""What else the ranks tell each other: rare messages, a run's error, and their open windows for a checkpoint."""

import json
import time
import weakref
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import start_ticking, stop_ticking, wait_until
from ignite_trackers.distributed.store import IN_STEP_SECONDS, SECONDS_FOR_THE_STORE, Channel, Connection

Listener = Callable[[Any], object]

_SECONDS_BETWEEN_LOOKS = 0.02


class Messages:
    """Those of one exchange, as numbered keys. Only a rank that listens looks for the next one, at each tick.

    Args:
        leftovers: gains the keys of the store that this rank makes.
    """

    def __init__(self, channel: Channel, exchange: str, leftovers: set[str]) -> None:
        self._channel = channel
        self._exchange = exchange
        self._leftovers = leftovers
        self._listeners: dict[weakref.WeakMethod[Listener], tuple[str, ErrorReporter]] = {}
        self._read = 0
        self._is_looking = False
        self._last_shared: tuple[Any, int | None] = (None, None)  # Its place, and a member that wasn't there.

    def send(self, topic: str, content: Any) -> None:
        text = json.dumps([topic, content])  # Here, so that the caller gets the error for what JSON can't hold.
        self._channel.ask(lambda connection: self.put(connection, text))

    def put(self, connection: Connection, text: str) -> None:
        key = f"{self._exchange}/message {connection.store.add(f'{self._exchange}/messages', 1)}"
        connection.store.set(key, text)
        self._leftovers.update([key, f"{self._exchange}/messages"])

    def listen(self, topic: str, listener: Listener, errors: ErrorReporter) -> None:
        """The bound method is called in a background thread."""
        self._listeners[weakref.WeakMethod(listener)] = (topic, errors)
        start_ticking(self._look, errors)

    def stop_listening(self, listener: Listener, looks_once_more: bool = True) -> None:
        if looks_once_more and weakref.WeakMethod(listener) in self._listeners:
            self._channel.ask_and_wait(self._read_new)
        if self._listeners.pop(weakref.WeakMethod(listener), None) and not self._listeners:
            stop_ticking(self._look)

    def _look(self) -> None:
        if not self._is_looking and self._channel.is_usable():
            self._is_looking = True
            self._channel.ask(self._read_new)

    def _read_new(self, connection: Connection) -> None:
        self._is_looking = False
        while text := connection.peek(f"{self._exchange}/message {self._read + 1}"):
            self._read += 1
            topic, content = json.loads(text)
            for reference, (wanted, errors) in list(self._listeners.items()):
                if wanted == topic and (listener := reference()):
                    errors.attempt("A message from another rank", listener, content)

    def share(self, place: str, content: Any, gathers: bool) -> dict[int, Any]:
        """Offer `content`. Gives it, and if this rank `gathers`, that of the others that offer theirs at that `place`.

        It waits a second for those. After that has been in vain, it waits again only once they have shown up.
        """
        channel = self._channel
        found = {channel.member: content}
        earlier_place, absent = self._last_shared
        key = f"{self._exchange}/shared {channel.member}"
        self._leftovers.add(key)
        channel.ask_and_wait(lambda connection: connection.store.set(key, json.dumps([place, content])))
        deadline = time.monotonic() + IN_STEP_SECONDS
        self._last_shared = (place, None)
        for member in range(len(channel.ranks)) if gathers else ():
            while member not in found:
                text = channel.peek(f"{self._exchange}/shared {member}")
                its_place, its_content = json.loads(text) if text else (None, None)
                if its_place == place:
                    found[member] = its_content
                    deadline = max(deadline, time.monotonic() + _SECONDS_BETWEEN_LOOKS)
                elif time.monotonic() > deadline or (member == absent and its_place != earlier_place):
                    self._last_shared = (place, member)
                    return found
                else:
                    time.sleep(_SECONDS_BETWEEN_LOOKS / 10)
        return found


def leave_error(channel: Channel, run: str, failure: dict[str, Any]) -> None:
    """The first rank's counts. The writer gets a few seconds to take it, since a launcher then ends all ranks."""
    key = f"error/{run}"

    def is_taken() -> bool:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        return channel.peek(key) is None

    channel.ask(lambda connection: connection.set_once(key, json.dumps(failure).encode()))
    if not wait_until(is_taken, SECONDS_FOR_THE_STORE):
        channel.ask_and_wait(lambda connection: connection.delete(key))


def take_error(connection: Connection, run: str, store: Callable[[dict[str, Any]], object]) -> None:
    """Its rank may exit once the key is gone, so it is stored before that."""
    if text := connection.peek(f"error/{run}"):
        store(json.loads(text))
        connection.delete(f"error/{run}")
