"""The small file that says which run a folder holds, and which curves that run has."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ignite_trackers.storage.disk import read_json, write_whole
from ignite_trackers.storage.layout import MANIFEST, event_files, event_run_id, holds_our_lines, metrics_path
from ignite_trackers.storage.lines import curves_of, lines_backward, parse_or_none

MOST_CURVES = 1000
_KEYS_PER_RECORD = 16
_LINES_SAMPLED = 1000


class CurveExtent(NamedTuple):
    first_step: int
    points: int


class StoredRun(NamedTuple):
    """The `curves` tell a resume from a fresh start or a scoring job, where no trainer can."""

    run_id: str
    curves: Mapping[str, CurveExtent] = {}


def curve_names(phase: str | None, keys: Iterable[str]) -> tuple[str, ...]:
    """The curves that stand for a record. A handler's keys are known only later, so its tag stands for them all."""
    return (f"{phase}/",) if phase else tuple(itertools.islice(keys, _KEYS_PER_RECORD))


def add_points(curves: dict[str, CurveExtent], names: Iterable[str], added: CurveExtent) -> None:
    for name in names:
        if name in curves or len(curves) < MOST_CURVES:
            known = curves.get(name, CurveExtent(added.first_step, 0))
            curves[name] = CurveExtent(min(known.first_step, added.first_step), known.points + added.points)


def write_manifest(folder: Path, run: StoredRun, **marks: object) -> None:
    manifest = {"format": 1, **run._asdict(), **marks}
    write_whole(folder / MANIFEST, json.dumps(manifest).encode() + b"\n")


def manifest_fields(folder: Path) -> dict[str, Any]:
    try:
        fields = read_json(folder / MANIFEST)
    except (OSError, ValueError):
        return {}
    return {name: value for name, value in fields.items() if name != "run_id" or isinstance(value, str)}


def faults_of_manifest(folder: Path) -> list[str]:
    """What its readers pass over. It raises if the whole file is of no use."""
    fields = read_json(folder / MANIFEST)
    wrong = [] if isinstance(fields.get("run_id"), str) else ["run_id is not text"]
    if fields.get("curves") and not manifest_curves(fields):
        wrong.append("curves is not a first step and a count for each key")
    return wrong


def read_manifest(folder: Path) -> StoredRun | None:
    """None if the folder holds no run. What a lost, damaged or older manifest lacks comes from the run's files."""
    fields = manifest_fields(folder)
    run_id = fields.get("run_id") or _id_in_files(folder)
    if not run_id:
        return None
    curves = manifest_curves(fields)
    if not curves and fields.get("curves") != {}:
        curves = _curves_in_lines(metrics_path(folder)) or _curves_of_release_0_1(fields)
    return StoredRun(str(run_id), curves)


def manifest_curves(fields: dict[str, Any]) -> dict[str, CurveExtent]:
    try:
        return {name: CurveExtent(*map(int, extent)) for name, extent in fields["curves"].items()}
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError):
        return {}


def _id_in_files(folder: Path) -> str | None:
    if holds_our_lines(path := metrics_path(folder)):
        starts = (line["start"] for line in lines_backward(path, ["start"]) if "start" in line)
        return next((start.get("run_id") for start in starts), None)
    # Without a manifest, event files may be another run's, whose tracker was given this folder.
    files = event_files(folder) if (folder / MANIFEST).exists() else []
    return event_run_id(files[-1]) if files else None


def _curves_in_lines(path: Path) -> dict[str, CurveExtent]:
    curves: dict[str, CurveExtent] = {}
    if holds_our_lines(path):
        with path.open("rb") as file:
            for line in map(parse_or_none, itertools.islice(file, _LINES_SAMPLED)):
                if line and (keys := curves_of(line)):
                    add_points(curves, curve_names(line.get("phase"), keys), CurveExtent(line["step"], 1))
    return curves


def _curves_of_release_0_1(fields: dict[str, Any]) -> dict[str, CurveExtent]:
    """It noted the run's first step, and some keys unless there was a trainer."""
    try:
        extent = CurveExtent(max(int(fields["first_step"]), 1), 1)
        return dict.fromkeys(map(str, fields["keys"] or ["train/"]), extent)
    except (KeyError, ValueError, TypeError, OverflowError):
        return {}


class CurveCounter:
    def __init__(self, run: StoredRun) -> None:
        self._before = run
        self._first_step_and_count: dict[tuple[str, ...], list[int]] = {}

    def count(self, names: tuple[str, ...], step: int) -> bool:
        """Whether the manifest is worth writing again: for new curves, and each time that a count has doubled."""
        entry = self._first_step_and_count.get(names)
        if entry is None:
            if len(self._first_step_and_count) >= MOST_CURVES:
                return False
            entry = self._first_step_and_count[names] = [step, 0]
        entry[1] += 1
        return entry[1].bit_count() == 1

    def run(self) -> StoredRun:
        curves = dict(self._before.curves)
        for names, (first_step, count) in list(self._first_step_and_count.items()):
            add_points(curves, names, CurveExtent(first_step, count))
        return StoredRun(self._before.run_id, curves)
