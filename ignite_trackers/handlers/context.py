"""What the parts attached to one engine share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import Attachment
from ignite_trackers.handlers.reducing.subscriptions import Inboxes
from ignite_trackers.metrics.accumulator import Source
from ignite_trackers.metrics.spans import Spans

if TYPE_CHECKING:
    from ignite_trackers.handlers.loggers.attachments import Wiring
    from ignite_trackers.handlers.monitors.base import Monitor
    from ignite_trackers.handlers.reducing.keeper import WindowKeeper

_NEVER_LOGGED = Events.COMPLETED.name
_EPOCH = Events.EPOCH_COMPLETED.name


class EngineContext:
    """Kept on the engine itself, so that it lives exactly as long.

    Attributes:
        timers: the stopwatch of each `TimeHandler`, by its name, `freq` and `period`.
        fresh_times, fresh: what timers and monitors have measured since the reducer last took it, so that it counts
            each time once, however long that stays in `state.times`.
        spans: the `timed` parts of the step that is running.
        span_times: those of the last finished step.
        timer_keys: the entries of `state.times` that Ignite or a `TimeHandler` writes.
        keeper: that of the engine's reducer.
        inboxes: its windows for the handlers, from the time that it first sees a run.
        monitors: the attached monitors, by kind.
        wirings: those of our loggers that have handlers on this engine.
    """

    def __init__(self) -> None:
        self.spans = Spans()
        self.span_times: dict[str, float] = {}
        self.timer_keys = {_NEVER_LOGGED, _EPOCH}
        self.inboxes: Inboxes | None = None
        self.keeper: WindowKeeper | None = None
        self.monitors: dict[str, Monitor] = {}
        self.wirings: list[Wiring] = []
        self.timers: dict[tuple[str, bool, bool], Any] = {}
        self.fresh_times: dict[str, float] = {}
        self.fresh: dict[Source, dict[str, Any]] = {}
        self._parts: dict[str, Attachment] = {}

    def measured(self, source: Source, values: Mapping[str, Any]) -> None:
        self.fresh.setdefault(source, {}).update(values)

    def forget_keeper(self) -> None:
        self.inboxes = self.keeper = None

    def has(self, part: str) -> bool:
        return bool(self._parts.get(part))

    def replace(self, engine: Engine, part: str) -> Attachment:
        """An empty attachment for `part`. What was attached under that name before is removed."""
        if part in self._parts:
            self._parts[part].remove()
        self._parts[part] = Attachment(engine)
        return self._parts[part]


def context_of(engine: Engine) -> EngineContext:
    context: EngineContext = engine.__dict__.get("_trackers") or engine.__dict__.setdefault(
        "_trackers", EngineContext()
    )
    return context


def known_times(engine: Engine, only_ignites: bool) -> dict[str, Any]:
    """`state.times` without the whole run's, and without the 0.0 that stands for an epoch that has not ended."""
    return {
        key: seconds
        for key, seconds in engine.state.times.items()
        if seconds is not None and key != _NEVER_LOGGED and (seconds if key == _EPOCH else not only_ignites)
    }
