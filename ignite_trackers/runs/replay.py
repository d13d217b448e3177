"""Sends a stored run to another destination."""

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.record import Record
from ignite_trackers.media.stored import StoredMedia
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.history import History
from ignite_trackers.runs.series import Series
from ignite_trackers.storage.layout import new_run_id
from ignite_trackers.trackers.base import BaseTracker, RunInfo


def stored_records(history: History, errors: ErrorReporter) -> Iterator[Record]:
    """The records that no later start has replaced, one at a time, with their media."""
    find_file = RunData(history).file

    def add_media(record: Record, key: str, entry: dict[str, Any]) -> None:
        try:
            record.media[key] = StoredMedia(entry, find_file)
        except Exception as error:  # A stored file can be damaged in any way.
            errors.report(("replay", key), f"{key!r} at step {record.step} was left out: {describe(error)}")

    # A destination takes each curve in the order of its steps, so those with points added later come last.
    shuffled = [(key, each) for key, each in (*history.scalars.items(), *history.media.items()) if each.is_shuffled]
    blanks = {line: Record(0) for _, series in shuffled for line in series.lines}
    for number, line in history.visible_lines():
        record = Record(line["step"], phase=line.get("phase"), partial=line.get("partial", False))
        record.time = line.get("time", record.time)
        record.position = line.get("position", record.step)
        if number in blanks:
            blanks[number] = copy.deepcopy(record)
        record.notes = line.get("notes")
        if _has_trials(history):
            record.config = line.get("config")
        record.scalars = dict(_in_order(history.scalars, line["scalars"], number))
        for key, entry in _in_order(history.media, line.get("media", {}), number):
            add_media(record, key, entry)
        yield record
    for key, series in shuffled:
        for number, value in zip(series.lines, series.values, strict=True):
            record = copy.deepcopy(blanks[number])
            if isinstance(value, float):
                record.scalars[key] = value
            else:
                add_media(record, key, value)
            yield record


def _has_trials(history: History) -> bool:
    """Each call of `add_hparams` has its own settings, so they are sent as they were logged, and not merged."""
    return "trial" in history.notes


def _in_order(by_key: dict[str, Series], keys: Iterable[str], line: int) -> Iterator[tuple[str, Any]]:
    """The values of that line which are part of the run, and whose curves were logged in order."""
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
        tracker.run_name = history.name or history.path.parent.name
        tracker.open_run(run)
        settings = [Record(0, config=history.config)] if history.config and not _has_trials(history) else []
        records = tqdm(stored_records(history, errors), total=len(history.lines), unit=" records", desc="Replaying")
        for count, record in enumerate(itertools.chain(settings, records)):
            if record.config:  # Release 0.1.0 masked nothing.
                record.config = run.masker.config(record.config)
                run.masker.announce()
            if record.notes and "environment" in record.notes:
                record.notes["environment"] = run.masker.environment(record.notes["environment"])
            tracker.write(record)
            if record.media or count % 1000 == 0:
                tracker.flush()
        tracker.flush()
        status = RunData(history).status
        tracker.set_outcome({"killed": "interrupted", "running": "unknown"}.get(status, status), None)
    finally:
        tracker.close()
