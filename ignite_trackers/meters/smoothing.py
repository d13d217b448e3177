"""The names under which release 0.1.0 pickled its meters."""

from ignite_trackers.meters.metric_logger import MetricLogger
from ignite_trackers.meters.smoothed_value import SmoothedValue

__all__ = ["MetricLogger", "SmoothedValue"]
