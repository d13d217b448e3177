"""Follows the runs of a served page. It reads only when a page asks, so a server that nobody looks at costs nothing."""

import itertools
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.errors import as_shown, describe
from ignite_trackers.report.page.overview import Options, describe_run, describe_sweep
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.discovery import Location, find_runs
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.storage.status import read_launches, status_of

_BYTES_OF_A_SLICE = 2**21
_SECONDS_OF_A_FIRST_POLL = 0.1  # Then the page has something to draw.
_SECONDS_OF_A_POLL = 0.5
_REST_PER_SECOND_OF_WORK = 3
_REST_AT_A_URL = 30.0  # Such a run is fetched anew each time.


class _LiveRun:
    """`data` is None until it has been read, and while it can't be. Then `error` says why."""

    def __init__(self, location: str, options: Options) -> None:
        self.location = location
        self.data: RunData | None = None
        self.summary: dict[str, Any] = {}
        self.error: str | None = None
        self.is_reading = True
        self.next_look = 0.0
        self._options = options
        self._reader = RunReader(location)
        self._signs: object = None

    def look(self, until: float) -> bool:
        """Read what is new, but no further than the time allows. Gives whether anything changed."""
        try:
            return self._read(until)
        except Exception as error:  # Files can be damaged in any way, and may be whole at the next look.
            is_explained = isinstance(error, (OSError, ValueError))
            self.error = str(error) if is_explained else f"{self.location} can't be read: {describe(error)}"
            self.data = self._signs = None
            self.is_reading = False
            self.next_look = time.monotonic() + _rest(self.location, 0.5)
            return True

    def _read(self, until: float) -> bool:
        history = self._reader.read(_BYTES_OF_A_SLICE)
        while history.unread and time.monotonic() < until:
            history = self._reader.read(_BYTES_OF_A_SLICE)
        began = time.monotonic()
        launches = [history.launch] if history.launch else read_launches(history.folder, history.run_id)
        endings = [(launch["step"], launch["epochs"], status_of(launch)) for launch in launches]
        notes = [*history.damage, *history.remarks]
        signs = (self._reader.beginnings, len(history.times), history.unread, endings, notes)
        is_changed = signs != self._signs
        if is_changed:
            self._signs = signs
            self.error = None
            self.is_reading = history.unread > 0
            self.data = RunData(history, self._options.with_hidden)
            self.summary = describe_run(self.data, self._options, is_read=not self.is_reading)
        now = time.monotonic()
        self.next_look = now if self.is_reading else now + _rest(self.location, now - began)
        return is_changed


def _rest(location: Location, seconds_of_work: float) -> float:
    """A large run is looked at less often, so that the server leaves the processor to the training."""
    return _REST_AT_A_URL if "://" in str(location) else _REST_PER_SECOND_OF_WORK * seconds_of_work


class LiveRuns:
    """Each part of what the page shows has the number of the change that it last had. It takes one caller at a time."""

    def __init__(self, locations: Sequence[Location], options: Options) -> None:
        self._locations = locations
        self._options = options
        self._runs: dict[str, _LiveRun] = {}
        self._about_search: list[str] = []
        self._next_search = 0.0
        self._id = secrets.token_hex(4)  # A page may have got its cursor from an earlier server on this port.
        self._changes = itertools.count(1)
        self._changed_at: dict[str, int] = {}
        self._sweep = describe_sweep([], options)
        self._sweep_signs: object = []
        self._sweep_changed_at = next(self._changes)

    def run(self, location: str) -> RunData:
        """By the name that the page has for it. No other name leads to a file."""
        for run in self._runs.values():
            if run.data and run.data.location == location:
                return run.data
        raise LookupError(f"There is no run {location!r}.")

    def poll(self, cursor: str) -> dict[str, Any]:
        """What has changed since the answer that gave the `cursor`."""
        server, _, number = cursor.partition("-")
        since = int(number) if server == self._id else 0
        self.refresh(_SECONDS_OF_A_POLL if cursor else _SECONDS_OF_A_FIRST_POLL)
        runs = self._runs.values()
        return {
            "cursor": f"{self._id}-{next(self._changes)}",
            "sweep": self._sweep if self._sweep_changed_at > since else None,
            "runs": {
                run.data.location: run.summary for run in runs if run.data and self._changed_at[run.location] > since
            },
            "reading": sum(run.is_reading for run in runs),
            "notices": self.notices(),
        }

    def notices(self) -> list[str]:
        has_runs = any(run.data or run.is_reading for run in self._runs.values())
        opening = "A folder was skipped." if has_runs else "There is no run yet, and the page waits for one."
        errors = [f"{opening} {run.error}" for run in self._runs.values() if run.error]
        return list(map(as_shown, [*errors, *self._about_search]))

    def refresh(self, seconds: float) -> None:
        if time.monotonic() >= self._next_search:
            self._search()
        until = math.inf
        # Those that are followed come first, so that a long first reading doesn't hold up a run that is training.
        for run in sorted(self._runs.values(), key=lambda run: (run.is_reading, run.next_look)):
            now = time.monotonic()
            if run.is_reading:
                if now >= until:
                    break
                until = min(until, now + seconds)
            if now >= run.next_look and run.look(min(until, now + seconds)):
                self._changed_at[run.location] = next(self._changes)
        shown = [run.data for run in self._runs.values() if run.data]
        signs = [(run.location, run.name, run.config, run.keys()) for run in shown]
        if signs != self._sweep_signs:
            self._sweep = describe_sweep(shown, self._options)
            self._sweep_signs = signs
            self._sweep_changed_at = next(self._changes)

    def _search(self) -> None:
        began = time.monotonic()
        self._about_search = []
        try:
            found = find_runs(self._locations, self._about_search.append)
        except OSError as error:  # As when a bucket is out of reach. The runs that are known stay.
            self._about_search.append(str(error))
        else:
            self._runs = {each: self._runs.get(each) or _LiveRun(each, self._options) for each in found}
        now = time.monotonic()
        self._next_search = now + max(_rest(location, now - began) for location in self._locations)
