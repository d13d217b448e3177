"""Takes replaced points out of a run's event files, reading only as far back as they reach.

TensorBoard's three readers treat its own purge marker in three ways, and the default one ignores it. They all agree
about events that are not there.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from ignite_trackers.storage.layout import event_files, event_run_id, metrics_path
from ignite_trackers.storage.lines import lines_backward
from ignite_trackers.storage.ownership import own_event_files
from ignite_trackers.storage.replacing import hidden_records, last_replaced_step
from ignite_trackers.storage.run_format import NOTHING
from ignite_trackers.storage.undo import UndoJournal
from ignite_trackers.trackers.base import RunInfo
from ignite_trackers.trackers.tensorboard import event_file
from ignite_trackers.trackers.tensorboard.event_file import StoredEvent, events_backward

_MOST_LOOKED_BACK = 10_000
_MOST_MOVED = 10_000

Point = tuple[Path, StoredEvent]


class StoredEvents:
    """The event files of one run in `folder`. `on_replace` is called whenever a point is hidden."""

    def __init__(self, folder: Path, run: RunInfo, on_replace: Callable[[], object]) -> None:
        self.run = run
        self.on_replace = on_replace
        self.journal = UndoJournal(folder, run.run_id, run.time)
        self._folder = folder
        self._of_release_0_1 = [path for path in event_files(folder) if folder != run.folder and _is_logged(path, run)]

    def files(self) -> list[Path]:
        return sorted(
            {*own_event_files(self._folder, self.run.run_id), *self._of_release_0_1}, key=lambda path: path.name
        )

    def hide_after(self, position: float) -> None:
        """Move the events that a resume hides off the end of each file. Those before one that stays are blanked."""
        for path in self.files():
            hidden = hidden_records(((each.position, each.is_late, each) for each in events_backward(path)), position)
            if not hidden:
                continue
            at_end = list(itertools.takewhile(lambda each: each.position > position, events_backward(path)))
            if blanked := [_blanked(stored, stored.tags()) for stored in hidden[len(at_end) :]]:
                self.journal.overwrite(path, blanked)
            if at_end:
                self.journal.cut(path, at_end[-1].start)
            self.on_replace()

    def first_free_step(self, sub_run: Path) -> int | None:
        """For the purge marker, which would hide any curve's later steps. None if it takes too long to find out."""
        paths = [path for path in event_files(sub_run) if path.parent == sub_run]
        events = itertools.chain.from_iterable(map(events_backward, paths))
        steps = [stored.event.step for stored in itertools.islice(events, _MOST_LOOKED_BACK)]
        return max(steps, default=-1) + 1 if len(steps) < _MOST_LOOKED_BACK else None


class CurveEditor:
    """Makes room for new points on the curves of one sub-run, by the rule in `RunInfo.replaces`.

    A replaced value is blanked where it lies. TensorBoard drops a curve's later points when its step goes back, so
    the later points that stay are blanked too, and written again behind the new one.
    """

    def __init__(self, stored: StoredEvents, sub_run: Path, flush: Callable[[], object]) -> None:
        self._stored = stored
        self._sub_run = sub_run
        self._flush = flush
        self._highest: dict[str, float] = {}  # For each tag that has been looked up, the highest step in the files.
        self._written: dict[str, int] = {}  # The step of each tag's last new point.
        self._settled: set[str] = set()  # Tags whose stored tail is gone, so that new points simply follow.
        self._moved: list[tuple[int, int, str, bytes]] = []  # A heap by step.
        self._order = itertools.count()

    def make_room(self, event: Any) -> tuple[Any, bytes]:
        """The event as it is to be written, and the frames of moved points that must come before it."""
        step = event.step
        tags = {value.tag for value in event.summary.value} - self._settled
        if not tags:
            return event, self.take_moved(before=step)
        sought = {tag for tag in tags if step <= self._highest.get(tag, math.inf) and self._written.get(tag) != step}
        later, has_earlier = self._find(sought, step)
        has_earlier |= {tag for tag in tags - sought if self._written.get(tag) != step}
        rule = self._stored.run.replaces
        self._settled |= {tag for tag in tags if last_replaced_step(rule, step, tag in has_earlier) == math.inf}
        if rule == NOTHING:  # A curve that gets a step twice stays in the order of logging.
            self._settled |= {tag for tag in sought if any(point.event.step == step for _, point in later[tag])}
            sought -= self._settled
        too_long = {tag for tag in sought - self._settled if len(later[tag]) > _MOST_MOVED}
        self._blank({tag: later[tag] for tag in sought - too_long}, step)
        if rule != NOTHING:
            self._drop_moved(tags, step)
        for tag in tags - too_long:
            self._highest[tag] = self._written[tag] = step
        return self._without(event, too_long), self.take_moved(before=step)

    def take_moved(self, before: float = math.inf) -> bytes:
        frames = []
        while self._moved and self._moved[0][0] < before:
            step, _, tag, framed = heapq.heappop(self._moved)
            self._highest[tag] = max(self._highest.get(tag, step), step)
            frames.append(framed)
        return b"".join(frames)

    def _find(self, tags: set[str], step: int) -> tuple[dict[str, list[Point]], set[str]]:
        """The points at the end of each curve from `step` on, the last first, and the tags that have one before."""
        later: dict[str, list[Point]] = defaultdict(list)
        if not tags:
            return later, tags
        sought = {tag: tag.encode() for tag in tags}
        for path, stored in self._points_backward(sought):
            for tag in sought.keys() & stored.tags():
                if stored.event.step < step:
                    del sought[tag]
                else:
                    later[tag].append((path, stored))
            if not sought:
                break
        return later, tags - sought.keys()

    def _points_backward(self, sought: dict[str, bytes]) -> Iterator[Point]:
        self._flush()  # Points that were moved earlier lie in this start's own file.
        for path in reversed(self._stored.files()):
            if path.parent == self._sub_run:
                for stored in events_backward(path, lambda data: any(tag in data for tag in sought.values())):
                    yield path, stored

    def _blank(self, points: dict[str, list[Point]], step: int) -> None:
        by_file: dict[Path, dict[int, tuple[StoredEvent, set[str]]]] = defaultdict(dict)
        for tag, found in points.items():
            for path, stored in found:
                by_file[path].setdefault(stored.offset, (stored, set()))[1].add(tag)
        for path, events in by_file.items():
            in_order = [events[offset] for offset in sorted(events)]
            moved = [
                (stored, value)
                for stored, tags in in_order
                for value in stored.event.summary.value
                if value.tag in tags and not self._is_replaced(value.tag, stored.event.step, step)
            ]
            self._stored.journal.overwrite(path, [_blanked(stored, tags) for stored, tags in in_order])
            if len(moved) < sum(len(tags) for _, tags in events.values()):
                self._stored.on_replace()
            for stored, value in moved:
                event = _with_values(stored.event, [value])
                framed = event_file.position_marker(stored.position, event.step, event.wall_time)
                heapq.heappush(
                    self._moved, (event.step, next(self._order), value.tag, framed + event_file.frame(event))
                )

    def _is_replaced(self, tag: str, stored_step: int, step: int) -> bool:
        return stored_step == step or (stored_step > step and tag in self._settled)

    def _drop_moved(self, tags: set[str], step: int) -> None:
        """Apply the rule to the points that wait to be written again."""
        kept = [each for each in self._moved if not (each[2] in tags and self._is_replaced(each[2], each[0], step))]
        if len(kept) < len(self._moved):
            self._moved = sorted(kept)
            self._stored.on_replace()

    def _without(self, event: Any, tags: set[str]) -> Any:
        for tag in tags:
            self._stored.run.errors.report(
                ("TensorBoard", tag),
                f"TensorBoard can't take a point of {tag!r} that lies more than {_MOST_MOVED:,} points before the "
                "curve's end, so it keeps the stored curve. The other destinations have the point.",
            )
        return _with_values(event, [value for value in event.summary.value if value.tag not in tags]) if tags else event


def _is_logged(path: Path, run: RunInfo) -> bool:
    """An event file without a run's id in its name is this run's if its last event has the time of one of its lines."""
    metrics = metrics_path(run.folder)
    last = next(events_backward(path), None) if event_run_id(path) is None and metrics.is_file() else None
    return last is not None and any(lines_backward(metrics, [last.event.wall_time]))


def _blanked(stored: StoredEvent, tags: set[str]) -> tuple[int, bytes, bytes]:
    """The change that takes these values out of an event and leaves its size as it is."""
    rest = _with_values(stored.event, [value for value in stored.event.summary.value if value.tag not in tags])
    return stored.offset, stored.frame, event_file.padded_frame(rest, len(stored.frame))


def _with_values(event: Any, values: list[Any]) -> Any:
    return Event(wall_time=event.wall_time, step=event.step, summary={"value": values} if values else None)
