"""The names of values: their text, their limits, and glob patterns that choose among them."""

import re
from collections.abc import Iterable
from enum import Enum
from fnmatch import fnmatchcase

Patterns = str | Iterable[str]

MAX_DEPTH = 32
MAX_KEYS = 100_000

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|test|testing|eval|evaluation|evaluator|dev)(?![a-z])", re.I)


def key_text(key: object) -> str:
    """An enum gives its name, unless it is a string itself."""
    if isinstance(key, Enum):
        return str(key.value) if isinstance(key, str) else key.name
    return str(key)


def as_patterns(patterns: Patterns, argument: str) -> tuple[str, ...]:
    if isinstance(patterns, str):
        return (patterns,)
    listed = tuple(patterns) if isinstance(patterns, Iterable) else (patterns,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} takes glob patterns as strings, not {patterns!r}")
    return listed


def matches(key: str, patterns: Iterable[str]) -> bool:
    """A key also matches itself, although it may hold brackets, as `iou[car]` does."""
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def sounds_like_evaluation(name: str) -> bool:
    """Whether a key or a tag has a word such as "val" or "test" in it."""
    return _EVALUATION.search(name) is not None


def sounds_like_training_loss(name: str) -> bool:
    return "loss" in name.lower() and not sounds_like_evaluation(name)
