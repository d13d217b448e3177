"""The console."""

# Pickles of release 0.1.0 look for the class here.
from ignite_trackers.trackers.console.tracker import ConsoleTracker

__all__ = ["ConsoleTracker"]
