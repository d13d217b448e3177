"""Which keys share a chart: those that are one value in training and in an evaluation."""

import functools
import re
from collections.abc import Iterable

from ignite_trackers.core.directions import split_key

_PHASES = "train|training|val|valid|validation|eval|evaluation|test|testing|dev"
_PHASE = re.compile(rf"(?:^|(?<=[/_. -]))({_PHASES})[/_. -]|[/_. -]({_PHASES})$", re.IGNORECASE)
# Lightning logs a value for each step and for each epoch, and for each of several loaders.
_VARIANT = re.compile(r"(?<=.)(?<!_per)(?<!global)(_step|_epoch)?(/dataloader_idx_\d+)?$")
# With several evaluation sets, Hugging Face's `Trainer` puts each set's name into its keys, and times each.
_TIMED_SET = re.compile(r"(eval[_/].+_)runtime")


def charts_of(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each chart's title, its keys with their phases. Training comes first."""
    keys = list(keys)
    sets = sorted((timed[1] for key in keys if (timed := _TIMED_SET.fullmatch(key))), key=len, reverse=True)
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        prefix = next(filter(key.startswith, sets), None)
        title, phase = (key.removeprefix(prefix), prefix[:-1]) if prefix else _title_and_phase(key)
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
        name = key[: found.start()] + key[found.end() :]
        title = _VARIANT.sub("", name)
        return title, (found[1] or found[2]) + name[len(title) :]
    return key, ""
