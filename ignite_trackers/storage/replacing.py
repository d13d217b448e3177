"""The rule for what a later start replaces. The reader and both file trackers take it from here.

A start can replace in two ways. With `resume_after` it hides whole records, by their position. With `replaces`, each
of its new points replaces stored points of the same curve, by their step.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ignite_trackers.storage.run_format import NOTHING, TAILS

T = TypeVar("T")


def hidden_records(last_first: Iterable[tuple[float, bool, T]], resume_after: float) -> list[T]:
    """The records of one launch that a resume hides, from each one's position and whether it was written late.

    They are those at its end with a later position. What a trainer logged before it ran a second time stays.
    """
    hidden = []
    for position, is_late, record in last_first:
        if position > resume_after:
            hidden.append(record)
        elif not is_late:  # A late one says nothing about those that were written before it.
            break
    return hidden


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
