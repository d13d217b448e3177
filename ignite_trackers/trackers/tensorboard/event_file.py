"""TensorBoard's file format: writing it, and reading it forward and from the end."""

import io
import os
import re
import socket
import struct
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError as DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event as Event
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from ignite_trackers.storage.disk import safe_name
from ignite_trackers.storage.layout import EVENT_MARK
from ignite_trackers.storage.ownership import id_in_file_names

# A frame is a length, the length's checksum, an event, and the event's checksum.
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEAD = _LENGTH.size + _CHECKSUM.size
# The upper half of a length is zero, and an event begins with the number of its first field, the time.
_LIKELY_FRAME = re.compile(rb"(?=.{4}\x00{4}.{4}\x09)", re.DOTALL)
_CHUNK_BYTES = 2**15
_POSITION = "position "
_LATE = " late"
_MARKER = re.compile(rf"{_POSITION}(-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)({_LATE})?")
_PADDING_FIELD = b"\x7a"  # Bytes under the number 15, which `Event` doesn't use and all readers skip.
_PADDING_LENGTH_BYTES = 5


class StoredEvent(NamedTuple):
    """An event with data. Its frame is at `offset`, and that of its position's marker, if it has one, at `start`."""

    start: int
    offset: int
    frame: bytes
    position: float
    event: Any
    is_late: bool = False

    def tags(self) -> set[str]:
        return {value.tag for value in self.event.summary.value}


def _checksum(data: bytes) -> bytes:
    return _CHECKSUM.pack(_masked(google_crc32c.value(data)))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class ScalarEvents:
    """Serializes events that have the same keys. Putting the numbers into kept bytes is many times quicker."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        values = [{"tag": key, "simple_value": 0} for key in keys]
        summary = Event(summary={"value": values}).SerializeToString()
        # A number is the last four bytes of its value.
        sizes = np.array([Summary(value=[value]).ByteSize() for value in values])
        ends = len(summary) - sizes.sum() + sizes.cumsum()
        self._places = (ends[:, None] + np.arange(-4, 0)).ravel()
        self._summary = np.frombuffer(summary, np.uint8).copy()

    def serialize(self, wall_time: float, step: int, numbers: Iterable[float]) -> bytes:
        self._summary[self._places] = np.frombuffer(array("f", list(numbers)), np.uint8)
        head: bytes = Event(wall_time=wall_time, step=step).SerializeToString()
        return head + self._summary.tobytes()

    def pieces(self) -> tuple[bytes, ...]:
        """The bytes before each number, which are the same in all of these events."""
        summary = self._summary.tobytes()
        starts = self._places[::4].tolist()
        return tuple(summary[before + 4 : start] for before, start in zip([-4, *starts], starts, strict=False))


def frame(event: Any) -> bytes:
    return framed(event.SerializeToString())


def framed(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def padded_frame(event: Any, size: int) -> bytes:
    """A frame of exactly `size` bytes, to take the place of one that had at least one more value."""
    event.DiscardUnknownFields()  # An earlier padding.
    data = event.SerializeToString() + _PADDING_FIELD
    padding = size - _HEAD - len(data) - _PADDING_LENGTH_BYTES - _CHECKSUM.size
    length = [padding >> 7 * place & 0x7F | 0x80 for place in range(_PADDING_LENGTH_BYTES)]  # A varint of fixed size.
    length[-1] &= 0x7F
    return framed(data + bytes(length) + bytes(padding))


def new_file_name(run_id: str, suffix: str) -> str:
    """TensorBoard reads files in the order of their names, so the time is in it to the nanosecond."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    writer = f"{safe_name(socket.gethostname())}.{os.getpid()}.run-{id_in_file_names(run_id)}"
    return f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{writer}.{safe_name(EVENT_MARK + suffix)}"


def header(purge_from: int | None) -> bytes:
    """The start marker makes a Python loader that is already running forget the steps from `purge_from` on."""
    now = time.time()
    version = frame(Event(wall_time=now, file_version="brain.Event:2"))
    if purge_from is None:
        return version
    return version + frame(Event(wall_time=now, step=purge_from, session_log=SessionLog(status=SessionLog.START)))


def position_marker(position: float | None, step: int, wall_time: float, is_late: bool = False) -> bytes:
    """Goes before an event that is late, or whose position is not its step. No reader of TensorBoard's acts on it."""
    if position in (None, step) and not is_late:
        return b""
    text = f"{_POSITION}{step if position is None else position}{_LATE if is_late else ''}"
    return frame(Event(wall_time=wall_time, step=step, session_log=SessionLog(msg=text)))


def frames(content: bytes) -> Iterator[tuple[int, int, bytes | None]]:
    return frames_in(io.BytesIO(content), len(content))


def frames_in(file: BinaryIO, size: int) -> Iterator[tuple[int, int, bytes | None]]:
    """Where each begins and ends, and its event's bytes. Damage gives None, and a torn frame at the end nothing."""
    # Local names, since the look-ups for each event add up.
    length_at = _LENGTH.unpack_from
    checksum_at = _CHECKSUM.unpack_from
    crc_of = google_crc32c.value
    at = file.tell()
    while at + _HEAD + _CHECKSUM.size <= size:
        offset = at
        chunk = _chunk_at(file, offset, size)
        last = len(chunk) - _CHECKSUM.size
        start = _HEAD
        while start <= last:
            stop = start + length_at(chunk, start - _HEAD)[0]
            if stop > last or checksum_at(chunk, stop)[0] != _masked(crc_of(data := chunk[start:stop])):
                break
            end = offset + stop + _CHECKSUM.size
            yield at, end, data
            at = end
            start = end - offset + _HEAD
        if at == offset:  # Only a chunk's first frame is sure to be whole in it, so only that is judged.
            following = _next_frame(file, at + 1, size)
            if following is None:
                return
            yield at, following, None
            at = following


def _chunk_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """With the whole frame that begins there. A damaged length mustn't make it load the rest of a large file."""
    file.seek(offset)
    chunk = file.read(min(_CHUNK_BYTES, size - offset))
    length = chunk[: _LENGTH.size]
    frame_size = _HEAD + int.from_bytes(length, "little") + _CHECKSUM.size
    if len(chunk) < frame_size <= size - offset and chunk[_LENGTH.size : _HEAD] == _checksum(length):
        chunk += file.read(frame_size - len(chunk))
    return chunk


def _next_frame(file: BinaryIO, start: int, size: int) -> int | None:
    for offset in range(start, size, _CHUNK_BYTES):
        file.seek(offset)
        # The chunks overlap, since a frame's head may lie on the border.
        found = _first_frame(file.read(min(_CHUNK_BYTES + _HEAD, size - offset)))
        if found is not None:
            return offset + found
    return None


def events_backward(path: Path, is_wanted: Callable[[bytes], bool] = lambda _: True) -> Iterator[StoredEvent]:
    """The events with data, from the last to the first. Bytes that `is_wanted` refuses are not parsed."""
    found = None
    for chunk_offset, chunk in _chunks_backward(path):
        if found is None and not is_wanted(chunk):
            continue
        for at, end, data in reversed(list(frames(chunk))):
            offset = chunk_offset + at
            # The frame before a wanted event is looked at in any case, since it may be that event's marker.
            event = _parsed(data) if data and (found or is_wanted(data)) else None
            if found and event is not None and (marker := _MARKER.fullmatch(str(event.session_log.msg))):
                found = found._replace(start=offset, position=float(marker[1]), is_late=bool(marker[2]))
            if found:
                yield found
            has_data = event is not None and event.WhichOneof("what") in ("summary", "graph_def")
            found = StoredEvent(offset, offset, chunk[at:end], event.step, event) if event and has_data else None
    if found:
        yield found


def _parsed(data: bytes) -> Any:
    """None for bytes that were wrong before they got their checksum."""
    try:
        return Event.FromString(data)
    except DecodeError:
        return None


def _chunks_backward(path: Path) -> Iterator[tuple[int, bytes]]:
    """Runs of frames with their offsets. A frame has no trailer, so a chunk begins at its first valid length."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        size = _CHUNK_BYTES
        while end > 0:
            start = max(end - size, 0)
            file.seek(start)
            chunk = file.read(end - start)
            first = _first_frame(chunk) if start else 0
            if first is None:  # One event is larger than the chunk.
                size *= 2
                continue
            yield start + first, chunk[first:]
            end = start + first
            size = _CHUNK_BYTES


def _first_frame(chunk: bytes) -> int | None:
    """Where the first valid length lies."""
    for match in _LIKELY_FRAME.finditer(chunk):
        at = match.start()
        if chunk[at + _LENGTH.size : at + _HEAD] == _checksum(chunk[at : at + _LENGTH.size]):
            return at
    return None
