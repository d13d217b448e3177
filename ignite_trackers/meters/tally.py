"""The names under which a `SmoothedValue` of release 0.1.0 pickled its statistics."""

from ignite_trackers.windows.stats import MetricKey, MetricStats

Meter = MetricKey
Tally = MetricStats
