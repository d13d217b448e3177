"""A folder of TensorBoard event files as a source, whoever wrote them."""

import itertools
import math
import os
import struct
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ignite_trackers.core.formatting import encode_float
from ignite_trackers.runs.event_folders import TIME, EventFiles, inner_runs
from ignite_trackers.storage import layout
from ignite_trackers.storage.history import History, Shape
from ignite_trackers.storage.manifest import manifest_fields
from ignite_trackers.storage.run_format import Line
from ignite_trackers.storage.source import Bookmark, Budget, Rewritten, Tail

if TYPE_CHECKING:
    from ignite_trackers.trackers.tensorboard.scalar_layouts import ScalarLayouts

_NUMBER_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}  # By TensorFlow's number of the dtype.
_PLACEHOLDER = "hp_metric"  # Lightning logs it as -1 before the user logs a value.


def _key_prefix(path: Path, folder: Path) -> str:
    """Its sub-folders. `add_hparams` names one after the time, which would give each run keys of its own."""
    return "".join(f"{name}/" for name in path.relative_to(folder).parts[:-1] if not TIME.fullmatch(name))


def _scalar_of(value: Any) -> float | None:
    """The number in a `Summary.Value`. TensorFlow 2 and Keras store it as a tensor without axes."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    tensor = value.tensor
    if kind != "tensor" or tensor.tensor_shape.dim or tensor.dtype not in _NUMBER_FORMATS:
        return None
    if value.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    if len(tensor.tensor_content) == struct.calcsize(_NUMBER_FORMATS[tensor.dtype]):
        return float(struct.unpack(_NUMBER_FORMATS[tensor.dtype], tensor.tensor_content)[0])
    halves = [struct.unpack("<e", struct.pack("<H", bits))[0] for bits in tensor.half_val]
    return next(map(float, [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val, *halves]), None)


def _no_layouts() -> "ScalarLayouts[Shape]":
    # Imported here, because the protobufs take longer than a small report.
    from ignite_trackers.trackers.tensorboard.scalar_layouts import ScalarLayouts

    return ScalarLayouts()


@dataclass
class _File:
    bookmark: Bookmark
    prefix: str
    keys: dict[str, str] = field(default_factory=dict)  # Of the curves that it has begun, by their tags.
    tags: set[str] = field(default_factory=set)  # Those of media and settings too.
    layouts: "ScalarLayouts[Shape]" = field(default_factory=_no_layouts)
    damaged_at: list[int] = field(default_factory=list)
    is_torn: bool = False

    def damage(self) -> list[str]:
        at = min(self.damaged_at, default=self.bookmark.offset)
        sentence = f"{self.bookmark.path} is damaged or cut off at byte {at:,}. The rest was read."
        return [sentence] if self.is_torn or self.damaged_at else []


class EventSource:
    """As in TensorBoard, a file whose curve begins before the end of an earlier file's hides what it overlaps."""

    def __init__(self, path: Path, tail: Tail | None = None) -> None:
        """`path` is a folder, or one file to read alone."""
        folder = path if path.is_dir() else path.parent
        self._folder = folder
        self._history = History(folder)
        self._history.path = path
        self._history.run_id = manifest_fields(folder).get("run_id")
        self._plugins: dict[str, str] = {}  # Only a tag's first event has to name its plugin.
        self._files: dict[Path, _File] = {}
        self._listing = EventFiles(folder) if path == folder else None
        self._tail = tail
        self._is_whole = tail is None
        self._signs = self._signs_of_our_writer()
        inner = inner_runs(folder) if self._is_whole and path == folder else []
        self._remarks = (
            [f"{len(inner)} run(s) inside {folder}, such as {inner[0].name}, are read apart from it."] if inner else []
        )

    def read(self, budget: Budget) -> History:
        paths = self._listing.now() if self._listing else [self._history.path]
        if self._files and (self._files.keys() - paths or self._signs != self._signs_of_our_writer()):
            raise Rewritten
        self._files = {
            path: self._files.get(path) or _File(Bookmark(path), _key_prefix(path, self._folder)) for path in paths
        }
        if self._tail:
            self._skip_to(self._tail)
            self._tail = None
        for file in self._files.values():
            self._read_file(file, budget)
        self._history.damage = [sentence for file in self._files.values() for sentence in file.damage()]
        # Only a whole read can count the hidden points. Our own runs announced theirs when they were resumed.
        hidden = self._history.about_hidden() if self._is_whole and not self._history.run_id else []
        self._history.remarks = [*hidden, *self._remarks]
        return self._history

    def _signs_of_our_writer(self) -> tuple[bool, int]:
        """What tells that a logger of ours has changed the folder, so that it must be read anew.

        A `metrics.jsonl` that appears is the better source. And a resume blanks points in place, which shows only in
        the size of its undo journal.
        """
        journal = self._folder / layout.UNDO
        has_lines = layout.holds_our_lines(layout.metrics_path(self._folder))
        return has_lines, journal.stat().st_size if journal.exists() else 0

    def _skip_to(self, tail: Tail) -> None:
        from ignite_trackers.trackers.tensorboard.event_file import events_backward

        taken: Counter[str] = Counter()
        for path, file in reversed(self._files.items()):
            if missing := tail.records - taken[file.prefix]:
                last = list(itertools.islice(events_backward(path), missing))
                taken[file.prefix] += len(last)
                file.bookmark.offset = last[-1].offset if last else 0
            else:
                file.bookmark.offset = path.stat().st_size

    def _read_file(self, file: _File, budget: Budget) -> None:
        bookmark = file.bookmark
        with bookmark.open() as opened:
            size = os.fstat(opened.fileno()).st_size
            unread = self._read_frames(file, opened, size, budget) if bookmark.offset < size else 0
        budget.unread += unread
        # `ls` and `watch` often meet a file that is being written, so for them a torn end is no damage.
        file.is_torn = not unread and bookmark.offset < size and self._is_whole

    def _read_frames(self, file: _File, opened: BinaryIO, size: int, budget: Budget) -> int:
        """Gives how many bytes it had to leave for the next read."""
        from ignite_trackers.trackers.tensorboard.event_file import DecodeError, Event, frames_in

        bookmark = file.bookmark
        limit = bookmark.offset + budget.left
        later_tags = self._tags_after(file)
        read_known = file.layouts.read
        add_numbers = self._history.add_numbers
        unread = 0
        for at, end, data in frames_in(opened, size):
            if at >= limit:
                unread = size - at
                break
            bookmark.offset = end
            try:
                if data is None:
                    raise ValueError("wrong checksum")
                if not later_tags and (record := read_known(data)):
                    add_numbers(*record)
                else:
                    self._add_event(file, Event.FromString(data), len(data), later_tags)
            except (DecodeError, ValueError, TypeError, OverflowError, struct.error):
                file.damaged_at.append(at)
        budget.left = limit - bookmark.offset
        return unread

    def _tags_after(self, file: _File) -> set[str]:
        """What has been read of the later files in its sub-folder, as when two writers share one."""
        later = itertools.takewhile(lambda other: other is not file, reversed(self._files.values()))
        return {tag for other in later if other.prefix == file.prefix for tag in other.tags}

    def _add_event(self, file: _File, event: Any, size: int, later_tags: set[str]) -> None:
        values = event.summary.value[:]  # A slice is quicker to go through than the protobuf's own list.
        if not values:
            return
        tags = tuple(value.tag for value in values)
        # Files count in their order. If that could change the result, a later one that was read must be read again.
        if later_tags and not (file.tags.issuperset(tags) and later_tags.isdisjoint(tags)):
            raise Rewritten
        file.tags.update(tags)
        line = self._line(file, event, values)
        self._history.add(line)
        if len(line["scalars"]) == len(tags):
            file.layouts.learn(size, tags, Shape(None, False, False, tuple(line["scalars"])))

    def _line(self, file: _File, event: Any, values: list[Any]) -> Line:
        scalars: dict[str, float] = {}
        line = {"step": event.step, "time": event.wall_time, "scalars": scalars}
        for value in values:
            tag = value.tag
            scalar = value.simple_value or _scalar_of(value)
            if scalar is None:
                self._add_other(line, file.prefix + tag, value)
            elif scalar != -1 or tag in file.keys or not tag.endswith(_PLACEHOLDER):
                if tag not in file.keys:
                    file.keys[tag] = file.prefix + tag
                    self._history.rewind(file.keys[tag], event.step)
                scalars[file.keys[tag]] = scalar
        return line

    def _add_other(self, line: Line, key: str, value: Any) -> None:
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(key, "")
        self._plugins[key] = plugin
        if plugin == "hparams":
            line.setdefault("config", {}).update(_hparams(value.metadata.plugin_data.content))
        elif entry := self._media_entry(value, plugin):
            line.setdefault("media", {})[key.removesuffix("/text_summary")] = entry

    def _media_entry(self, value: Any, plugin: str) -> dict[str, Any] | None:
        strings = value.tensor.string_val
        if value.HasField("image") or (plugin == "images" and len(strings) > 2):
            image = value.image
            data, width, height = (
                (strings[2], *strings[:2]) if strings else (image.encoded_image_string, image.width, image.height)
            )
            if data.startswith(b"GIF"):
                return {"kind": "video", "path": self._embed(data, "gif")}
            return {"kind": "image", "path": self._embed(data, "png"), "height": int(height), "width": int(width)}
        if value.HasField("audio") or (plugin == "audio" and strings):
            data = strings[0] if strings else value.audio.encoded_audio_string
            return {
                "kind": "audio",
                "path": self._embed(data, "wav"),
                "sample_rate": int.from_bytes(data[24:28], "little"),
            }
        if plugin == "text" and strings:
            return {
                "kind": "text",
                "text": "\n".join(text.decode(errors="replace") for text in strings),
                "markdown": True,
            }
        if value.HasField("histo") and all(map(math.isfinite, (value.histo.min, value.histo.max))):
            histo = value.histo
            edges = [min(max(edge, histo.min), histo.max) for edge in (histo.min, *histo.bucket_limit)]
            sums = {"sum": encode_float(histo.sum), "sum_squares": encode_float(histo.sum_squares), "nonfinite": 0}
            counts = list(map(int, histo.bucket))
            return {"kind": "histogram", "edges": edges, "counts": counts, "min": histo.min, "max": histo.max, **sums}
        return None

    def _embed(self, data: bytes, suffix: str) -> str:
        name = f"{layout.MEDIA}/{len(self._history.embedded)}.{suffix}"
        self._history.embedded[name] = data
        return name


def _hparams(content: bytes) -> dict[str, Any]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    settings = {}
    for name, value in sorted(HParamsPluginData.FromString(content).session_start_info.hparams.items()):
        setting = getattr(value, value.WhichOneof("kind") or "string_value")
        if isinstance(setting, float):  # Whole numbers are stored as floats too.
            setting = int(setting) if setting.is_integer() else encode_float(setting)
        settings[name] = setting
    return settings
