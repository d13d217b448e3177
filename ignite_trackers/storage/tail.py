"""Reads the end of `metrics.jsonl`, at a cost that doesn't depend on the file's length."""

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 2**16


def chunks_backward(path: Path, end: int | None = None) -> Iterator[bytes]:
    """Runs of whole lines, from the last one before `end` to the first."""
    with path.open("rb") as file:
        size_of_file = file.seek(0, os.SEEK_END)
        end = size_of_file if end is None else min(end, size_of_file)
        size = _CHUNK_BYTES
        while end > 0:
            start = max(end - size, 0)
            file.seek(start)
            chunk = file.read(end - start)
            first_line = chunk.find(b"\n", 0, -1) + 1 if start else 0
            if start and not first_line:  # One line is longer than the chunk.
                size *= 2
                continue
            yield chunk[first_line:]
            end = start + first_line


def lines_backward(
    path: Path, names: Collection[Any] | None = None, end: int | None = None
) -> Iterator[dict[str, Any]]:
    """The lines that can be read, from the last to the first. With `names`, only those that mention one of them.

    The caller may take names out as it finds them, and the search ends when none is left.
    """
    quoted = {name: json.dumps(name).encode() for name in names or ()}

    def is_wanted(text: bytes) -> bool:
        return names is None or any(quoted[name] in text for name in names)

    for chunk in chunks_backward(path, end):
        if names is not None and not names:
            return
        if is_wanted(chunk):
            yield from filter(None, map(parse_or_none, filter(is_wanted, reversed(chunk.splitlines()))))


def parse_or_none(text: bytes) -> dict[str, Any] | None:
    """A start or a record, checked only as far as a writer relies on it. It is for `read_run` to name damage."""
    try:
        line = json.loads(text)
        if "start" in line:
            float(line["start"].get("resume_after") or 0)
        else:
            line["position"] = float(line.get("position", line["step"]))
            line["step"] = int(line["step"])
            line["keys"] = [*line.get("scalars", {}), *line.get("media", {})]
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None
    return dict(line)
