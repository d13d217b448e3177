"""Finds the runs among folders, parents of folders and globs, and says what else a folder holds."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ignite_trackers.core.errors import announce, describe, warn
from ignite_trackers.core.formatting import some_of
from ignite_trackers.runs.event_source import event_files_of
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import open_file_system, split_location

Location = str | os.PathLike[str]
T = TypeVar("T")

_PHASE = re.compile(r"(train|training|val|valid|validation|test|eval|evaluation|metrics)([_.-].*)?")
_EARLIER = re.compile(r"(.*\.)?earlier-\d+")
_NEVER_RUNS = ("wandb", "mlruns", "node_modules", "site-packages")
_MOST_NAMES = 6
_OTHER_FORMATS = {
    "*.wandb": "a W&B run",
    "wandb": "W&B's files",
    "mlruns": "MLflow's files",
    "mlflow.db": "MLflow's database",
    ".aim": "an Aim repository",
    "trainer_state.json": "the state of a Hugging Face Trainer",
    "*.csv": "a CSV file",
    "*.jsonl": "another program's JSON lines",
}


def read_each(locations: Iterable[Location], read: Callable[[str], T]) -> tuple[list[T], list[str]]:
    """Also gives what is wrong with the others. A run that can't be read costs a warning, unless there is no other."""
    found = []
    errors: list[Exception] = []
    for location in find_runs(locations):
        try:
            found.append(read(location))
        except (OSError, ValueError) as error:
            errors.append(error)
        except Warning:  # The user's filter asked for an error.
            raise
        except Exception as error:  # Files can be damaged in any way.
            errors.append(ValueError(f"{location} can't be read: {describe(error)}"))
    if not found:
        raise errors[0] if errors else FileNotFoundError("No folder of runs was given.")
    for skipped in errors:
        warn(f"A folder was skipped. {skipped}")
    return found, list(map(str, errors))


def _expand(path: Path) -> list[Path]:
    """The folders that a glob matches. A path that exists or that matches nothing stays as it is."""
    matched = [] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)), key=_by_number)
    return [match for match in matched if match.is_dir()] if matched else [path]


def find_runs(locations: Iterable[Location]) -> list[str]:
    """In the order given, and within a parent by name. A folder with no run stays, for its reader to explain."""
    found: list[str] = []
    for location in locations:
        url, path = split_location(location)
        if url:
            found += _runs_at(url) or [url]
            continue
        for folder in _expand(path):
            found += list(map(str, _runs_in(folder))) or [str(folder)]
    found = list({os.path.realpath(each) if "://" not in each else each: each for each in found}.values())
    # A run that a later one moved aside would count as one more seed.
    earlier = [each for each in found if _EARLIER.fullmatch(os.path.basename(each))]
    named = {os.fspath(location).rstrip("/") for location in locations}
    left_out = [each for each in earlier if each not in named]
    if left_out:
        announce(
            f"{len(left_out)} earlier run(s) that were moved aside are left out, such as {left_out[0]}. "
            "Name one to see it."
        )
    return [each for each in found if each not in left_out]


def _runs_in(folder: Path, is_link: bool = False) -> Iterator[Path]:
    try:
        if _is_run(folder):
            yield folder
        elif not is_link:  # A link may lead in a circle.
            for child in sorted(_subfolders(folder), key=_by_number):
                yield from _runs_in(child, child.is_symlink())
    except OSError:  # Such as another user's folder. Its reader says what is wrong.
        yield folder


def _is_run(folder: Path) -> bool:
    return (
        (folder / layout.MANIFEST).exists() or layout.holds_our_lines(layout.metrics_path(folder)) or has_events(folder)
    )


def has_events(folder: Path) -> bool:
    """Itself, or only in sub-folders that are named after phases, as Keras writes them."""
    if any(folder.glob("*tfevents*")):
        return True
    with_events = [child for child in _subfolders(folder) if any(child.glob("*tfevents*"))]
    is_ours = (folder / layout.MANIFEST).exists()
    are_phases = all(_PHASE.fullmatch(child.name) and not (child / layout.MANIFEST).exists() for child in with_events)
    has_two_of_a_phase = len({re.split(r"[_.-]", child.name)[0] for child in with_events}) < len(with_events)
    return bool(with_events) and (is_ours or (are_phases and not has_two_of_a_phase)) and bool(event_files_of(folder))


def _subfolders(folder: Path) -> list[Path]:
    if not (folder.is_dir() and os.access(folder, os.R_OK)):
        return []
    return [each for each in folder.iterdir() if each.is_dir() and each.name not in _NEVER_RUNS and each.name[0] != "."]


def _runs_at(url: str) -> list[str]:
    file_system, root = open_file_system(url)
    pattern = root.rstrip("/")
    base = re.split(r"/[^/]*[*?\[]", pattern)[0]
    try:
        paths = file_system.find(base)
    except Exception as error:  # Each driver has errors of its own.
        raise OSError(f"{url} can't be read ({type(error).__name__}).") from None
    folders = {
        path.rpartition("/")[0]
        for path in paths
        if path.endswith(layout.MANIFEST) or "tfevents" in path.rpartition("/")[2]
    }
    chosen = [
        each for each in folders if fnmatch.fnmatchcase(each, pattern) or fnmatch.fnmatchcase(each, f"{pattern}/*")
    ]
    outermost = [each for each in chosen if not any(each.startswith(f"{other}/") for other in chosen)]
    start = url[: len(url) - (len(pattern) - len(base))]
    return [start + each.removeprefix(base) for each in sorted(outermost, key=_by_number)]


def _by_number(path: object) -> list[object]:
    """So that version_10 comes after version_9."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"([0-9]+)", str(path)))]


def what_is_in(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir())
    opening = (
        f"There is no {folder / layout.METRICS}, and no event file. A run has one if 'jsonl' is among its trackers."
    )
    if runs := list(_runs_in(folder)):
        return f"{folder} is no run, but holds {len(runs)}, such as {runs[0]}. Name one, or use read_runs."
    known = [what for pattern, what in _OTHER_FORMATS.items() if fnmatch.filter(names, pattern)]
    listed = some_of(names, _MOST_NAMES)
    return f"{opening} The folder holds {listed or 'nothing'}" + (
        f": {', '.join(known)}, which can't be read." if known else "."
    )
