"""Records as the rows of a W&B run, ours or that of Ignite's logger."""

import hashlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Record
from ignite_trackers.storage.disk import safe_name
from ignite_trackers.storage.layout import FILES, MEDIA

_AXIS = "global_step"
_LONGEST_MEDIA_KEY_BYTES = 180
_LONGEST_TITLE = 64
_LONGEST_ALERT = 4096
_SECONDS_OF_NEWS = 600


class WandbRows:
    """Writes records into a W&B run, each key on a step axis of its own choosing, so that no row is dropped.

    W&B has one counter for a run, and silently drops a row whose `step=` is behind it.

    Args:
        shared: someone else logs to this run with `step=`, so our rows join theirs and leave the counter alone.
        lead: also move the counter up to our step, as Ignite's own handlers do.
    """

    def __init__(self, run: Any, errors: ErrorReporter, shared: bool = False, lead: bool = False) -> None:
        self.run = run
        self._errors = errors
        self._shared = shared
        self._lead = lead
        self._began = time.time()
        self._axes: dict[str, str] = {}
        self._open_row: tuple[int, set[str]] = (-1, set())

    def write(self, record: Record) -> None:
        if record.config is not None:
            self.run.config.update(record.config, allow_val_change=True)
        for finding in (record.notes or {}).get("findings", ()):
            self.run.summary[f"findings/{finding['kind']}"] = finding["message"]
            if record.time > self._began - _SECONDS_OF_NEWS:  # A replay brings old news.
                level = "ERROR" if finding["kind"] in ("failed", "nonfinite", "stall") else "WARN"
                self.run.alert(finding["kind"][:_LONGEST_TITLE], finding["message"][:_LONGEST_ALERT], level)
        if not record.media:
            self._log(dict(record.scalars), record)
            return
        # As files, W&B takes our encoding and needs no other library. Windows can't delete one that it still holds.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            row: dict[str, Any] = dict(record.scalars)
            for index, (key, media) in enumerate(record.media.items()):
                if (value := self._convert(key, record.step, media, Path(scratch, str(index)))) is not None:
                    row[_media_key(key)] = value
            self._log(row, record)

    def _log(self, row: dict[str, Any], record: Record) -> None:
        if not row:
            return
        axis = f"{_AXIS}/{record.phase}" if record.phase else _AXIS
        for key in row.keys() - self._axes.keys():
            self._axes[key] = axis
            if "*" not in key and key != axis:  # Each by its exact name: overlapping globs resolve at random.
                self.run.define_metric(key, step_metric=axis)
        row = {**{self._axes[key]: record.step for key in row}, **row}
        if not self._shared:
            self.run.log(row)
            return
        counter = self.run.step
        (open_at, open_keys) = self._open_row
        if self._lead and record.step > counter:
            counter = record.step
        elif counter == open_at and not open_keys.isdisjoint(row):
            counter += 1
        self.run.log(row, step=counter, commit=False)
        self._open_row = (counter, {*row, *(open_keys if counter == open_at else ())})

    def _convert(self, key: str, step: int, media: Any, path: Path) -> Any:
        """W&B's own form of the value, or None if it has none. `path` is free for a file that W&B reads."""
        wandb = sys.modules["wandb"]
        if media.kind in ("image", "video", "audio"):
            path = path.with_suffix(f".{media.suffix}")
            path.write_bytes(media.data)
        match media.kind:
            case "image":
                return wandb.Image(str(path), caption=media.caption)
            case "video":
                return wandb.Video(str(path), caption=media.caption, format=media.format)
            case "audio":
                return wandb.Audio(str(path), sample_rate=media.sample_rate, caption=media.caption)
            case "text":
                return media.text
            case "histogram":
                bins = media.bins
                return wandb.Histogram(np_histogram=(bins.counts, bins.edges)) if bins.counts else None
            case "point cloud":
                clouds = [wandb.Object3D(points, caption=media.caption) for points in media.points]
                return clouds[0] if len(clouds) == 1 else clouds
            case "graph" | "tensorboard summary":
                message = f"W&B can't show a {media.kind}, so it leaves out {key!r} and its like."
                self._errors.report(("W&B", media.kind), message)
            case "file":
                self._upload(Path(FILES, safe_name(key)), media.data)
            case _ if media.suffix is None:
                return media.metadata()
            case _:
                self._upload(Path(MEDIA, safe_name(f"{key}_{step}.{media.suffix}")), media.data)
        return None

    def _upload(self, name: Path, data: bytes) -> None:
        """`run.save` only links to a file, so it gets a copy in its own folder."""
        path = Path(self.run.dir, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        self.run.save(str(path), base_path=self.run.dir, policy="now")


def _media_key(key: str) -> str:
    """W&B makes a file name of it. It is changed only where this system could not store that."""
    usable = re.sub(r'[<>:"\\|?*\x00-\x1f]' if os.name == "nt" else r"\x00", "_", key)
    if len(usable.encode()) <= _LONGEST_MEDIA_KEY_BYTES:
        return usable
    return f"{usable.encode()[:160].decode(errors='ignore')}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"
