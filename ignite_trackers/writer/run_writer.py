"""One process's writing to one run: the folder, the position of each record, and a lane for each tracker."""

import contextlib
import operator
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.core.once import computed_once
from ignite_trackers.storage.folder import RunFolder, StoredRun
from ignite_trackers.trackers.base import RunInfo, Tracker
from ignite_trackers.trackers.file_tracker import FileTracker
from ignite_trackers.writer.async_writer import AsyncWriter
from ignite_trackers.writer.parcel import Parcel
from ignite_trackers.writer.resume import Start, Timeline

_MOST_HELD = 1000
_CLOSE_TIMEOUTS = 6  # Closing waits this many timeouts in all for trackers that are slow but at work.


class Settings(NamedTuple):
    name: str | None
    mode: str
    max_queue_bytes: int
    timeout: float


def uses_folder(trackers: Sequence[Tracker]) -> bool:
    return any(hasattr(tracker, "open_run") for tracker in trackers)


class _Opening:
    """Makes the folder ready for a start, once, in the thread of whichever tracker gets there first."""

    def __init__(self, folder: RunFolder, start: Start, name: str | None, errors: ErrorReporter) -> None:
        self._folder, self._start = folder, start
        self._info = RunInfo(folder.path, folder.requested, start.run.run_id, name, start.resume_after, errors)

    @computed_once
    def _made_way(self) -> None:
        if self._start.new and self._folder.stored:
            announce(f"The earlier run in {self._folder.path} is now in {self._folder.move_stored_run_aside()}.")

    @computed_once
    def _named(self) -> None:
        self._folder.write_manifest(self._start.run)

    def __call__(self, tracker: Any) -> None:
        try:
            _ = self._made_way, self._named
        except OSError:
            if isinstance(tracker, FileTracker):  # The others need no folder, and go on without it.
                raise
        tracker.open_run(self._info)


class Session:
    """Takes records from any thread of the process that made it.

    Attributes:
        on_resume: called after a start that hides or moves records which were stored before.
    """

    def __init__(self, log_dir: Path, trackers: Sequence[Tracker], settings: Settings, errors: ErrorReporter) -> None:
        self.folder = RunFolder(log_dir, uses_folder(trackers), errors)
        self.timeline = Timeline(self.folder.stored, settings.mode)
        self.on_resume: Callable[[], object] | None = None
        self.pid = os.getpid()
        self._settings, self._errors = settings, errors
        self._lanes = [AsyncWriter(tracker, errors, settings.max_queue_bytes, settings.timeout) for tracker in trackers]
        self._watching = [lane for lane in self._lanes if hasattr(lane.tracker, "show_progress")]
        self._runless = [lane for lane in self._lanes if not uses_folder([lane.tracker])]
        self._storing = [lane for lane in self._lanes if isinstance(lane.tracker, FileTracker)]
        self._held: list[Parcel] = []
        self._held_steps = False
        self._lock = threading.RLock()

    @property
    def wants_progress(self) -> bool:
        return bool(self._watching)

    def submit(self, parcel: Parcel, has_step: bool = True) -> None:
        timeline = self.timeline
        with self._lock:
            if has_step and (start := timeline.see(parcel.head)):
                self._open(start)
            parcel.head.position = timeline.position
            for lane in self._lanes if timeline.started else self._runless:
                lane.put(parcel)
            if not timeline.started:
                # Whether this is a resume shows only at the first step, and decides which run these belong to.
                self._held.append(parcel)
                self._held_steps |= has_step
                if len(self._held) >= _MOST_HELD:
                    self._open(timeline.start_now(continues=False))
            elif run := timeline.learn_keys(parcel.head):
                self._note(run)

    def begin_iteration(self, iteration: int, window_restored: bool) -> None:
        with self._lock:
            if start := self.timeline.begin_iteration(iteration, window_restored):
                self._open(start, position=iteration - 1)

    def show_progress(self, progress: Callable[[], object]) -> None:
        for lane in self._watching:
            if not lane.backlog.slots and getattr(lane.tracker, "has_bar", True):
                lane.put(operator.methodcaller("show_progress", progress()))

    def _open(self, start: Start, position: float | None = None) -> None:
        opening = _Opening(self.folder, start, self._settings.name, self._errors)
        held, self._held = self._held, []
        for parcel in held:
            parcel.head.position = self.timeline.position if position is None else position
        for lane in self._lanes:
            if lane not in self._runless:
                lane.put(opening)
                for parcel in held:
                    lane.put(parcel)
        if self.on_resume and (start.resume_after is not None or (start.new and self.folder.stored)):
            self.on_resume()

    def _note(self, run: StoredRun) -> None:
        def write(tracker: Tracker) -> None:
            with contextlib.suppress(OSError):  # Only a hint, which must not hold up the records behind it.
                self.folder.write_manifest(run)

        for lane in self._storing[:1]:
            lane.put(write)

    def flush(self, only_stored: bool = False) -> None:
        """Wait until each tracker, or each that stores the run's folder, has everything or has failed."""
        with self._lock:
            # In a used folder, a config alone waits on, since it gives no sign of a fresh start.
            if self._held and ((self._held_steps and not only_stored) or self.folder.stored is None):
                self._open(self.timeline.start_now(continues=False))
        for wait in [lane.begin_flush() for lane in (self._storing if only_stored else self._lanes)]:
            wait()

    def close(self) -> list[tuple[str, int, int]]:
        """Close every tracker. Gives each one's name, and how many records it missed whole and without media."""
        with self._lock:
            if self._held:  # The trainer never ran, as in a job that failed early or only evaluates.
                self._open(self.timeline.start_now(continues=True))
        for lane in self._lanes:
            lane.begin_close()
        deadline = time.monotonic() + _CLOSE_TIMEOUTS * self._settings.timeout
        try:
            for lane in self._lanes:
                lane.end_close(deadline)
        finally:
            self.folder.release()
        return [(lane.name, lane.backlog.missed, lane.backlog.trimmed) for lane in self._lanes]
