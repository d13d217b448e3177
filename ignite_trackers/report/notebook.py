"""Curves that update in a notebook's cell, with no server."""

import time
from pathlib import Path
from typing import Any

from ignite_trackers.core.keys import Patterns, as_patterns, chosen_keys
from ignite_trackers.core.libraries import import_extra, require_extra
from ignite_trackers.core.record import Record
from ignite_trackers.report.plots import plot_run
from ignite_trackers.runs.data import RunData
from ignite_trackers.storage.history import History
from ignite_trackers.trackers.base import BaseTracker

_REST_PER_DRAWING = 20  # Drawing holds the interpreter, so it gets a twentieth of the time at most.


class NotebookTracker(BaseTracker):
    """Draws curves in the cell in which it is made, and redraws them as training goes. It needs the `plot` extra.

    Args:
        keys: glob patterns of the keys to draw; by default the losses, metrics and learning rates.

    Example:
        >>> logger = setup_tracking("runs/a", trainer, trackers=["jsonl", NotebookTracker("loss-*")])
        <IPython.core.display.Pretty object>
    """

    flush_secs = 1.0

    def __init__(self, keys: Patterns | None = None) -> None:
        require_extra("matplotlib", "plot")
        self._keys = None if keys is None else as_patterns(keys, "keys")
        self._display = import_extra("IPython.display", "plot")
        self._cell: Any = self._display.display(
            self._display.Pretty("Waiting for the first values..."), display_id=True
        )
        self._history = History(Path())
        self._drawn = 0
        self._next_drawing = 0.0

    def write(self, record: Record) -> None:
        if record.scalars:
            self._history.add({"step": record.step, "scalars": record.scalars})

    def flush(self) -> None:
        if time.monotonic() >= self._next_drawing:
            self.close()

    def close(self) -> None:
        if self._cell is None or self._drawn == len(self._history.lines):
            return
        began = time.monotonic()
        self._drawn = len(self._history.lines)
        if chosen_keys(self._history.scalars(), self._keys):
            self._cell.update(self._display.Image(plot_run(RunData(self._history), self._keys)._repr_png_()))
        self._next_drawing = time.monotonic() + _REST_PER_DRAWING * (time.monotonic() - began)
