"""Takes back what a launch hid or moved. What is in the folder now is kept as an earlier run."""

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from ignite_trackers.runs.reader import read_history
from ignite_trackers.storage import layout
from ignite_trackers.storage.disk import write_json
from ignite_trackers.storage.folder import lock_folder
from ignite_trackers.storage.lines import parse_or_none
from ignite_trackers.storage.manifest import read_manifest, write_manifest
from ignite_trackers.storage.moves import finish_moves, free_earlier_folder, move_run
from ignite_trackers.storage.ownership import own_event_files, stored_paths
from ignite_trackers.storage.status import read_launches, write_launches
from ignite_trackers.storage.undo import journal_entries, undo_since


def restore_from(folder: Path, earlier: Path) -> Path | None:
    """Bring the run in `earlier` back. Gives where the folder's own run went, if it had one."""
    run = read_manifest(earlier)
    if run is None or earlier == folder:
        raise ValueError(f"{earlier} holds no earlier run.")
    with _holding(folder):
        aside = None
        if present := read_manifest(folder):
            aside = free_earlier_folder(folder)
            move_run(present, folder, aside)
        move_run(run, earlier, folder)
    return aside


def restore_before(folder: Path, time: float) -> Path:
    """Make the run what it was before the start at `time`. Gives where a copy of its present state is."""
    run_id = _id_of_start(folder, time)
    with _holding(folder):
        copy = free_earlier_folder(folder)
        for path in stored_paths(folder, run_id):
            (copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy / path.relative_to(folder))
        if copied := read_manifest(copy):  # So that a checkpoint with this id finds the real run.
            write_manifest(copy, copied, is_copy=True)
        undo_since(folder, run_id, time)
        if launches := read_launches(folder, run_id):
            write_launches(folder, run_id, [launch for launch in launches if (launch["time"] or 0) < time])
        for path in own_event_files(folder, run_id):
            if layout.event_time(path) >= time:
                path.unlink()
        metrics = layout.metrics_path(folder)
        if (offset := _offset_of_start(metrics, time)) is not None:
            with metrics.open("r+b") as file:
                file.truncate(offset)
            if (folder / layout.CONFIG).exists():
                write_json(folder / layout.CONFIG, read_history(metrics).config)
    return copy


def _id_of_start(folder: Path, time: float) -> str:
    for entry in journal_entries(folder):
        if entry["time"] == time:
            return str(entry["run_id"])
    run = read_manifest(folder)
    if run is None or _offset_of_start(layout.metrics_path(folder), time) is None:
        raise ValueError(f"No launch changed a run in {folder} at that time. Give the time as the notice had it.")
    return run.run_id


def _offset_of_start(metrics: Path, time: float) -> int | None:
    offset = 0
    if layout.holds_our_lines(metrics):
        with metrics.open("rb") as file:
            for text in file:
                line = parse_or_none(text) if b'"start"' in text else None
                if line and "start" in line and line.get("time", math.nan) == time:
                    return offset
                offset += len(text)
    return None


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    lock = lock_folder(folder)
    if lock is None:
        raise ValueError(f"A job is writing to {folder}. Stop it first.")
    try:
        finish_moves(folder)
        yield
    finally:
        lock.release()
