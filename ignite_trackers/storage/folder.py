"""A run's folder: who may write there, which run is in it, and making way for a new one."""

import contextlib
import inspect
import itertools
import json
import os
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.storage.disk import write_whole
from ignite_trackers.storage.layout import MANIFEST, METRICS, stored_paths

_LOCK = ".ignite_trackers.lock"


class StoredRun(NamedTuple):
    """The folder's manifest. The first step and some keys tell a resume from a fresh start, if no engine can."""

    run_id: str
    first_step: int = 1
    keys: tuple[str, ...] = ()


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]  # From the system's entropy, so a seeded run stays as it is.


class RunFolder:
    """The `requested` folder, held for this process; or a new one inside it, if another job holds that.

    One that is not `needed`, as for the console alone, is never touched.
    """

    def __init__(self, requested: Path, needed: bool, errors: ErrorReporter) -> None:
        self.requested = self.path = requested
        self.stored: StoredRun | None = None
        self._needed = needed
        self._preparing = threading.Lock()
        self._made_way = False
        self._prepared: StoredRun | None = None
        if not needed:
            return
        for number in itertools.count(2):
            self.path.mkdir(parents=True, exist_ok=True)
            if self._lock():
                break
            self.path = requested / f"job-{number}"
        if self.path != requested:
            errors.report("busy", f"Another logger is writing to {requested}, so this one writes to {self.path}.")
        self.stored = self._read_manifest()

    def _lock(self) -> bool:
        import filelock

        # The system frees it however the process dies. A mere marker file would outlive a kill and block the resume.
        has_fallback = "fallback_to_soft" in inspect.signature(filelock.FileLock.__init__).parameters
        options: dict[str, Any] = {"fallback_to_soft": False} if has_fallback else {}
        self._held = filelock.FileLock(self.path / _LOCK, thread_local=False, **options)
        try:
            self._held.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except (NotImplementedError, OSError):  # A file system without locks, or without room for one.
            pass
        return True

    def release(self) -> None:
        if self._needed:
            self._held.release()

    def _read_manifest(self) -> StoredRun | None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            return StoredRun(str(manifest["run_id"]), int(manifest["first_step"]), tuple(manifest["keys"]))
        except (OSError, ValueError, KeyError, TypeError):
            return StoredRun(new_run_id()) if (self.path / METRICS).exists() else None

    def prepare(self, run: StoredRun, is_new: bool) -> None:
        """Make the folder this run's. Each tracker's thread calls it before it writes, and the first does the work."""
        with self._preparing:
            if is_new and self.stored and not self._made_way:
                announce(f"The earlier run in {self.path} is now in {self._move_stored_run_aside()}.")
                self._made_way = True
            if self._prepared is None:
                self._write_manifest(run)
                self._prepared = run

    def update_manifest(self, run: StoredRun) -> None:
        with contextlib.suppress(OSError):  # Only a hint, which must not hold up the records behind it.
            self._write_manifest(run)

    def _write_manifest(self, run: StoredRun) -> None:
        write_whole(self.path / MANIFEST, json.dumps({"format": 1, **run._asdict()}).encode() + b"\n")

    def _move_stored_run_aside(self) -> Path:
        """To `NAME.earlier-N` beside the folder, where TensorBoard doesn't look; inside it if that is impossible."""
        beside = os.access(self.path.parent, os.W_OK) and not os.path.ismount(self.path)
        stem = f"{self.path}.earlier" if beside else f"{self.path / 'earlier'}"
        aside = next(path for number in itertools.count(1) if not (path := Path(f"{stem}-{number}")).exists())
        for path in stored_paths(self.path):
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return aside
