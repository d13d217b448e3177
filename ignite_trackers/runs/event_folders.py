"""Which event files make one run. A sub-folder may hold a part of its parent's run, or a run of its own."""

import itertools
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from ignite_trackers.runs.settings import SETTINGS_FILES
from ignite_trackers.storage import layout

PHASE = re.compile(r"(train|training|val|valid|validation|test|eval|evaluation|metrics)([_.-].*)?")
TIME = re.compile(r"\d{10}\.\d+")  # `add_hparams` names a sub-folder so.
_HEAD_BYTES = 2**18
_HEAD_EVENTS = 100
_CLOCK_TICK = 2.0  # In seconds. The coarsest that a file system's times have.


class _Contents(NamedTuple):
    """What lies in a folder at any depth."""

    event_files: list[Path]
    folders: list[str]
    with_manifest: set[Path]


class EventFiles:
    """`event_files_of` for a live reader. It searches the folder again only if something there has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []
        self._watched: list[str] = []
        self._stamps: list[object] = []
        self._changed_at = time.monotonic()
        self._is_settled = False

    def now(self) -> list[Path]:
        stamps = list(map(_stamp, self._watched))
        if stamps != self._stamps:
            self._stamps = stamps
            self._changed_at = time.monotonic()
            self._is_settled = False
        if not self._is_settled:
            # A second change within one tick leaves a stamp as it is, so it searches once more after that.
            self._is_settled = time.monotonic() - self._changed_at > _CLOCK_TICK
            contents = _contents(self._folder)
            self._paths = _own_files(contents, self._folder)
            # The first events in a sub-folder decide whether it belongs to the run.
            inside = [str(path) for path in contents.event_files if path.parent != self._folder]
            self._watched = [*contents.folders, *inside]
        return self._paths


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def event_files_of(folder: Path) -> list[Path]:
    """In the order of writing, with those of sub-folders, such as Keras's `train`, that are no runs of their own."""
    return _own_files(_contents(folder), folder)


def inner_runs(folder: Path) -> list[Path]:
    """The sub-folders whose event files are no part of the folder's run."""
    return _runs_among(_contents(folder).event_files, folder)


def _own_files(contents: _Contents, folder: Path) -> list[Path]:
    inner = contents.with_manifest.union(_runs_among(contents.event_files, folder)) - {folder}
    return [path for path in contents.event_files if not inner or inner.isdisjoint(path.parents)]


def _contents(folder: Path) -> _Contents:
    contents = _Contents([], [], set())
    for parent, children, names in os.walk(folder):
        contents.folders.append(parent)
        if layout.MANIFEST in names:
            contents.with_manifest.add(Path(parent))
            if layout.MEDIA in children:  # It may hold a file for each step, and has no events.
                children.remove(layout.MEDIA)
        paths = (Path(parent, name) for name in names if "tfevents" in name and not name.endswith(".profile-empty"))
        contents.event_files.extend(filter(Path.is_file, paths))
    contents.event_files.sort(key=lambda path: path.name)
    return contents


def _runs_among(paths: list[Path], folder: Path) -> list[Path]:
    if (folder / layout.MANIFEST).exists():
        return []
    largest: dict[Path, Path] = {}  # Of each sub-folder, since a launch that failed leaves an empty file.
    for path in sorted((path for path in paths if path.parent != folder), key=lambda path: path.stat().st_size):
        largest[folder / path.relative_to(folder).parts[0]] = path
    # Names that differ only in a number, such as test_1 and test_2, are those of runs and not of phases.
    stems = [child.name.rstrip("0123456789") for child in largest]
    return [
        child
        for (child, path), stem in zip(largest.items(), stems, strict=True)
        if not _is_a_part(child, path, is_numbered=stem != child.name and stems.count(stem) > 1)
    ]


def _is_a_part(child: Path, path: Path, is_numbered: bool) -> bool:
    if any((child / name).exists() for name in (layout.MANIFEST, *SETTINGS_FILES, "results.csv")):
        return False
    if TIME.fullmatch(child.name) or (layout.EVENT_MARK in path.name and not (path.parent / layout.MANIFEST).exists()):
        return True
    tags, steps = _first_tags_and_steps(path)
    if PHASE.fullmatch(child.name) and not is_numbered:  # Ultralytics calls a whole run `train`.
        return not {"train", "val"} <= {tag.partition("/")[0] for tag in tags if "/" in tag}
    if not tags:  # A larger file may begin with a model's graph.
        return path.stat().st_size < _HEAD_BYTES
    if any(tag.startswith("_hparams_") for tag in tags):  # `add_hparams` with a name writes no curve.
        return len(steps) == 1
    # `add_scalars` makes a folder for each line of a chart, and begins its name with the chart's tag.
    name = path.parent.relative_to(child.parent).as_posix().replace("/", "_")
    return len(tags) == 1 and name.startswith(f"{tags.pop().replace('/', '_')}_")


def _first_tags_and_steps(path: Path) -> tuple[set[str], set[int]]:
    # Imported here, because the protobufs take longer than a small report.
    from ignite_trackers.trackers.tensorboard.event_file import DecodeError, Event, frames

    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    tags: set[str] = set()
    steps = set()
    for _, _, data in itertools.islice(frames(head), _HEAD_EVENTS):
        try:
            event = Event.FromString(data or b"")
        except DecodeError:  # The reader names the damage.
            continue
        if event.summary.value:
            tags.update(value.tag for value in event.summary.value)
            steps.add(event.step)
    return tags, steps
