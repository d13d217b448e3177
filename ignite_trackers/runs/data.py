"""The curves, media and notes of a stored run, as they are after every resume."""

import bisect
from array import array
from pathlib import Path
from typing import Any

from ignite_trackers.runs.history import History


class RunData:
    """What plots and reports read. `Run` adds the methods that make them."""

    def __init__(self, history: History) -> None:
        self.folder = history.path.parent
        self.run_id = history.run_id
        self.name = history.name
        self.config = history.config
        self._history = history
        self._scalars = history.scalars
        self._notes = history.notes

    def keys(self) -> list[str]:
        """The keys of the scalars, sorted."""
        return sorted(self._scalars)

    def scalars(self, key: str) -> list[tuple[int, float]]:
        """`(step, value)` in the order in which they were logged. Points that were added later are sorted in."""
        steps, values = self.curve(key)
        return list(zip(steps, values, strict=True))

    def curve(self, key: str) -> tuple["array[int]", "array[float]"]:
        """The steps and the values as two compact arrays."""
        if key not in self._scalars:
            known = self.keys()
            raise KeyError(f"{key!r} is not a scalar of this run. It has {known[:20]}{' and more' * (len(known) > 20)}")
        return self._scalars[key].steps, self._scalars[key].values

    @property
    def media(self) -> dict[str, list[tuple[int, dict[str, Any]]]]:
        """`(step, entry)` for each key. An entry has the `kind`, and the value itself or its `path` in the folder."""
        media = self._history.media
        return {key: list(zip(series.steps, series.values, strict=True)) for key, series in media.items()}

    def _noted(self, name: str) -> list[Any]:
        return list(self._notes[name].values) if name in self._notes else []

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Each with its `kind`, `message`, `step`, `key` and `rank`. What a resumed run found again is left out."""
        findings: list[dict[str, Any]] = []
        first_found_in: dict[str, int] = {}
        series = self._notes.get("findings")
        if series is None:
            return findings
        for line, noted in zip(series.lines, series.values, strict=True):
            start = bisect.bisect(self._history.starts, line)
            for entry in noted:
                finding = {name: entry.get(name) for name in ("kind", "message", "step", "key", "rank")}
                # A spike or a NaN is an incident at one step. The other kinds are conditions that last.
                step = finding["step"] if finding["kind"] in ("spike", "nonfinite") else None
                identity = repr([finding["kind"], finding["key"], step])
                if first_found_in.setdefault(identity, start) == start and finding not in findings:
                    findings.append(finding)
        return findings

    @property
    def environment(self) -> dict[str, Any]:
        """The command, git commit, versions and hardware of the run's latest start."""
        return dict(*self._noted("environment")[-1:])

    @property
    def seconds(self) -> dict[str, float]:
        """Where the trainer's time went, in all. The parts other than `step/…` add up to `wall`."""
        totals: dict[str, float] = {}
        for window in self._noted("seconds"):
            for part, seconds in window.items():
                totals[part] = totals.get(part, 0.0) + seconds
        return totals

    def file(self, relative: str) -> Path:
        """The file that an entry names. A path or a link that leads out of the run's folder is refused."""
        path = (self.folder / relative).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ValueError(f"{relative!r} lies outside the run's folder")
        if not path.is_file():
            raise FileNotFoundError(f"{relative!r} is missing from the run's folder")
        return path
