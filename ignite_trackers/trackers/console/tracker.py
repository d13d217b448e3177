"""The console destination: a progress bar where someone is watching, and plain lines in a log file."""

import contextlib
import sys
import time
from typing import Any, TextIO

from ignite_trackers.core import printed
from ignite_trackers.core.formatting import clock_time, encodable, printable
from ignite_trackers.core.record import Progress, Record
from ignite_trackers.core.streams import WIDTH_OF_A_NOTEBOOK, dated_in_a_file, is_terminal, open_bars, watched_width
from ignite_trackers.trackers.base import BaseTracker
from ignite_trackers.trackers.console import cells
from ignite_trackers.trackers.console.columns import Cell, Columns, fitted, wrapped

_REMINDER_SECONDS = 600
_BAR_WIDTH = 16
_LEAST_ROOM_FOR_A_BAR = 75
_OUTCOMES = {"finished": "Finished", "failed": "Failed", "interrupted": "Interrupted", "pruned": "Pruned"}


class ConsoleTracker(BaseTracker):
    """Shows the trainer's position, means, times, throughput and ETA, and a line for each evaluation.

    The first line gives the folder and whether the run is resumed, and the last how it ended. In a file, each line
    begins with the time.

    Args:
        stream: by default standard output.
        bar: whether the trainer gets a bar in place of lines; by default on a terminal and in a notebook.

    Example:
        >>> with TrackerLogger("runs/a", [ConsoleTracker(bar=False), "jsonl"]) as logger:
        ...     logger.log({"loss": 0.5, "lr": 2.5e-8}, step=1)
        2...  New run in runs/a
        2...  step 1        loss 0.5        lr 2.5e-08
        2...  Finished at step 1 after 0:00:...
    """

    flush_secs = 0

    def __init__(self, stream: TextIO | None = None, *, bar: bool | None = None) -> None:
        self._own_stream = stream
        self._use_bar = bar
        self._bar: Any = None
        self._columns = Columns()
        self._latest: list[Cell] = []
        self._metrics_shown: set[tuple[int, str]] = set()
        self._began = self._reminded_at = time.monotonic()
        self._made_at: float | None = time.time()
        self._step: int | None = None
        self._failure = ""
        self._status: str | None = None

    @property
    def _stream(self) -> TextIO:
        return self._own_stream or sys.stdout

    def wants_progress(self) -> bool:
        if self._use_bar is None:
            self._use_bar = watched_width(self._stream) is not None
        return self._use_bar

    def show_start(self, message: str) -> None:
        # The first line comes only with the first record, and must not seem to be later than that.
        self._print(self._shown(message), self._made_at or time.time())
        self._made_at = None

    def write(self, record: Record) -> None:
        progress = record.progress
        values = cells.values(record)
        is_training = progress is not None and progress.phase == record.phase and bool(record.scalars)
        if is_training:
            self._step = record.step
        elif record.scalars and progress is None:  # A plain loop may log some of its curves by epoch.
            self._step = max(record.step, self._step or 0)
        if progress and is_training and self.wants_progress():
            self._latest = cells.on_the_bar(self._latest, values)
            self.show_progress(progress)
        elif progress and is_training:
            if not self._is_a_repeat(record, values, progress):
                self._print_values(record, [*cells.position(record, True), *values, *cells.pace(progress, values)])
        elif values:
            self._print_values(record, [*cells.position(record, False), *values])
        for finding in (record.notes or {}).get("findings", ()):
            if finding["kind"] == "failed":  # Unlike the error itself, it has its secrets masked.
                self._failure = finding["message"]
        if progress and progress.dashboard and time.monotonic() - self._reminded_at > _REMINDER_SECONDS:
            self._reminded_at = time.monotonic()
            self._say(f"TensorBoard is at {progress.dashboard}")

    def _is_a_repeat(self, record: Record, values: list[Cell], progress: Progress) -> bool:
        """A metric that is computed every few iterations gets a line only once in each window and epoch."""
        if not all(key.startswith("metrics-") for key in record.scalars):
            self._metrics_shown.clear()
            return False
        shown = {(progress.epoch, cell.name) for cell in values}
        is_repeat = bool(shown) and shown <= self._metrics_shown
        self._metrics_shown |= shown
        return is_repeat

    def show_progress(self, progress: Progress) -> None:
        if self._bar is None:
            # Before the bar is made, since tqdm holds on to the stream's `write`.
            with contextlib.suppress(AttributeError, TypeError):  # A stream that takes no attribute prints as it did.
                printed.listen(self._on_printed_line)
            self._bar = _new_bar(self._stream)
            open_bars[id(self._bar)] = self._bar
        room = (watched_width(self._stream) or WIDTH_OF_A_NOTEBOOK) - 1  # In the last column, the cursor would wrap.
        parts = [f"{progress.phase} {cells.epoch(progress).text}", _gauge(progress, self._stream, room)]
        parts += [cell.text for cell in (*cells.pace(progress, self._latest), *self._latest)]
        self._bar.set_description_str(fitted(list(map(self._shown, parts)), room))

    def _on_printed_line(self, line: str) -> None:
        """The line is of no use here. While anything listens, what others print or log goes above the bar."""

    def flush(self) -> None:
        self._stream.flush()

    def set_outcome(self, status: str, error: BaseException | None) -> None:
        self._status = status

    def close(self) -> None:
        bar = self._bar
        self._bar = None
        if bar is not None:
            printed.stop_listening(self._on_printed_line)
            open_bars.pop(id(bar), None)
            bar.close()
        if self._status:
            self._say(self._outcome(self._status))
            self._status = None
            self.flush()

    def _outcome(self, status: str) -> str:
        after = f"after {clock_time(time.monotonic() - self._began)}"
        if status == "failed" and self._failure:
            return f"Failed {after}: {self._failure}"
        at = "" if self._step is None else f" at step {self._step}"
        if status in _OUTCOMES:
            return f"{_OUTCOMES[status]}{at} {after}"
        return f"Ended{at} {after}, with the outcome unknown: the logger was never closed"

    def _shown(self, text: str) -> str:
        return encodable(printable(text), self._stream)

    def _print_values(self, record: Record, row: list[Cell]) -> None:
        row = [cell._replace(text=self._shown(cell.text)) for cell in row]
        # Without a handler's tag, the first key tells a line of training from one of validation.
        parts = self._columns.line_up(record.phase or tuple(record.scalars)[:1], row)
        for line in wrapped(parts, watched_width(self._stream) if is_terminal(self._stream) else None):
            self._print(line, record.time)

    def _say(self, message: str) -> None:
        """A terminal wraps it, so that a path or an address can be copied whole."""
        self._print(self._shown(message), time.time())

    def _print(self, line: str, at: float) -> None:
        line = dated_in_a_file(line, self._stream, at)
        if self._bar is None:
            self._stream.write(line + "\n")
        else:
            self._bar.write(line, file=self._stream)


def _gauge(progress: Progress, stream: TextIO, room: int) -> str:
    done = progress.iteration
    total = progress.total
    if not total:
        return str(done)
    share = min(done / total, 1)
    count = f"{done:{len(str(total))}}/{total}"
    if room < _LEAST_ROOM_FOR_A_BAR:  # The loss needs the room more.
        return f"{share:4.0%} {count}"
    width = min(_BAR_WIDTH, room // 10)
    block = "█" if encodable("█", stream) == "█" else "#"
    return f"{share:4.0%}|{block * int(share * width):{width}}| {count}"


def _new_bar(stream: TextIO) -> Any:
    """Through tqdm, which keeps other bars and our notices from writing into its line."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # No thread that would outlive the logger.

    return Bar(file=stream, dynamic_ncols=is_terminal(stream), bar_format="{desc}")
