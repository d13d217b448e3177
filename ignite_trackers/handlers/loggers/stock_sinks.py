"""Lets the handlers write to Ignite's own loggers as they do to ours."""

import weakref
from collections.abc import Callable
from typing import Any

from ignite.handlers import TensorboardLogger, WandBLogger

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Record
from ignite_trackers.trackers.base import report_unshown
from ignite_trackers.trackers.tensorboard.summaries import record_values
from ignite_trackers.trackers.wandb.rows import WandbRows
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.sink import Sink
from ignite_trackers.writer.summary_writer import Writer


class _StockSink(Sink):
    """Writes through one of Ignite's loggers, on the caller's thread."""

    def __init__(self, logger: Any) -> None:
        super().__init__(ErrorReporter())
        self._logger = weakref.proxy(logger)

    def submit(self, draft: PendingRecord, has_step: bool = True) -> None:
        if not draft:
            return
        record = draft.seal().record
        self._last_step = record.step
        self.errors.attempt("Ignite's logger", self._write, record)

    def _write(self, record: Record) -> None:
        raise NotImplementedError


class _StockTensorboard(_StockSink):
    def _write(self, record: Record) -> None:
        """One event for the whole record. The public `add_scalar` makes one for each value, and may rewrite tags."""
        summary = {"value": record_values(record, self.errors)}
        self._logger.writer._get_file_writer().add_summary(summary, record.step, record.time)


class _StockWandb(_StockSink):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._rows: WandbRows | None = None
        logger.writer = Writer(self)  # So that one visualizer works on every logger.

    def _write(self, record: Record) -> None:
        run = self._logger.run
        if run is None:
            raise RuntimeError("W&B has no active run")
        if self._rows is None or self._rows.run is not run:
            self._rows = WandbRows(run, self.errors, shared=True, lead=True)
        self._rows.write(record)

    @property
    def log_dir(self) -> str:
        return str(self._logger.run.dir)

    def log_graph(self, model: Any, inputs: Any) -> None:
        report_unshown(self.errors, "W&B", "graph", "graph")


_STOCK_SINKS: dict[type, Callable[[Any], Sink]] = {TensorboardLogger: _StockTensorboard, WandBLogger: _StockWandb}


def sink_of(logger: Any) -> Sink:
    """Not through `getattr`, because stock loggers forward unknown attributes and so seem to have all of them."""
    attributes: dict[str, Sink] = getattr(logger, "__dict__", {})
    if isinstance(attributes.get("_sink"), Sink):
        return attributes["_sink"]
    for stock_type, make in _STOCK_SINKS.items():
        if isinstance(logger, stock_type):
            return attributes.setdefault("_sink", make(logger))
    raise TypeError(
        "This handler works with TrackerLogger and TensorboardLogger of ignite_trackers, and with Ignite's "
        f"TensorboardLogger and WandBLogger, not with {type(logger).__name__}"
    )
