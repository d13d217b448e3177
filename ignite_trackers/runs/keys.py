"""Which of a run's keys are shown."""

from collections.abc import Iterable, Sequence

from ignite_trackers.core.keys import is_diagnostic, matches


def chosen_keys(keys: Iterable[str], patterns: Sequence[str] | None = None) -> list[str]:
    """Those that match `patterns`; by default all but those of timers and monitors."""
    return [key for key in keys if (not is_diagnostic(key) if patterns is None else matches(key, patterns))]
