"""Writes the entries of `state.metrics` that are computed between a handler's writes, such as an epoch's accuracy."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine.attachment import Order, attached_handlers
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.fresh_metrics import FreshMetrics
from ignite_trackers.writer.sink import Sink

_OTHER_EVENTS = Events.STARTED | Events.EPOCH_STARTED | Events.EPOCH_COMPLETED | Events.TERMINATE | Events.COMPLETED


class MetricsWatch:
    """For one handler and one logger on an engine. Making it attaches it.

    Args:
        write: the handler's way to write some entries at the present step.
    """

    def __init__(
        self, engine: Engine, handler: object, sink: Sink, write: Callable[[Engine, Sink, Mapping[Any, Any]], None]
    ) -> None:
        self.fresh = FreshMetrics(engine)
        self.attachment = attachment = new_attachment(engine, (handler, sink))
        self._handler = handler
        self._sink = sink
        self._write = write
        attachment.owner = self
        attachment.on(Events.STARTED, self.fresh.begin_run, Order.REDUCE)
        attachment.on(Events.EPOCH_STARTED, self.fresh.find_metrics, Order.LAST_MEASURE)
        attachment.on(Events.ITERATION_COMPLETED, self._after_iteration, Order.LAST_MEASURE, tiny=True)
        attachment.on(_OTHER_EVENTS, self._after_event, Order.LAST_MEASURE)

    @staticmethod
    def of(engine: Engine, handler: object, sink: Sink) -> "MetricsWatch | None":
        attachment = context_of(engine).attachments.get((handler, sink))
        return attachment.owner if attachment and isinstance(attachment.owner, MetricsWatch) else None

    def write_so_far(self, engine: Engine) -> None:
        """For a checkpoint or an error that comes before the event's end."""
        self._write_due(engine, self.fresh.so_far(engine))

    def _after_iteration(self, engine: Engine) -> None:
        if engine.state.metrics:
            with context_of(engine).lock:
                self._after_event(engine)

    def _after_event(self, engine: Engine) -> None:
        self._write_due(engine, self.fresh.after_event(engine))

    def _write_due(self, engine: Engine, due: Mapping[Any, Any]) -> None:
        if not due or not self._sink.is_active():
            return
        if any(handler is self._handler for _, handler, _ in attached_handlers(engine)):
            self._write(engine, self._sink, due)
        else:  # The user has taken it off the engine, which tells nobody.
            self.attachment.remove()
