"""Stores the encoded files of media, and attached files."""

import threading
from pathlib import Path

from ignite_trackers.core.media import Media
from ignite_trackers.storage.disk import safe_name, write_whole
from ignite_trackers.storage.layout import FILES, MEDIA
from ignite_trackers.storage.ownership import digest, note_attached_file, own_attached_files

# Two trackers may store the same file, and on Windows one can't replace a file that the other is reading.
_folder_locks: dict[Path, threading.Lock] = {}


def store_media(folder: Path, key: str, step: int, media: Media) -> dict[str, str]:
    """Write a value's file, unless another tracker has. Gives its `path` within the folder.

    If it took the name of an older attached file, that one's new path is given as `previous`.
    """
    with _folder_locks.setdefault(folder, threading.Lock()):
        if media.kind == "file":
            # A tracker that is behind must not put an older version back under the name.
            stored: dict[Path, dict[str, str]] = vars(media).setdefault("_stored", {})
            if folder not in stored:
                stored[folder] = _attach(folder, safe_name(key), media.data)
            return stored[folder]
        # The digest keeps a resumed step from overwriting the file of the step that it replaces.
        path = f"{MEDIA}/{safe_name(key)}_{step}_{digest(media.data)}.{safe_name(media.suffix or '')}"
        if not (folder / path).exists():
            write_whole(folder / path, media.data)
        return {"path": path}


def _attach(folder: Path, name: str, data: bytes) -> dict[str, str]:
    """The name holds the newest version, unless a file of the user's has it."""
    path = folder / FILES / name
    entry = {}
    if path.exists() and not own_attached_files(folder, name):
        path = _versioned(path, data)
    elif path.exists() and (older := path.read_bytes()) != data:
        kept = _versioned(path, older)
        note_attached_file(kept, older)
        path.replace(kept)
        entry["previous"] = f"{FILES}/{kept.name}"
    if not path.exists():
        note_attached_file(path, data)
        write_whole(path, data)
    return {"path": f"{FILES}/{path.name}", **entry}


def _versioned(path: Path, data: bytes) -> Path:
    return path.with_name(f"{path.stem}_{digest(data)}{path.suffix}")
