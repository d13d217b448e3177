"""What a format has to do so that `RunReader` can follow it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from ignite_trackers.storage.history import History

_BYTES_COMPARED = 4096


class Budget:
    """How much one read may still parse. Its files share it.

    Attributes:
        left: bytes. A line or frame is taken whole as long as any are left, so every read gets further.
        unread: the bytes that have to wait for the next read.
    """

    def __init__(self, most_bytes: int | None = None) -> None:
        self.left = math.inf if most_bytes is None else max(most_bytes, 1)
        self.unread = 0


class Source(Protocol):
    def read(self, budget: Budget) -> History:
        """Add what is new in the files to the source's history, and give that. It may raise `Rewritten`."""


class Rewritten(Exception):
    """The files have changed in another way than by growing, so a new source has to read them."""


class Tail(NamedTuple):
    """How much a source takes of what is stored when it starts from the end.

    Attributes:
        records: how many of the last records with numbers.
        evaluation: whether also the latest evaluation, if it lies near the end.
        starts: whether also all starts near the end, and not only those among these records.
        findings: whether also all findings, which takes one quick search through the file.
    """

    records: int
    evaluation: bool = False
    starts: bool = False
    findings: bool = False


class Bookmark:
    """How far a growing file has been read. The caller moves `offset` on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self._seen: tuple[int, bytes] | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file at `offset`. It raises `Rewritten` if the file was cut or replaced since the last time."""
        with self.path.open("rb") as file:
            if self._seen and self._seen != self._identify(file):
                raise Rewritten
            file.seek(self.offset)
            yield file
            self._seen = self._identify(file)

    def _identify(self, file: BinaryIO) -> tuple[int, bytes]:
        """The size wouldn't do, since a file that was cut may have grown again."""
        start = file.seek(max(self.offset - _BYTES_COMPARED, 0))
        return os.fstat(file.fileno()).st_ino, file.read(self.offset - start)
