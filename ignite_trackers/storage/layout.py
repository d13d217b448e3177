"""The names in a run's folder, and how stored values get theirs."""

import hashlib
import threading
from pathlib import Path, PurePosixPath

from ignite_trackers.core.media import Media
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
# Two trackers may store the same file, and on Windows one can't replace a file that the other is reading.
_folder_locks: dict[Path, threading.Lock] = {}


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


def store_media(folder: Path, key: str, step: int, media: Media) -> str:
    """Write a value's encoded file, unless another tracker has, and give its path within the folder."""
    with _folder_locks.setdefault(folder, threading.Lock()):
        if media.kind == "file":
            path = PurePosixPath(FILES, safe_name(key))
            if (folder / path).exists() and (folder / path).read_bytes() != media.data:
                path = path.with_name(f"{path.stem}_{_digest(media.data)}{path.suffix}")
        else:
            # The digest keeps a resumed step from overwriting the file of the step that it replaces.
            path = PurePosixPath(
                MEDIA, f"{safe_name(key)}_{step}_{_digest(media.data)}.{safe_name(media.suffix or '')}"
            )
        if not (folder / path).exists():
            write_whole(folder / path, media.data)
    return str(path)
