"""Where a rank stands that makes no progress, and which of several the others wait for."""

import re
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from ignite_trackers.core.callers import is_users_file
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import rank_names, short_time

_MOST_FRAMES = 40
_SLOW_BY_NATURE = {
    "compiling": re.compile(r"torch/_dynamo/convert_frame|torch/_inductor/(compile_fx|async_compile)|triton/compiler"),
    "saving a checkpoint": re.compile(
        r"torch/serialization|torch/distributed/checkpoint/|safetensors/|handlers/checkpoint"
    ),
}
_COLLECTIVE = re.compile(r"torch/distributed/distributed_c10d|torch/nn/parallel/distributed|torch/autograd/graph")


class Whereabouts(NamedTuple):
    """One rank's place.

    Attributes:
        phase: what it is doing, such as "loading a batch".
        may_be_long: whether that can take long in a healthy run.
        collectives, is_in_collective: how many of the job's it has launched, and whether it seems to wait in one.
        line: the innermost line of the user's own code.
    """

    rank: int
    phase: str
    iteration: int
    may_be_long: bool
    collectives: int
    is_in_collective: bool
    line: str
    stack: str


def locate(thread: int, rank: int, phase: str, iteration: int, may_be_long: bool, collectives: int) -> Whereabouts:
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame) if frame else traceback.StackSummary()
    files = [each.filename.replace("\\", "/") for each in frames]
    for activity, pattern in _SLOW_BY_NATURE.items():
        if any(map(pattern.search, files)):
            phase = activity
            may_be_long = True
    own = [each for each in frames if is_users_file(each.filename)]
    line = "".join(f"{each.filename}:{each.lineno} in {each.name}: {each.line}" for each in (own or frames)[-1:])
    is_in_collective = any(map(_COLLECTIVE.search, files[-1:]))
    stack = "".join(traceback.format_list(frames[-_MOST_FRAMES:]))
    return Whereabouts(rank, phase, iteration, may_be_long, collectives, is_in_collective, line, stack)


def holding_up(places: Sequence[Whereabouts]) -> list[Whereabouts]:
    """Those that the others wait for: they have launched fewer collectives, or else are in none."""
    most = max(place.collectives for place in places)
    behind = [place for place in places if place.collectives < most]
    return behind or [place for place in places if not place.is_in_collective]


def describe_stall(places: Sequence[Whereabouts], silent: Sequence[int], seconds: float) -> Finding:
    """`places` begins with this rank's. The `silent` ranks haven't said where they are."""
    own = places[0]
    culprits = holding_up(places)
    opening = f"Training has made no progress for {short_time(seconds)}, at iteration {own.iteration}."
    if silent and not culprits:
        who = rank_names(silent)
        message = f"{opening} No answer from {who}, which may have died or frozen. Rank {own.rank} waits at {own.line}"
        return Finding("stall", message, own.iteration, rank=silent[0])
    culprit = min(culprits, key=lambda place: (place.collectives, place.iteration, place.may_be_long), default=own)
    if len(places) + len(silent) == 1:
        return Finding("stall", f"{opening} It is {own.phase}, at {own.line}", own.iteration, rank=own.rank)
    if len(culprits) in (0, len(places)) and not silent:
        message = f"{opening} No one rank holds the others up. Rank {own.rank} is {own.phase}, at {own.line}"
        return Finding("stall", message, own.iteration)
    message = f"{opening} The others wait for rank {culprit.rank}, which is {culprit.phase}, at {culprit.line}"
    return Finding("stall", message, own.iteration, rank=culprit.rank)
