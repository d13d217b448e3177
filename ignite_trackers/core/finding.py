"""What a detector gives."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ignite_trackers.core.formatting import printable

# Those that our own monitors look for.
KINDS = (
    *("nonfinite", "spike", "diverged", "collapsed", "overfitting", "skipped_steps", "no_update", "stale_gradients"),
    *("wrong_mode", "double_softmax", "same_order", "same_data", "replicas_differ", "slow_handler", "slowdown"),
    *("data_bound", "straggler", "memory_growth", "stall"),
)
URGENT_KINDS = ("nonfinite", "failed", "stall")
_ON_THE_CURVES = re.compile(r" \(On the curves, that is about step -?\d+\.\)")


class Finding(NamedTuple):
    """Something that was wrong with a run. Monitors make one with `report`.

    Attributes:
        kind: a short name, such as "spike".
        message: the evidence, and what to try next.
        step: the trainer's iteration.
        key, rank: the value and the rank that it is about, if any.

    Example:
        >>> Finding("spike", "'loss' jumped to 12.", step=40, key="loss").rank is None
        True
    """

    kind: str
    message: str
    step: int | None = None
    key: str | None = None
    rank: int | None = None


class Cause(NamedTuple):
    """The iteration in which a NaN was born, and the message, with `{key}` and `{where}` in its opening."""

    iteration: int
    opening: str
    details: str


def stored_finding(entry: Mapping[str, Any]) -> Finding:
    """From a record's notes, which may lack a field, or have one that a later release added."""
    return Finding._make(map(entry.get, Finding._fields))


def with_curves_step(finding: Finding, step: int) -> Finding:
    """A finding counts iterations. The curves may count otherwise, as with a `global_step_transform`."""
    remark = "" if step == finding.step else f" (On the curves, that is about step {step}.)"
    return finding._replace(message=without_curves_step(finding) + remark)


def without_curves_step(finding: Finding) -> str:
    return _ON_THE_CURVES.sub("", finding.message)


def finding_line(finding: Finding) -> str:
    return printable(f"{finding.kind}: {finding.message}")
