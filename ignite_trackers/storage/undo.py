"""A journal of the changes to a run's event files, by which they can be taken back."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.storage.disk import set_tail_aside
from ignite_trackers.storage.layout import UNDO


class UndoJournal:
    """Changes files in `folder` for the start at `time`, and notes the old bytes first."""

    def __init__(self, folder: Path, run_id: str, time: float) -> None:
        self._folder = folder
        self._start = {"run_id": run_id, "time": time}

    def cut(self, path: Path, offset: int) -> None:
        def note(tail: Path) -> None:
            self._note(path, [{"offset": offset, "tail": tail.relative_to(self._folder).as_posix()}])

        set_tail_aside(path, offset, note)

    def overwrite(self, path: Path, changes: list[tuple[int, bytes, bytes]]) -> None:
        """Each change is an offset, the bytes that are there, and as many new ones."""
        self._note(path, [{"offset": offset, "bytes": base64.b64encode(old).decode()} for offset, old, _ in changes])
        with path.open("r+b", buffering=0) as file:
            for offset, _, new in changes:
                file.seek(offset)
                file.write(new)

    def _note(self, path: Path, changes: list[dict[str, Any]]) -> None:
        entry = {**self._start, "file": path.relative_to(self._folder).as_posix(), "changes": changes}
        with (self._folder / UNDO).open("ab") as journal:
            journal.write(b"\n" + json.dumps(entry).encode())  # The break comes first, to end a torn line.


def journal_entries(folder: Path) -> Iterator[dict[str, Any]]:
    if (folder / UNDO).exists():
        for line in (folder / UNDO).read_bytes().splitlines():
            try:
                yield json.loads(line)
            except ValueError:  # It was torn by a kill, so its change was never made.
                continue


def undo_since(folder: Path, run_id: str, time: float) -> None:
    """Take back the changes of the run's starts from `time` on, the latest first."""
    kept = []
    for entry in reversed(list(journal_entries(folder))):
        if entry["run_id"] != run_id or entry["time"] < time:
            kept.append(entry)
            continue
        with _inside(folder, entry["file"]).open("r+b") as file:
            for change in entry["changes"]:
                file.seek(change["offset"])
                tail = change.get("tail")
                file.write(_inside(folder, tail).read_bytes() if tail else base64.b64decode(change["bytes"]))
    if (folder / UNDO).exists():
        (folder / UNDO).write_text("\n".join(map(json.dumps, reversed(kept))))


def _inside(folder: Path, relative: str) -> Path:
    path = (folder / relative).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ValueError(f"{folder / UNDO} names {relative!r}, which lies outside the run's folder")
    return path
