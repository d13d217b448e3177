"""Values that are already bytes: attached files, model graphs, and summaries that only TensorBoard understands."""

import os
from pathlib import Path

from ignite_trackers.core.device import MAX_VALUE_BYTES
from ignite_trackers.core.media import Media


def read_bounded(path: str | os.PathLike[str]) -> bytes:
    if (size := os.path.getsize(path)) > MAX_VALUE_BYTES:
        raise ValueError(f"{os.fspath(path)!r} has {size:,} bytes, and the limit for one value is {MAX_VALUE_BYTES:,}")
    return Path(path).read_bytes()


class _Bytes(Media):
    suffix = "pb"

    def __init__(self, data: bytes) -> None:
        super().__init__(len(data))
        self.data = data


class File(_Bytes):
    """The content of an attached file. Its key is its name."""

    kind = "file"


class Graph(_Bytes):
    """A model's graph, as TensorBoard's serialized `GraphDef`."""

    kind = "graph"


class Summary(_Bytes):
    """A serialized TensorBoard `Summary`, from a `SummaryWriter` call that has no counterpart elsewhere."""

    kind = "tensorboard summary"
