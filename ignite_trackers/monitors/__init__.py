"""Small parts that watch a trainer. What they measure goes through its reducer and its `MetricLoggingHandler`."""
