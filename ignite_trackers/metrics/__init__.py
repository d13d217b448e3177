"""From a step's output to the statistics of a window."""
