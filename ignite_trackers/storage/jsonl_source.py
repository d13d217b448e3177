"""Our own format as a source: `metrics.jsonl` and the parts beside it."""

import contextlib
import math
from pathlib import Path

from ignite_trackers.storage.history import History
from ignite_trackers.storage.layout import part_paths
from ignite_trackers.storage.lines import LineFile
from ignite_trackers.storage.manifest import manifest_curves, manifest_fields
from ignite_trackers.storage.run_format import Line
from ignite_trackers.storage.source import Budget, Rewritten, Tail


class JsonlSource:
    """Puts the lines of the main file and of the parts, which jobs write beside it, into one order.

    A part's lines come after all lines of the launch that was running when the part began. Until the main file's next
    start shows that this launch is over, the part waits, and is added only to a copy of the history.
    """

    def __init__(self, path: Path, tail: Tail | None = None, with_parts: bool = True) -> None:
        self._main = LineFile(path, tail)
        self._tail = tail
        self._with_parts = with_parts
        self._parts: dict[Path, tuple[LineFile, list[Line]]] = {}
        self._placed: list[tuple[Path, int]] = []  # The parts that are in the history, and how many lines each had.
        self._last_start = -math.inf
        self._history = History(path.parent)
        self._with_waiting: tuple[object, History] | None = None  # A copy, and what it was made of.
        if tail:
            curves = manifest_curves(manifest_fields(path.parent))
            self._history.first_steps = {key: extent.first_step for key, extent in curves.items()}

    def read(self, budget: Budget | None = None) -> History:
        budget = budget or Budget()
        history = self._history
        parts = self._read_parts(budget) if self._with_parts else {}
        if self._placed != self._before_last_start(parts):
            raise Rewritten
        if parts and self._tail:  # A start long before the last records may have hidden a part's points.
            self._main.tail = self._tail._replace(starts=True)
        for line in self._main.new_lines(budget):
            if "start" in line and history.starts:
                self._last_start = max(self._last_start, line.get("time", 0))
                for path, count in self._before_last_start(parts)[len(self._placed) :]:
                    history.add_part(parts[path])
                    self._placed.append((path, count))
            history.add(line)
            self._with_waiting = None
        waiting = list(parts.values())[len(self._placed) :]
        if waiting and not budget.unread:
            history = self._copy_with(waiting)
        files = [*(file for file, _ in self._parts.values()), self._main]
        history.damage = [sentence for file in files for sentence in file.damage()]
        history.damage += [
            f"{path} is left out, since its first line doesn't say which run it belongs to."
            for path, lines in parts.items()
            if history.run_id and "start" not in lines[0]
        ]
        return history

    def _copy_with(self, waiting: list[list[Line]]) -> History:
        """A copy of the history with the waiting parts. Copying is slow, so it is kept until a line is added."""
        made_of = [(lines[0], len(lines)) for lines in waiting]
        if self._with_waiting is None or self._with_waiting[0] != made_of:
            history = self._history.copy()
            for lines in waiting:
                history.add_part(lines)
            self._with_waiting = (made_of, history)
        return self._with_waiting[1]

    def _read_parts(self, budget: Budget) -> dict[Path, list[Line]]:
        """The lines of each, the oldest part first."""
        known = self._parts
        self._parts = {}
        for path in part_paths(self._history.folder):
            file, lines = known.get(path) or (LineFile(path, self._tail, is_part=True), [])
            with contextlib.suppress(FileNotFoundError):  # Its launch may have moved the lines to the main file.
                lines += file.new_lines(budget)
                self._parts[path] = (file, lines)
        parts = [(path, lines) for path, (_, lines) in self._parts.items() if lines]
        return dict(sorted(parts, key=lambda part: _start_time(part[1])))

    def _before_last_start(self, parts: dict[Path, list[Line]]) -> list[tuple[Path, int]]:
        return [(path, len(lines)) for path, lines in parts.items() if _start_time(lines) < self._last_start]


def _start_time(lines: list[Line]) -> float:
    return float(lines[0].get("time", math.inf))
