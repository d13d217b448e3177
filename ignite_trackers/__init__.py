"""Logging for PyTorch-Ignite."""

from ignite_trackers.core.errors import TrackerError, TrackerWarning
from ignite_trackers.core.media import Text
from ignite_trackers.core.record import Record
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.handlers.loggers.tensorboard_logger import TensorboardLogger
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.monitors.environment import EnvironmentMonitor
from ignite_trackers.handlers.monitors.gradients import GradientMonitor
from ignite_trackers.handlers.monitors.health import HealthMonitor
from ignite_trackers.handlers.monitors.system import SystemMonitor
from ignite_trackers.handlers.monitors.throughput import ThroughputMonitor
from ignite_trackers.handlers.monitors.time_budget import TimeMonitor
from ignite_trackers.handlers.reducing.reducer import DistributedReducer
from ignite_trackers.handlers.setup import setup_tracking
from ignite_trackers.handlers.timing import TimeHandler, add_time_handlers, timed
from ignite_trackers.handlers.visualization import VisualizationHandler
from ignite_trackers.media.audio import Audio
from ignite_trackers.media.histogram import Histogram
from ignite_trackers.media.image import Figure, Image
from ignite_trackers.media.point_cloud import PointCloud
from ignite_trackers.media.video import Video
from ignite_trackers.meters.smoothing import MetricLogger, SmoothedValue
from ignite_trackers.runs.live import NotebookTracker
from ignite_trackers.runs.run import read_run
from ignite_trackers.trackers.base import Tracker
from ignite_trackers.trackers.console import ConsoleTracker
from ignite_trackers.trackers.jsonl import JsonlTracker
from ignite_trackers.trackers.memory import MemoryTracker
from ignite_trackers.trackers.tensorboard.tracker import TensorboardTracker
from ignite_trackers.trackers.wandb.tracker import WandbTracker

__all__ = [
    "Audio",
    "ConsoleTracker",
    "DistributedReducer",
    "EnvironmentMonitor",
    "Figure",
    "GradientMonitor",
    "HealthMonitor",
    "Histogram",
    "Image",
    "JsonlTracker",
    "MemoryTracker",
    "MetricLogger",
    "MetricLoggingHandler",
    "NotebookTracker",
    "PointCloud",
    "Record",
    "SmoothedValue",
    "SystemMonitor",
    "TensorboardLogger",
    "TensorboardTracker",
    "Text",
    "ThroughputMonitor",
    "TimeHandler",
    "TimeMonitor",
    "Tracker",
    "TrackerError",
    "TrackerLogger",
    "TrackerWarning",
    "Video",
    "VisualizationHandler",
    "WandbTracker",
    "add_time_handlers",
    "read_run",
    "setup_tracking",
    "timed",
]
