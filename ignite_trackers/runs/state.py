"""How a stored run stands. It is all that `ls` and `watch` show, and needs no NumPy, which is slow to import."""

import functools
import os
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from ignite_trackers.core.finding import Finding
from ignite_trackers.runs.stored_findings import stored_findings
from ignite_trackers.storage.history import History
from ignite_trackers.storage.status import read_launches, status_of, that_trained

AnyRun = TypeVar("AnyRun", bound="RunState")


class RunState:
    """A run's curves, as they are after every resume, its status and its progress. `RunData` adds the rest."""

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

    @functools.cached_property
    def step_reached(self) -> int | None:
        """How far training got: the trainer's iteration, or a plain loop's step. None if nothing says."""
        launch = self.last_launch
        if launch.get("step") is None:
            return self.last_step if self._scalars else None
        # The status file is written only now and then, so the records may be further.
        history = self._history
        seen = launch["seen"] or 0
        newer = (history.positions[line] for line in history.lines if history.times[line] > seen)
        return int(max(launch["step"], history.position, *newer))

    @property
    def last_seen(self) -> float | None:
        """The time of its last record or sign of life."""
        times = [self._history.times[series.lines[-1]] for series in self._scalars.values()]
        return max((each for each in (*times, self.last_launch.get("seen") or 0) if each > 0), default=None)

    @property
    def has_times(self) -> bool:
        """Other trainers' logs don't say when a row was written."""
        return self._history.launch is None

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
    def stored_findings(self) -> list[Finding]:
        """Those that monitors made while it trained."""
        return stored_findings(self._history)

    @property
    def damage(self) -> list[str]:
        """What couldn't be read."""
        return list(self._history.damage)

    @property
    def remarks(self) -> list[str]:
        """What was hidden, left out or decided in reading another logger's files."""
        answered = self._history.about_hidden() if self._with_hidden else []
        return [remark for remark in self._history.remarks if remark not in answered]


def run_names(runs: Sequence[AnyRun]) -> dict[AnyRun, str]:
    """The logger's name or else the folder's, with as much of the path as tells it from the others."""
    absolute = [run.location if "://" in run.location else os.path.abspath(run.location) for run in runs]
    paths = [location.replace("\\", "/").rstrip("/").split("/") for location in absolute]
    names = [run.name or path[-1] for run, path in zip(runs, paths, strict=True)]
    for depth in range(1, max(map(len, paths), default=0) + 1):
        twice = {name for name, count in Counter(names).items() if count > 1}
        names = ["/".join(path[-depth:]) if name in twice else name for name, path in zip(names, paths, strict=True)]
    return dict(zip(runs, names, strict=True))
