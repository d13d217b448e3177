"""Rare messages from any rank to those that write: errors, findings, and where a stalled rank stands."""

import json
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import Latch, start_ticking, stop_ticking, wait_until
from ignite_trackers.distributed.channel import SECONDS_FOR_THE_STORE, Channel
from ignite_trackers.distributed.store import Connection

Listener = Callable[[Any], object]

_boards: weakref.WeakKeyDictionary[Any, "Board"] = weakref.WeakKeyDictionary()
_making = threading.RLock()
_uses: Counter[str] = Counter()  # torchrun's store outlives a group that is destroyed and made again.


class Board:
    """Numbered keys in the store. Only a rank that listens looks for the next one, at each tick."""

    def __init__(self, channel: Channel) -> None:
        _uses[channel.prefix] += 1
        self._name = f"board/{_uses[channel.prefix]}"
        self._channel = channel
        self._listeners: dict[weakref.WeakMethod[Listener], tuple[str, ErrorReporter]] = {}
        self._read = 0
        self._is_polling = False

    @classmethod
    def of(cls, group: Any) -> "Board":
        with _making:  # The ticker's thread may ask too.
            if group not in _boards:
                _boards[group] = cls(Channel.of(group))
            return _boards[group]

    def post(self, topic: str, content: Any, waits: bool = False) -> None:
        """With `waits`, a listener gets a few seconds to read it, since a launcher ends all ranks when one fails."""
        number: list[int] = []
        was_read = Latch()

        def put(connection: Connection) -> None:
            number.append(connection.store.add(f"{self._name}/count", 1))
            connection.store.set(f"{self._name}/{number[0]}", json.dumps([topic, content]))

        def look(connection: Connection) -> None:
            if connection.peek(f"{self._name}/{number[0]}/read {topic}"):
                was_read.open()

        def is_over() -> bool:
            self._channel.send(look)
            return was_read.wait(0.05) or self._channel.failure is not None

        self._channel.send(put)
        if waits:
            wait_until(is_over, SECONDS_FOR_THE_STORE)

    def listen(self, topic: str, listener: Listener, errors: ErrorReporter) -> None:
        """The bound method is called in a background thread."""
        self._listeners[weakref.WeakMethod(listener)] = (topic, errors)
        start_ticking(self._poll, errors)

    def leave(self, listener: Listener) -> None:
        """After a last look."""
        reference = weakref.WeakMethod(listener)
        if reference not in self._listeners:
            return
        done = Latch()
        self._channel.send(self._read_new)
        self._channel.send(lambda _: done.open())
        wait_until(lambda: done.is_open or not self._channel.is_usable(), SECONDS_FOR_THE_STORE)
        self._listeners.pop(reference, None)
        if not self._listeners:
            stop_ticking(self._poll)

    def _poll(self) -> None:
        if not self._is_polling and self._channel.is_usable():
            self._is_polling = True
            self._channel.send(self._read_new)

    def _read_new(self, connection: Connection) -> None:
        self._is_polling = False
        while text := connection.peek(f"{self._name}/{self._read + 1}"):
            self._read += 1
            topic, content = json.loads(text)
            for reference, (wanted, errors) in list(self._listeners.items()):
                if wanted == topic and (listener := reference()):
                    errors.attempt("A message from another rank", listener, content)
                    connection.store.set(f"{self._name}/{self._read}/read {topic}", "1")
