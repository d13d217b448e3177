"""What the two destinations that write into the run's folder have in common."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

from ignite_trackers.core.record import Record
from ignite_trackers.storage.bucket import local_path
from ignite_trackers.storage.disk import AppendFile
from ignite_trackers.storage.folder import restore_command
from ignite_trackers.storage.layout import MANIFEST, new_run_id
from ignite_trackers.storage.manifest import StoredRun, write_manifest
from ignite_trackers.trackers.base import BaseTracker, RunInfo


class FileTracker(BaseTracker):
    """Keeps the open files of a destination. A subclass writes `_begin`, for each start, and `_write`."""

    stores_run = True

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, flush_secs: float = 0, keep_open: bool = True
    ) -> None:
        if not flush_secs >= 0:
            raise ValueError(f"flush_secs can't be {flush_secs}")
        self.log_dir = None if log_dir is None else local_path(log_dir, "A tracker's own log_dir").resolve()
        self.flush_secs = flush_secs
        self._keep_open = keep_open
        self._files: list[AppendFile] = []
        self._settings_by_run: dict[str, Record] = {}  # A later start of the same run doesn't log them again.
        self._begun = self._was_deleted = False

    def unsaved(self) -> int:
        return sum(file.unsaved for file in self._files)

    def open_run(self, run: RunInfo) -> None:
        self.close()
        self._run = run
        self._folder = run.folder_for(self.log_dir)
        self._settings = self._settings_by_run.setdefault(run.run_id, Record(0))
        self._begin()
        self._begun = True

    def write(self, record: Record) -> None:
        if not self._begun:
            if self.log_dir is None:
                raise ValueError(f"{type(self).__name__} needs a log_dir when it is used without a logger")
            self.open_run(RunInfo(self.log_dir, self.log_dir, new_run_id()))
        self._write(record)
        self._settings.step = record.step
        self._settings.position = record.position
        if record.config is not None:
            self._settings.config = record.config
        if record.notes and "environment" in record.notes:
            self._settings.notes = {"environment": record.notes["environment"]}

    def flush(self) -> None:
        for file in self._files:
            file.flush()
        if self._was_deleted and self._begun:
            self._write_settings_again()

    def close(self) -> None:
        with contextlib.ExitStack() as each_even_if_one_fails:
            for file in self._files:
                each_even_if_one_fails.callback(file.close)
            FileTracker.flush(self)
        self._files = []
        self._begun = False

    def discard_part(self) -> None:
        """Remove what was written provisionally, if anything. Its records are about to get their real place."""
        if self._begun and self._run.is_provisional:
            for file in self._files:
                file.discard()
                if file.path.parent != self._folder:
                    with contextlib.suppress(OSError):
                        file.path.parent.rmdir()
            if self._folder != self._run.requested and "earlier-" in self._folder.name:
                with contextlib.suppress(OSError):  # The run has been moved out, and only the part was left.
                    self._folder.rmdir()
            self._files = []
            self._begun = False

    def _announce_replacement(self) -> None:
        run = self._run
        when = datetime.fromtimestamp(run.time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if run.resume_after is None:
            what = "New points replace stored ones of the same curves"
        else:
            what = f"Training goes on after step {int(run.resume_after)}, so what was logged later is hidden"
        message = f"{what} in {self._folder}. To undo that: {restore_command(self._folder, '--before', when)}"
        run.errors.announce_once((self._folder, run.time), message)

    def _open(self, path: Path, header: Callable[[], bytes]) -> AppendFile:
        def after_deletion() -> bytes:
            self._was_deleted = True
            return header()

        self._files.append(AppendFile(path, after_deletion, self._keep_open, self._run.errors))
        return self._files[-1]

    def _write_settings_again(self) -> None:
        """They were logged only once, and have been deleted with the folder. So has the manifest."""
        run = self._run
        if self._folder == run.folder and not run.part and not (run.folder / MANIFEST).exists():
            write_manifest(run.folder, StoredRun(run.run_id), curves=None)  # A reader then finds those in the lines.
        if not self._settings.is_empty():
            self._write(dataclasses.replace(self._settings, time=time.time()))
        self._was_deleted = False
        self.flush()

    def _begin(self) -> None:
        raise NotImplementedError

    def _write(self, record: Record) -> None:
        raise NotImplementedError
