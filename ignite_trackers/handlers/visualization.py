"""The handler for pictures and anything else that the user's own function makes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.handlers.base_logger import BaseHandler

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.errors import SEE_THE_TRACEBACK, TrackerError, TrackerWarning, describe
from ignite_trackers.engine.attachment import Event
from ignite_trackers.engine.context import context_of
from ignite_trackers.handlers.state import StepTransform, step_for
from ignite_trackers.handlers.stock_sinks import sink_of
from ignite_trackers.writer.pending import PendingRecord

Visualizer = Callable[[Engine, Any, int, str], Any]


class VisualizationHandler(BaseHandler):
    """Calls `visualizer(engine, logger, step, tag)`, on every rank where it is attached.

    The visualizer writes through `logger.writer`, or returns a mapping whose values are logged as `{tag}/{key}`.
    If it raises, there is one warning and training goes on.

    Example:
        >>> def show_inputs(engine, logger, step, tag):
        ...     return {"inputs": Image(engine.state.batch)}
        >>> handle = logger.attach(trainer, VisualizationHandler("train", show_inputs), Events.EPOCH_COMPLETED)
    """

    def __init__(self, tag: str, visualizer: Visualizer, global_step_transform: StepTransform | None = None) -> None:
        check_name(tag, "tag")
        check_function(visualizer, "visualizer", optional=False)
        check_function(global_step_transform, "global_step_transform")
        try:
            inspect.signature(visualizer).bind("engine", "logger", "step", "tag")
        except TypeError as error:
            raise TypeError(f"visualizer must take (engine, logger, step, tag): {error}") from None
        self.tag = tag
        self.visualizer = visualizer
        self.global_step_transform = global_step_transform

    def __call__(self, engine: Engine, logger: Any, event_name: Event) -> None:
        sink = sink_of(logger, context_of(engine))
        if sink is None:
            return
        step = step_for(engine, event_name, self.global_step_transform, sink.errors)
        try:
            values = self.visualizer(engine, logger, step, self.tag)
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            where = inspect.trace(0)[-1]
            message = f"The visualizer of {self.tag!r} failed at {where.filename}:{where.lineno}: {describe(error)}"
            sink.errors.report((self, type(error).__name__), f"{message}. {SEE_THE_TRACEBACK}", error)
            return
        if isinstance(values, Mapping) and sink.is_active():
            pending = PendingRecord(step, sink.errors, self.tag)
            pending.add(f"{self.tag}/", values)
            sink.submit(pending)
