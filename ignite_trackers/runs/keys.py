"""Which of a run's keys are shown."""

import re
from collections.abc import Iterable, Sequence

from ignite_trackers.core.keys import matches

_DIAGNOSTIC = re.compile(r"(range|timing|throughput|grad|health)-|(system|timing)/")


def chosen_keys(keys: Iterable[str], patterns: Sequence[str] | None = None) -> list[str]:
    """Those that match `patterns`; by default all but those of timers and monitors."""
    return [key for key in keys if (not _DIAGNOSTIC.match(key) if patterns is None else matches(key, patterns))]
