"""Files that stay whole through a full disk, a deleted folder and a kill."""

import contextlib
import json
import os
import re
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ignite_trackers.core.errors import ErrorReporter

REPLACED = "replaced"
_LONGEST_NAME_BYTES = 120
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """One file name that is valid on any system, can't leave its folder, and is no event file to TensorBoard."""
    name = re.sub(r"[^\w.@+=-]+", "_", text).replace("tfevents", "tf-events").strip(".-") or "_"
    name = name.encode()[-_LONGEST_NAME_BYTES:].decode(errors="ignore")
    return f"_{name}" if _RESERVED_ON_WINDOWS.match(name) else name


def write_whole(path: Path, data: bytes) -> None:
    """A reader, or a kill, finds the old content or the new and nothing between."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def set_tail_aside(path: Path, offset: int, before_cut: Callable[[Path], object] = lambda _: None) -> None:
    """Move the end of a file into the folder `replaced` beside it. `before_cut` gets the path of the copy."""
    copy = path.parent / REPLACED / f"{safe_name(path.name)}.from-{offset}.{uuid.uuid4().hex[:8]}"
    with path.open("r+b") as file:
        file.seek(offset)
        if tail := file.read():
            write_whole(copy, tail)
            before_cut(copy)
            file.truncate(offset)


class AppendFile:
    """Gathers records in memory, and appends them with one system call at each `flush`.

    After a failed write it knows exactly what is left, so a retry neither repeats nor tears a record.

    Args:
        header: gives the bytes that must start the file, if it is deleted and has to be made again.
        keep_open: False closes the file after each flush, for mounts that show data only then.
    """

    def __init__(self, path: Path, header: Callable[[], bytes], keep_open: bool, errors: ErrorReporter) -> None:
        self.path = path
        self._header = header
        self._keep_open = keep_open
        self._errors = errors
        self._file: BinaryIO | None = None
        self._chunks: deque[tuple[bytes, bool]] = deque()
        self._done = 0  # Bytes of the first chunk that are in the file.
        self._exists = self._failed = False

    @property
    def unsaved(self) -> int:
        return sum(is_record for _, is_record in list(self._chunks))

    def append(self, data: bytes, is_record: bool = True) -> None:
        if self._failed:
            self.flush()  # If the disk is still full, the record waits in the queue, which is bounded.
        self._chunks.append((data, is_record))

    def flush(self) -> None:
        self._failed = True
        try:
            while self._chunks:
                file = self._opened()
                self._done += file.write(memoryview(b"".join([data for data, _ in self._chunks]))[self._done :])
                while self._chunks and self._done >= len(self._chunks[0][0]):
                    self._done -= len(self._chunks.popleft()[0])
            self._failed = False
        finally:
            if self._failed or not self._keep_open:  # A stale handle on a network mount needs a new one.
                self._release()

    def close(self) -> None:
        self.flush()
        self._release()

    def discard(self) -> None:
        self._chunks.clear()
        self._release()
        self.path.unlink(missing_ok=True)

    def _opened(self) -> BinaryIO:
        if self._exists and not self.path.exists():
            self._release()
            message = f"{self.path} was deleted during the run. Logging goes on in a new file of that name."
            self._errors.report("deleted", f"{message} Keep runs where nothing cleans up.")
            self._chunks.appendleft((self._header(), False))
            self._exists = False
            self._done = 0
        if self._file is None:
            os.makedirs(self.path.parent, exist_ok=True)
            # Unbuffered, so that a forked worker has no copy of unwritten data to write a second time.
            self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
            self._exists = True
        return self._file

    def _release(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()


def write_json(path: Path, content: object) -> None:
    """For people to read."""
    write_whole(path, json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Content that is no JSON object raises a `ValueError`."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise ValueError("it is no JSON object")
