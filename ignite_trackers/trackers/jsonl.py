"""The full record of a run: `metrics.jsonl`, with the config, media and attached files beside it."""

import contextlib
import json
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

from ignite_trackers.core.media import Media
from ignite_trackers.core.record import Record
from ignite_trackers.storage.disk import set_tail_aside, write_whole
from ignite_trackers.storage.layout import CONFIG, METRICS, store_media
from ignite_trackers.storage.run_format import record_line, start_line
from ignite_trackers.trackers.file_tracker import FileTracker


class JsonlTracker(FileTracker):
    """Appends one line of strict JSON for each record, at full precision. `read_run` reads it.

    Args:
        log_dir: by default the logger's folder.
        flush_secs: the least time between writes to the file. A kill costs that much more.
        keep_open: False closes the file after each write, for mounts that show a file's data only then.

    Example:
        >>> with TrackerLogger("runs/a", [JsonlTracker(keep_open=False, flush_secs=30)]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
    """

    def _begin(self) -> None:
        _mend_last_line(self._folder / METRICS)
        self._file = self._open(self._folder / METRICS, lambda: self._start_line(None))
        self._file.append(self._start_line(self._run.resume_after), is_record=False)

    def _start_line(self, resume_after: float | None) -> bytes:
        return start_line(self._run.run_id, self._run.name, resume_after, time.time())

    def _write(self, record: Record) -> None:
        media = {key: self._store(key, record.step, value) for key, value in record.media.items()}
        if record.config is not None:
            self._update_config(record.config)
        self._file.append(record_line(record, media))

    def _store(self, key: str, step: int, media: Media) -> dict[str, Any]:
        """Write the value's file, if it has one, and give its entry for the line."""
        entry = {**media.metadata(), "kind": media.kind}
        if media.caption:
            entry["caption"] = media.caption
        if media.suffix is not None:
            entry["path"] = store_media(self._folder, key, step, media)
        return entry

    def _update_config(self, config: dict[str, Any]) -> None:
        """A copy for people to read. Like `read_run`, it keeps the settings that a resumed run doesn't repeat."""
        path = self._folder / CONFIG
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            config = {**json.loads(path.read_bytes()), **config}
        write_whole(path, json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n")


def _mend_last_line(path: Path) -> None:
    """End the file with a whole line, so that `jq` can read past the place where a run was killed."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        end = file.seek(-1, os.SEEK_END) + 1
        if file.read() == b"\n":
            return
        file.seek(0)
        (unended,) = deque(file, maxlen=1)
        with contextlib.suppress(ValueError):
            json.loads(unended)
            file.write(b"\n")  # It is whole, and an editor took the last newline away.
            return
    set_tail_aside(path, end - len(unended))
