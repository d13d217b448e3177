"""How a run stands, from its status file and the end of its records, at a cost that doesn't depend on its length."""

import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ignite_trackers.core.keys import is_diagnostic, sounds_like_evaluation
from ignite_trackers.runs.direction import Directions
from ignite_trackers.runs.discovery import read_history
from ignite_trackers.runs.event_files import event_files_of, key_prefix, scalar_of
from ignite_trackers.runs.locations import fetch_run
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import split_location
from ignite_trackers.storage.manifest import manifest_fields
from ignite_trackers.storage.status import read_launches, status_of, that_trained
from ignite_trackers.storage.tail import chunks_backward, parse_or_none

_RECENT_RECORDS = 80
_CHUNKS_FOR_AN_EVALUATION = 16  # About a megabyte.
_EVALUATION_MARKS = (b"val", b"test")


class Point(NamedTuple):
    """`position` is how far the trainer was, where the file says."""

    step: int
    time: float
    scalars: dict[str, Any]
    position: float = 0


class Glance(NamedTuple):
    """`recent` has the latest values of each key, the oldest first, and `seen` is the last sign of life."""

    name: str | None
    location: str
    status: str
    step: int | None
    total: int | None
    seen: float | None
    recent: dict[str, list[float]]
    launch: dict[str, Any]

    @property
    def age(self) -> float | None:
        return None if self.seen is None else max(time.time() - self.seen, 0)

    def headline(self) -> list[str]:
        """Its keys, the most telling first: the training loss, then an evaluation's scores."""
        keys = [key for key in self.recent if not is_diagnostic(key)]
        loss = [key for key in keys if "loss" in key.lower() and not sounds_like_evaluation(key)][:1]
        return sorted(
            keys,
            key=lambda key: (key not in loss, not sounds_like_evaluation(key), Directions().best_of(key) != "highest"),
        )


def glance_at(location: str) -> Glance:
    url, folder = split_location(location)
    bucket = fetch_run(url) if url else None
    folder = bucket.folder if bucket else folder
    path = layout.metrics_path(folder)
    name = None
    if layout.holds_our_lines(path):
        points = list(_last_lines(path))
        with path.open("rb") as file:
            name = (parse_or_none(file.readline()) or {}).get("start", {}).get("name")
    elif files := event_files_of(folder) if folder.is_dir() else []:
        points = [
            point for file in {file.parent: file for file in files}.values() for point in _last_events(file, folder)
        ]
    else:
        read_history(location)  # It says what is wrong.
        points = []
    recent: dict[str, list[float]] = {}
    for point in reversed(points):
        for key, value in point.scalars.items():
            recent.setdefault(key, []).append(_number(value))
    launches = that_trained(read_launches(folder, manifest_fields(folder).get("run_id")))
    launch = launches[-1] if launches else {}
    steps = [*(point.step for point in points), *filter(None, [launch.get("step")])]
    times = [*(point.time for point in points if point.time), *filter(None, [launch.get("seen")])]
    status = status_of(launch) if launch else "unknown"
    step = max(steps, default=None)
    if launch.get("total") and launch.get("step") is not None:
        # The status file is written only now and then, so the records may be further.
        newer = [point.position for point in points if point.time > launch.get("seen", 0)]
        step = max([launch["step"], *map(int, filter(math.isfinite, newer))])
    location = bucket.url if bucket else location
    return Glance(
        name if isinstance(name, str) else None,
        location,
        status,
        step,
        launch.get("total"),
        max(times, default=None),
        recent,
        launch,
    )


def _last_lines(path: Path) -> Iterator[Point]:
    """The latest first, and then the latest evaluation if none is among them."""
    hidden_after = math.inf
    taken = 0
    has_evaluation = False
    for chunk in itertools.islice(chunks_backward(path), _CHUNKS_FOR_AN_EVALUATION):
        if taken >= _RECENT_RECORDS and not any(mark in chunk for mark in (*_EVALUATION_MARKS, b'"start"')):
            continue
        for text in reversed(chunk.splitlines()):
            if taken >= _RECENT_RECORDS and not any(mark in text for mark in (*_EVALUATION_MARKS, b'"start"')):
                continue
            line = parse_or_none(text) or {}
            if line.get("start", {}).get("resume_after") is not None:
                hidden_after = min(hidden_after, float(line["start"]["resume_after"]))
            elif isinstance(line.get("scalars"), dict) and line["position"] <= hidden_after:
                yield Point(line["step"], _number(line.get("time", 0)), line["scalars"], line["position"])
                taken += 1
                has_evaluation |= taken > _RECENT_RECORDS or any(map(sounds_like_evaluation, line["scalars"]))
                if has_evaluation and taken >= _RECENT_RECORDS:
                    return


def _last_events(path: Path, folder: Path) -> Iterator[Point]:
    from ignite_trackers.trackers.tensorboard.event_file import events_backward

    prefix = key_prefix(path, folder)
    for stored in itertools.islice(events_backward(path), _RECENT_RECORDS):
        scalars = {prefix + value.tag: scalar_of(value) for value in stored.event.summary.value}
        if scalars := {key: value for key, value in scalars.items() if value is not None}:
            yield Point(stored.event.step, stored.event.wall_time, scalars)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
