"""Glob patterns of keys."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

Patterns = str | Iterable[str]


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
