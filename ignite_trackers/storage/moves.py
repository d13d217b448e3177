"""Moves a run out of its folder to make way for another, and back."""

import contextlib
import glob
import itertools
import os
from pathlib import Path

from ignite_trackers.storage.layout import LOCAL_COPY, MANIFEST, METRICS, OTHER_METRICS, metrics_path
from ignite_trackers.storage.manifest import StoredRun, manifest_fields, read_manifest, write_manifest
from ignite_trackers.storage.ownership import stored_paths


def earlier_folders(folder: Path) -> list[Path]:
    """Where the runs that made way in `folder` now are."""
    return sorted([*folder.parent.glob(f"{glob.escape(folder.name)}.earlier-*"), *folder.glob("earlier-*")])


def free_earlier_folder(folder: Path) -> Path:
    """`NAME.earlier-N` beside the folder, where TensorBoard doesn't look. Nothing leaves a project, mount or URL."""
    is_project = Path.cwd().is_relative_to(folder) or any((folder / name).exists() for name in (".git", LOCAL_COPY))
    beside = os.access(folder.parent, os.W_OK) and not os.path.ismount(folder) and not is_project
    stem = f"{folder}.earlier" if beside else f"{folder / 'earlier'}"
    return next(path for number in itertools.count(1) if not (path := Path(f"{stem}-{number}")).exists())


def move_run(run: StoredRun, source: Path, target: Path, leave: str | None = None) -> None:
    """Move all files of the run, except those of the part `leave`. The target must hold no other run."""
    # A kill may come halfway. The next launch then finds this mark, and finishes the move.
    write_manifest(source, run, moving_to=os.path.relpath(target, source))
    paths = [path for path in stored_paths(source, run.run_id) if path.name != MANIFEST]
    for path in paths:
        relative = path.relative_to(source)
        moved = metrics_path(target) if str(relative) in (METRICS, OTHER_METRICS) else target / relative
        if not moved.exists() and not (leave and leave in str(relative)):
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
    write_manifest(target, run)
    (source / MANIFEST).unlink()
    for emptied in [*({path.parent for path in paths} - {source}), *([source] if "earlier-" in source.name else [])]:
        with contextlib.suppress(OSError):  # It still holds something of the user's.
            emptied.rmdir()


def finish_moves(folder: Path) -> None:
    """Complete a move out of or into the folder that a kill cut short."""
    for source in (folder, *earlier_folders(folder)):
        if (moving_to := manifest_fields(source).get("moving_to")) and (run := read_manifest(source)):
            target = (source / str(moving_to)).resolve()
            is_near = target == folder or target.parent in (folder, folder.parent)
            # The folder may have been copied or renamed since, so that the mark points at another run.
            if is_near and manifest_fields(target).get("run_id") in (None, run.run_id):
                move_run(run, source, target)
