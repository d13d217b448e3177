"""Which of a sweep's settings go with its score."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.keys import words_of
from ignite_trackers.runs.sweep import most_telling_first

_SPARE_RUNS = 3  # Beyond those that a fit needs. With fewer, any setting seems to decide.
_LEAST_SHARE = 0.3
# A tuner's later trials score better, but not because of their number.
_NEVER_DECIDES = re.compile(r"\b(seed|id|trial|trial number|index|timestamp|date|port)$")


def deciding_first(settings: dict[str, list[Any]], scores: Sequence[float | None]) -> list[str]:
    """The names of `settings`: those that clearly go with `scores`, and then the others as their names suggest."""
    scored = {index: score for index, score in enumerate(scores) if score is not None and math.isfinite(score)}
    places = _places(list(scored.values()))

    def share(name: str) -> float:
        if len(set(places)) < 2 or _NEVER_DECIDES.search(words_of(name)):
            return 0
        shares = [_share_explained(terms, places) for terms in _ways_to_fit([settings[name][i] for i in scored])]
        return round(max(shares), 6) if max(shares) >= _LEAST_SHARE else 0

    return sorted(most_telling_first(settings), key=share, reverse=True)


def _places(values: Sequence[float]) -> Any:
    """Their ranks. With those, neither a diverged run nor a logarithmic range weighs more than the rest."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2


def _ways_to_fit(values: list[Any]) -> list[Any]:
    """Numbers get a line, and a parabola since the best rate lies in the middle. Others get a mean for each value."""
    if all(isinstance(value, (int, float)) and abs(value) < 1e300 for value in values):
        places = _places(list(map(float, values))) / len(values)
        return [np.vander(places, 2), np.vander(places, 3)]
    texts = np.array(list(map(repr, values)))
    return [(texts[:, None] == np.unique(texts)).astype(float)]


def _share_explained(terms: Any, places: Any) -> float:
    """The adjusted R², which takes off what so many terms would explain by chance."""
    if len(places) - terms.shape[1] < _SPARE_RUNS:
        return 0
    weights, _, used, _ = np.linalg.lstsq(terms, places, rcond=None)
    unexplained = np.sum((places - terms @ weights) ** 2) / (len(places) - used)
    return float(1 - unexplained / places.var(ddof=1))
