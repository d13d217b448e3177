"""A run's folder: who may write there, which run is in it, and making way for another."""

import contextlib
import inspect
import itertools
import shlex
import threading
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.storage.layout import LOCK, MANIFEST, new_part_name
from ignite_trackers.storage.manifest import StoredRun, manifest_fields, read_manifest, write_manifest
from ignite_trackers.storage.moves import earlier_folders, finish_moves, free_earlier_folder, move_run

# Jobs that are requeued together may each have taken the other's folder, and give it up when they load their state.
_SECONDS_FOR_OWN_FOLDER = 5.0


def lock_folder(folder: Path, seconds: float = 0) -> Any:
    """The folder's lock, or None if another job holds it. The system frees it however the process dies."""
    import filelock

    # A mere marker file would outlive a kill and block the resume.
    has_fallback = "fallback_to_soft" in inspect.signature(filelock.FileLock.__init__).parameters
    options: dict[str, Any] = {"fallback_to_soft": False} if has_fallback else {}
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, thread_local=False, **options)
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return None
    except (NotImplementedError, OSError):  # A file system without locks, or without room for one.
        pass
    return lock


def restore_command(folder: Path, option: str, value: object) -> str:
    return shlex.join(["ignite-trackers", "restore", str(folder), option, str(value)])


class RunFolder:
    """The `requested` folder, held for this process; or a new one inside it, if another job holds that.

    One that is not `needed`, as for the console alone, is never touched.

    Attributes:
        stored, stored_in: the run that this launch may continue, and the folder in which it now lies.
        is_guest: whether it only adds to the run, and leaves the lock to a job that trains. It writes a part.
        part: the name of this launch's part, should it write one.
    """

    def __init__(self, requested: Path, needed: bool, may_be_guest: bool, errors: ErrorReporter) -> None:
        self.requested = self.path = self.stored_in = requested
        self.stored: StoredRun | None = None
        self.is_guest = False
        self.part = new_part_name()
        self._needed = needed
        self._errors = errors
        self._lock: Any = None
        self._preparing = threading.Lock()
        self._prepared: list[object] = []
        if not needed:
            return
        if not (may_be_guest and manifest_fields(requested)):
            self._lock = lock_folder(requested)
        self.is_guest = may_be_guest and self._lock is None
        try:
            if self._lock is None and not self.is_guest:
                self._take_free_folder(must_be_empty=False)
            self._read()
        except BaseException:  # In strict mode, what would be a warning.
            self.release()
            raise

    def claim(self) -> None:
        """Let a guest write to the run's main files after all, if no other job does."""
        if self.is_guest:
            self._lock = lock_folder(self.path)
            self.is_guest = self._lock is None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def find(self, run_id: str) -> bool:
        """Look for the run among the folder's jobs and earlier runs. If it is there, it becomes the `stored` one."""
        if not self._needed:
            return False
        jobs = [self.path, self.requested, *sorted(self.requested.glob("job-*[0-9]"))]
        homes = [job for job in dict.fromkeys(jobs) if ".earlier-" not in job.name or job == self.requested]
        found = [
            (home, place)
            for home in homes
            for place in (home, *earlier_folders(home))
            if (fields := manifest_fields(place)).get("run_id") == run_id
            and (place == home or not fields.get("is_copy"))
        ]
        # A run that was resumed while its folder was busy is in two places, and goes on from the later.
        return bool(found) and self._go_to(*max(found, key=lambda pair: (pair[1] / MANIFEST).stat().st_mtime))

    def prepare(self, start: object, run: StoredRun, folder: Path) -> None:
        """Make `folder` the run's. Each tracker's thread calls it for each `start`, and the first does the work."""
        with self._preparing:
            if self.is_guest or any(start is done for done in self._prepared):
                return
            present = read_manifest(folder)
            if present and present.run_id != run.run_id:
                self._move_aside(present)
            if self.stored and self.stored.run_id == run.run_id and self.stored_in != folder:
                move_run(self.stored, self.stored_in, folder, leave=self.part)
                announce(f"The checkpoint's run was in {self.stored_in}. It is back in {folder}, and goes on there.")
                self.stored_in = folder
            write_manifest(folder, run)
            self._prepared.append(start)

    def update_manifest(self, run: StoredRun, folder: Path) -> None:
        if not self.is_guest:
            with contextlib.suppress(OSError):  # Only a hint, which must not hold up the records behind it.
                write_manifest(folder, run)

    def _move_aside(self, run: StoredRun) -> None:
        aside = free_earlier_folder(self.path)
        move_run(run, self.path, aside, leave=self.part)
        undo = restore_command(self.path, "--from", aside)
        announce(f"The earlier run in {self.path} is now in {aside}. To bring it back: {undo}")

    def _go_to(self, home: Path, place: Path) -> bool:
        if home != self.path and not self.is_guest:
            self.release()
            self._lock = lock_folder(home, _SECONDS_FOR_OWN_FOLDER)
            if self._lock is None:  # The run is still being written, by the job that saved the checkpoint.
                self._take_free_folder(must_be_empty=True)
                self._read()
                return False
            self.path = home
            announce(f"The checkpoint's run belongs in {home}, so this logger writes there.")
        self.stored = read_manifest(place)
        self.stored_in = place
        return True

    def _take_free_folder(self, must_be_empty: bool) -> None:
        for number in itertools.count(2):
            self.path = self.requested / f"job-{number}"
            self._lock = None if must_be_empty and read_manifest(self.path) else lock_folder(self.path)
            if self._lock is not None:
                break
        self._errors.report(
            ("busy", self.path),
            f"Another logger is writing to {self.requested}, so this one writes to {self.path}. "
            'To add to the other\'s run, as when scoring its checkpoints, pass on_existing="append".',
        )

    def _read(self) -> None:
        if not self.is_guest:
            finish_moves(self.path)
        self.stored = read_manifest(self.path)
        self.stored_in = self.path
