"""The full record of a run: `metrics.jsonl`, with the config, media and attached files beside it."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from ignite_trackers.core.media import Media
from ignite_trackers.core.record import Record
from ignite_trackers.storage.disk import read_json, set_tail_aside, write_json
from ignite_trackers.storage.jsonl_source import JsonlSource
from ignite_trackers.storage.layout import CONFIG, metrics_path, part_path
from ignite_trackers.storage.lines import curves_of, lines_backward, unended_line
from ignite_trackers.storage.media_files import store_media
from ignite_trackers.storage.replacing import last_replaced_step
from ignite_trackers.storage.run_format import POINTS, TAILS, UNSTEPPED_KINDS, record_line, start_line
from ignite_trackers.storage.source import Tail
from ignite_trackers.trackers.file_tracker import FileTracker

_TAILS_LOOKED_AT = (Tail(1), Tail(1000))  # The last record mostly tells.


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
        run = self._run
        path = part_path(self._folder, run.part) if run.part else metrics_path(self._folder)
        has_lines = path.is_file() and path.stat().st_size > 0
        if has_lines:
            _mend_last_line(path)
        # The reader does the hiding. The stored lines are looked at only to tell the user whether there is any.
        self._may_replace = has_lines and run.replaces in (POINTS, TAILS)
        self._highest_stored: dict[str, float] = {}
        self._stored_bytes = path.stat().st_size if has_lines else 0
        if has_lines and run.resume_after is not None and _hides_anything(path, run.resume_after):
            self._announce_replacement()
            self._may_replace = False
        self._file = self._open(path, lambda: start_line(run.run_id, run.name, None, None, run.time))
        self._file.append(start_line(run.run_id, run.name, run.resume_after, run.replaces, run.time), is_record=False)

    def _write(self, record: Record) -> None:
        if self._may_replace and self._replaces_a_point(record):
            self._announce_replacement()
            self._may_replace = False
        media = {key: self._store(key, record.step, value) for key, value in record.media.items()}
        if record.config is not None and not self._run.part:
            self._update_config(record.config)
        self._file.append(record_line(record, media))

    def _replaces_a_point(self, record: Record) -> bool:
        keys = [*record.scalars, *(key for key, media in record.media.items() if media.kind not in UNSTEPPED_KINDS)]
        sought = {key for key in keys if record.step <= self._highest_stored.get(key, math.inf)}
        if not sought or not self._file.path.exists():
            return False
        self._highest_stored.update(dict.fromkeys(sought, -math.inf))
        last = last_replaced_step(self._run.replaces, record.step, has_earlier_point=True)
        for line in lines_backward(self._file.path, sought, self._stored_bytes):
            for key in sought.intersection(curves_of(line)):
                if record.step <= line["step"] <= last:
                    return True
                self._highest_stored[key] = max(self._highest_stored[key], line["step"])
                if line["step"] < record.step:
                    sought.remove(key)
        return False

    def _store(self, key: str, step: int, media: Media) -> dict[str, Any]:
        """Write the value's file, if it has one, and give its entry for the line."""
        entry = {**media.metadata(), "kind": media.kind}
        if media.caption:
            entry["caption"] = media.caption
        if media.suffix is not None:
            entry.update(store_media(self._folder, key, step, media))
        return entry

    def _update_config(self, config: dict[str, Any]) -> None:
        """A copy for people to read. Like `read_run`, it keeps the settings that a resumed run doesn't repeat."""
        path = self._folder / CONFIG
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = read_json(path)
            config = {**stored, **config, **(stored if self._run.replaces == POINTS else {})}
        write_json(path, config)


def _hides_anything(path: Path, resume_after: float) -> bool:
    """Whether a reader of the run's end would lose a record."""
    try:
        return any(JsonlSource(path, tail).read().hide_after(resume_after) for tail in _TAILS_LOOKED_AT)
    except ValueError:  # Lines that can't be read must not keep new ones from being written.
        return False


def _mend_last_line(path: Path) -> None:
    """End the file with a whole line, so that `jq` can read past the place where a run was killed."""
    unended = unended_line(path)
    if not unended:
        return
    try:
        json.loads(unended)
    except (ValueError, RecursionError):
        set_tail_aside(path, path.stat().st_size - len(unended))
        return
    with path.open("ab") as file:
        file.write(b"\n")  # It is whole, and an editor took the last newline away.
