"""One logger's writing to one run."""

import contextlib
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite_trackers.core.checks import as_step, check_name, check_seconds
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Progress
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.storage.folder import RunFolder
from ignite_trackers.trackers.base import BaseTracker, RunInfo, class_of, overrides
from ignite_trackers.writer import resume
from ignite_trackers.writer.async_writer import AsyncWriter
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.sink import Sink

_MOST_HELD = 1000
_CLOSE_TIMEOUTS = 6  # Closing waits this many timeouts in all for trackers that are slow but at work.


@dataclass(frozen=True)
class WriterOptions:
    """The arguments of `TrackerLogger` of the same names. Making it checks them."""

    log_dir: str | os.PathLike[str]
    name: str | None = None
    rank: int = 0
    on_existing: str = "auto"
    tracker_timeout: float = 20.0
    max_queue_bytes: int = 0
    masker: SecretMasker = field(default_factory=SecretMasker)

    def __post_init__(self) -> None:
        if "://" in os.fspath(self.log_dir):
            raise ValueError(f"log_dir must be a folder on a local or mounted disk, not {self.log_dir!r}")
        if self.name is not None:
            check_name(self.name, "name")
        if self.on_existing not in resume.MODES:
            raise ValueError(f"on_existing must be one of {resume.MODES}, not {self.on_existing!r}")
        check_seconds(self.tracker_timeout, "tracker_timeout")
        if as_step(self.rank, "rank") < 0 or as_step(self.max_queue_bytes, "max_queue_bytes") < 0:
            raise ValueError("rank and max_queue_bytes can't be negative")

    def check_folder(self, trackers: list[BaseTracker]) -> None:
        """Raise now if the trackers need a folder that can't be made."""
        if any(overrides(tracker, "open_run") for tracker in trackers):
            Path(self.log_dir).expanduser().mkdir(parents=True, exist_ok=True)


class RunWriter(Sink):
    """Gives each record its position in the run, and hands it to every tracker's `AsyncWriter`.

    It takes records from any thread of the process that opened it. Without trackers, as on other ranks, it is idle.

    Attributes:
        trainers_iteration, progress: set while the logger follows a trainer.
        on_resume: called after a start that hides or moves records which were stored before.
        reopen: set once a newer logger of this process has taken the folder, and called if this one is used again.
    """

    def __init__(self, trackers: list[BaseTracker], options: WriterOptions, errors: ErrorReporter) -> None:
        # The path is made absolute because a run may change its working directory.
        super().__init__(errors, Path(options.log_dir).expanduser().resolve())
        self.masker = options.masker
        self.requested_dir = self.log_dir
        self.folder_users = {class_of(tracker) for tracker in trackers if overrides(tracker, "open_run")}
        self.launch = resume.Launch(None)
        self.missed: dict[str, int] = {}
        self.trainers_iteration: Callable[[], int] | None = None
        self.progress: Callable[[], Progress | None] = lambda: None
        self.on_resume: Callable[[], object] = lambda: None
        self.reopen: Callable[[], object] | None = None
        self.has_trackers = bool(trackers)
        self._trackers = _by_name(trackers)
        self._options = options
        self._writers: dict[str, AsyncWriter] = {}
        self._held: list[PendingRecord] = []
        self._held_steps = False
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def open(self) -> None:
        options = self._options
        self._folder = RunFolder(self.requested_dir, bool(self.folder_users), self.errors)
        self.log_dir = self._folder.path
        self.launch = resume.Launch(self._folder.stored, options.on_existing)
        self._shows_progress = any(overrides(tracker, "show_progress") for tracker in self._trackers.values())
        self._writers = {
            name: AsyncWriter(tracker, self.errors, options.max_queue_bytes, options.tracker_timeout)
            for name, tracker in self._trackers.items()
        }

    def is_open(self) -> bool:
        return bool(self._writers) and self._pid == os.getpid()

    def is_active(self) -> bool:
        """Like `is_open`, for a caller that has something to log, and who is told if that is dropped."""
        if self.is_open() or not self.has_trackers:
            return self.has_trackers
        if self._pid != os.getpid():
            message = "A forked process, such as a DataLoader worker, can't log; its values are dropped."
            self.errors.report("fork", message)
        elif self.reopen:
            self.reopen()
        else:
            self.errors.report("closed", "This logger has been closed, so what is logged to it is dropped.")
        return self.is_open()

    def submit(self, pending: PendingRecord, has_step: bool = True) -> None:
        if pending and self.is_active():
            if pending.record.phase and self._shows_progress:
                pending.record.progress = self.progress()
            self._last_step = pending.record.step
            pending.seal()
            with self._lock:
                if has_step:
                    self._advance_to(pending)
                self._send(pending, has_step)
        self.errors.raise_held()

    def begin_iteration(self, iteration: int, window_restored: bool) -> None:
        with self._lock:
            self._start(resume.evidence_from_iteration(self.launch, iteration, window_restored), iteration - 1)
            self.launch.loaded = None
            self.launch.position = iteration

    def end_run(self) -> None:
        self.launch.position = int(self.launch.position) + resume.AFTER_ITERATION

    def show_progress(self, progress: Callable[[], Progress | None]) -> None:
        for writer in self._writers.values():
            if not writer.queue.items and self.errors.attempt(writer.name, writer.tracker.wants_progress):
                writer.notify(writer.tracker.show_progress, progress())

    def _advance_to(self, pending: PendingRecord) -> None:
        if self.trainers_iteration is None:
            self._start(resume.evidence_from_step(self.launch, pending.record))
            self.launch.position = max(self.launch.position, pending.record.step)
        elif not self.launch.started:
            self.launch.position = self.trainers_iteration()
            self._start(resume.evidence_before_training(self.launch))

    def _send(self, pending: PendingRecord, has_step: bool) -> None:
        launch = self.launch
        pending.record.position = launch.position
        for writer in self._writers.values():
            if launch.started or not writer.needs_run:
                writer.put(pending)
        if not launch.started:
            # Whether this is a resume shows only at the first step, and decides which run these belong to.
            self._held.append(pending)
            self._held_steps |= has_step
            if len(self._held) >= _MOST_HELD:
                self._start(resume.Evidence(continues=bool(launch.loaded)))
        elif self.trainers_iteration is None and (run := resume.with_keys_of(launch, pending.record)):
            launch.run = run
            for writer in self._storing_writers()[:1]:
                writer.put_call(functools.partial(self._folder.update_manifest, run))

    def _start(self, evidence: resume.Evidence | None, position_of_held: float | None = None) -> None:
        if evidence is None:
            return
        start, self.launch = resume.decide(self.launch, evidence)
        folder = self._folder
        info = RunInfo(
            folder.path,
            folder.requested,
            start.run.run_id,
            self._options.name,
            start.resume_after,
            self.errors,
            self.masker,
        )
        held = self._held
        self._held = []
        for pending in held:
            pending.record.position = self.launch.position if position_of_held is None else position_of_held
        for writer in self._writers.values():
            if writer.needs_run:
                writer.put_call(functools.partial(self._open_tracker, writer.tracker, start, info))
                for pending in held:
                    writer.put(pending)
        if start.resume_after is not None or (start.is_new and folder.stored):
            self.on_resume()

    def _open_tracker(self, tracker: BaseTracker, start: resume.Start, info: RunInfo) -> None:
        """Runs in the tracker's thread. One that stores nothing in the folder can go on without it."""
        with contextlib.nullcontext() if tracker.stores_run else contextlib.suppress(OSError):
            self._folder.prepare(start.run, start.is_new)
        tracker.open_run(info)

    def _storing_writers(self) -> list[AsyncWriter]:
        return [writer for writer in self._writers.values() if writer.tracker.stores_run]

    def flush(self) -> None:
        """Wait until each tracker has everything, or has failed."""
        self._flush(list(self._writers.values()), ends_waiting=self._held_steps)
        self.errors.raise_held()

    def flush_stored(self) -> None:
        """Wait only for the trackers that a checkpoint depends on."""
        stateful = [writer for writer in self._writers.values() if overrides(writer.tracker, "state_dict")]
        self._flush(self._storing_writers() + stateful, ends_waiting=False)

    def _flush(self, writers: list[AsyncWriter], ends_waiting: bool) -> None:
        if not self.is_open():
            return
        with self._lock:
            # In a used folder, a config alone goes on waiting, since it gives no sign of a fresh start.
            if self._held and (ends_waiting or self._folder.stored is None):
                self._start(resume.Evidence(continues=bool(self.launch.loaded)))
        for wait in [writer.begin_flush() for writer in writers]:
            wait()

    def state_dict(self) -> dict[str, Any]:
        self.flush_stored()
        launch = self.launch
        saved = resume.Checkpointed(launch.run.run_id if launch.run and launch.started else None, launch.position)
        if launch.loaded and not launch.placed:
            saved = launch.loaded
        states = {name: self.errors.attempt(name, tracker.state_dict) for name, tracker in self._trackers.items()}
        return {**saved._asdict(), "trackers": {name: state for name, state in states.items() if state}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_active():
            self.launch.loaded = resume.Checkpointed(state["run_id"], state["position"])
            for name, saved in state.get("trackers", {}).items():
                if writer := self._writers.get(name):
                    writer.notify(writer.tracker.load_state_dict, saved)

    def close(self, status: str, error: BaseException | None) -> None:
        """Close every tracker, and report what each one missed."""
        with self._lock:
            if self._held:  # The trainer never ran, as in a job that failed early or only evaluates.
                self._start(resume.Evidence(continues=True))
            writers = self._writers
            self._writers = {}
        for writer in writers.values():
            writer.begin_close(status, error)
        deadline = time.monotonic() + _CLOSE_TIMEOUTS * self._options.tracker_timeout
        try:
            self.missed.update({name: writer.end_close(deadline) for name, writer in writers.items()})
        finally:
            self._folder.release()
        losses = [_describe_loss(name, self.missed[name], writer.queue.trimmed) for name, writer in writers.items()]
        if any(losses):
            self.errors.report(("missed", *losses), " ".join(filter(None, losses)))


def _by_name(trackers: list[BaseTracker]) -> dict[str, BaseTracker]:
    """Each under the name of its class, with a number for the second of a class and later ones."""
    named = {}
    seen: Counter[str] = Counter()
    for tracker in trackers:
        kind = class_of(tracker).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = tracker
    return named


def _describe_loss(name: str, missed: int, trimmed: int) -> str:
    media = f", and the media of {trimmed} more" if trimmed else ""
    return f"{name} missed {missed} record{'s' * (missed != 1)}{media}." if missed or trimmed else ""
