"""What the parts attached to one engine share."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import Attachment
from ignite_trackers.handlers.inbox import Inboxes
from ignite_trackers.meters.spans import Spans
from ignite_trackers.meters.stopwatch import Stopwatch
from ignite_trackers.meters.window import Source

_NEVER_LOGGED = Events.COMPLETED.name
_EPOCH = Events.EPOCH_COMPLETED.name


class Observer:
    """Kept on the engine itself, so that it lives exactly as long.

    Attributes:
        watches: the stopwatch of each `TimeHandler`, by name.
        spans: the `timed` parts of the step that is running.
        span_times: those of the last finished step.
        timer_keys: the entries of `state.times` that a `TimeHandler` writes.
        inboxes: the windows for the handlers, from the time that a reducer starts on this engine.
        reducer: that reducer.
        monitors: the attached monitors, by kind.
        wirings: those of our loggers that have handlers on this engine.
    """

    def __init__(self) -> None:
        self.watches: dict[str, Stopwatch] = {}
        self.spans = Spans()
        self.span_times: dict[str, float] = {}
        self.timer_keys: set[str] = set()
        self.inboxes: Inboxes | None = None
        self.reducer: Any = None
        self.monitors: dict[str, Any] = {}
        self.wirings: list[Any] = []
        self._fresh: dict[Source, dict[str, Any]] = {}
        self._parts: dict[str, Attachment] = {}

    def measured(self, source: Source, values: Mapping[str, Any]) -> None:
        """Offer measurements to the reducer, which counts each once however long it stays in `state.times`."""
        self._fresh.setdefault(source, {}).update(values)

    def take_fresh(self) -> dict[Source, dict[str, Any]]:
        fresh, self._fresh = self._fresh, {}
        return fresh

    def forget_reducer(self) -> None:
        self.inboxes = self.reducer = None

    def has(self, part: str) -> bool:
        return bool(self._parts.get(part))

    def replace(self, engine: Engine, part: str) -> Attachment:
        """An empty attachment for `part`. What was attached under that name before is removed."""
        if part in self._parts:
            self._parts[part].remove()
        self._parts[part] = Attachment(engine)
        return self._parts[part]


def observe(engine: Engine) -> Observer:
    observer: Observer = vars(engine).get("_trackers") or vars(engine).setdefault("_trackers", Observer())
    return observer


def known_times(engine: Engine, only_ignites: bool) -> dict[str, Any]:
    """`state.times` without the whole run's, and without the 0.0 that stands for an epoch that has not ended."""
    return {
        key: seconds
        for key, seconds in engine.state.times.items()
        if seconds is not None and key != _NEVER_LOGGED and (seconds if key == _EPOCH else not only_ignites)
    }
