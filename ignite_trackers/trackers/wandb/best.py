"""The best value of each curve, for W&B's table of runs, which by itself has only the last."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.keys import is_diagnostic
from ignite_trackers.storage.layout import holds_our_lines, metrics_path
from ignite_trackers.storage.lines import LineFile

_SUFFIX = " (best)"
_SIGNS = {"lowest": -1, "highest": 1, None: 0}


class BestValues:
    """Keeps `KEY (best)` in a run's summary, for each key whose name tells which way is better.

    With W&B's own `define_metric(summary=...)`, `summary[KEY]` would be a dict, and a NaN could stay the best.
    """

    def __init__(self, summary: Any) -> None:
        self._summary = summary
        self._signs: dict[str, int] = {}
        names = list(summary.keys())  # A run that is joined or resumed may have some.
        self._best: dict[str, float] = {name: summary[name] for name in names if name.endswith(_SUFFIX)}

    def add(self, scalars: Mapping[str, float]) -> None:
        if better := self._improve(scalars):
            self._summary.update(better)

    def add_stored(self, folder: Path) -> None:
        """An offline launch can't ask W&B what earlier ones reached, and its summary replaces theirs."""
        if holds_our_lines(path := metrics_path(folder)):
            for line in LineFile(path, None).new_lines():
                self._improve(line.get("scalars", {}))
            self._summary.update(self._best)

    def _improve(self, scalars: Mapping[str, float]) -> dict[str, float]:
        better = {}
        for key, value in scalars.items():
            if key not in self._signs:
                self._signs[key] = 0 if is_diagnostic(key) else _SIGNS[Directions().best_of(key)]
            if (sign := self._signs[key]) and math.isfinite(value):
                best = self._best.get(name := key + _SUFFIX)
                if not isinstance(best, (int, float)) or sign * value > sign * best:
                    better[name] = self._best[name] = value
        return better
