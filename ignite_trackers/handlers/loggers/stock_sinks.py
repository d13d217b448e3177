"""Lets the handlers write to any supported logger in the same way."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ignite.handlers import TensorboardLogger, WandBLogger

from ignite_trackers.handlers.loggers.writer import Writer
from ignite_trackers.trackers.protocol import report_unshown
from ignite_trackers.trackers.tensorboard.summaries import record_values
from ignite_trackers.trackers.wandb import WandbRows
from ignite_trackers.values.config import plain_config
from ignite_trackers.values.draft import Draft
from ignite_trackers.values.entries import as_step
from ignite_trackers.values.problems import Problems
from ignite_trackers.values.record import Record


class Sink:
    """A logger as the handlers and the writer see it."""

    problems: Problems
    _last_step = 0

    @property
    def active(self) -> bool:
        """False where nothing is written, so that no value has to be collected."""
        return True

    def submit(self, draft: Draft) -> None:
        raise NotImplementedError

    def log_at(self, values: Mapping[Any, Any], step: Any, walltime: float | None) -> None:
        """Without a `step`, at the last one that was logged."""
        step = self._last_step if step is None else as_step(step)
        if self.active:
            draft = Draft(step, self.problems)
            draft.head.time = walltime or draft.head.time
            draft.add("", values)
            self.submit(draft)


class _StockSink(Sink):
    """Writes through one of Ignite's loggers, on the caller's thread."""

    def __init__(self, logger: Any) -> None:
        self.problems = Problems()
        self._logger = weakref.proxy(logger)

    def submit(self, draft: Draft) -> None:
        if not draft:
            return
        record = draft.seal().record
        self._last_step = record.step
        self.problems.attempt("Ignite's logger", self._write, record)

    def _write(self, record: Record) -> None:
        raise NotImplementedError


class _StockTensorboard(_StockSink):
    def _write(self, record: Record) -> None:
        """One event for the whole record. The public `add_scalar` makes one for each value, and may rewrite tags."""
        summary = {"value": record_values(record, self.problems)}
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
            self._rows = WandbRows(run, self.problems, shared=True, lead=True)
        self._rows.write(record)

    @property
    def log_dir(self) -> str:
        return str(self._logger.run.dir)

    def log_config(self, config: Any) -> None:
        draft = Draft(self._last_step, self.problems)
        draft.head.config = plain_config(config, self.problems)
        self.submit(draft)

    def log_graph(self, model: Any, inputs: Any) -> None:
        report_unshown(self.problems, "W&B", "graph", "graph")

    def flush(self) -> None:
        """Nothing is queued here."""


_STOCK_SINKS: dict[type, Callable[[Any], Sink]] = {TensorboardLogger: _StockTensorboard, WandBLogger: _StockWandb}
_made: weakref.WeakKeyDictionary[Any, Sink] = weakref.WeakKeyDictionary()


def sink_of(logger: Any) -> Sink:
    # By type, because stock loggers forward unknown attributes and so seem to have all of them.
    if isinstance(logger, Sink):
        return logger
    for stock_type, make in _STOCK_SINKS.items():
        if isinstance(logger, stock_type):
            return _made.get(logger) or _made.setdefault(logger, make(logger))
    raise TypeError(
        "This handler works with TrackerLogger and TensorboardLogger of ignite_trackers, and with Ignite's "
        f"TensorboardLogger and WandBLogger, not with {type(logger).__name__}"
    )
