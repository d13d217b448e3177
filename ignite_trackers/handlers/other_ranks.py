"""Writes the runs of an evaluator that other ranks make, and the writing rank never does."""

import threading
import time
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.ranks import global_rank
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.distributed.exchange import UNPAIRED_RUN, Exchange
from ignite_trackers.engine.attachment import Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.writer.sink import Sink


def offer_runs(attachment: Attachment, handler: MetricLoggingHandler, writer: int, step: Callable[[], int]) -> None:
    """On a rank that doesn't write. The window is in the store anyway, but its step and `state.metrics` are not."""

    def offer(evaluator: Engine) -> None:
        context = context_of(evaluator)
        if context.exchange and not context.exchange.has_seen_run_on(writer):
            pending = handler.record_of_state(evaluator, step(), context.errors)
            content = [global_rank(), pending.record.step, pending.record.scalars]
            context.exchange.offer_run(writer, content, first=pending.read_device)

    attachment.on(Events.COMPLETED, offer, Order.LAST_WRITE)


class OfferedRuns:
    """On the writing rank. They are written if it hasn't run the evaluator itself within the reducer's `timeout`."""

    def __init__(self, evaluator: Engine, exchange: Exchange, handler: MetricLoggingHandler, sink: Sink) -> None:
        self._context = context_of(evaluator)
        self._exchange = exchange
        self._handler = handler
        self._sink = sink
        self._offered: list[Any] = []
        self._due = 0.0
        self._writing = threading.Lock()
        exchange.messages.listen(UNPAIRED_RUN, self._on_offer, sink.errors)
        start_ticking(self._tick, sink.errors)

    def finish(self) -> None:
        """As the logger closes."""
        self.stop()
        self._write()

    def stop(self) -> None:
        stop_ticking(self._tick)
        self._exchange.messages.stop_listening(self._on_offer)

    def _on_offer(self, offer: list[Any]) -> None:
        self._due = self._due or time.monotonic() + self._exchange.timeout
        self._offered.append(offer)

    def _tick(self) -> None:
        if self._exchange.run:
            self._exchange.messages.stop_listening(self._on_offer, looks_once_more=False)
        elif time.monotonic() > self._due:
            self._write()

    def _write(self) -> None:
        with self._writing:
            while self._offered and not self._exchange.run:
                run, (rank, step, metrics) = self._offered.pop(0)
                tag = self._handler.tag
                self._sink.errors.report(
                    ("other ranks", tag),
                    f"The evaluator {tag!r} runs on rank {rank}, and not on rank {global_rank()}, which writes. So it "
                    "is logged late. Run it on every rank, or on the writing rank with local_evaluators=.",
                )
                self._handler.write_adopted(self._context, self._sink, self._exchange.adopt_run(run), step, metrics)
