"""Sends a stored run to another destination."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.record import Record
from ignite_trackers.media.stored import StoredMedia
from ignite_trackers.runs.data import RunData
from ignite_trackers.storage.history import History
from ignite_trackers.storage.layout import new_run_id
from ignite_trackers.storage.series import Series
from ignite_trackers.trackers.base import BaseTracker, RunInfo

Points = Iterable[tuple[str, Any]]


def stored_records(history: History, errors: ErrorReporter) -> Iterator[Record]:
    """The records that no later start has replaced, one at a time, with their media."""
    find_file = RunData(history).file
    scalars = history.scalars()
    media = history.media()

    def record_of(line: int, numbers: Points, entries: Points) -> Record:
        phase, partial, late, _ = history.shape(line)
        record = Record(history.steps[line], dict(numbers), phase=phase, partial=partial, late=late)
        position = history.positions[line]
        record.position = int(position) if position.is_integer() else position
        if not math.isnan(history.times[line]):
            record.time = history.times[line]
        for key, entry in entries:
            try:
                record.media[key] = StoredMedia(entry, find_file)
            except Exception as error:  # A stored file can be damaged in any way.
                errors.report(("replay", key), f"{key!r} at step {record.step} was left out: {describe(error)}")
        return record

    for line in history.lines:
        keys = history.shape(line).keys
        record = record_of(line, _in_order(scalars, keys, line), _in_order(media, keys, line))
        record.notes = dict(_in_order(history.notes, history.notes, line)) or None
        record.config = history.configs.get(line) if _has_trials(history) else None
        yield record
    # A destination takes each curve in the order of its steps, so those with points added later come last.
    for key, series in (*scalars.items(), *media.items()):
        for line, value in zip(series.lines, series.values, strict=True) if series.is_shuffled else ():
            point = [(key, value)]
            yield record_of(line, point, []) if isinstance(value, float) else record_of(line, [], point)


def _has_trials(history: History) -> bool:
    """Each call of `add_hparams` has its own settings, so they are sent as they were logged, and not merged."""
    return "trial" in history.notes


def _in_order(by_key: dict[str, Series], keys: Iterable[str], line: int) -> Points:
    """The values of that line which still count, and whose curves were logged in order."""
    for key in keys:
        series = by_key.get(key)
        if series and not series.is_shuffled:
            index = bisect.bisect_left(series.lines, line)
            if index < len(series.lines) and series.lines[index] == line:
                yield key, series.values[index]


def replay(history: History, tracker: BaseTracker, folder: Path, run_id: str | None = None) -> None:
    """On the caller's thread, so that a destination that fails raises."""
    from tqdm import tqdm

    errors = ErrorReporter()
    try:
        run = RunInfo(folder, folder, run_id or new_run_id(), history.name, None, errors)
        tracker.run_name = history.name or history.folder.name
        tracker.open_run(run)
        settings = [Record(0, config=history.config)] if history.config and not _has_trials(history) else []
        records = tqdm(stored_records(history, errors), total=len(history.lines), unit=" records", desc="Replaying")
        for count, record in enumerate(itertools.chain(settings, records)):
            if record.config:  # Release 0.1.0 masked nothing.
                record.config = run.masker.config(record.config)
                run.masker.announce()
            if record.notes and "environment" in record.notes:
                record.notes["environment"] = run.masker.environment(record.notes["environment"])
            if not record.is_empty():
                tracker.write(record)
            if record.media or count % 1000 == 0:
                tracker.flush()
        tracker.flush()
        status = RunData(history).status
        tracker.set_outcome({"killed": "interrupted", "running": "unknown"}.get(status, status), None)
    finally:
        tracker.close()
