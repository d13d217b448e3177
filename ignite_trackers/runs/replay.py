"""Sends a stored run to another destination."""

from collections.abc import Iterator
from pathlib import Path

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.record import Record
from ignite_trackers.media.stored import StoredMedia
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.history import History
from ignite_trackers.runs.lines import numbered_lines, parse
from ignite_trackers.storage.folder import new_run_id
from ignite_trackers.trackers.base import BaseTracker, RunInfo


def stored_records(history: History, errors: ErrorReporter) -> Iterator[Record]:
    """The records that no resume has replaced, one at a time, with their media."""
    visible = set(history.lines)
    find_file = RunData(history).file
    for number, text in numbered_lines(history.path):
        if number not in visible:
            continue
        line = parse(text)
        scalars = {key: value for key, value in line.get("scalars", {}).items() if history.shows(key, number)}
        record = Record(line["step"], scalars, phase=line.get("phase"), partial=bool(line.get("partial")))
        record.time = line.get("time", record.time)
        record.position = line.get("position", record.step)
        record.notes = line.get("notes")
        for key, entry in line.get("media", {}).items():
            try:
                if history.shows(key, number):
                    record.media[key] = StoredMedia(entry, find_file)
            except Exception as error:  # A stored file can be damaged in any way.
                errors.report(("replay", key), f"{key!r} of line {number} was left out: {describe(error)}")
        yield record


def replay(history: History, tracker: BaseTracker, folder: Path, run_id: str | None = None) -> None:
    """On the caller's thread, so that a destination that fails raises."""
    from tqdm import tqdm

    errors = ErrorReporter()
    try:
        run = RunInfo(folder, folder, run_id or new_run_id(), history.name, None, errors)
        tracker.open_run(run)
        if history.config:
            tracker.write(Record(0, config=run.masker.config(history.config)))  # Release 0.1.0 masked nothing.
            run.masker.announce()
        records = tqdm(stored_records(history, errors), total=len(history.lines), unit=" records", desc="Replaying")
        for count, record in enumerate(records):
            if record.notes and "environment" in record.notes:
                record.notes["environment"] = run.masker.environment(record.notes["environment"])
            tracker.write(record)
            if record.media or count % 1000 == 0:
                tracker.flush()
    finally:
        tracker.close()
