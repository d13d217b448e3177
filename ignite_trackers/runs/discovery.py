"""Finds the runs among folders, parents of folders and globs, and says what else a folder holds."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from ignite_trackers.core.errors import announce, describe, warn
from ignite_trackers.core.formatting import some_of
from ignite_trackers.runs.event_folders import PHASE, event_files_of, inner_runs
from ignite_trackers.runs.log_files import CHECKPOINT, logs_in, trainers_files_in
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import open_file_system, split_location

Location = str | os.PathLike[str]
T = TypeVar("T")

_EARLIER = re.compile(r"(.*\.)?earlier-\d+")
_NEVER_RUNS = ("wandb", "mlruns", "node_modules", "site-packages")
_MOST_NAMES = 6
_MOST_SKIPPED = 5
_OTHER_FORMATS = {
    "*.wandb": "a W&B run",
    "wandb": "W&B's files",
    "mlruns": "MLflow's files",
    "mlflow.db": "MLflow's database",
    ".aim": "an Aim repository",
}


def listed(locations: Iterable[Location | Iterable[Location]]) -> list[Location]:
    """Users give locations one by one, or in a list."""
    return [each for given in locations for each in ([given] if isinstance(given, (str, os.PathLike)) else given)]


def read_each(
    locations: Iterable[Location], read: Callable[[str], T], say: Callable[[str], None] = announce
) -> tuple[list[T], list[str]]:
    """Also gives what is wrong with the others. A run that can't be read costs a warning, unless there is no other."""
    found = []
    errors: list[Exception] = []
    for location in find_runs(locations, say):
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
    """The folders that a glob matches, or else its files. A path that exists or matches nothing stays as it is."""
    matched = [] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)), key=by_number)
    return [match for match in matched if match.is_dir()] or matched or [path]


def find_runs(locations: Iterable[Location], say: Callable[[str], None] = announce) -> list[str]:
    """In the order given, and within a parent by name. A folder with no run stays, for its reader to explain."""
    found: list[str] = []
    skipped: list[str] = []
    for location in locations:
        url, path = split_location(location)
        if url:
            found += _runs_at(url) or [url]
            continue
        for folder in _expand(path):
            passed_over: list[str] = []
            runs = _runs_in(folder, passed_over)
            found += map(str, runs or [folder])
            skipped += passed_over if runs else []
    if skipped:
        more = f" So were {len(skipped) - _MOST_SKIPPED:,} more." if len(skipped) > _MOST_SKIPPED else ""
        say(f"Skipped: {' '.join(skipped[:_MOST_SKIPPED])}{more} Name a file to read it alone.")
    found = list({os.path.realpath(each) if "://" not in each else each: each for each in found}.values())
    # A run that a later one moved aside would count as one more seed.
    earlier = [each for each in found if _EARLIER.fullmatch(os.path.basename(each))]
    named = named_locations(locations)
    left_out = [each for each in earlier if each not in named]
    if left_out:
        say(
            f"{len(left_out)} earlier run(s) that were moved aside are left out, such as {left_out[0]}. "
            "Name one to see it."
        )
    return [each for each in found if each not in left_out]


def named_locations(locations: Iterable[Location]) -> set[str]:
    """Each as `find_runs` spells it, to tell a run that the user named from one that was found."""
    return {url or str(path) for url, path in map(split_location, locations)}


def _runs_in(folder: Path, skipped: list[str], is_link: bool = False) -> list[Path]:
    """`skipped` gets a sentence for each file that is passed over although it might be taken for a log."""
    try:
        if not folder.is_dir() or _is_ours(folder):
            return [folder]
        if has_events(folder):
            skipped += [f"{path} lies beside event files, which are read." for path in logs_in(folder).logs]
            return [folder, *_runs_below([] if is_link else _runs_beside_events(folder), skipped)]
        logs, no_logs = logs_in(folder)
        skipped += no_logs
        # A link may lead in a circle.
        children = [] if is_link else _subfolders(folder)
        below = _runs_below([child for child in children if not _only_has_a_copy(child, logs)], skipped)
        return _without_twins(folder, logs, below, skipped)
    except OSError:  # Such as another user's folder. Its reader says what is wrong.
        return [folder]


def _runs_below(children: list[Path], skipped: list[str]) -> list[Path]:
    return [run for child in sorted(children, key=by_number) for run in _runs_in(child, skipped, child.is_symlink())]


def _runs_beside_events(folder: Path) -> list[Path]:
    """A stray event file doesn't make one run of all that lie beside it."""
    with_logs = [
        child
        for child in _subfolders(folder)
        if not (CHECKPOINT.fullmatch(child.name) or PHASE.fullmatch(child.name)) and trainers_files_in(child)
    ]
    return list({*inner_runs(folder), *with_logs}.intersection(_subfolders(folder)))


def _only_has_a_copy(child: Path, logs: list[Path]) -> bool:
    """Whether its log is already its parent's, as a checkpoint's is."""
    is_part = CHECKPOINT.fullmatch(child.name) or any(log.parent == child for log in logs)
    return bool(logs and is_part) and not (_is_ours(child) or any(child.rglob("*tfevents*")))


def _without_twins(folder: Path, logs: list[Path], below: list[Path], skipped: list[str]) -> list[Path]:
    """A trainer's log above a run of ours or of event files is mostly the same training, and would count twice."""
    twins = logs if logs and any(run.is_dir() and (_is_ours(run) or has_events(run)) for run in below) else []
    lightnings = [
        run for run in below if run.parent == folder / "lightning_logs" and not (_is_ours(run) or has_events(run))
    ]
    if lightnings and any(map(_is_ours, below)):
        twins = [*twins, *lightnings]
    skipped += [f"{twin} may be the same training as a run beside it." for twin in twins]
    own = [log for log in logs if log not in twins]
    return [*([folder] if len(own) == 1 else own), *(run for run in below if run not in twins)]


def _is_ours(folder: Path) -> bool:
    return (folder / layout.MANIFEST).exists() or layout.holds_our_lines(layout.metrics_path(folder))


def has_events(folder: Path) -> bool:
    """Itself, or only in sub-folders that are named after phases, as Keras writes them."""
    if any(folder.glob("*tfevents*")):
        return True
    with_events = [child for child in _subfolders(folder) if any(child.glob("*tfevents*"))]
    is_ours = (folder / layout.MANIFEST).exists()
    are_phases = all(PHASE.fullmatch(child.name) and not (child / layout.MANIFEST).exists() for child in with_events)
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
    return [start + each.removeprefix(base) for each in sorted(outermost, key=by_number)]


def by_number(path: object) -> list[object]:
    """A sort key by which version_10 comes after version_9, and lr0.1 after lr0.05."""
    parts = re.split(r"(0\.[0-9]+|[0-9]+)", str(path))
    return [Decimal(text) if index % 2 else text for index, text in enumerate(parts)]


def what_is_in(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir())
    opening = (
        f"There is no {folder / layout.METRICS}, no event file and no trainer's log. "
        "A run has the first if 'jsonl' is among its trackers."
    )
    skipped: list[str] = []
    if runs := [run for run in _runs_in(folder, skipped) if run != folder]:
        return f"{folder} is no run, but holds {len(runs)}, such as {runs[0]}. Name one, or use read_runs."
    known = [what for pattern, what in _OTHER_FORMATS.items() if fnmatch.filter(names, pattern)]
    ending = f": {', '.join(known)}, which can't be read." if known else "."
    return " ".join(
        [f"{opening} The folder holds {some_of(names, _MOST_NAMES) or 'nothing'}{ending}", *skipped[:_MOST_SKIPPED]]
    )
