"""Which files in a folder are provably a run's. Nothing else is ever moved, cut or written to."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from ignite_trackers.storage import layout
from ignite_trackers.storage.disk import REPLACED, read_json, safe_name, write_whole
from ignite_trackers.storage.lines import lines_backward

_DIGEST_LENGTH = 12
_MEDIA_NAME = re.compile(rf".*_-?\d+_([0-9a-f]{{{_DIGEST_LENGTH}}})\.[^/]*")
_REPLACED_NAME = re.compile(r".*\.from-\d+\.[0-9a-f]{8}")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def id_in_file_names(run_id: str) -> str:
    return safe_name(run_id).replace(".", "_")


def own_event_files(folder: Path, run_id: str) -> list[Path]:
    """Those with the run's id in their name, and in a run's own folder also those of 0.1.0, which have none."""
    ids = {id_in_file_names(run_id), *([None] if (folder / layout.MANIFEST).exists() else [])}
    return [path for path in layout.event_files(folder) if layout.event_run_id(path) in ids]


def stored_paths(folder: Path, run_id: str) -> list[Path]:
    """All files of the run, with the manifest last."""
    events = own_event_files(folder, run_id)
    paths = [*events, *layout.part_paths(folder), *own_attached_files(folder)]
    for parent in {folder, *(path.parent for path in events)}:
        paths += [path for path in (parent / REPLACED).glob("*") if _REPLACED_NAME.fullmatch(path.name)]
    paths += filter(_is_named_by_content, (folder / layout.MEDIA).glob("*"))
    if layout.holds_our_lines(metrics := layout.metrics_path(folder)):
        paths += [folder / layout.CONFIG, metrics]
    paths += [folder / name for name in (layout.UNDO, layout.LEDGER, layout.STATUS, layout.MANIFEST)]
    return [path for path in paths if path.is_file()]


def _is_named_by_content(path: Path) -> bool:
    named = _MEDIA_NAME.fullmatch(path.name)
    return named is not None and path.is_file() and named[1] == digest(path.read_bytes())


def own_attached_files(folder: Path, pattern: str = "*") -> list[Path]:
    """Those that we stored and that nobody has changed since."""
    present = [path for path in (folder / layout.FILES).glob(pattern) if path.is_file()]
    ledger = _read_ledger(folder) if present else {}
    return [path for path in present if path.name in ledger and ledger[path.name] in ("", digest(path.read_bytes()))]


def note_attached_file(path: Path, data: bytes) -> None:
    folder = path.parent.parent
    write_whole(folder / layout.LEDGER, json.dumps({**_read_ledger(folder), path.name: digest(data)}).encode())


def _read_ledger(folder: Path) -> dict[str, str]:
    """The digest of each attached file by its name. Release 0.1.0 kept no ledger, but its lines name the files."""
    with contextlib.suppress(OSError, ValueError):
        return read_json(folder / layout.LEDGER)
    ledger = {}
    if (folder / layout.FILES).is_dir() and layout.holds_our_lines(metrics := layout.metrics_path(folder)):
        for line in lines_backward(metrics, ["file"]):
            files = [entry for entry in line.get("media", {}).values() if entry["kind"] == "file" and "path" in entry]
            ledger.update({Path(entry["path"]).name: "" for entry in files})
    return ledger
