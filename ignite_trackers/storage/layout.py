"""The names in a run's folder."""

import re
import uuid
from pathlib import Path

METRICS = "metrics.jsonl"
# For a folder in which another tool already has a metrics.jsonl.
OTHER_METRICS = "metrics.ignite_trackers.jsonl"
# Not config.json or run.json, which other libraries write into the same folder.
CONFIG = "config.run.json"
MANIFEST = ".ignite_trackers.json"
STATUS = ".ignite_trackers.status"
LEDGER = ".ignite_trackers.files"
UNDO = ".ignite_trackers.undo"
LOCK = ".ignite_trackers.lock"
LOCAL_COPY = ".ignite_trackers.local"  # Marks a folder that stands for a URL.
WRITER = ".ignite_trackers.writer"  # In a bucket, which has no locks: the job that began to write last.
MEDIA = "media"
FILES = "attached"
EVENT_MARK = "ignite_trackers"

_EVENT_FILES = f"events.out.tfevents.*.{EVENT_MARK}*"
_EVENT_RUN_ID = re.compile(rf"\.run-([^.]+)\.{EVENT_MARK}")
_OUR_BEGINNING = b'{"format":1,"time":'
_RECORD = re.compile(rb'(?m)^.{0,3}\{.*"format": ?\d')
_HEAD_BYTES = 2**16


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]  # From the system's entropy, so a seeded run stays as it is.


def new_part_name() -> str:
    """A part holds records that belong to a run but can't go into its main files."""
    return f"added-{uuid.uuid4().hex[:8]}"


def part_path(folder: Path, part: str) -> Path:
    return folder / f"metrics.{part}.jsonl"


def part_paths(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("metrics.added-*.jsonl")) if holds_our_lines(path)]


def metrics_path(folder: Path) -> Path:
    """Where the run's lines are, or would be."""
    is_taken = (folder / METRICS).exists() and not holds_our_lines(folder / METRICS)
    return folder / (OTHER_METRICS if is_taken or (folder / OTHER_METRICS).exists() else METRICS)


def holds_our_lines(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(len(_OUR_BEGINNING))
            if head != _OUR_BEGINNING:  # An editor may have rearranged the lines.
                head += file.read(_HEAD_BYTES)
    except OSError:
        return False
    return head == _OUR_BEGINNING or (b'"run_id"' in head and b'"resume_after"' in head)


def has_our_records(path: Path) -> bool:
    """Also true of a piece of our lines that lacks their start, and of a file that has just been begun."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return _RECORD.search(head) is not None or (not head and path.name in (METRICS, OTHER_METRICS))


def event_files(folder: Path) -> list[Path]:
    """Event files of this package in the folder and its sub-runs, oldest first, but none of a run nested in it."""
    nested = [path for path in folder.glob(f"*/{_EVENT_FILES}") if not (path.parent / MANIFEST).exists()]
    return sorted([*folder.glob(_EVENT_FILES), *nested], key=lambda path: path.name)


def event_run_id(path: Path) -> str | None:
    """The run that wrote an event file. Release 0.1.0 didn't put that into the name."""
    found = _EVENT_RUN_ID.search(path.name)
    return found[1] if found else None


def event_time(path: Path) -> float:
    """When an event file of ours was made."""
    seconds, nanoseconds = path.name.split(".")[3:5]
    return float(f"{seconds}.{nanoseconds}")
