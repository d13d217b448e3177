"""Media that are read back from a run."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.media import Media
from ignite_trackers.media.encoding import Bins, EncodedImage, convert_to_gif
from ignite_trackers.media.tabular import CurveData, TableData


class StoredMedia(Media):
    """A stored value of any kind, with the attributes through which trackers read that kind.

    Args:
        entry: its entry in `metrics.jsonl`.
        find_file: gives the file of the run that an entry names.
    """

    def __init__(self, entry: dict[str, Any], find_file: Callable[[str], Path]) -> None:
        path = find_file(entry["path"]) if "path" in entry else None
        self.kind = entry["kind"]
        self.suffix = path.suffix[1:] if path else None
        self.data = path.read_bytes() if path else b""
        self._metadata = {name: value for name, value in entry.items() if name not in ("kind", "caption", "path")}
        super().__init__(len(self.data), entry.get("caption"))
        match self.kind:
            case "text":
                self.text = entry["text"]
                self.markdown = entry["markdown"]
            case "histogram":
                bins = Bins(*(entry[name] for name in Bins._fields))
                self.bins = bins._replace(sum=float(bins.sum), sum_squares=float(bins.sum_squares))
            case "image":
                self.png = EncodedImage(self.data, entry["height"], entry["width"])
            case "video":
                self.file = self.data
                self.format = str(self.suffix)
            case "audio":
                self.wav = self.data
                self.sample_rate = entry["sample_rate"]
            case "table":
                self.table = TableData.from_bytes(self.data)
            case "curve":
                self.curve = CurveData.from_bytes(self.data)
            case "point cloud":
                self.points = np.load(io.BytesIO(self.data))

    def metadata(self) -> dict[str, Any]:
        return self._metadata

    @property
    def gif(self) -> EncodedImage:
        return convert_to_gif(self.file, self.format)
