"""The TensorBoard destination."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from ignite_trackers.core.record import Record
from ignite_trackers.storage.disk import AppendFile, safe_name
from ignite_trackers.storage.layout import event_files
from ignite_trackers.storage.run_format import TAILS, UNSTEPPED_KINDS
from ignite_trackers.trackers.file_tracker import FileTracker
from ignite_trackers.trackers.tensorboard.summaries import record_values


class TensorboardTracker(FileTracker):
    """Writes event files, with one event for each record.

    Args:
        log_dir: by default the logger's folder.
        split_phases: give each handler's tag a sub-run, with `loss-train/x` as `loss/x` in `train`, so that the
            curves of training and validation share a chart.
        flush_secs: the least time between writes to the file. A kill costs that much more.
        keep_open: False closes the file after each write, for mounts that show a file's data only then.
        filename_suffix: added to the names of the event files.

    Example:
        >>> with TrackerLogger("runs/a", [TensorboardTracker(split_phases=True), "jsonl"]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        split_phases: bool = False,
        flush_secs: float = 0,
        keep_open: bool = True,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir, flush_secs=flush_secs, keep_open=keep_open)
        self._split_phases = split_phases
        self._suffix = filename_suffix
        self._output_step = -1
        self._editors: dict[str, Any] = {}

    def flush(self) -> None:
        for phase, editor in self._editors.items():
            if moved := editor.take_moved():
                self._file_of(phase).append(moved, is_record=False)
        super().flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            super().close()

    def _begin(self) -> None:
        # Imported here, in the background, because the protobufs take a while.
        from ignite_trackers.trackers.tensorboard import event_file, replacing

        run = self._run
        self._format: Any = event_file
        self._template = functools.lru_cache(maxsize=32)(event_file.ScalarEvents)
        self._by_phase: dict[str, AppendFile] = {}
        self._editors = {}
        self._stored = replacing.StoredEvents(self._folder, run, self._announce_replacement)
        self._new_editor = functools.partial(replacing.CurveEditor, self._stored)
        self._edits_curves = run.replaces is not None and not run.part
        self._used = {path.parent for path in event_files(self._folder)}
        if run.resume_after is not None:
            self._stored.hide_after(run.resume_after)

    def _sub_run(self, phase: str) -> Path:
        """A part is a sub-run, because TensorBoard's Python loader follows only the newest file of a folder."""
        name = ".".join(filter(None, [phase and safe_name(phase), self._run.part]))
        return self._folder / name

    def _file_of(self, phase: str) -> AppendFile:
        if phase not in self._by_phase:
            run = self._run
            folder = self._sub_run(phase)
            purge_from = None if folder in self._used else 0
            if folder in self._used and (run.resume_after is not None or run.replaces == TAILS):
                purge_from = self._stored.first_free_step(folder)
            name = self._format.new_file_name(run.run_id, self._suffix)
            file = self._open(folder / name, lambda: self._format.header(None))
            file.append(self._format.header(purge_from), is_record=False)
            self._by_phase[phase] = file
        return self._by_phase[phase]

    def _write(self, record: Record) -> None:
        phase = record.phase if self._split_phases and record.phase else ""
        if trial := (record.notes or {}).get("trial"):
            self._write_trial(trial["name"], dataclasses.replace(record, config=trial["config"]))
            return
        if "output" in (record.notes or {}):
            # Of several texts at one step, TensorBoard shows only the last.
            self._output_step = max(record.step, self._output_step + 1)
            record = dataclasses.replace(record, step=self._output_step)
        if phase:
            record = _without_phase(record, phase)
        events = self._events(record)
        moved = b""
        if events and self._edits_curves and _has_points(record):
            if phase not in self._editors:
                self._editors[phase] = self._new_editor(self._sub_run(phase), super().flush)
            event, moved = self._editors[phase].make_room(self._format.Event.FromString(events[0]))
            events[0] = event.SerializeToString()
        if events:
            self._file_of(phase).append(moved + self._framed(record, events))

    def _write_trial(self, name: str, record: Record) -> None:
        file = self._file_of(name)
        file.append(self._framed(record, self._events(record)))
        with contextlib.suppress(OSError):  # The record is taken, and the next flush tries again.
            file.close()  # A search may have more trials than a process has descriptors.

    def _framed(self, record: Record, events: list[bytes]) -> bytes:
        marker = self._format.position_marker(record.position, record.step, record.time, record.late)
        return b"".join([marker + self._format.framed(event) for event in events])

    def _events(self, record: Record) -> list[bytes]:
        if (
            not record.media
            and record.config is None
            and (not record.notes or record.notes.keys() <= {"seconds", "checked", "combined_by"})
        ):
            if not record.scalars:
                return []
            return [self._template(tuple(record.scalars)).serialize(record.time, record.step, record.scalars.values())]
        contents: list[dict[str, Any]] = []
        if values := record_values(record, self._folder, self._run.errors):
            contents.append({"summary": {"value": values}})
        contents += [{"graph_def": media.data} for media in record.media.values() if media.kind == "graph"]
        events = [self._format.Event(wall_time=record.time, step=record.step, **content) for content in contents]
        return [event.SerializeToString() for event in events]


def _without_phase(record: Record, phase: str) -> Record:
    def rename(values: dict[str, Any]) -> dict[str, Any]:
        return {key.replace(f"-{phase}/", "/", 1): value for key, value in values.items()}

    return dataclasses.replace(record, scalars=rename(record.scalars), media=rename(record.media))


def _has_points(record: Record) -> bool:
    return bool(record.scalars) or any(media.kind not in UNSTEPPED_KINDS for media in record.media.values())
