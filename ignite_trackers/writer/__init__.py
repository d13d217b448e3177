"""From a logged value to the trackers: the run's writer, its queues and the resume policy."""
