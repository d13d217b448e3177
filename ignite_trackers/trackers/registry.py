"""Turns what the user gave as `trackers` into trackers."""

from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ignite_trackers.trackers.base import BaseTracker, PlainTracker, Tracker

Trackers = str | Tracker | Iterable[str | Tracker]

ENTRY_POINT_GROUP = "ignite_trackers.trackers"
# Not in the package's metadata, so that a copy of the source works without being installed.
_BUILT_IN = {
    "tensorboard": "ignite_trackers.trackers.tensorboard.tracker:TensorboardTracker",
    "wandb": "ignite_trackers.trackers.wandb.tracker:WandbTracker",
    "mlflow": "ignite_trackers.trackers.mlflow.tracker:MLflowTracker",
    "clearml": "ignite_trackers.trackers.clearml:ClearMLTracker",
    "jsonl": "ignite_trackers.trackers.jsonl:JsonlTracker",
    "console": "ignite_trackers.trackers.console.tracker:ConsoleTracker",
}


def make_trackers(trackers: Any, **options_by_name: dict[str, Any]) -> list[BaseTracker]:
    """Nothing is opened or created yet. A name or an object that is given twice counts once."""
    if isinstance(trackers, (str, Tracker)) or not isinstance(trackers, Iterable):
        trackers = [trackers]
    unique: dict[object, Any] = {}
    for tracker in trackers:
        if not isinstance(tracker, str):
            unique[id(tracker)] = tracker
        elif (name := tracker.strip().lower()) != "none":
            unique[name] = _entry_point(name).load()(**options_by_name.get(name, {}))
    for tracker in unique.values():
        if not isinstance(tracker, Tracker) or isinstance(tracker, type):
            raise TypeError(f"A tracker is a name or an object with write, flush and close, unlike {tracker!r}")
    for name, options in options_by_name.items():
        if options and name not in unique:
            kind = _entry_point(name).load()
            if any(isinstance(tracker, kind) for tracker in unique.values()):
                raise TypeError(f"trackers has a {kind.__name__} of your own, so give {min(options)} to that.")
    return [tracker if isinstance(tracker, BaseTracker) else PlainTracker(tracker) for tracker in unique.values()]


def _entry_point(name: str) -> EntryPoint:
    if name in _BUILT_IN:
        return EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    found = {point.value: point for point in installed if point.name.lower() == name}
    if not found:
        known = [*_BUILT_IN, "none", *sorted(installed.names)]
        raise ValueError(f"Unknown tracker {name!r}. The known ones are: {', '.join(known)}")
    if len(found) > 1:
        raise ValueError(f"Several packages have a tracker {name!r}: {', '.join(found)}. Pass an instance of one.")
    return found.popitem()[1]
