"""The one reader of a stored run. It picks the source for the run's format, and keeps it for the next look."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ignite_trackers.core.errors import as_shown, warn
from ignite_trackers.core.formatting import some_of
from ignite_trackers.runs.discovery import Location, has_events, what_is_in
from ignite_trackers.runs.event_source import EventSource
from ignite_trackers.runs.log_files import logs_in
from ignite_trackers.runs.log_source import LogSource
from ignite_trackers.runs.urls import fetch_run
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import split_location
from ignite_trackers.storage.history import History
from ignite_trackers.storage.jsonl_source import JsonlSource
from ignite_trackers.storage.manifest import faults_of_manifest
from ignite_trackers.storage.source import Budget, Rewritten, Source, Tail
from ignite_trackers.storage.status import faults_of_status


class RunReader:
    """Each `read` gives the run as it now stands, and parses only what was added since the last one.

    It begins again if the files were cut, moved or replaced. A run at a URL is fetched anew each time.

    Args:
        tail: start from the end, at a cost that doesn't depend on the run's length.

    Attributes:
        beginnings: how often it has begun. While that and the number of lines stay the same, nothing has changed.
    """

    def __init__(self, location: Location, tail: Tail | None = None) -> None:
        self._url, self._path = split_location(location)
        self._tail = tail
        self.beginnings = 0
        self._source: Source | None = None

    def read(self, most_bytes: int | None = None) -> History:
        """The next call may change the history that this one gives.

        Args:
            most_bytes: parse about so many new bytes at most, but at least one line or event. The history's `unread`
                says how many are left for further calls. Other trainers' logs and runs at a URL are read whole.
        """
        history = self._read_source(None if self._url else most_bytes)
        history.damage += _damage_of_small_files(history.folder)
        return history

    def _read_source(self, most_bytes: int | None) -> History:
        source = self._source
        self._source = None  # One that fails halfway can't go on.
        if source:
            with contextlib.suppress(Rewritten, FileNotFoundError):
                history = _read(source, most_bytes)
                self._source = source
                return history
        self.beginnings += 1
        bucket = fetch_run(self._url) if self._url else None
        path = bucket.folder if bucket else self._path
        if not path.exists():
            raise FileNotFoundError(f"There is no run at {bucket.url}." if bucket else f"There is no folder {path}.")
        source = _source_for(path, self._tail)
        history = _read(source, most_bytes)
        history.bucket = bucket
        self._source = None if bucket else source
        return history


def read_history(location: Location) -> History:
    """The whole run, with a warning for what is damaged."""
    history = RunReader(location).read()
    for sentence in history.damage:
        warn(sentence)
    return history


def _read(source: Source, most_bytes: int | None) -> History:
    budget = Budget(most_bytes)
    history = source.read(budget)
    history.unread = budget.unread
    history.settle()
    return history


def _damage_of_small_files(folder: Path) -> Iterator[str]:
    for name, faults_of in ((layout.MANIFEST, faults_of_manifest), (layout.STATUS, faults_of_status)):
        try:
            faults = faults_of(folder)
        except FileNotFoundError:  # Other loggers write neither.
            continue
        except (OSError, ValueError) as error:
            faults = [str(error)]
        if faults:
            yield f"{folder / name} is damaged: {some_of(list(dict.fromkeys(faults)))}. The rest was read."


def _source_for(path: Path, tail: Tail | None) -> Source:
    """Our own lines if there are any, else event files, and else another trainer's log."""
    if path.is_file():
        return _source_for_file(path, tail)
    folder = path
    ours = layout.metrics_path(folder)
    if layout.holds_our_lines(ours):
        return JsonlSource(ours, tail)
    # These may be another program's lines, or ours after an editor has saved them in another encoding.
    doubtful = next((JsonlSource(each, tail) for each in (ours, folder / layout.METRICS) if each.is_file()), None)
    if not has_events(folder):
        logs = [] if (folder / layout.MANIFEST).exists() else logs_in(folder).logs
        if len(logs) > 1:
            names = some_of([log.name for log in logs])
            raise ValueError(f"{folder} holds {len(logs)} logs: {names}. Name one, or use read_runs.")
        if logs:
            return LogSource(logs[0], folder)
        if doubtful is None:
            raise FileNotFoundError(as_shown(what_is_in(folder)))
        return doubtful
    try:
        if doubtful and not tail:
            doubtful.read()
    except ValueError as error:
        warn(f"Only the event files are read. {error}")
    return EventSource(folder, tail)


def _source_for_file(path: Path, tail: Tail | None) -> Source:
    if "tfevents" in path.name:
        return EventSource(path, tail)
    if layout.holds_our_lines(path) or layout.has_our_records(path):
        return JsonlSource(path, tail, with_parts=False)
    return LogSource(path, path)
