"""Records as the rows of a W&B run, ours or that of Ignite's logger."""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.config import with_long_numbers_as_text
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.finding import URGENT_KINDS
from ignite_trackers.core.record import Record
from ignite_trackers.media.tabular import MediaCell
from ignite_trackers.storage.disk import safe_name
from ignite_trackers.storage.layout import FILES, MEDIA
from ignite_trackers.trackers.wandb.best import BestValues

BY_USER = "user"
BY_IGNITE = "ignite"

_AXIS = "global_step"
_LONGEST_MEDIA_KEY_BYTES = 180
_LONGEST_TITLE = 64
_LONGEST_ALERT = 4096
_SECONDS_OF_NEWS = 600


class WandbRows:
    """Writes records into a W&B run, each key on a step axis of its own choosing, so that no row is dropped.

    W&B has one counter for a run, and silently drops a row whose `step=` is behind it.

    Args:
        sharing: who else logs to the run, perhaps with `step=`.
    """

    def __init__(self, run: Any, errors: ErrorReporter, sharing: str | None = None) -> None:
        self.run = run
        self.best = BestValues(run.summary)
        self._errors = errors
        self._sharing = sharing
        self._began = time.time()
        self._axes: dict[str, str] = {}
        self._open_row: tuple[int, set[str]] = (-1, set())

    def write(self, record: Record) -> None:
        if record.config is not None:
            self.run.config.update(with_long_numbers_as_text(record.config), allow_val_change=True)
        for finding in (record.notes or {}).get("findings", ()):
            self.run.summary[f"findings/{finding['kind']}"] = finding["message"]
            if record.time > self._began - _SECONDS_OF_NEWS:  # A replay brings old news.
                level = "ERROR" if finding["kind"] in URGENT_KINDS else "WARN"
                self.run.alert(finding["kind"][:_LONGEST_TITLE], finding["message"][:_LONGEST_ALERT], level)
        self.best.add(record.scalars)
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
        if self._sharing == BY_IGNITE:
            self._join_open_row(row, record.step)
        elif self._sharing == BY_USER and not self.run.disabled:
            self._add_beside_the_counter({**row, "_timestamp": record.time})
        else:
            self.run.log({**row, "_timestamp": record.time})

    def _join_open_row(self, row: dict[str, Any], step: int) -> None:
        """Log as Ignite's own handlers do, on their thread: move W&B's counter to the step, and leave the row open."""
        counter = self.run.step
        (open_at, open_keys) = self._open_row
        if step > counter:
            counter = step
        elif counter == open_at and not open_keys.isdisjoint(row):
            counter += 1
        self.run.log(row, step=counter, commit=False)
        self._open_row = (counter, {*row, *(open_keys if counter == open_at else ())})

    def _add_beside_the_counter(self, row: dict[str, Any]) -> None:
        """`run.log` would move the counter past the user's next `step=`, or else overwrite our own last row.

        W&B has no public way to add a whole row without that, so this hands one to its service.
        """
        wandb = sys.modules["wandb"]
        run = self.run
        counter = run.step
        summary = {key: value for key, value in row.items() if isinstance(value, float) and key != "_timestamp"}
        row = run._serialize_custom_charts(row)
        row = wandb.sdk.data_types.utils.history_dict_to_json(run, row, step=counter, ignore_copy_err=True)
        history = wandb.proto.wandb_internal_pb2.HistoryRecord(step={"num": counter})
        for path, value in _leaves({**row, "_step": counter, "_runtime": row["_timestamp"] - run.start_time}):
            history.item.add(nested_key=path, value_json=wandb.util.json_dumps_safer_history(value))
        (getattr(run, "_interface", None) or run._backend.interface)._publish_history(history)
        run.summary.update(summary)

    def _convert(self, key: str, step: int, media: Any, path: Path) -> Any:
        """W&B's own form of the value, or None if it has none. `path` is free for a file that W&B reads."""
        wandb = sys.modules["wandb"]
        if media.kind in ("image", "video", "audio"):
            path = path.with_suffix(f".{media.suffix}")
            path.write_bytes(media.data)
        match media.kind:
            case "image":
                plain = path.with_suffix(".plain.png")
                with contextlib.suppress(ValueError):  # An old client can't encode a mask with a new Pillow.
                    if overlays := _overlays(media, plain):
                        return wandb.Image(str(plain), caption=media.caption, **overlays)
                return wandb.Image(str(path), caption=media.caption)
            case "table":
                rows = [
                    [_cell(cell, path.with_name(f"{path.name}_{row}_{column}")) for column, cell in enumerate(cells)]
                    for row, cells in enumerate(media.table.rows)
                ]
                return wandb.Table(media.table.columns, rows, allow_mixed_types=True)
            case "curve":
                curve = media.curve
                return wandb.plot.line(wandb.Table(*curve.as_table()), curve.x_label, curve.y_label, title=key)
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
                message = (
                    f"W&B can't show a {media.kind}, so it leaves out {key!r} and its like. See them in TensorBoard."
                )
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


def _leaves(row: dict[str, Any], *parents: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in row.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, *parents, key)
        else:
            yield (*parents, key), value


def _overlays(image: Any, path: Path) -> dict[str, Any]:
    """W&B draws masks and boxes itself, so it gets the picture without them. A grid keeps them drawn in."""
    layers = image.layers() if hasattr(image, "layers") else None
    if layers is None:
        return {}
    path.write_bytes(layers.png)
    options: dict[str, Any] = {}
    if layers.mask is not None:
        names = {number: layers.class_names.get(number, str(number)) for number in np.unique(layers.mask).tolist()}
        options["masks"] = {"masks": {"mask_data": layers.mask, "class_labels": names}}
    if layers.boxes:
        names = {box.number: box.text or "box" for box in layers.boxes}
        boxes = [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), box[:4], strict=True)),
                "domain": "pixel",
                "class_id": box.number,
                "box_caption": box.text,
            }
            for box in layers.boxes
        ]
        options["boxes"] = {"boxes": {"box_data": boxes, "class_labels": names}}
    return options


def _cell(cell: Any, path: Path) -> Any:
    if not isinstance(cell, MediaCell):
        return cell
    wandb = sys.modules["wandb"]
    path = path.with_suffix(f".{safe_name(cell.suffix)}")
    path.write_bytes(cell.data)
    return (wandb.Image if cell.kind == "image" else wandb.Audio)(str(path), caption=cell.caption)


def _media_key(key: str) -> str:
    """W&B makes a file name of it. It is changed only where this system could not store that."""
    usable = re.sub(r'[<>:"\\|?*\x00-\x1f]' if os.name == "nt" else r"\x00", "_", key)
    if len(usable.encode()) <= _LONGEST_MEDIA_KEY_BYTES:
        return usable
    return f"{usable.encode()[:160].decode(errors='ignore')}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"
