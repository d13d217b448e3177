"""Which keys share a chart: those that are one value in training and in an evaluation."""

import functools
import re
from collections.abc import Iterable

from ignite_trackers.core.directions import split_key

_PHASES = "train|training|val|valid|validation|eval|evaluation|test|testing|dev"
_PHASE = re.compile(rf"(?:^|(?<=[/_. -]))({_PHASES})[/_. -]|[/_. -]({_PHASES})$", re.IGNORECASE)


def charts_of(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each chart's title, its keys with their phases. Training comes first."""
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        title, phase = _title_and_phase(key)
        found.setdefault(title, {})[key] = phase
    return {title: dict(sorted(phases.items(), key=_training_first)) for title, phases in found.items()}


def _training_first(key_and_phase: tuple[str, str]) -> tuple[bool, str]:
    key, phase = key_and_phase
    return not (phase == "" or phase.lower().startswith("train")), key


@functools.lru_cache(maxsize=2**16)
def _title_and_phase(key: str) -> tuple[str, str]:
    section, phase, name = split_key(key)
    if section == "range":
        return key, ""
    if section:  # An evaluator's loss may be one of its metrics.
        return (name if section in ("loss", "metrics") else f"{section}/{name}"), phase
    if (found := _PHASE.search(key)) and found.span() != (0, len(key)):
        return key[: found.start()] + key[found.end() :], found[1] or found[2]
    return key, ""
