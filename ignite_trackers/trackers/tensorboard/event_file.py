"""TensorBoard's file format, and taking the replaced tail out of a run."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from ignite_trackers.storage.disk import safe_name, set_tail_aside
from ignite_trackers.storage.layout import EVENT_MARK, event_files

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_POSITION = "position "


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(event: Any) -> bytes:
    data = event.SerializeToString()
    length = _LENGTH.pack(len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def new_file_name(suffix: str) -> str:
    """TensorBoard reads files in the order of their names, so the time is in it to the nanosecond."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    writer = f"{safe_name(socket.gethostname())}.{os.getpid()}"
    return f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{writer}.{safe_name(EVENT_MARK + suffix)}"


def header(purge_from: int | None) -> bytes:
    """The start marker makes a Python loader that is already running forget the steps from `purge_from` on."""
    now = time.time()
    version = frame(Event(wall_time=now, file_version="brain.Event:2"))
    if purge_from is None:
        return version
    return version + frame(Event(wall_time=now, step=purge_from, session_log=SessionLog(status=SessionLog.START)))


def position_marker(position: float, step: int, wall_time: float) -> bytes:
    """Goes before an event whose position is not its step. No reader of TensorBoard's acts on it."""
    return frame(Event(wall_time=wall_time, step=step, session_log=SessionLog(msg=f"{_POSITION}{position}")))


def hide_after(folder: Path, position: float) -> dict[Path, int]:
    """Move the events after `position` off the end of each file. Gives the highest step left in each sub-run.

    TensorBoard's three readers treat its own purge marker in three ways, and the default one ignores it. They all
    agree about events that are not there.
    """
    highest: dict[Path, int] = {}
    for path in event_files(folder):
        cut = None
        kept_step = -1
        any_step = -1
        for offset, step, at in _positions(path):
            any_step = max(any_step, step)
            if at <= position:
                cut = None
                kept_step = any_step
            elif cut is None:
                cut = offset
        if cut is not None:
            set_tail_aside(path, cut)
        highest[path.parent] = max(highest.get(path.parent, -1), kept_step)
    return highest


def _positions(path: Path) -> Iterator[tuple[int, int, float]]:
    """The offset, step and position of each event with data, up to a torn end."""
    marked: tuple[int, float] | None = None
    with path.open("rb") as file:
        while True:
            offset = file.tell()
            length = file.read(_LENGTH.size)
            checksum = file.read(_CHECKSUM.size)
            if checksum != _checksum(length):
                return
            data = file.read(_LENGTH.unpack(length)[0])
            if file.read(_CHECKSUM.size) != _checksum(data):
                return
            event = Event.FromString(data)
            if event.session_log.msg.startswith(_POSITION):
                marked = offset, float(event.session_log.msg.removeprefix(_POSITION))
            elif event.WhichOneof("what") in ("summary", "graph_def"):
                start, position = marked or (offset, event.step)
                yield start, event.step, position
                marked = None
