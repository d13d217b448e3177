"""The rule for what a later start replaces. The reader and both file trackers take it from here.

A start can replace in two ways. With `resume_after` it hides whole records, by their position. With `replaces`, each
of its new points replaces stored points of the same curve, by their step.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ignite_trackers.storage.run_format import NOTHING, TAILS

# How many records a resume looks at beyond the last one that stays. It keeps the cost independent of the run's length.
LOOK_BACK = 500


class Logged(NamedTuple):
    """What the rule needs to know of a record. The caller finds the record again by `handle`."""

    position: float
    step: int
    curves: Collection[str]
    handle: Any


def hidden_records(last_first: Iterable[Logged], resume_after: float) -> list[Logged]:
    """The records of one launch that a resume hides, the last first.

    They are those with a later position. Positions may fall, because a late window is written behind records that
    came after it. They also fall where a trainer ran a second time, and then all that its first run logged stays.
    """
    records = iter(last_first)
    tail: list[Logged] = []
    for record in records:
        if record.position <= resume_after:
            earlier = [record, *itertools.islice(records, LOOK_BACK)]
            return tail + _ahead_of_late_records(earlier, tail[-LOOK_BACK:], resume_after)
        tail.append(record)
    return tail


def _ahead_of_late_records(earlier: list[Logged], tail: list[Logged], resume_after: float) -> list[Logged]:
    hidden = []
    for index, record in enumerate(earlier):
        if record.position > resume_after:
            positions_fall = earlier[index - 1].position <= resume_after
            if positions_fall and not _is_late(before=earlier[index:], after=tail + earlier[:index]):
                break
            hidden.append(record)
    return hidden


def _is_late(before: list[Logged], after: list[Logged]) -> bool:
    """Whether training went on where the positions fall: some curve runs through that place, and none goes back."""
    if after[-1].position == 0:  # No window closes before the first iteration.
        return False
    ends = {curve: (record.position, record.step) for record in reversed(before) for curve in record.curves}
    beginnings = {curve: (record.position, record.step) for record in after for curve in record.curves}
    shared = ends.keys() & beginnings.keys()
    return bool(shared) and all(ends[curve] < beginnings[curve] for curve in shared)


def last_replaced_step(rule: str | None, step: int, has_earlier_point: bool) -> float:
    """A new point replaces its curve's stored points from its own step up to this one."""
    if rule in (None, NOTHING):
        return -math.inf
    # A point at a curve's very beginning may be a value that every launch logs first, so it doesn't end the curve.
    return math.inf if rule == TAILS and has_earlier_point else step


def replaced_points(rule: str, stored: Sequence[int], new: Iterable[int], first_step: float) -> list[int]:
    """The indices of the `stored` steps that the `new` ones replace, on a curve that begins at `first_step`."""
    steps = set()
    cut = math.inf
    highest = max(stored, default=-math.inf)
    for step in [step for step in new if step <= highest]:
        last = last_replaced_step(rule, step, step > first_step)
        if last == math.inf:
            cut = min(cut, step)
        elif last == step:
            steps.add(step)
        first_step = min(first_step, step)
    return [index for index, step in enumerate(stored) if step >= cut or step in steps]
