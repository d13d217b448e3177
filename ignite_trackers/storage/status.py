"""The small file that says who has written to a run, and how each of those launches ended."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from ignite_trackers.storage.disk import read_json, write_whole
from ignite_trackers.storage.fields import parse_launch
from ignite_trackers.storage.layout import STATUS

SECONDS_BETWEEN_HEARTBEATS = 10.0
_SILENT_SECONDS = 180.0  # With room for clocks that differ and for a network mount's cache.
_ENDINGS = ("finished", "failed", "interrupted", "pruned", "unknown")

LaunchEntry = dict[str, Any]  # What the file holds of one launch.


def this_launch(start_time: float, resumed_after: float | None, only_adds: bool) -> LaunchEntry:
    return {
        "time": start_time,
        "host": socket.gethostname(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "pid": os.getpid(),
        "process": _identity(os.getpid()),
        "resumed_after": resumed_after,
        "only_adds": only_adds,
    }


def read_launches(folder: Path, run_id: str | None) -> list[LaunchEntry]:
    """The oldest first, each with all fields. One that is missing or of a wrong type is None."""
    with contextlib.suppress(OSError, ValueError):
        stored = read_json(folder / STATUS)
        return _launches_in(stored, []) if run_id in (None, stored.get("run_id")) else []
    return []


def faults_of_status(folder: Path) -> list[str]:
    """What `read_launches` passes over. It raises if the whole file is of no use."""
    stored = read_json(folder / STATUS)
    wrong = [] if isinstance(stored.get("run_id"), str) else ["run_id is not text"]
    if any(launch["status"] not in (None, "running", *_ENDINGS) for launch in _launches_in(stored, wrong)):
        wrong.append("status is none that this release knows")
    return wrong


def _launches_in(stored: dict[str, Any], wrong: list[str]) -> list[LaunchEntry]:
    if not isinstance(stored.get("launches"), list):
        raise ValueError("launches is not a list")
    return [parse_launch(launch, wrong) for launch in stored["launches"]]


def that_trained(launches: list[LaunchEntry]) -> list[LaunchEntry]:
    """A job that only added scores doesn't say how training ended."""
    return [launch for launch in launches if not launch["only_adds"]]


def write_launches(folder: Path, run_id: str, launches: list[LaunchEntry]) -> None:
    content = {"format": 1, "run_id": run_id, "launches": launches}
    write_whole(folder / STATUS, json.dumps(content, indent=1).encode() + b"\n")


def store_launch(folder: Path, run_id: str, launch: LaunchEntry) -> None:
    """Add it, or bring it up to date."""
    others = [other for other in read_launches(folder, run_id) if other["time"] != launch["time"]]
    write_launches(folder, run_id, [*others, {**launch, "seen": time.time()}])


def status_of(launch: LaunchEntry) -> str:
    if launch["status"] in _ENDINGS:
        return str(launch["status"])
    # Containers can share a host's name and not its processes, so the first word of the identity has to match too.
    space = _identity(os.getpid()).partition(" ")[0]
    if launch["host"] == socket.gethostname() and launch["pid"] and (launch["process"] or "").startswith(f"{space} "):
        return "running" if _identity(launch["pid"]) == launch["process"] else "killed"
    if launch["seen"] is None:
        return "unknown"
    return "running" if time.time() - launch["seen"] < _SILENT_SECONDS else "killed"


def _identity(pid: int) -> str:
    """The namespace of process ids and when the process began, since an id is used again. Empty if it has ended."""
    space = "-"
    with contextlib.suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    try:
        process = psutil.Process(pid)
        # On Linux the time of its start moves when the clock is set, and so does that of the boot.
        began = process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
        return "" if process.status() == psutil.STATUS_ZOMBIE else f"{space} {began:.2f}"
    except (psutil.Error, ValueError, OverflowError):
        return ""
