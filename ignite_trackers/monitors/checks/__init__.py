"""The checks of `SetupMonitor`, one for each kind of silent bug."""
