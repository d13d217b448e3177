"""All that a stored run holds beyond its state: its findings, media and notes, and other axes for its curves."""

import functools
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.failures import failure_message
from ignite_trackers.core.finding import Finding
from ignite_trackers.runs.curves import iterations_of, step_on_curve
from ignite_trackers.runs.findings import all_findings, checked_kinds
from ignite_trackers.runs.state import RunState
from ignite_trackers.storage.disk import write_whole
from ignite_trackers.storage.epochs import epochs_at
from ignite_trackers.storage.run_format import OUTPUT_TAG
from ignite_trackers.storage.status import that_trained


class RunData(RunState):
    """What plots and reports read. `Run` adds the methods that make them."""

    def x_values(self, key: str, x: str) -> Any:
        """For each point of `key`: its "step", its "time" without the gaps between launches, or another key."""
        steps = np.asarray(self.curve(key)[0])
        if x == "time":
            if not self.has_times:
                raise ValueError(f'{self.location} has no times of its rows. Give "step" or one of its keys as x.')
            return self._elapsed[np.asarray(self._scalars[key].lines)]
        return steps if x == "step" else np.interp(steps, *self.curve(x))

    def epochs_at(self, key: str) -> Any:
        """For each point of `key`, how many epochs were done. None if no launch says how long they are."""
        iterations = iterations_of(self._scalars[key], self._history.positions)
        return epochs_at(iterations, [launch["epochs"] or [] for launch in that_trained(self.launches)])

    def step_at(self, iteration: int, key: str) -> int:
        """Where an iteration lies on a curve, whose steps may count something else."""
        return step_on_curve(iteration, self._scalars[key], self._history.positions)

    @functools.cached_property
    def _elapsed(self) -> Any:
        """By line. What a resume has replaced took no time."""
        lines = np.asarray(self._history.lines)
        times = np.asarray(self._history.times)
        starts = self._history.starts
        if not starts:  # As with event files, which may have been written side by side.
            return np.nan_to_num(times - np.fmin.reduce(times))
        launches = np.searchsorted(starts, lines)
        began = times[np.asarray([0, *starts])[launches]]
        before = np.where(np.diff(launches, prepend=-1) > 0, began, np.roll(times[lines], 1))
        elapsed = np.zeros(len(times))
        elapsed[lines] = np.nan_to_num(times[lines] - before).clip(0).cumsum()
        return elapsed

    @property
    def media(self) -> dict[str, list[tuple[int, dict[str, Any]]]]:
        """`(step, entry)` for each key. An entry has the `kind`, and the value itself or its `path` in the folder."""
        media = self._history.media()
        return {key: list(zip(series.steps, series.values, strict=True)) for key, series in media.items()}

    def _noted(self, name: str) -> list[Any]:
        notes = self._history.notes
        return list(notes[name].values) if name in notes else []

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Each with its `kind`, `message`, `step`, `key` and `rank`: the stored ones, and those in the curves."""
        return [finding._asdict() for finding in self._findings]

    @functools.cached_property
    def _findings(self) -> list[Finding]:
        was_watched = any("spike" in kinds for kinds in self._noted("checked"))
        findings = all_findings(self._judged, self._history.positions, self.stored_findings, was_watched)
        findings = [finding for finding in findings if finding.kind not in self.ignored]
        if self.status == "failed":
            error = self.error or {}
            findings.append(Finding("failed", failure_message(error), error.get("step"), None, error.get("rank")))
        return findings

    @property
    def stacks(self) -> list[dict[str, Any]]:
        """Each rank's `rank`, `phase`, `iteration`, `line` and `stack` at the last stall."""
        noted = self._noted("stacks")
        return list(noted[-1]) if noted else []

    @property
    def output(self) -> str:
        """What its launches printed, if they were started with `capture_output=True`."""
        as_blocks = (re.sub(r"(?m)^    ", "", entry.get("text", "")) for _, entry in self.media.get(OUTPUT_TAG, ()))
        return "".join(self._noted("output") or as_blocks)

    @property
    def checked(self) -> list[str]:
        """The kinds of finding that were looked for."""
        kinds = checked_kinds(self._judged, (kind for kinds in self._noted("checked") for kind in kinds))
        return [kind for kind in kinds if kind not in self.ignored]

    @property
    def ignored(self) -> list[str]:
        """The kinds of finding that `ignore_findings` had left unchecked."""
        return list(dict.fromkeys(kind for kinds in self._noted("ignored") for kind in kinds))

    @property
    def model(self) -> list[dict[str, Any]]:
        """Its parts, each with its `module`, its number of `parameters` and their `state`, such as "frozen"."""
        noted = self._noted("model")
        return list(noted[-1]) if noted else []

    @property
    def resumes(self) -> list[int]:
        """The steps after which training was resumed."""
        return list(self._history.resumes)

    def hidden_curve(self, key: str) -> list[tuple[int, float]]:
        """The points of a scalar that a restart in another logger's files hides."""
        hidden = None if self._with_hidden else self._history.hidden.get(key)
        return list(zip(hidden.steps, hidden.values, strict=True)) if hidden else []

    @property
    def environment(self) -> dict[str, Any]:
        """The command, git commit, versions and hardware of the run's latest start."""
        noted = self._noted("environment")
        return dict(noted[-1]) if noted else {}

    @property
    def seconds(self) -> dict[str, float]:
        """Where the trainer's time went, in all. The entries other than `step/…` add up to `wall`."""
        totals: dict[str, float] = {}
        for window in self._noted("seconds"):
            for activity, seconds in window.items():
                totals[activity] = totals.get(activity, 0.0) + seconds
        return totals

    @functools.cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="ignite-trackers-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def file(self, relative: str) -> Path:
        """The file that an entry names. A path or a link that leads out of the run's folder is refused."""
        if relative in self._history.embedded:
            write_whole(self._scratch / relative, self._history.embedded[relative])
            return self._scratch / relative
        path = (self.folder / relative).resolve()
        if not path.is_relative_to(self.folder.resolve()):
            raise ValueError(f"{relative!r} lies outside the run's folder")
        if self._history.bucket and not path.is_file():
            self._history.bucket.fetch(path.relative_to(self.folder).as_posix())
        if not path.is_file():
            raise FileNotFoundError(f"{relative!r} is missing from the run's folder")
        return path
