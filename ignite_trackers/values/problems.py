"""The name under which a `MetricLogger` of release 0.1.0 pickled its error reporter, which loading discards."""


class Problems:
    pass
