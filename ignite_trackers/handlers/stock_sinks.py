"""Lets the handlers write to Ignite's own loggers as they do to ours."""

import weakref
from pathlib import Path
from typing import Any

from ignite.handlers import ClearMLLogger, MLflowLogger, TensorboardLogger, WandBLogger

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.record import Record
from ignite_trackers.engine.context import EngineContext
from ignite_trackers.trackers.clearml import ClearMLTracker
from ignite_trackers.trackers.mlflow.rows import MLflowRows
from ignite_trackers.trackers.tensorboard.summaries import record_values
from ignite_trackers.trackers.wandb.rows import BY_IGNITE, WandbRows
from ignite_trackers.writer.foreground_sink import ForegroundSink
from ignite_trackers.writer.sink import Sink
from ignite_trackers.writer.summary_writer import SummaryWriterAdapter


class _StockSink(ForegroundSink):
    """Writes through one of Ignite's loggers."""

    def __init__(self, logger: Any, log_dir: str) -> None:
        super().__init__(ErrorReporter(), Path(log_dir))
        self._logger: Any = weakref.proxy(logger)

    def _settle_before_closing(self) -> None:
        """Ignite's loggers have no hook for it, so this one object gets a `close` of its own."""
        logger = self._logger
        if "close" not in vars(logger):
            close = logger.close

            def settle_and_close() -> None:
                try:
                    self.settle()
                finally:
                    close()

            logger.close = settle_and_close


class _StockTensorboard(_StockSink):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger, getattr(logger.writer, "log_dir", None) or getattr(logger.writer, "logdir", "."))

    def _write(self, record: Record) -> None:
        """One event for the whole record. The public `add_scalar` makes one for each value, and may rewrite tags."""
        summary = {"value": record_values(record, self.log_dir, self.errors)}
        self._logger.writer._get_file_writer().add_summary(summary, record.step, record.time)

    def flush(self) -> None:
        self._logger.writer.flush()


class _StockWandb(_StockSink):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger, getattr(logger.run, "dir", "."))
        self._rows: WandbRows | None = None
        logger.writer = SummaryWriterAdapter(self)  # So that one visualizer works on every logger.

    def _write(self, record: Record) -> None:
        run = self._logger.run
        if run is None:
            raise RuntimeError("W&B has no active run")
        if self._rows is None or self._rows.run is not run:
            self._rows = WandbRows(run, self.errors, sharing=BY_IGNITE)
        self._rows.write(record)


class _StockMLflow(_StockSink):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger, ".")
        client = import_extra("mlflow", "mlflow").MlflowClient()
        self._rows = MLflowRows(client, logger.active_run.info.run_id, self.errors)
        logger.writer = SummaryWriterAdapter(self)

    def _write(self, record: Record) -> None:
        self._rows.write(record)
        self._rows.flush()


class _StockClearML(_StockSink):
    def __init__(self, logger: Any) -> None:
        super().__init__(logger, ".")
        self._tracker = ClearMLTracker(task=logger._task)  # Older releases of Ignite have no `get_task`.
        logger.writer = SummaryWriterAdapter(self)

    def _write(self, record: Record) -> None:
        self._tracker.write(record)


_STOCK_SINKS = {
    TensorboardLogger: _StockTensorboard,
    WandBLogger: _StockWandb,
    MLflowLogger: _StockMLflow,
    ClearMLLogger: _StockClearML,
}


def sink_of(logger: Any, context: EngineContext) -> Sink | None:
    """None, with one warning, for a logger that our handlers can't write to."""
    # Not through `getattr`, because stock loggers forward unknown attributes and so seem to have all of them.
    attributes: dict[str, Sink] = getattr(logger, "__dict__", {})
    if isinstance(attributes.get("_sink"), Sink):
        return attributes["_sink"]
    for kind, make_sink in _STOCK_SINKS.items():
        if isinstance(logger, kind):
            return attributes.setdefault("_sink", make_sink(logger))
    context.errors.report(
        ("logger", type(logger).__name__),
        f"Our handlers can't write to {type(logger).__name__}, so nothing is logged there. Attach them to "
        "a logger of ignite_trackers, or to Ignite's for TensorBoard, W&B, MLflow or ClearML.",
    )
    return None
