"""A run's folder at an fsspec URL, and its local copy.

A bucket can't append. So a file that grows is stored as its beginning, under its own name, and as further segments
named by their offset. Segments end between records, so that TensorBoard reads those of an event file as they are.
"""

import contextlib
import fnmatch
import itertools
import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.storage import layout
from ignite_trackers.storage.disk import REPLACED, write_whole

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_COLLAPSED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|adl|hdfs|hf|memory|oss|sftp|ftp|https?):[/\\]")
_SEGMENT = re.compile(r"(.+)\.(\d{12})\.segment")
_OUR_NAMES = ("metrics*.jsonl", layout.CONFIG, ".ignite_trackers.*", f"events.out.tfevents.*.{layout.EVENT_MARK}*")
_OUR_FOLDERS = (layout.MEDIA, layout.FILES, REPLACED)
_NEVER_SENT = (layout.LOCK, layout.LOCAL_COPY, ".*.partial")
_MOST_SEGMENTS = 32
_LARGEST_SEGMENT = 2**27
_TAIL_BYTES = 4096
_FRAME_LENGTH = struct.Struct("<Q")
_FRAME_OVERHEAD = 16


def split_location(location: str | os.PathLike[str]) -> tuple[str | None, Path]:
    """The URL and the last part of its path, or None and a local path."""
    text = os.fspath(location)
    if text.startswith(("file://", "local://")):
        return None, Path(text.partition("://")[2]).expanduser()
    if _URL.match(text):
        return text.rstrip("/"), Path(PurePosixPath(text.partition("?")[0]).name.strip(".") or "run")
    if _COLLAPSED_URL.match(text):
        raise ValueError(
            f"{text!r} looks like a URL that went through pathlib, which drops a slash. Give it as a string."
        )
    return None, Path(text).expanduser()


def local_path(location: str | os.PathLike[str], argument: str) -> Path:
    url, path = split_location(location)
    if url:
        raise ValueError(f"{argument} must be on a local or mounted disk. Only a run's folder can be a URL.")
    return path


def open_file_system(url: str) -> tuple[Any, str]:
    """Nothing is asked of it yet."""
    import fsspec

    try:
        # One of its own, since a shared one would bring its cached listings, and fails after a fork.
        file_system, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        raise ModuleNotFoundError(f"The driver for {url.partition(':')[0]}:// is missing: {error}") from error
    return file_system, root.rstrip("/")


@dataclass
class _Stored:
    """What the bucket has of a local file: its segments' offsets, and enough to tell whether it has only grown."""

    offsets: list[int] = field(default_factory=list)
    size: int = 0
    tail: bytes = b""
    stamp: tuple[int, int, int] = (0, 0, 0)


class Bucket:
    """Mirrors the local `folder` to the URL. It deletes nothing there but files that it knows to have moved.

    Attributes:
        has_emptied: whether it has left an empty object where it couldn't delete one. Those count as absent.
    """

    def __init__(self, url: str, folder: Path) -> None:
        self.url = SecretMasker().text(url, "the URL")
        self.folder = folder
        self.has_emptied = False
        self._file_system, self._root = open_file_system(url)
        self._stored: dict[str, _Stored] = {}

    def download(self, is_wanted: Callable[[str], bool] = lambda _: True, only_ours: bool = True) -> list[str]:
        """By default our own files only, since the user's checkpoints may lie beside them. Gives those not wanted."""
        with self._reading():
            listed = self._list()
            names = [name for name in listed if _is_inside(name) and (_is_ours(name) or not only_ours)]
            for name in filter(is_wanted, names):
                self._download(name, listed[name])
        return [name for name in names if not is_wanted(name)]

    def check(self) -> None:
        """Raise as `download` would. Listing and reading are allowed apart, so it tries both."""
        with self._reading():
            if manifests := [name for name in self._list() if name.endswith(layout.MANIFEST)]:
                self.read(manifests[0])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each driver has errors of its own.
            reason = SecretMasker().text(f"{type(error).__name__}: {error}", "the error")
            raise OSError(f"{self.url} can't be read ({reason}).") from None

    def fetch(self, name: str) -> None:
        """A file that doesn't grow, if it is there."""
        if self._file_system.exists(f"{self._root}/{name}"):
            self._download(name, [0])

    def read(self, name: str) -> bytes | None:
        self._file_system.invalidate_cache()
        try:
            return bytes(self._file_system.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, offset: int = 0) -> None:
        path = self._path(name, offset)
        if not self._file_system.async_impl:  # Those of object stores have no folders, and would try to make a bucket.
            self._file_system.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._file_system.pipe_file(path, data)

    def move(self, old: str, new: str, data: bytes) -> None:
        """Put a file that wasn't downloaded into the local copy. The next `upload` moves it in the bucket."""
        write_whole(self.folder / new, data)
        if not (self.folder / old).exists():
            self._stored[old] = _Stored([0], stamp=_stamp((self.folder / new).stat()))

    def divert(self, subfolder: str) -> None:
        """From now on, mirror it all to a folder inside."""
        self._root += f"/{subfolder}"
        self.url += f"/{subfolder}"
        self._stored = {}

    def changed(self) -> list[str]:
        """In the order to send them: files before the lines that name them, and what has moved before its old place."""
        names = [name for name, stamp in self._stamps() if stamp != self._stored.get(name, _Stored()).stamp]
        return sorted(
            names, key=lambda name: (not name.startswith("earlier-"), name.endswith(layout.STATUS), _grows(name))
        )

    def upload(self, names: list[str], joins_segments: bool = False) -> None:
        places = {stamp[0] for _, stamp in self._stamps()}
        was_edited = any(name.endswith(layout.UNDO) for name in names)  # The journal has each edit of an event file.
        refusals = []
        for name in sorted(names, key=lambda name: name.endswith(layout.UNDO)):
            try:
                self._upload(name, was_edited and "tfevents" in name)
            except FileNotFoundError:
                if (self.folder / name).exists():
                    raise
            except PermissionError as error:
                # A bucket that lets nothing be overwritten still takes new segments. A moved run must be safe first.
                if name not in self._stored or "earlier-" in name:
                    raise
                refusals.append(error)
        if refusals:
            raise refusals[0]
        gone = [name for name in self._stored if not (self.folder / name).exists()]
        moved = {name for name in gone if self._stored[name].stamp[0] in places}
        # These two are written anew in their new place, so only their neighbours show that they have moved.
        moved |= {str(PurePosixPath(name).with_name(own)) for name in moved for own in (layout.MANIFEST, layout.STATUS)}
        for name, stored in list(self._stored.items()):
            if (self.folder / name).exists():
                self._join_segments(name, stored, joins_segments)
            elif name in moved or _is_provisional(name):
                self._delete(name, stored.offsets)
                del self._stored[name]

    def delete_what_is_gone(self) -> None:
        """Delete what the local copy no longer has. Only for commands: in a long job, a cleaner may be the cause."""
        for name, stored in self._stored.items():
            if not (self.folder / name).exists():
                self._delete(name, stored.offsets)

    def _stamps(self) -> Iterator[tuple[str, tuple[int, int, int]]]:
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [folder for folder in folders if folder != "wandb"]  # `replay` can make that again.
            for path in (Path(parent, file) for file in files if not _matches(file, _NEVER_SENT)):
                try:
                    yield path.relative_to(self.folder).as_posix(), _stamp(path.stat())
                except FileNotFoundError:
                    continue

    def _list(self) -> dict[str, list[int]]:
        self._file_system.invalidate_cache()
        offsets = defaultdict(list)
        for path, details in self._find().items():
            name = path.removeprefix(self._root).lstrip("/")
            if details.get("size") == 0 and PurePosixPath(name).parent.name != layout.FILES:
                continue
            segment = _SEGMENT.fullmatch(name)
            offsets[segment[1] if segment else name].append(int(segment[2]) if segment else 0)
        return offsets

    def _find(self) -> dict[str, dict[str, Any]]:
        """Where a file system has folders, `find` takes one that it can't reach for an empty one. `ls` raises."""
        found: dict[str, dict[str, Any]] = self._file_system.find(self._root, detail=True)
        if not found and not self._file_system.async_impl:  # That of an object store would list the parent too.
            with contextlib.suppress(FileNotFoundError):
                self._file_system.ls(self._root)
        return found

    def _download(self, name: str, offsets: list[int]) -> None:
        """A segment that another covers is left from a merge that was cut short."""
        data = bytearray()
        for offset in sorted(offsets):
            if offset >= len(data):
                data += self._file_system.cat_file(self._path(name, offset))
        write_whole(self.folder / name, bytes(data))
        stamp = _stamp((self.folder / name).stat())
        self._stored[name] = _Stored(sorted(offsets), len(data), bytes(data[-_TAIL_BYTES:]), stamp)

    def _upload(self, name: str, was_edited: bool) -> None:
        stored = self._stored.get(name, _Stored())
        with (self.folder / name).open("rb") as file:
            stamp = _stamp(os.fstat(file.fileno()))
            file.seek(stored.size - len(stored.tail))
            is_same = stamp[0] == stored.stamp[0] and file.read(len(stored.tail)) == stored.tail
            start = stored.size if _grows(name) and is_same and not was_edited else 0
            file.seek(start)
            data = file.read(stamp[2] - start)
        data = data[: _whole_records(name, data)]
        if not start:  # The old segments go first, lest a kill leave them behind a new beginning.
            self._delete(name, stored.offsets[1:])
            stored = _Stored()
        if data or not start:
            self.write(name, data, start)
            stored.offsets = [*(offset for offset in stored.offsets if offset != start), start]
        self._stored[name] = _Stored(stored.offsets, start + len(data), (stored.tail + data)[-_TAIL_BYTES:], stamp)

    def _join_segments(self, name: str, stored: _Stored, wholly: bool) -> None:
        """Join the small ones at the end, so that each byte is sent only a few times however long the run is."""
        if (
            len(stored.offsets) <= (1 if wholly else _MOST_SEGMENTS)
            or _stamp((self.folder / name).stat())[0] != stored.stamp[0]
        ):
            return
        offsets = stored.offsets
        for index, (start, following) in enumerate(itertools.pairwise(offsets)):
            if stored.size - start <= _LARGEST_SEGMENT and (wholly or following - start <= stored.size - following):
                with (self.folder / name).open("rb") as file:
                    file.seek(start)
                    self.write(name, file.read(stored.size - start), start)
                self._delete(name, offsets[index + 1 :])
                stored.offsets = offsets[: index + 1]
                return

    def _delete(self, name: str, offsets: list[int]) -> None:
        for offset in reversed(offsets):
            try:
                self._file_system.rm_file(self._path(name, offset))
            except FileNotFoundError:
                continue
            except Exception:  # Each driver refuses in its own way. In an outage, this fails too.
                self.write(name, b"", offset)
                self.has_emptied = True

    def _path(self, name: str, offset: int) -> str:
        return f"{self._root}/{name}" + (f".{offset:012}.segment" if offset else "")


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_inside(name: str) -> bool:
    """An object's name can be anything, and must not lead out of the local folder."""
    return "\\" not in name and all(part.strip(".") for part in name.split("/"))


def _is_ours(name: str) -> bool:
    *folders, file = name.split("/")
    if _matches(file, (*_NEVER_SENT, layout.WRITER)):
        return False
    return _matches(file, _OUR_NAMES) or (bool(folders) and folders[-1] in _OUR_FOLDERS)


def _grows(name: str) -> bool:
    *folders, file = name.split("/")
    return _matches(file, ("metrics*.jsonl", "events.out.tfevents.*")) and not set(folders) & set(_OUR_FOLDERS)


def _is_provisional(name: str) -> bool:
    """Whether it is a part, which a launch may delete again once it knows what its records replace."""
    return "added-" in name


def _whole_records(name: str, data: bytes) -> int:
    """How many of the bytes belong to records that have been written to their end."""
    if not _grows(name):
        return len(data)
    if name.endswith(".jsonl"):
        return data.rfind(b"\n") + 1
    end = 0
    while end + _FRAME_OVERHEAD <= len(data):
        following = end + _FRAME_LENGTH.unpack_from(data, end)[0] + _FRAME_OVERHEAD
        if following > len(data):
            break
        end = following
    return end
