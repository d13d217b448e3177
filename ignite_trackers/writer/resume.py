"""The resume policy: whether records continue the run in the folder, add to it, or start a new one.

Steps alone can't say what a resume replaces, because some curves count epochs and others iterations. So each record
has a position: the trainer's iteration, or without a trainer the highest step so far.

The decision has two steps, which are pure functions. The `evidence_…` functions say what has been seen of this launch
so far, if that shows anything. `decide` turns that into a `Start`, given the folder and `on_existing`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.keys import sounds_like_evaluation, sounds_like_training_loss
from ignite_trackers.storage.layout import new_run_id
from ignite_trackers.storage.manifest import CurveExtent, StoredRun
from ignite_trackers.storage.run_format import NOTHING, POINTS, TAILS

MODES = ("auto", "append", "new")
# What is logged after the last iteration, such as a partial window, lies between that iteration and the next.
AFTER_ITERATION = 0.5


class Checkpointed(NamedTuple):
    run_id: str | None
    position: float


class Seen(NamedTuple):
    """The first and the highest step that this launch has logged on a curve, and how many points."""

    first: int
    highest: int
    points: int = 1


@dataclass
class Launch:
    """What is known about this launch so far.

    Attributes:
        run: the run that it may continue, which is its own once it is `placed`.
        loaded: the logger's state from a checkpoint, until training goes on from it.
        placed: whether it is known which run the records belong to, and what they replace there.
        seen: the curves that it has logged while it was not placed.
        purge_after: the position after which the user asked to hide the stored run.
    """

    run: StoredRun | None
    mode: str = "auto"
    position: float = 0
    loaded: Checkpointed | None = None
    placed: bool = False
    seen: dict[str, Seen] = field(default_factory=dict)
    purge_after: int | None = None

    def checkpointed(self) -> Checkpointed:
        if self.placed and self.run:
            return Checkpointed(self.run.run_id, self.position)
        return self.loaded or Checkpointed(None, self.position)


class LaunchKind(Enum):
    STARTS_OVER = auto()
    GOES_ON = auto()
    ONLY_ADDS = auto()


class Evidence(NamedTuple):
    """If training goes on, `resume_after` and `replaces` say from where, as in `Start`."""

    kind: LaunchKind
    resume_after: float | None = None
    replaces: str | None = None


class Start(NamedTuple):
    """Where the records go, and what they hide there.

    Attributes:
        is_new: whether a stored run must make way.
        resume_after: stored records with a later position are hidden.
        replaces: what each new point hides of its own curve. `run_format` has the values.
    """

    run: StoredRun
    is_new: bool = False
    resume_after: float | None = None
    replaces: str | None = None


def position_before(purge_step: int | None) -> int | None:
    """`SummaryWriter`'s `purge_step`, which is the first step to hide, as a launch's `purge_after`."""
    return as_step(purge_step, "purge_step") - 1 if purge_step else None


def evidence_from_iteration(launch: Launch, iteration: int, window_restored: bool) -> Evidence | None:
    """The trainer begins an iteration."""
    done = iteration - 1
    # A partial window that ended the earlier attempt is replaced only if its samples are counted again.
    resume_after = done if window_restored else done + AFTER_ITERATION
    if done == 0:
        return None if launch.placed else Evidence(LaunchKind.STARTS_OVER)
    went_back = launch.position > resume_after
    return Evidence(LaunchKind.GOES_ON, resume_after) if went_back or not launch.placed else None


def evidence_from_folder(launch: Launch) -> Evidence | None:
    """A step is logged. Often the folder or the user's arguments leave only one place for it."""
    if launch.run is None or launch.mode == "new" or launch.purge_after is not None:
        return Evidence(LaunchKind.GOES_ON)
    return None


def evidence_from_curves(launch: Launch) -> Evidence | None:
    """A loop without a trainer has logged `launch.seen`. Only the run's training curves can show that it trains."""
    assert launch.run
    stored = launch.run.curves
    if not stored or (launch.loaded and launch.loaded.run_id not in (None, launch.run.run_id)):
        # The folder holds an attempt that logged no step, or another run than the checkpoint's.
        return None if all(map(sounds_like_evaluation, launch.seen)) else Evidence(LaunchKind.STARTS_OVER)
    training = training_curves(stored)
    touched = {name: seen for name, seen in launch.seen.items() if name in training}
    losses = {name: seen for name, seen in launch.seen.items() if name in stored and sounds_like_training_loss(name)}
    # One point may be a checkpoint that was scored again. A second one at a later step is a loop.
    trains = _is_loop(losses) or (_is_loop(touched) and 2 * len(touched) > len(training))
    if launch.loaded:
        if trains or any(seen.highest > launch.loaded.position for seen in touched.values()):
            first_step = min(seen.first for seen in {**touched, **losses}.values())
            return Evidence(LaunchKind.GOES_ON, max(launch.loaded.position, first_step - 1), TAILS)
        return None
    if any(seen.first > stored[name].first_step for name, seen in {**touched, **losses}.items()):
        return Evidence(LaunchKind.GOES_ON, None, TAILS) if trains else None
    is_whole_step = len(touched) == len(training) and not any(map(sounds_like_evaluation, touched))
    return Evidence(LaunchKind.STARTS_OVER) if trains or is_whole_step or _is_renamed(launch, training) else None


def _is_loop(curves: Mapping[str, Seen]) -> bool:
    return any(seen.highest > seen.first for seen in curves.values())


def _is_renamed(launch: Launch, training: set[str]) -> bool:
    """Whether training seems to have begun again, under a name that the run doesn't have."""
    assert launch.run
    stored = launch.run.curves
    first_step = max(1, *(stored[name].first_step for name in training))
    points = max(stored[name].points for name in training)
    early = {name: seen for name, seen in launch.seen.items() if name not in stored and seen.first <= first_step}
    if points == 1:  # The stored attempt got no further than this one has.
        return any(seen.highest > 0 and not sounds_like_evaluation(name) for name, seen in early.items())
    losses = {name: seen for name, seen in early.items() if sounds_like_training_loss(name)}
    # A loss of a new name alone changes nothing that is stored, so it has to grow as long as the run's curves.
    overwrites = any(seen.first <= stored[name].first_step for name, seen in launch.seen.items() if name in stored)
    return _is_loop(losses) and (overwrites or any(seen.points >= points for seen in losses.values()))


def training_curves(curves: Mapping[str, CurveExtent]) -> set[str]:
    """The curves that were logged most often, leaving out those of evaluations if there are others."""
    names = [name for name in curves if not sounds_like_evaluation(name)] or list(curves)
    most = max(curves[name].points for name in names)
    return {name for name in names if 2 * curves[name].points > most}


def belongs_to_stored_run(launch: Launch) -> bool:
    """Whether a launch that is not placed yet is past where a fresh start would be."""
    if launch.mode == "append":
        return True
    if launch.run is None or not launch.run.curves:
        return False
    if launch.loaded:
        return launch.loaded.run_id in (None, launch.run.run_id)
    stored = launch.run.curves
    latest_beginning = max(stored[name].first_step for name in training_curves(stored))
    return any(
        seen.first > (stored[name].first_step if name in stored else latest_beginning)
        for name, seen in launch.seen.items()
    )


def decide(launch: Launch, evidence: Evidence) -> Start:
    run = launch.run
    saved_id = launch.loaded.run_id if launch.loaded else None
    if run and launch.placed:  # Training went back within this launch.
        return Start(run, False, evidence.resume_after, evidence.replaces)
    if launch.mode == "new":
        return Start(StoredRun(new_run_id()), is_new=True)
    if run and launch.mode == "append":
        return Start(run, replaces=NOTHING)
    if run and launch.purge_after is not None:
        return Start(run, resume_after=launch.purge_after)
    if run and evidence.kind is LaunchKind.ONLY_ADDS:
        return Start(run, replaces=POINTS)
    if run and evidence.kind is LaunchKind.GOES_ON and saved_id in (None, run.run_id):
        return Start(run, False, evidence.resume_after, evidence.replaces)
    # A checkpoint whose run is not here goes on under its own id, so that a server such as W&B's continues it.
    keeps_id = saved_id and (run is None or saved_id != run.run_id) and launch.position > 1
    return Start(StoredRun(saved_id if saved_id and keeps_id else new_run_id()), is_new=True)
