"""Logging for PyTorch-Ignite."""

from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.reducer import DistributedReducer
from ignite_trackers.handlers.timing import TimeHandler, add_time_handlers, timed
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.meters.smoothing import MetricLogger, SmoothedValue
from ignite_trackers.values.histogram import Histogram
from ignite_trackers.values.image import Figure, Image
from ignite_trackers.values.media import Text
from ignite_trackers.values.problems import TrackerError, TrackerWarning
from ignite_trackers.values.record import Record

__all__ = [
    "DistributedReducer",
    "Figure",
    "Histogram",
    "Image",
    "MetricLogger",
    "MetricLoggingHandler",
    "Record",
    "SmoothedValue",
    "Text",
    "TimeHandler",
    "TrackerError",
    "TrackerWarning",
    "VisualizationHandler",
    "add_time_handlers",
    "timed",
]
