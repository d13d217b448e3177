"""Lets the handlers write to any supported logger in the same way."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ignite.handlers import TensorboardLogger

from ignite_trackers.trackers.tensorboard.summaries import record_values
from ignite_trackers.values.draft import Draft
from ignite_trackers.values.problems import Problems, describe
from ignite_trackers.values.record import Record


class Sink(Protocol):
    """A logger as the handlers see it. It is not `active` on a rank that writes nothing."""

    @property
    def active(self) -> bool: ...

    @property
    def problems(self) -> Problems: ...

    def submit(self, draft: Draft) -> None: ...


class StockSink:
    """Writes through one of Ignite's loggers, on the caller's thread."""

    active = True

    def __init__(self, name: str, write: Callable[[Record], None]) -> None:
        self.problems = Problems()
        self._name = name
        self._write = write

    def submit(self, draft: Draft) -> None:
        if not draft:
            return
        record = draft.seal().record
        try:
            self._write(record)
        except Exception as error:
            self.problems.report("write", f"Ignite's {self._name} failed, and training goes on: {describe(error)}")


_stock_sinks: weakref.WeakKeyDictionary[Any, StockSink] = weakref.WeakKeyDictionary()


def sink_of(logger: Any) -> Sink:
    # By type, because stock loggers forward unknown attributes and so seem to have all of them.
    if not isinstance(logger, TensorboardLogger):
        raise TypeError(f"This handler works with Ignite's TensorboardLogger, not with {type(logger).__name__}")
    if logger not in _stock_sinks:
        proxy = weakref.proxy(logger)
        _stock_sinks[logger] = StockSink("TensorboardLogger", lambda record: _write_event(proxy.writer, record))
    return _stock_sinks[logger]


def _write_event(writer: Any, record: Record) -> None:
    """One event for the whole record. The public `add_scalar` makes one for each value, and may rewrite its tag."""
    writer._get_file_writer().add_summary({"value": record_values(record)}, record.step, record.time)
