"""The names in a run's folder, and how stored values get theirs."""

import hashlib
import threading
from pathlib import Path, PurePosixPath

from ignite_trackers.storage.disk import REPLACED, safe_name, write_whole

METRICS = "metrics.jsonl"
# Not config.json or run.json, which other libraries write into the same folder.
CONFIG = "config.run.json"
MANIFEST = ".ignite_trackers.json"
MEDIA = "media"
FILES = "attached"
EVENT_MARK = "ignite_trackers"
_DIGEST_LENGTH = 12
_EVENT_FILES = f"events.out.tfevents.*.{EVENT_MARK}*"
# Both file trackers store an attached file, and on Windows one can't replace a file that the other is reading.
_attaching: dict[Path, threading.Lock] = {}


def event_files(folder: Path) -> list[Path]:
    """Our event files in the folder and in its phases' sub-runs, oldest first. A run nested in it is left alone."""
    nested = [path for path in folder.glob(f"*/{_EVENT_FILES}") if not (path.parent / MANIFEST).exists()]
    return sorted([*folder.glob(_EVENT_FILES), *nested])


def stored_paths(folder: Path) -> list[Path]:
    """Everything that a run stored. Checkpoints and other files of the user's are not among them."""
    events = event_files(folder)
    paths = [*events, *{path.parent / REPLACED for path in events} | {folder / REPLACED}]
    paths += [*(folder / MEDIA).glob(f"*_{'[0-9a-f]' * _DIGEST_LENGTH}.*"), *(folder / FILES).glob("*")]
    return [path for path in [*paths, folder / CONFIG, folder / METRICS, folder / MANIFEST] if path.exists()]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def store_media(folder: Path, key: str, step: int, suffix: str, data: bytes) -> str:
    """The content is in the name, so that a resumed step never overwrites the one that it replaces."""
    name = f"{MEDIA}/{safe_name(key)}_{step}_{_digest(data)}.{suffix}"
    write_whole(folder / name, data)
    return name


def store_file(folder: Path, name: str, data: bytes) -> str:
    """Store an attached file under its name, or beside an earlier one of that name with other content."""
    path = PurePosixPath(FILES, safe_name(name))
    with _attaching.setdefault(folder, threading.Lock()):
        if (folder / path).exists() and (folder / path).read_bytes() != data:
            path = path.with_name(f"{path.stem}_{_digest(data)}{path.suffix}")
        if not (folder / path).exists():
            write_whole(folder / path, data)
    return str(path)
