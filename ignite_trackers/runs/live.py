"""Curves that update in a notebook's cell, with no server."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ignite_trackers.runs.plots import plot_runs
from ignite_trackers.runs.run import Run
from ignite_trackers.values.libraries import import_extra, require_extra
from ignite_trackers.values.record import Record

_REST_PER_DRAWING = 20  # Drawing holds the interpreter, so it gets a twentieth of the time at most.


class NotebookTracker:
    """Draws curves in the cell in which it is made, and redraws them as training goes. It needs the `plot` extra.

    Args:
        keys: glob patterns of the keys to draw; by default the losses, metrics and learning rates.

    Example:
        >>> logger = setup_tracking("runs/a", trainer, trackers=["jsonl", NotebookTracker("loss-*")])
        <IPython.core.display.Pretty object>
    """

    flush_secs = 1.0

    def __init__(self, keys: str | Iterable[str] | None = None) -> None:
        require_extra("matplotlib", "plot")
        self._keys = keys if keys is None or isinstance(keys, str) else list(keys)
        self._display = import_extra("IPython.display", "plot")
        self._cell: Any = self._display.display(
            self._display.Pretty("Waiting for the first values..."), display_id=True
        )
        self._run = Run(Path())
        self._drawn, self._next_drawing = 0, 0.0

    def write(self, record: Record) -> None:
        if record.scalars:
            self._run.take(len(self._run.lines) + 1, {"step": record.step, "scalars": record.scalars})

    def flush(self) -> None:
        if time.monotonic() >= self._next_drawing:
            self.close()

    def close(self) -> None:
        if self._cell is None or self._drawn == len(self._run.lines):
            return
        began, self._drawn = time.monotonic(), len(self._run.lines)
        if self._keys is None or any(self._run.select(self._keys)):
            self._cell.update(self._display.Image(plot_runs([self._run], self._keys)._repr_png_()))
        self._next_drawing = time.monotonic() + _REST_PER_DRAWING * (time.monotonic() - began)
