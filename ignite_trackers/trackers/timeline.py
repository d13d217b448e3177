"""Decides whether records continue the run in the folder, replace its tail, or start a new one."""

from collections.abc import Iterable, KeysView, Mapping
from typing import Any, NamedTuple

from ignite_trackers.trackers.folder import StoredRun, new_run_id

MODES = ("auto", "append", "new")
# What is logged after the last iteration, such as a partial window, lies between that iteration and the next.
_AFTER = 0.5
_MOST_KEYS = 32


class Start(NamedTuple):
    """`new` is whether a stored run must make way. Records with a position after `resume_after` are replaced."""

    run: StoredRun
    new: bool
    resume_after: float | None


class Timeline:
    """Gives each record its position: the trainer's iteration, or without a trainer the highest step so far.

    Steps alone can't say what a resume replaces, because some curves count epochs and others iterations.
    """

    def __init__(self, stored: StoredRun | None, mode: str) -> None:
        self.position: float = 0
        self.has_trainer = False
        self.started = False
        self.run = stored
        self._mode = mode
        self._keys: set[str] = set()
        self._purge_after: int | None = None
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded and not self.started:
            return dict(self._loaded)
        return {"run_id": self.run.run_id if self.run and self.started else None, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = {"run_id": state["run_id"], "position": state["position"]}

    def purge_from(self, step: int) -> None:
        """Replace the stored run from `step` on, whatever is logged first."""
        self._purge_after = step - 1

    def begin_iteration(self, iteration: int, window_restored: bool) -> Start | None:
        done, start = iteration - 1, None
        went_back = done > 0 and self.position > (done if window_restored else done + _AFTER)
        if not self.started or went_back:
            # A partial window that ended the earlier attempt is replaced only if its samples are counted again.
            start = self._start((done if window_restored else done + _AFTER) if done else None)
        self._loaded, self.position = None, iteration
        return start

    def end_run(self) -> None:
        self.position = int(self.position) + _AFTER

    def see_step(self, step: int, keys: Iterable[str]) -> Start | None:
        """For a record with a step. It may start the run, unless that has to wait for the trainer's first step."""
        if self.has_trainer:
            return None if self.started or self.run or self._loaded else self._start(None)
        start = None
        if self._loaded:
            start = self._start(max(self._loaded["position"], step - 1), step)
        elif not self.started:
            later = self.run is not None and step > self.run.first_step
            # Other keys at a later step, as from a script that tests a checkpoint, replace nothing.
            same_curves = self.run is not None and not set(self.run.keys).isdisjoint(keys)
            start = self._start(step - 1 if later and same_curves else None, step, append=later)
        self.position = max(self.position, step)
        return start

    def learn_keys(self, keys: KeysView[str]) -> StoredRun | None:
        """The run with these keys noted, if any is new and a later logger without a trainer may need to know."""
        if self.has_trainer or self.run is None or len(self.run.keys) >= _MOST_KEYS or keys <= self._keys:
            return None
        self._keys |= {*self.run.keys, *keys}
        self.run = self.run._replace(keys=tuple(sorted(self._keys)[:_MOST_KEYS]))
        return self.run

    def start_without_a_step(self) -> Start:
        """When records have to be written although nothing shows what they are: they hide nothing."""
        if self._loaded:
            self.position = self._loaded["position"]
        loaded, start = self._loaded, self._start(None, append=True)
        self._loaded = loaded
        return start

    def _start(self, resume_after: float | None, first_step: int = 1, append: bool = False) -> Start:
        saved_id = self._loaded["run_id"] if self._loaded else None
        if self._purge_after is not None:
            resume_after, self._purge_after = self._purge_after, None
        if self.started:
            new = False
        elif self._mode == "append":
            new, resume_after, append = self.run is None, None, True
        else:
            other_run = self.run is None or saved_id not in (None, self.run.run_id)
            new = other_run or self._mode == "new" or (resume_after is None and not append)
        if new or self.run is None:
            continues = saved_id and self._mode != "new" and (resume_after is not None or append)
            self.run = StoredRun(saved_id if continues else new_run_id(), first_step)  # type: ignore[arg-type]
        if resume_after is not None:
            self.position = resume_after
        self.started, self._loaded = True, None
        return Start(self.run, new, None if new else resume_after)
