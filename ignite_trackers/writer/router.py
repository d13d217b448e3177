"""Applies the resume policy: holds records until their place is known, and tells the trackers of each start."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ignite_trackers.core.errors import announce
from ignite_trackers.storage.folder import RunFolder
from ignite_trackers.storage.manifest import MOST_CURVES, CurveCounter, StoredRun, curve_names
from ignite_trackers.storage.run_format import NOTHING, POINTS
from ignite_trackers.trackers.base import BaseTracker, RunInfo
from ignite_trackers.trackers.file_tracker import FileTracker
from ignite_trackers.writer import resume
from ignite_trackers.writer.async_writer import AsyncWriter, wait_for_each_other
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.resume import Evidence, Launch, LaunchKind, Seen, Start
from ignite_trackers.writer.start_message import StartMessage
from ignite_trackers.writer.status import LaunchStatus

_MOST_HELD = 1000


class Trainer(Protocol):
    def epochs(self) -> list[list[int]]: ...
    def iteration(self) -> int: ...
    def is_in_step(self) -> bool: ...


class _Held(NamedTuple):
    pending: PendingRecord
    has_step: bool


class RecordRouter:
    """Until a launch is placed, the stored run stays as it is. The launch's steps wait in a part beside it.

    Args:
        info: what the trackers are told at each start, apart from what the start decides.
        on_resume: called after a start that may hide or move stored records.
        start_message: tells the trackers that show it what kind of start this is.
    """

    def __init__(
        self,
        folder: RunFolder,
        writers: list[AsyncWriter],
        mode: str,
        info: RunInfo,
        on_resume: Callable[[], object],
        start_message: StartMessage,
    ) -> None:
        self.launch = Launch(folder.stored, mode)
        self._folder = folder
        self._writers = writers
        self._info = info
        self._on_resume = on_resume
        self._start_message = start_message
        self._receiving = [writer for writer in writers if not writer.needs_run]
        self._writing_part: list[AsyncWriter] = []
        self._held: list[_Held] = []
        self._beginning: tuple[int, Evidence] | None = None  # The trainer's first iteration, and what that shows.
        self._counter: CurveCounter | None = None
        self._moved_id: str | None = None
        self._only_adds = folder.stored is not None
        self._run_folder = folder.path
        self._is_starting = False
        in_folder = sorted((writer for writer in writers if writer.needs_run), key=lambda w: not w.tracker.stores_run)
        self._folder_writer = in_folder[0] if in_folder else None
        launch = self.launch
        self.status = LaunchStatus(self._folder_writer, lambda: launch.position)

    def is_settled(self) -> bool:
        return self.launch.placed and not self._beginning and not self._is_starting

    def route(self, pending: PendingRecord, has_step: bool, trainer: Trainer | None) -> None:
        launch = self.launch
        if has_step and trainer is None:
            launch.position = max(launch.position, pending.record.step)
        if self._beginning and has_step:
            self.confirm_beginning(trainer)
        if trainer and not launch.placed and not self._beginning:
            launch.position = trainer.iteration()
        is_score = self._only_adds and trainer is None and self._is_new_curve(pending)
        pending.record.position = 0 if is_score else launch.position
        if launch.placed:
            for writer in self._receiving:
                writer.put(pending)
            if has_step:
                self._count(pending)
        else:
            self._hold(pending, has_step, trainer)

    def _hold(self, pending: PendingRecord, has_step: bool, trainer: Trainer | None) -> None:
        receiving = self._receiving
        self._held.append(_Held(pending, has_step))
        if has_step:
            self._weigh(pending, trainer)  # First, so that a console can open with the result.
            self._start_message.say_undecided(self.launch)
        for writer in receiving:
            writer.put(pending)

    def route_finding(self, pending: PendingRecord, trainer: Trainer | None) -> None:
        """It must not be held for a later step. So the launch takes its place now, if an iteration has been done."""
        self.confirm_beginning(trainer)
        self.route(pending, False, trainer)

    def begin_iteration(self, iteration: int, window_restored: bool) -> None:
        """In a used folder, what the iteration shows counts only once the launch has a step to show for it."""
        launch = self.launch
        if self._moved_id and launch.placed and iteration > launch.position + 1:
            # A short trial run came first, and then the trainer was loaded with a checkpoint of the run that it moved.
            self.load(resume.Checkpointed(self._moved_id, iteration - 1), has_trainer=True)
        if not self._beginning or iteration != launch.position + 1:
            evidence = resume.evidence_from_iteration(launch, iteration, window_restored)
            self._beginning = (iteration, evidence) if evidence else None
            for held in self._held:
                held.pending.record.position = iteration - 1
        launch.position = iteration
        if launch.run is None:
            self.confirm_beginning(None)
        if self._beginning:  # A bar shows the trainer's progress long before the start is confirmed.
            self._open_with(resume.decide(launch, self._beginning[1]), self._beginning[1])
        if launch.placed and not self._beginning:
            launch.loaded = None

    def confirm_beginning(self, trainer: Trainer | None) -> None:
        """Start where the trainer began, unless it has yet to finish that iteration."""
        if beginning := self._beginning:
            iteration, evidence = beginning
            if not (trainer and trainer.iteration() == iteration and trainer.is_in_step()):
                self._beginning = None
                self._start(evidence, has_trainer=True)

    def load(self, saved: resume.Checkpointed, has_trainer: bool) -> None:
        launch = self.launch
        launch.loaded = saved
        own_id = launch.run.run_id if launch.run else None
        is_elsewhere = False
        if saved.run_id and not (launch.placed and saved.run_id == own_id) and launch.mode != "new":
            for wait in [writer.begin_flush() for writer in self._writers if writer.tracker.stores_run]:
                wait()  # Files may be about to move.
            folder_before = self._folder.path
            is_elsewhere = self._folder.find(saved.run_id) or self._folder.path != folder_before
        if is_elsewhere:
            self._hold_again(self._folder.stored)
        elif launch.placed and self._counter and not has_trainer:
            # A plain loop may now go back, or only test the checkpoint. Its next points will tell.
            launch.loaded = saved._replace(run_id=own_id)
            launch.mode = "auto"
            self._hold_again(self._counter.run())

    def store_held(self, trainer: Trainer | None) -> None:
        """For a flush, which must get every step to the disk."""
        if self._held and self.launch.run is None:
            self._start(Evidence(LaunchKind.GOES_ON), trainer is not None)
        elif any(held.has_step for held in self._held):
            self._write_part()

    def finish(self, failed: bool, trainer: Trainer | None) -> None:
        """Decide about what is still held, since nothing more will come."""
        has_steps = any(held.has_step for held in self._held)
        if has_steps:
            self.confirm_beginning(trainer)
        has_files = not failed and any(held.pending.media for held in self._held)
        if self._held and (self.launch.run is None or ((has_steps or has_files) and not self._beginning)):
            self._start(Evidence(LaunchKind.ONLY_ADDS), trainer is not None)
        elif self._held and not self._counter:
            announce(f"This launch logged no step, so the run in {self._folder.stored_in} stays as it was.")
            for writer in self._writing_part:
                writer.put_call(writer.tracker.discard_part)  # type: ignore[attr-defined]
        elif self._held:  # Settings that came after a state was loaded into this launch's own run.
            self._start(Evidence(LaunchKind.GOES_ON), trainer is not None)
        if self.launch.placed:
            self._update_manifest()
        self._start_message.say_no_step()

    def _weigh(self, pending: PendingRecord, trainer: Trainer | None) -> None:
        """Start, if the step that has just been held shows where."""
        launch = self.launch
        record = pending.record
        for name in curve_names(record.phase, ()) or [*record.scalars, *pending.media][:MOST_CURVES]:
            seen = launch.seen.get(name, Seen(record.step, record.step, 0))
            launch.seen[name] = Seen(seen.first, max(seen.highest, record.step), seen.points + 1)
        evidence = None if self._beginning else resume.evidence_from_folder(launch)
        if evidence is None and trainer is None and launch.mode == "auto":
            evidence = resume.evidence_from_curves(launch)
        if evidence is None and len(self._held) >= _MOST_HELD:
            evidence = self._beginning[1] if self._beginning else Evidence(LaunchKind.ONLY_ADDS)
            self._beginning = None
        if evidence:
            self._start(evidence, trainer is not None)
            return
        for writer in self._writing_part:
            writer.put(pending)
        if resume.belongs_to_stored_run(launch) and not self._beginning:
            # A server can't take records back, but it needs only the run's id.
            self._open([writer for writer in self._waiting() if not isinstance(writer.tracker, FileTracker)], None)
        if trainer is None or launch.position > 1:  # At a trainer's beginning, only a flush is worth a part.
            self._write_part()

    def _waiting(self) -> list[AsyncWriter]:
        return [writer for writer in self._writers if writer not in self._receiving]

    def _hold_again(self, run: StoredRun | None) -> None:
        if self.launch.placed:
            self._update_manifest()
        self.launch.run = run
        self.launch.placed = False
        self.launch.seen = {}
        self._receiving = [writer for writer in self._receiving if not isinstance(writer.tracker, FileTracker)]
        self._writing_part = []
        self._moved_id = None
        self._only_adds = True

    def _write_part(self) -> None:
        assert self.launch.run
        folder = self._folder
        info = self._describe(Start(self.launch.run, replaces=NOTHING if self.launch.mode == "append" else POINTS))
        info = dataclasses.replace(info, folder=folder.stored_in, part=folder.part, is_provisional=True)
        for writer in self._waiting():
            if isinstance(writer.tracker, FileTracker) and writer not in self._writing_part:
                self._writing_part.append(writer)
                writer.put_call(functools.partial(writer.tracker.open_run, info), is_start=True)
                for held in self._held:
                    if held.has_step:
                        writer.put(held.pending)

    def _start(self, evidence: Evidence, has_trainer: bool) -> None:
        if self._is_starting:  # A signal handler has come in the middle of it.
            return
        self._is_starting = True
        try:
            launch = self.launch
            earlier = launch.run
            start = resume.decide(launch, evidence)
            self._folder.claim()
            self._open_with(start, evidence)
            self._only_adds = start.replaces in (POINTS, NOTHING)
            if launch.placed and self._counter:
                start = start._replace(run=self._counter.run())
            if not has_trainer:
                self._set_positions(start)
            if start.replaces == POINTS and not self._counter:
                announce(
                    f"Nothing showed that this launch trains, so its records are added to the run in "
                    f'{self._folder.stored_in}. For a new run, pass on_existing="new".'
                )
            self.status.leave(start.run.run_id)
            in_folder = [writer for writer in self._writers if writer.needs_run]
            if self._counter and self._counter.run().run_id != start.run.run_id:
                wait_for_each_other(in_folder)  # The first to open the next run moves this one's files.
            self._open(in_folder, start)
            self._take_place(start)
            self._moved_id = earlier.run_id if earlier and start.is_new and launch.mode == "auto" else None
            if start.resume_after is not None or start.replaces or (start.is_new and earlier):
                self._on_resume()
        finally:
            self._is_starting = False

    def _open_with(self, start: Start, evidence: Evidence) -> None:
        loaded = self.launch.loaded.position if self.launch.loaded and evidence.kind is LaunchKind.GOES_ON else 0
        self._start_message.say(start, start.resume_after or evidence.resume_after or loaded)

    def _set_positions(self, start: Start) -> None:
        """Give the held records of a plain loop the positions that they would have had, had the start been known."""
        position = start.resume_after or 0
        if start.replaces == POINTS:  # A later resume cuts only the end of a launch, so the latest steps go there.
            self._held.sort(key=lambda held: (not self._is_new_curve(held.pending), held.pending.record.step))
        for pending, has_step in self._held:
            position = max(position, pending.record.step) if has_step else position
            pending.record.position = 0 if self._only_adds and self._is_new_curve(pending) else position
            if start.replaces == POINTS and has_step and not self._is_new_curve(pending):
                pending.record.position = pending.record.step
        self.launch.position = position

    def _is_new_curve(self, pending: PendingRecord) -> bool:
        """Whether training never logged the record's curves. Their steps may count anything, so no resume cuts them."""
        curves = self.launch.run.curves if self.launch.run else {}
        keys = curve_names(pending.record.phase, ()) or [*pending.record.scalars, *pending.media]
        return not any(key in curves or _phase_of(key) in curves for key in keys)

    def _take_place(self, start: Start) -> None:
        launch = self.launch
        self._counter = CurveCounter(start.run)
        self._writing_part = []
        held = self._held
        self._held = []
        launch.run = start.run
        launch.loaded = launch.purge_after = None
        launch.placed = True
        for pending, has_step in held:
            if has_step:
                self._count(pending)

    def _open(self, writers: list[AsyncWriter], start: Start | None) -> None:
        """Tell the trackers of the start, or without one only of the run, and send what they lack."""
        assert start or self.launch.run
        info = self._describe(start or Start(self.launch.run))  # type: ignore[arg-type]
        if start:
            self._run_folder = info.folder
        for writer in writers:
            writer.put_call(functools.partial(self._open_tracker, writer.tracker, start, info), is_start=True)
            if writer not in self._receiving:
                for held in self._held:
                    writer.put(held.pending)
                self._receiving = [*self._receiving, writer]
        if start:
            self.status.begin(info)

    def _describe(self, start: Start) -> RunInfo:
        folder = self._folder
        # A run that is only added to stays where it lies. One that is trained further comes back.
        stays = start.replaces == POINTS or (folder.is_guest and not start.is_new)
        return dataclasses.replace(
            self._info,
            folder=folder.stored_in if stays else folder.path,
            run_id=start.run.run_id,
            resume_after=start.resume_after,
            replaces=start.replaces,
            time=int(time.time() * 1e6) / 1e6,
            part=folder.part if folder.is_guest else None,
        )

    def _open_tracker(self, tracker: BaseTracker, start: Start | None, info: RunInfo) -> None:
        """Runs in the tracker's thread. One that stores nothing in the folder can go on without it."""
        if isinstance(tracker, FileTracker):
            tracker.discard_part()
        if start:
            with contextlib.nullcontext() if tracker.stores_run else contextlib.suppress(OSError):
                self._folder.prepare(start, start.run, info.folder)
        tracker.open_run(info)

    def _count(self, pending: PendingRecord) -> None:
        record = pending.record
        keys = itertools.chain(record.scalars, pending.media) if pending.media else record.scalars
        if self._only_adds and self._is_new_curve(pending):
            return
        if self._counter and self._counter.count(curve_names(record.phase, keys), record.step):
            self._update_manifest()

    def _update_manifest(self) -> None:
        if self._folder_writer and self._counter:
            counter = self._counter
            folder = self._run_folder
            self._folder_writer.put_call(lambda: self._folder.update_manifest(counter.run(), folder))


def _phase_of(key: str) -> str:
    """The curve that stands for a handler's key: "val/" for "loss-val/ce"."""
    return key.partition("/")[0].partition("-")[2] + "/"
