"""Which event files make one run. A sub-folder may hold a part of its parent's run, or a run of its own."""

import itertools
import re
from pathlib import Path

from ignite_trackers.runs.settings import SETTINGS_FILES
from ignite_trackers.storage import layout

PHASE = re.compile(r"(train|training|val|valid|validation|test|eval|evaluation|metrics)([_.-].*)?")
TIME = re.compile(r"\d{10}\.\d+")  # `add_hparams` names a sub-folder so.
_HEAD_BYTES = 2**18
_HEAD_EVENTS = 100


def event_files_of(folder: Path) -> list[Path]:
    """In the order of writing, with those of sub-folders, such as Keras's `train`, that are no runs of their own."""
    paths = _all_in(folder)
    inner = {path.parent for path in folder.glob(f"*/**/{layout.MANIFEST}")}.union(_runs_among(paths, folder))
    return [path for path in paths if inner.isdisjoint(path.parents)]


def inner_runs(folder: Path) -> list[Path]:
    """The sub-folders whose event files are no part of the folder's run."""
    return _runs_among(_all_in(folder), folder)


def _all_in(folder: Path) -> list[Path]:
    paths = [path for path in folder.rglob("*tfevents*") if path.is_file() and not path.name.endswith(".profile-empty")]
    return sorted(paths, key=lambda path: path.name)


def _runs_among(paths: list[Path], folder: Path) -> list[Path]:
    if (folder / layout.MANIFEST).exists():
        return []
    largest: dict[Path, Path] = {}  # Of each sub-folder, since a launch that failed leaves an empty file.
    for path in sorted((path for path in paths if path.parent != folder), key=lambda path: path.stat().st_size):
        largest[folder / path.relative_to(folder).parts[0]] = path
    # Such as test_1 and test_2, which are no phases.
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
