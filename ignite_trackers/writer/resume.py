"""The resume policy: whether records continue the run in the folder, replace its tail, or start a new one.

Steps alone can't say what a resume replaces, because some curves count epochs and others iterations. So each record
has a position: the trainer's iteration, or without a trainer the highest step so far.

The decision has two steps, which are pure functions. The `evidence_…` functions say what an event shows about this
launch, if anything. `decide` turns that into a `Start`, given the folder and `on_existing`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ignite_trackers.core.record import Record
from ignite_trackers.storage.folder import StoredRun, new_run_id

MODES = ("auto", "append", "new")
# What is logged after the last iteration, such as a partial window, lies between that iteration and the next.
AFTER_ITERATION = 0.5
MOST_KEYS = 32


class Checkpointed(NamedTuple):
    run_id: str | None
    position: float


@dataclass
class Launch:
    """What is known about this launch so far.

    Attributes:
        run: the run in the folder, which is this launch's once it has `started`.
        loaded: the logger's state from a checkpoint, until training goes on from it.
        started: whether it is known which run the records belong to.
        placed: whether it is also known where training goes on in that run.
        purge_after: the position after which the user asked to hide the stored run.
    """

    run: StoredRun | None
    mode: str = "auto"
    position: float = 0
    loaded: Checkpointed | None = None
    started: bool = False
    placed: bool = False
    purge_after: int | None = None


class Evidence(NamedTuple):
    """Whether the launch `continues` the stored run, and if it is known, after which position."""

    continues: bool
    resume_after: float | None = None
    first_step: int = 1


class Start(NamedTuple):
    """`is_new` is whether a stored run must make way. Records with a position after `resume_after` are replaced."""

    run: StoredRun
    is_new: bool
    resume_after: float | None


def evidence_from_iteration(launch: Launch, iteration: int, window_restored: bool) -> Evidence | None:
    """The trainer begins an iteration."""
    done = iteration - 1
    # A partial window that ended the earlier attempt is replaced only if its samples are counted again.
    resume_after = done if window_restored else done + AFTER_ITERATION
    if not launch.started:
        return Evidence(done > 0, resume_after)
    went_back = done > 0 and launch.position > resume_after
    return Evidence(True, resume_after) if went_back or not launch.placed else None


def evidence_before_training(launch: Launch) -> Evidence | None:
    """A record comes before the trainer's first iteration. It hides nothing, since the job may only be a test."""
    if launch.started:
        return None
    if launch.loaded or launch.position:
        return Evidence(True)
    # In a used folder, a checkpoint may still be loaded.
    return Evidence(False) if launch.run is None or launch.mode != "auto" else None


def evidence_from_step(launch: Launch, record: Record) -> Evidence | None:
    """A record comes from a loop that has no trainer."""
    step = record.step
    stored = launch.run
    if launch.loaded:
        return Evidence(True, max(launch.loaded.position, step - 1), step)
    if launch.placed:
        return None
    if stored is None:
        return Evidence(False, None, step)
    is_later = step > stored.first_step
    if is_later and not record.scalars.keys().isdisjoint(stored.keys):
        return Evidence(True, step - 1, step)
    # Other curves at a later step, or an evaluator's beside a trainer's, come from a script that tests a checkpoint.
    only_adds = is_later or (record.phase is not None and not stored.keys)
    return None if launch.started else Evidence(only_adds, None, step)


def decide(launch: Launch, evidence: Evidence) -> tuple[Start, Launch]:
    """The start that the trackers are told of, and the launch after it."""
    if launch.purge_after is not None:
        evidence = Evidence(True, launch.purge_after, evidence.first_step)
    saved_id = launch.loaded.run_id if launch.loaded else None
    run = launch.run
    is_new = _needs_new_run(launch, evidence.continues, saved_id)
    if is_new or run is None:
        keeps_id = evidence.continues and launch.mode != "new"
        run = StoredRun(saved_id if saved_id and keeps_id else new_run_id(), evidence.first_step)
    hides_nothing = is_new or (launch.mode == "append" and not launch.placed)
    after = Launch(run, launch.mode, launch.position, launch.loaded, started=True, placed=hides_nothing)
    if evidence.resume_after is not None:
        after = Launch(run, launch.mode, evidence.resume_after, started=True, placed=True)
    return Start(run, is_new, None if hides_nothing else evidence.resume_after), after


def _needs_new_run(launch: Launch, continues: bool, saved_id: str | None) -> bool:
    if launch.started:
        return False
    if launch.run is None or launch.mode == "new":
        return True
    return launch.mode == "auto" and (not continues or saved_id not in (None, launch.run.run_id))


def with_keys_of(launch: Launch, record: Record) -> StoredRun | None:
    """The run with the record's keys noted, by which a later loop without a trainer knows that it resumes."""
    run = launch.run
    if run is None or not launch.placed or len(run.keys) >= MOST_KEYS:
        return None
    # A curve that counts epochs says nothing of a resume.
    if record.step < launch.position or record.scalars.keys() <= set(run.keys):
        return None
    return run._replace(keys=tuple(sorted({*run.keys, *record.scalars})[:MOST_KEYS]))
