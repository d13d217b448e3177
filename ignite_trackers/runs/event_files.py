"""Reads a folder of TensorBoard event files as a run, whoever wrote them."""

import bisect
import math
import re
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.errors import warn
from ignite_trackers.core.formatting import encode_float
from ignite_trackers.runs.history import History
from ignite_trackers.runs.series import Series
from ignite_trackers.storage import layout
from ignite_trackers.storage.manifest import manifest_fields

_NUMBER_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}  # By TensorFlow's number of the dtype.
_TIME = re.compile(r"\d{10}\.\d+")
_PLACEHOLDER = "hp_metric"  # Lightning's, which is -1 unless the user logs it.


def event_files_of(folder: Path) -> list[Path]:
    """In the order of writing, with those of sub-folders, such as Keras's `train`, that are no runs of their own."""
    paths = [path for path in folder.rglob("*tfevents*") if path.is_file() and not path.name.endswith(".profile-empty")]
    inner = {path.parent for path in folder.glob(f"*/**/{layout.MANIFEST}")}
    return sorted((path for path in paths if inner.isdisjoint(path.parents)), key=lambda path: path.name)


def key_prefix(path: Path, folder: Path) -> str:
    """Its sub-folders. `add_hparams` names one after the time, which would give each run keys of its own."""
    return "".join(f"{part}/" for part in path.relative_to(folder).parts[:-1] if not _TIME.fullmatch(part))


def scalar_of(value: Any) -> float | None:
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


class EventHistory(History):
    """As in TensorBoard, a file whose curve begins before the end of an earlier file's hides what it overlaps."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / layout.METRICS)
        self.run_id = manifest_fields(folder).get("run_id")
        self._plugins: dict[str, str] = {}  # Only a tag's first event has to name its plugin.
        for path in event_files_of(folder):
            self._read_file(path, key_prefix(path, folder))
        for key in [
            key for key in self.scalars if key.endswith(_PLACEHOLDER) and set(self.scalars[key].values) == {-1}
        ]:
            del self.scalars[key]

    def visible_lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        lines: dict[int, dict[str, Any]] = {}
        for name, by_key in (("scalars", self.scalars), ("media", self.media)):
            for key, series in by_key.items():
                for number, step, value in zip(series.lines, series.steps, series.values, strict=True):
                    line = lines.setdefault(number, {"step": step, "time": self.times[number - 1], "scalars": {}})
                    line.setdefault(name, {})[key] = value
        return iter(sorted(lines.items()))

    def _read_file(self, path: Path, prefix: str) -> None:
        # Imported here, because the protobufs take longer than a small report.
        from ignite_trackers.trackers.tensorboard.event_file import events_forward

        self.starts.append(len(self.times))
        curves: dict[str, Series] = {}
        damaged: list[int] = []
        for event in events_forward(path, damaged):
            self.times.append(event.wall_time)
            number = len(self.times)
            step = event.step
            for value in event.summary.value[:]:  # A slice is quicker to go through than the protobuf's own list.
                scalar = value.simple_value or scalar_of(value)
                if scalar is None:
                    self._take_other(prefix + value.tag, value, number, step)
                    continue
                series = curves.get(value.tag) or curves.setdefault(value.tag, self._continue(prefix + value.tag, step))
                series.lines.append(number)
                series.steps.append(step)
                series.values.append(scalar)
        self.lines.extend(range(self.starts[-1] + 1, len(self.times) + 1))
        if damaged:
            self.damage.append(f"{path} is damaged or cut off at byte {damaged[0]:,}. The rest was read.")
            warn(self.damage[-1])

    def _continue(self, key: str, step: int) -> Series:
        series = self.scalars.setdefault(key, Series(array("d")))
        if series.steps:
            kept = bisect.bisect_left(series.steps, step)
            if kept < len(series.steps) and step - 1 not in self.resumes and kept:
                self.resumes.append(step - 1)
            series.drop(series.lines[kept] if kept < len(series.lines) else len(self.times), len(self.times))
        return series

    def _take_other(self, key: str, value: Any, number: int, step: int) -> None:
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(key, "")
        self._plugins[key] = plugin
        if plugin == "hparams":
            self.config.update(_hparams(value.metadata.plugin_data.content))
        elif entry := self._media_entry(value, plugin):
            key = key.removesuffix("/text_summary")
            series = self.media.setdefault(key, Series([]))
            series.lines.append(number)
            series.steps.append(step)
            series.values.append(entry)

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
            edges = np.clip([histo.min, *histo.bucket_limit], histo.min, histo.max).tolist()
            sums = {"sum": encode_float(histo.sum), "sum_squares": encode_float(histo.sum_squares), "nonfinite": 0}
            counts = list(map(int, histo.bucket))
            return {"kind": "histogram", "edges": edges, "counts": counts, "min": histo.min, "max": histo.max, **sums}
        return None

    def _embed(self, data: bytes, suffix: str) -> str:
        name = f"{layout.MEDIA}/{len(self.embedded)}.{suffix}"
        self.embedded[name] = data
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
