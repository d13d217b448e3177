"""Decides whether records continue the run in the folder, replace its tail, or start a new one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ignite_trackers.core.record import Record
from ignite_trackers.storage.folder import StoredRun, new_run_id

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

    Steps alone can't say what a resume replaces, because some curves count epochs and others iterations. Nothing is
    hidden until training really goes on, so loading a checkpoint only to test it leaves the curves alone.

    Attributes:
        trainers_iteration: set if the logger follows a trainer.
        started: whether it is known which run the records belong to.
        placed: whether it is also known where training goes on in that run.
    """

    def __init__(self, stored: StoredRun | None, mode: str) -> None:
        self.run = stored
        self.position: float = 0
        self.trainers_iteration: Callable[[], int] | None = None
        self.started = self.placed = False
        self._mode = mode
        self._keys: set[str] = set()
        self._purge_after: int | None = None
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded and not self.placed:
            return dict(self._loaded)
        return {"run_id": self.run.run_id if self.run and self.started else None, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = {"run_id": state["run_id"], "position": state["position"]}

    def purge_from(self, step: int) -> None:
        """Replace the stored run from `step` on, whatever is logged first."""
        self._purge_after = step - 1

    def begin_iteration(self, iteration: int, window_restored: bool) -> Start | None:
        done, start = iteration - 1, None
        # A partial window that ended the earlier attempt is replaced only if its samples are counted again.
        kept = done if window_restored else done + _AFTER
        if not self.started:
            start = self._start(continues=done > 0, resume_after=kept)
        elif not self.placed or (done > 0 and self.position > kept):
            start = self._start(continues=True, resume_after=kept)
        self.placed, self._loaded, self.position = True, None, iteration
        return start

    def end_run(self) -> None:
        self.position = int(self.position) + _AFTER

    def see(self, record: Record) -> Start | None:
        """For a record with a step. It starts the run, unless only the trainer's first iteration can tell which."""
        if self.trainers_iteration is None:
            start = None if self.placed and not self._loaded else self._start_by_step(record)
            self.position = max(self.position, record.step)
            return start
        if self.started:
            return None
        self.position = self.trainers_iteration()
        resumed = bool(self._loaded or self.position)
        return self._start(continues=resumed) if resumed or self.run is None or self._mode != "auto" else None

    def _start_by_step(self, record: Record) -> Start | None:
        step, stored = record.step, self.run
        if self._loaded:
            return self._start(True, max(self._loaded["position"], step - 1), step)
        if stored is None:
            return self._start(False, None, step)
        if step > stored.first_step and not record.scalars.keys().isdisjoint(stored.keys):
            return self._start(True, step - 1, step)
        # Other curves at a later step, or an evaluator's beside a trainer's: a script that tests a checkpoint.
        adds = step > stored.first_step or (record.phase is not None and not stored.keys)
        return None if self.started else self._start(adds, None, step)

    def start_now(self, continues: bool) -> Start:
        """For when records have to be written although nothing shows which run they belong to."""
        return self._start(continues or bool(self._loaded))

    def learn_keys(self, record: Record) -> StoredRun | None:
        """The run with this record's keys noted, if a later logger without a trainer may need to know them."""
        run, keys = self.run, record.scalars.keys()
        if self.trainers_iteration or not (run and self.placed) or len(run.keys) >= _MOST_KEYS:
            return None
        if keys <= self._keys or record.step < self.position:  # A curve that counts epochs says nothing of a resume.
            return None
        self._keys |= {*run.keys, *keys}
        self.run = run._replace(keys=tuple(sorted(self._keys)[:_MOST_KEYS]))
        return self.run

    def _start(self, continues: bool, resume_after: float | None = None, first_step: int = 1) -> Start:
        saved_id = self._loaded["run_id"] if self._loaded else None
        if self._purge_after is not None:
            continues, resume_after, self._purge_after = True, self._purge_after, None
        appends = self._mode == "append" and not self.placed
        if self.started:
            new = False
        elif self.run is None or self._mode != "auto":
            new = self.run is None or self._mode == "new"
        else:
            new = not continues or saved_id not in (None, self.run.run_id)
        if new or self.run is None:
            self.run = StoredRun(
                saved_id if saved_id and continues and self._mode != "new" else new_run_id(), first_step
            )
        if resume_after is not None:
            self.position, self._loaded = resume_after, None
        self.started, self.placed = True, new or appends or resume_after is not None
        return Start(self.run, new, None if new or appends else resume_after)
