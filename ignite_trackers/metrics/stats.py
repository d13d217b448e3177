"""The names under which a `SmoothedValue` of release 0.2.0 pickled its statistics."""

from ignite_trackers.windows.stats import MetricKey, MetricStats

__all__ = ["MetricKey", "MetricStats"]
