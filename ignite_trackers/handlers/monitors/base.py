"""What all monitors have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import Attachment, check_engine
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.reducing.keeper import Options, WindowKeeper
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.writer.pending import PendingRecord


class Monitor:
    """Feeds meters while a window is open, and turns them into keys when a handler writes it.

    `attach` is for users. The other methods are what the reducer and the handlers call, and may change.
    """

    def attach(self, engine: Engine) -> Attachment:
        """Watch `engine`, in place of an earlier monitor of this kind. Its `MetricLoggingHandler` writes the keys.

        With a reducer, attach the monitor on every rank. Without one, it covers this process.
        """
        check_engine(engine)
        context, kind = context_of(engine), type(self).__name__
        if context.keeper is None:
            WindowKeeper(Options(local=True, only_monitors=True)).attach(engine, Events.COMPLETED)
        attachment = context.replace(engine, kind)
        context.monitors[kind] = self
        attachment.on_remove(lambda: context.monitors.pop(kind))
        self._connect(engine, attachment)
        return attachment

    def _connect(self, engine: Engine, attachment: Attachment) -> None:
        """Add the handlers that it needs."""

    def watch_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment | None:
        """Called by `setup_tracking` for each evaluator, once the monitor is attached to the trainer."""
        return None

    def before_close(self, engine: Engine) -> None:
        """The last chance to measure something for the window."""

    def before_save(self, engine: Engine) -> None:
        """Measure what the open window would otherwise lack when it is checkpointed, or cut short by an error."""

    def examine(self, result: WindowResult, speaks: bool) -> None:
        """Called once for each window, on any thread. One rank `speaks` for all."""

    def current(self, tag: str) -> Mapping[str, Any]:
        """Values that come from this process at the time of the write."""
        return {}

    def report(self, result: WindowResult, tag: str, draft: PendingRecord, notes: dict[str, Any]) -> None:
        """Add its keys for a window. With our loggers this runs in the background."""


def report_monitors(
    monitors: Sequence[Monitor], tag: str, notes: dict[str, Any], result: WindowResult | None, draft: PendingRecord
) -> None:
    """A note may be a function, so that making it keeps only the background waiting."""
    notes = {name: note() if callable(note) else note for name, note in notes.items()}
    if result is not None:
        for monitor in monitors:
            draft.errors.attempt(type(monitor).__name__, monitor.report, result.read(), tag, draft, notes)
    draft.head.notes = notes or None
