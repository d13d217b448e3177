"""One logger's writing to one run."""

import contextlib
import functools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite_trackers.core.checks import as_step, check_name, check_seconds
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.keys import by_class_name
from ignite_trackers.core.record import Progress
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.core.threads import wait_until
from ignite_trackers.storage.bucket import Bucket, open_file_system, split_location
from ignite_trackers.storage.folder import RunFolder
from ignite_trackers.storage.status import SECONDS_BETWEEN_HEARTBEATS
from ignite_trackers.trackers.base import BaseTracker, RunInfo, class_of, overrides
from ignite_trackers.windows.pipeline import Pipeline
from ignite_trackers.writer import resume
from ignite_trackers.writer.async_writer import AsyncWriter
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.router import RecordRouter, Trainer
from ignite_trackers.writer.sink import Sink
from ignite_trackers.writer.start_message import StartMessage
from ignite_trackers.writer.uploader import Uploader

_CLOSE_TIMEOUTS = 6  # Closing waits this many timeouts in all for trackers that are slow but at work.
_SECONDS_BEFORE_THE_OUTCOME = 2.0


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
        if url := split_location(self.log_dir)[0]:
            open_file_system(url)  # So that a missing driver is named on every rank.
        if self.name is not None:
            check_name(self.name, "name")
        if self.on_existing not in resume.MODES:
            raise ValueError(f"on_existing must be one of {resume.MODES}, not {self.on_existing!r}")
        check_seconds(self.tracker_timeout, "tracker_timeout")
        if as_step(self.rank, "rank") < 0 or as_step(self.max_queue_bytes, "max_queue_bytes") < 0:
            raise ValueError("rank and max_queue_bytes can't be negative")

    def check_folder(self, trackers: list[BaseTracker]) -> None:
        """Raise now if the trackers need a folder that can't be made, or a bucket that can't be read."""
        url, path = split_location(self.log_dir)
        if not any(overrides(tracker, "open_run") for tracker in trackers):
            return
        if url:
            Bucket(url, path).check()
        else:
            path.mkdir(parents=True, exist_ok=True)


class RunWriter(Sink):
    """Opens the folder and an `AsyncWriter` for each tracker, and passes records to them through a `RecordRouter`.

    It takes records from any thread of the process that opened it. Without trackers, as on other ranks, it is idle.

    Attributes:
        trainer, progress: set while the logger follows a trainer.
        is_muted: says whether steps are dropped, as during a search for the learning rate.
        on_resume: called after a start that hides or moves records which were stored before.
        reopen: set once a newer logger of this process has taken the folder, and called if this one is used again.
    """

    def __init__(self, trackers: list[BaseTracker], options: WriterOptions, errors: ErrorReporter) -> None:
        # The path is made absolute because a run may change its working directory.
        self.url, path = split_location(options.log_dir)
        super().__init__(errors, Path(tempfile.gettempdir(), path) if self.url else path.resolve())
        self._uploader: Uploader | None = None
        self.masker = options.masker
        self.requested_dir = self.log_dir
        self.folder_users = {class_of(tracker) for tracker in trackers if overrides(tracker, "open_run")}
        self.launch = resume.Launch(None)
        self.missed: dict[str, int] = {}
        self.last_step: int | None = None
        self.trainer: Trainer | None = None
        self.is_muted: Callable[[], bool] = lambda: False
        self.on_existing = options.on_existing
        self.progress: Callable[[], Progress | None] = lambda: None
        self.on_resume: Callable[[], object] = lambda: None
        self.reopen: Callable[[], object] | None = None
        self.has_trackers = bool(trackers)
        self.is_copy = False
        self._trackers = by_class_name(trackers, class_of)
        for tracker in trackers:
            tracker.run_name = options.name or self.log_dir.name
        self._next_heartbeat = 0.0
        self._options = options
        self._writers: dict[str, AsyncWriter] = {}
        self._closing: dict[str, AsyncWriter] = {}
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._own_pipeline = Pipeline()  # For records that belong to no window, and wait for a device.
        self._pipelines: dict[Pipeline, None] = {}
        self._is_routing = False
        self._interrupting: deque[Callable[[], object]] = deque()

    def open(self) -> None:
        options = self._options
        only_adds = self.on_existing == "append"
        with contextlib.ExitStack() as on_error:
            if self.url and self.folder_users:
                self._uploader = Uploader(self.url, only_adds, self.errors)
                on_error.callback(self._uploader.close, options.tracker_timeout)
                self.requested_dir = self._uploader.folder
            self._folder = RunFolder(self.requested_dir, bool(self.folder_users), only_adds, self.errors)
            on_error.pop_all()
        self.log_dir = self._folder.path
        self._shows_progress = any(overrides(tracker, "show_progress") for tracker in self._trackers.values())
        writers = {
            name: AsyncWriter(tracker, self.errors, options.max_queue_bytes, options.tracker_timeout)
            for name, tracker in self._trackers.items()
        }
        info = RunInfo(self.log_dir, self.requested_dir, "", options.name, errors=self.errors, masker=self.masker)
        start_message = StartMessage(list(writers.values()), self._location_as_given)
        self._router = RecordRouter(
            self._folder, list(writers.values()), self.on_existing, info, self.on_resume, start_message
        )
        self.launch = self._router.launch
        self._writers = writers

    def location(self) -> Path | str:
        """The folder that is written to, or the URL that it stands for."""
        if self.url is None:
            return self.log_dir
        return "/".join([self.url, *self.log_dir.relative_to(self.requested_dir).parts])

    def _location_as_given(self) -> str:
        inner = self._folder.path.relative_to(self.requested_dir).parts
        return os.path.join(self.masker.text(os.fspath(self._options.log_dir), "the URL"), *inner)

    def writes_only_files(self) -> bool:
        """And perhaps to a console."""
        return all(each.stores_run or overrides(each, "show_start") for each in self._trackers.values())

    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    def is_open(self) -> bool:
        return bool(self._writers) and self._pid == os.getpid()

    def is_active(self) -> bool:
        """Like `is_open`, for a caller that has something to log, and who is told if that is dropped."""
        if self.is_copy:
            message = "This is a pickled or copied logger, as in a spawned process, so what is logged to it is dropped."
            self.errors.report("copy", f"{message} Make the logger in the process that trains.")
        if self.is_open() or not self.has_trackers:
            return self.has_trackers
        if self.is_forked():
            message = "A forked process, such as a DataLoader worker, can't log; its values are dropped."
            self.errors.report("fork", f"{message} Return them with the batch.")
        elif self.reopen:
            self.reopen()
        else:
            message = "This logger has been closed, so what is logged to it is dropped."
            self.errors.report("closed", f"{message} Log inside its `with` block, or make a new one.")
        return self.is_open()

    def submit(self, pending: PendingRecord, has_step: bool = True) -> None:
        if pending and not (has_step and self.is_muted()) and self.is_active():
            if pending.record.phase and self._shows_progress:
                pending.record.progress = self.progress()
            self._last_step = pending.record.step
            self.last_step = pending.record.step if has_step else self.last_step
            pending.seal()
            if pending.pipeline is None and pending.waits_for_device():
                pending.leave_to(self._own_pipeline)
                self._own_pipeline.submit([self._own_pipeline.waiting_for_device(pending.finish, self.errors)])
            if pending.pipeline:
                self._pipelines[pending.pipeline] = None
            with self._lock:
                if self._writers or self.is_active():  # Another thread may have closed it by now.
                    self._call_router(self._router.route, pending, has_step, self.trainer)
            for writer in self._writers.values():  # Without the lock, which a finding needs on its way past.
                writer.make_room()
        self.errors.raise_held()

    def log_finding(self, finding: Finding, notes: Mapping[str, Any]) -> None:
        """Write it at once, from any thread. It is masked here, since it may quote the user's code."""
        if self.is_open():
            pending = PendingRecord(self.last_step or 0 if finding.step is None else finding.step, self.errors)
            masked = finding._replace(message=self.masker.text(finding.message, "findings"))
            pending.record.notes = {**self.masker.config(dict(notes)), "findings": [masked._asdict()]}
            with self._lock:
                if self._writers:
                    self._call_router(self._router.route_finding, pending, self.trainer)

    def write_heartbeat(self) -> None:
        if time.monotonic() >= self._next_heartbeat and self._writers:
            self._next_heartbeat = time.monotonic() + SECONDS_BETWEEN_HEARTBEATS
            self._note_plan()
            self._router.status.beat()

    def store_status(self, status: str, error: dict[str, Any] | None) -> None:
        self._note_plan()
        self._router.status.end(status, error)

    def _note_plan(self) -> None:
        if self.trainer and (progress := self.progress()):
            self._router.status.total = progress.total
            self._router.status.epochs = self.trainer.epochs()

    def begin_iteration(self, iteration: int, window_restored: bool) -> None:
        with self._lock:
            if self._writers:
                self._call_router(self._router.begin_iteration, iteration, window_restored)

    def _call_router(self, method: Callable[..., object], *args: Any) -> None:
        """A call from a signal handler waits its turn if it has interrupted the router in the middle of a decision."""
        if self._is_routing:
            if self._router.is_settled():
                method(*args)
            else:
                self._interrupting.append(functools.partial(method, *args))
            return
        try:
            self._is_routing = True
            method(*args)
            if self._interrupting:
                self._catch_up()
        finally:
            self._is_routing = False

    def _catch_up(self) -> None:
        while self._interrupting and self._writers:
            self._interrupting.popleft()()

    def end_run(self) -> None:
        self.launch.position = int(self.launch.position) + resume.AFTER_ITERATION

    def show_progress(self, progress: Callable[[], Progress | None]) -> None:
        for writer in self._writers.values():
            if self.errors.attempt(writer.name, writer.tracker.wants_progress) and writer.is_idle():
                writer.notify(writer.tracker.show_progress, progress())

    def flush(self) -> None:
        """Wait until each tracker has everything but the windows that are late, or has failed."""
        self._flush(list(self._writers.values()))
        self.errors.raise_held()

    def flush_stored(self) -> None:
        """Wait only for the trackers that a checkpoint depends on."""
        writers = self._writers.values()
        self._flush([each for each in writers if each.tracker.stores_run or overrides(each.tracker, "state_dict")])

    def _flush(self, writers: list[AsyncWriter]) -> None:
        if not self.is_open():
            return
        self._drain()
        with self._lock:
            self._call_router(self._router.store_held, self.trainer)
        for wait in [writer.begin_flush() for writer in writers]:
            wait()
        if self._uploader:
            self._uploader.flush(self._options.tracker_timeout)

    def _drain(self, settles: bool = False) -> None:
        for pipeline in list(self._pipelines):
            pipeline.drain(self.errors, settles=settles)

    def state_dict(self) -> dict[str, Any]:
        if self.is_open():
            with self._lock:
                # The checkpoint needs to know which run it belongs to.
                self._call_router(self._router.confirm_beginning, self.trainer)
        self.flush_stored()
        states = {name: self.errors.attempt(name, tracker.state_dict) for name, tracker in self._trackers.items()}
        saved = self.launch.checkpointed()
        return {**saved._asdict(), "trackers": {name: state for name, state in states.items() if state}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.is_active():
            return
        self._drain()
        with self._lock:
            self._router.load(resume.Checkpointed(state["run_id"], state["position"]), self.trainer is not None)
            self.log_dir = self._folder.path
        for name, saved in state.get("trackers", {}).items():
            if writer := self._writers.get(name):
                writer.notify(writer.tracker.load_state_dict, saved)

    def close(self, status: str, error: BaseException | None) -> None:
        """Close every tracker, and report what each one missed. A second caller waits for the same end."""
        self._drain(settles=True)
        self._pipelines = {}
        self._own_pipeline.end_thread(0.1)
        with self._lock:
            if self._writers:
                self._catch_up()
                self._router.finish(status in ("failed", "interrupted"), self.trainer)
            writers = self._closing = self._writers or self._closing
            self._writers = {}
        if not writers:
            return
        deadline = time.monotonic() + _CLOSE_TIMEOUTS * self._options.tracker_timeout
        try:
            _begin_closing(list(writers.values()), status, error)
            for name, writer in writers.items():
                self.missed[name] = writer.end_close(deadline)
        finally:
            self._closing = {}
            self._folder.release()
            if self._uploader:
                self._uploader.close(max(deadline - time.monotonic(), self._options.tracker_timeout))
        losses = [_describe_loss(name, self.missed[name], writer.queue.trimmed) for name, writer in writers.items()]
        if any(losses):
            advice = "If metrics.jsonl has them, `ignite-trackers replay` can send the run again."
            self.errors.report(("missed", *losses), " ".join([*filter(None, losses), advice]))


def _begin_closing(writers: list[AsyncWriter], status: str, error: BaseException | None) -> None:
    """A console's last line is the outcome, so it waits a little for what the files have to say, as about a move."""
    consoles = [writer for writer in writers if overrides(writer.tracker, "show_start")]
    others = [writer for writer in writers if writer not in consoles]
    files = [writer for writer in others if writer.tracker.stores_run]
    for writer in others:
        writer.begin_close(status, error)
    try:
        wait_until(lambda: not consoles or all(writer.has_ended() for writer in files), _SECONDS_BEFORE_THE_OUTCOME)
    finally:
        for writer in consoles:
            writer.begin_close(status, error)


def _describe_loss(name: str, missed: int, trimmed: int) -> str:
    media = f", and the media of {trimmed} more" if trimmed else ""
    return f"{name} missed {missed} record{'s' * (missed != 1)}{media}." if missed or trimmed else ""
