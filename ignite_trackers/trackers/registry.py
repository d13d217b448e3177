"""Turns what the user gave as `trackers` into trackers."""

from collections.abc import Callable, Iterable
from typing import Any

from ignite_trackers.trackers.base import Tracker
from ignite_trackers.trackers.console import ConsoleTracker
from ignite_trackers.trackers.jsonl import JsonlTracker
from ignite_trackers.trackers.tensorboard.tracker import TensorboardTracker
from ignite_trackers.trackers.wandb.tracker import WandbTracker

Trackers = str | Tracker | Iterable[str | Tracker]

BY_NAME: dict[str, Callable[[], Tracker | None]] = {
    "tensorboard": TensorboardTracker,
    "wandb": WandbTracker,
    "jsonl": JsonlTracker,
    "console": ConsoleTracker,
    "none": lambda: None,
}


def make_trackers(trackers: Any) -> list[Tracker]:
    """Nothing is opened or created yet. A name that is given twice counts once."""
    listed = [trackers] if isinstance(trackers, (str, Tracker)) or not isinstance(trackers, Iterable) else trackers
    made: dict[object, Tracker | None] = {}
    for tracker in listed:
        if isinstance(tracker, str):
            name = tracker.strip().lower()
            if name not in BY_NAME:
                raise ValueError(f"Unknown tracker {tracker!r}. The known ones are: {', '.join(BY_NAME)}")
            made[name] = BY_NAME[name]()
        elif isinstance(tracker, Tracker) and not isinstance(tracker, type):
            made[id(tracker)] = tracker
        else:
            raise TypeError(f"A tracker is a name or an object with write, flush and close, unlike {tracker!r}")
    return [tracker for tracker in made.values() if tracker is not None]
