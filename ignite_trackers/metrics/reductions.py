"""Which reduction a key gets."""

import re
from collections.abc import Mapping

from ignite_trackers.core.keys import matches

REDUCTIONS = ("mean", "sum", "min", "max", "last")

# The reducer serves handlers with any tag, so a pattern copied from a curve, "loss-train/a", counts as "loss/a".
_TAG = re.compile(r"^(loss|metrics|timing)-[^/]*/")


class Reductions:
    def __init__(self, patterns: Mapping[str, str] | None) -> None:
        if not isinstance(patterns or {}, Mapping):
            raise TypeError(f"reductions must map key patterns to one of {REDUCTIONS}, not be {patterns!r}")
        self._patterns = dict(patterns or {})
        for pattern, reduction in self._patterns.items():
            if not isinstance(pattern, str) or reduction not in REDUCTIONS:
                raise ValueError(f"reductions maps patterns to one of {REDUCTIONS}, not {pattern!r} to {reduction!r}")

    def __call__(self, section: str, key: str) -> str:
        reduction = "mean"
        for pattern, chosen in self._patterns.items():
            if matches(key, [pattern]) or matches(f"{section}/{key}", [_TAG.sub(r"\1/", pattern)]):
                reduction = chosen
                break
        if section == "timing" and key.endswith("_per_sec") and reduction in ("mean", "sum"):
            return "rate"  # A sum of rates means nothing, and a pattern such as "num_*" matches num_iter_per_sec.
        return "each" if section == "timing" and reduction == "mean" else reduction
