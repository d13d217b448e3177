"""What has been read of a run, without what later starts have replaced. Every format's source fills one."""

import bisect
import copy
import dataclasses
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ignite_trackers.storage.blocks import Blocks
from ignite_trackers.storage.bucket import Bucket
from ignite_trackers.storage.replacing import hidden_records
from ignite_trackers.storage.run_format import NOTHING, POINTS, TAILS, Line
from ignite_trackers.storage.series import Series


class Shape(NamedTuple):
    """What many lines have in common. `keys` are those of the scalars and the media."""

    phase: str | None
    partial: bool
    late: bool
    keys: tuple[str, ...]


class History:
    """Takes lines one at a time and numbers them from 0. Between any two, it shows the run as it then stands.

    Attributes:
        lines, starts: the numbers of the records that still count, and those of the starts.
        times, steps, positions: those of each line, by its number.
        position: that of the last record of a launch that trains.
        notes, configs: a series for each kind of note, and the settings of each line that has any.
        resumes: the steps after which training went on.
        damage: a sentence for each thing that couldn't be read.
        unread: the bytes that a read with a limit has left for the next one. It is 0 once the reader has caught up.
        path: the folder, or the one file in it that was read.
        remarks: a sentence for each choice that was made in reading another logger's files.
        launch: for a log with no status file, what the log itself says of its launch.
        hidden: the points that `rewind` took out of each curve.
        embedded: the media that lie inside event files, by a path.
        first_steps: where curves begin, for a source that has skipped the run's beginning.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder
        self.remarks: list[str] = []
        self.launch: dict[str, Any] | None = None
        self.hidden: dict[str, Series] = defaultdict(lambda: Series(array("d")))
        self._rewound_to: dict[int, None] = {}
        self.bucket: Bucket | None = None
        self.damage: list[str] = []
        self.unread = 0
        self.embedded: dict[str, bytes] = {}
        self.first_steps: dict[str, int] = {}
        self._forget()

    def _forget(self) -> None:
        self.run_id: str | None = None
        self.name: str | None = None
        self.config: dict[str, Any] = {}
        self.configs: dict[int, dict[str, Any]] = {}
        self.lines = array("q")
        self.starts: list[int] = []
        self.resumes: list[int] = []
        self.times = array("d")
        self.steps = array("q")
        self.positions = array("d")
        self.position = 0.0
        self.notes: dict[str, Series] = defaultdict(lambda: Series([]))
        self._blocks = Blocks()
        self._media: dict[str, Series] = defaultdict(lambda: Series([]))
        self._shapes: list[Shape] = []
        self._known_shapes: dict[tuple[Any, ...], Shape] = {}  # So that lines share them.
        self._reach: dict[int, float] = {}  # The highest position of each launch that has ended, by its end.
        self._trainers_starts: list[int] = []
        self._attached: dict[str, list[Line]] = {}
        self._replaces: str | None = None
        self._only_adds = False
        self._resume_is_open = False

    @property
    def _scalars(self) -> dict[str, Series]:
        return self._blocks.series()

    def scalars(self) -> dict[str, Series]:
        """A series for each key. It may change with the next line, so copy what you keep."""
        return self._shown(self._scalars)

    def media(self) -> dict[str, Series]:
        return self._shown(self._media)

    def shape(self, number: int) -> Shape:
        return self._shapes[number]

    def add(self, line: Line, is_part: bool = False) -> None:
        """Take a start or a record, in the form that it has in `metrics.jsonl`."""
        is_start = "start" in line
        if is_start:
            self._start(line["start"], is_part)
        number = len(self.times)
        step: int = 0 if is_start else line["step"]
        scalars = line.get("scalars", {})
        keys = tuple(scalars)
        form = (
            line.get("phase"),
            bool(line.get("partial")),
            bool(line.get("late")),
            keys + tuple(line.get("media", ())),
        )
        self._shapes.append(self._known_shapes.get(form) or self._known_shapes.setdefault(form, Shape(*form)))
        self.times.append(line.get("time", math.nan))
        self.steps.append(step)
        self.positions.append(line.get("position", step))
        if is_start:
            return
        self.lines.append(number)
        if not self._only_adds and "late" not in line:
            self.position = self.positions[number]
        if scalars:
            self._blocks.add(keys, scalars.values(), number, step)
            if self._resume_is_open:  # Without a trainer, its first point shows where it goes on.
                self._resume_is_open = False
                self.resumes.append(step - 1)
        if "notes" in line:
            _add_points(self.notes, line["notes"], number, step)
        if "media" in line:
            self._follow_renamed_files(line["media"])
            _add_points(self._media, line["media"], number, step)
        if "config" in line:
            self.configs[number] = line["config"]
            self.config = {**self.config, **line["config"], **(self.config if self._only_adds else {})}

    def add_numbers(self, shape: Shape, numbers: Sequence[float], step: int, time: float) -> None:
        """`add` for a record with nothing but a number for each key, in a format that has no starts."""
        number = len(self.times)
        self._shapes.append(shape)
        self.times.append(time)
        self.steps.append(step)
        self.positions.append(step)
        self.lines.append(number)
        self.position = step
        self._blocks.add(shape.keys, numbers, number, step)

    def settle(self) -> None:
        """Move the waiting numbers into their series. After that, reading changes nothing and is safe in threads."""
        self._blocks.series()

    def add_part(self, lines: list[Line]) -> None:
        """Take all lines of a part, which is a launch of its own."""
        start = lines[0].get("start", {})
        # A job that appends may have come before the run had its id.
        if start.get("run_id") == self.run_id or start.get("replaces") == NOTHING:
            self._end_launch()
            for line in self._without_stored_steps(lines) if start.get("replaces") == POINTS else lines:
                self.add(line, is_part=True)

    def rewind(self, key: str, step: int) -> None:
        """Drop a curve's points from `step` on, for a format in which nothing else marks a resume."""
        series = self._scalars[key]
        kept = bisect.bisect_left(series.steps, step)
        if kept == len(series.steps):
            return
        if kept and step not in self._rewound_to:
            self._rewound_to[step] = None
            self.resumes.append(step - 1)
        self.hidden[key].extend(series, kept)
        series.drop(range(kept, len(series.steps)))

    def about_hidden(self) -> list[str]:
        """A sentence, if `rewind` has hidden anything."""
        hidden = sum(len(series.steps) for series in self.hidden.values())
        if not hidden:
            return []
        total = hidden + sum(len(series.steps) for series in self._scalars.values())
        sentence = (
            f"In {self.path} the steps go back, as after a restart. What came later hides {hidden:,} of {total:,} "
            "points. To see them, give --with-hidden to show, report, compare or export, or with_hidden=True in Python."
        )
        return [sentence]

    def scalars_with_hidden(self) -> dict[str, Series]:
        """Also what `rewind` has hidden, in the order of logging."""
        scalars = self.scalars()
        for key, hidden in self.hidden.items():
            both = hidden.copy()
            both.extend(self._scalars[key])
            scalars[key] = both.sorted_by(both.lines)
        return scalars

    def hide_after(self, position: float) -> bool:
        """Hide what a resume from that position replaces in each launch so far. Gives whether there was anything."""
        count = len(self.lines)
        for began, ended in zip([0, *self.starts], [*self.starts, len(self.times)], strict=True):
            if self._reach.get(ended, math.inf) > position:
                self._hide(hidden_records(self._last_first(began, ended), position))
                self._reach[ended] = max(map(self.positions.__getitem__, self._between(began, ended)), default=0)
        return len(self.lines) < count

    def copy(self) -> "History":
        """One that can take more lines while this one stays as it is."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, (list, dict, array)):
                setattr(twin, name, copy.copy(value))
        twin._blocks = self._blocks.copy()
        for by_key in (twin._media, twin.notes):
            by_key.update({key: series.copy() for key, series in by_key.items()})
        twin._attached = {path: list(entries) for path, entries in self._attached.items()}
        return twin

    def _start(self, start: Line, is_part: bool) -> None:
        self._end_launch()
        if not is_part:
            if self.run_id not in (None, start["run_id"]):
                self._forget()
            self.run_id = start["run_id"]
        resume_after = start.get("resume_after")
        if resume_after is not None:
            self.hide_after(resume_after)
            self.position = min(self.position, resume_after)
            if self.starts:
                self.resumes.append(int(resume_after))
        self._replaces = start.get("replaces")
        self._only_adds = is_part or self._replaces == POINTS
        self._resume_is_open = self._replaces == TAILS and resume_after is None
        self.name = (self.name or start.get("name")) if self._only_adds else (start.get("name") or self.name)
        self.starts.append(len(self.times))
        if self._replaces is None:
            self._trainers_starts.append(len(self.times))

    def _between(self, began: int, ended: int) -> "array[int]":
        return self.lines[bisect.bisect_left(self.lines, began) : bisect.bisect_left(self.lines, ended)]

    def _last_first(self, began: int, ended: int) -> Iterator[tuple[float, bool, int]]:
        for number in reversed(self._between(began, ended)):
            yield self.positions[number], self._shapes[number].late, number

    def _hide(self, last_first: list[int]) -> None:
        if not last_first:
            return
        hidden = set(last_first)
        first = last_first[-1]
        last = last_first[0]
        # What a launch printed stays, since its last words say why it had to be resumed.
        notes = [series for name, series in self.notes.items() if name != "output"]
        for series in (*self._scalars.values(), *self._media.values(), *notes):
            series.drop(series.in_lines(hidden, first, last))
        span = slice(bisect.bisect_left(self.lines, first), bisect.bisect(self.lines, last))
        self.lines[span] = array("q", [number for number in self.lines[span] if number not in hidden])

    def _end_launch(self) -> None:
        """What the launch's points replace is now final."""
        for key, series in (*self._scalars.items(), *self._media.items()):
            replaced, series.is_shuffled = self._replaced(key, series)
            series.drop(replaced)
        self._replaces = None

    def _replaced(self, key: str, series: Series) -> tuple[list[int], bool]:
        if not self._replaces:
            return [], series.is_shuffled
        return series.replaced(self.starts[-1], self._replaces, self.first_steps.get(key, math.inf))

    def _shown(self, by_key: dict[str, Series]) -> dict[str, Series]:
        """The last launch may go on, so what it replaces is taken out of copies."""
        shown = {}
        for key, series in by_key.items():
            replaced, is_shuffled = self._replaced(key, series)
            series = dataclasses.replace(series, is_shuffled=is_shuffled).without(replaced)
            series = series.without(series.repeated(self._trainers_starts))
            if series.lines:
                shown[key] = series.sorted_by(series.steps) if is_shuffled else series
        return shown

    def _without_stored_steps(self, lines: list[Line]) -> list[Line]:
        """A part's lines without the points at steps that are stored. No notice has said that it replaces those."""
        lines = list(map(dict, lines))
        for name, by_key in (("scalars", self._scalars), ("media", self._media)):
            keys = {key for line in lines for key in line.get(name, ())}
            stored = {key: set(by_key[key].steps) for key in keys if key in by_key}
            for line in lines[1:]:
                line[name] = {k: v for k, v in line.get(name, {}).items() if line["step"] not in stored.get(k, ())}
        return lines

    def _follow_renamed_files(self, media: dict[str, Line]) -> None:
        """An attached file gives up its name to a newer version."""
        for entry in media.values():
            if entry["kind"] == "file" and "path" in entry:
                if entry.get("previous"):
                    for older in self._attached.pop(entry["path"], ()):
                        older["path"] = entry["previous"]
                self._attached.setdefault(entry["path"], []).append(entry)


def _add_points(by_key: dict[str, Series], values: dict[str, Any], number: int, step: int) -> None:
    for key, value in values.items():
        by_key[key].append(number, step, value)
