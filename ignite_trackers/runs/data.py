"""The curves, media and notes of a stored run, as they are after every resume."""

import functools
import re
import shutil
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.failures import failure_message
from ignite_trackers.core.finding import Finding
from ignite_trackers.runs.findings import all_findings, checked_kinds, stored_findings
from ignite_trackers.storage.disk import write_whole
from ignite_trackers.storage.epochs import epochs_at
from ignite_trackers.storage.history import History
from ignite_trackers.storage.run_format import OUTPUT_TAG
from ignite_trackers.storage.status import read_launches, status_of, that_trained


class RunData:
    """What plots and reports read. `Run` adds the methods that make them."""

    def __init__(self, history: History, with_hidden: bool = False) -> None:
        self.folder = history.folder
        self.location = history.bucket.url if history.bucket else str(history.path)
        self.run_id = history.run_id
        self.name = history.name
        self.config = history.config
        self._history = history
        self._judged = history.scalars()  # A restart would look like a spike, so findings never see hidden points.
        self._scalars = history.scalars_with_hidden() if with_hidden else self._judged
        self._with_hidden = with_hidden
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

    def has(self, key: str) -> bool:
        """Whether it has a scalar of that key."""
        return key in self._scalars

    @functools.cached_property
    def last_values(self) -> dict[str, float]:
        """That of each scalar, in the order in which the keys first came."""
        return {key: series.values[-1] for key, series in self._scalars.items()}

    @property
    def last_step(self) -> int:
        """The highest step that a curve has reached, or 0."""
        return max((series.steps[-1] for series in self._scalars.values()), default=0)

    @property
    def step_reached(self) -> int | None:
        """How far training got: the trainer's iteration, or a plain loop's step. None if nothing says."""
        launch = self.last_launch
        if launch.get("step") is None:
            return self.last_step if self._scalars else None
        # The status file is written only now and then, so the records may be further.
        lines = np.asarray(self._history.lines)
        newer = lines[np.asarray(self._history.times)[lines] > (launch["seen"] or 0)]
        return int(max(launch["step"], self._history.position, *(self._history.positions[line] for line in newer)))

    @property
    def last_seen(self) -> float | None:
        """The time of its last record or sign of life."""
        times = [self._history.times[series.lines[-1]] for series in self._scalars.values()]
        return max((each for each in (*times, self.last_launch.get("seen") or 0) if each > 0), default=None)

    @property
    def has_times(self) -> bool:
        """Other trainers' logs don't say when a row was written."""
        return self._history.launch is None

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
        positions = np.asarray(self._history.positions)[np.asarray(self._scalars[key].lines)]
        return epochs_at(np.floor(positions), [launch["epochs"] or [] for launch in that_trained(self.launches)])

    def step_at(self, iteration: int, key: str) -> float:
        """Where an iteration lies on a curve, whose steps may count something else."""
        series = self._scalars[key]
        iterations = np.floor(np.asarray(self._history.positions)[np.asarray(series.lines)])
        if np.median(np.abs(iterations - series.steps)) == 0 or (np.diff(iterations) < 0).any():
            return iteration
        return round(float(np.interp(iteration, np.append(0, iterations), np.append(0, series.steps))))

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
        return list(self._notes[name].values) if name in self._notes else []

    @functools.cached_property
    def launches(self) -> list[dict[str, Any]]:
        """Each with its `status`, `error`, `host`, `slurm_job`, `time`, and the last `step` and time it was `seen`."""
        if self._history.launch:
            return [self._history.launch]
        launches = read_launches(self.folder, self.run_id)
        return [{**launch, "status": status_of(launch)} for launch in launches]

    @property
    def last_launch(self) -> dict[str, Any]:
        """The last that trained, or an empty dict."""
        trained = that_trained(self.launches)
        return trained[-1] if trained else {}

    @property
    def status(self) -> str:
        """One of "running", "finished", "failed", "interrupted", "pruned" and "killed", or else "unknown"."""
        return str(self.last_launch.get("status", "unknown"))

    @property
    def error(self) -> dict[str, Any] | None:
        """The `type`, `message`, `traceback`, `rank` and `step` of the error that ended it, and perhaps `memory`."""
        return self.last_launch.get("error")

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Each with its `kind`, `message`, `step`, `key` and `rank`: the stored ones, and those in the curves."""
        return [finding._asdict() for finding in self._findings]

    @property
    def stored_findings(self) -> list[Finding]:
        """Those that monitors made while it trained."""
        return stored_findings(self._history)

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

    @property
    def damage(self) -> list[str]:
        """What couldn't be read."""
        return list(self._history.damage)

    @property
    def remarks(self) -> list[str]:
        """What was hidden, left out or decided in reading another logger's files."""
        answered = self._history.about_hidden() if self._with_hidden else []
        return [remark for remark in self._history.remarks if remark not in answered]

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
