"""The values of a table's column: rounded, but with the digits that tell them apart."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ignite_trackers.core.formatting import number

_SETTINGS_DIGITS = range(3, 18)
_SCORES_DIGITS = range(4, 8)  # What differs beyond these is only the rounding of a float32.
_LONGEST_AS_TYPED = len("0.999999")


def settings_as_text(values: Sequence[Any]) -> list[str]:
    """None stands for a setting that a run lacks."""
    return _told_apart(values, _setting, _SETTINGS_DIGITS)


def scores_as_text(values: Sequence[float | None]) -> list[str]:
    return _told_apart(values, _score, _SCORES_DIGITS)


def _told_apart(values: Sequence[Any], as_text: Callable[[Any, int], str], digits: range) -> list[str]:
    exact = [as_text(value, digits[-1]) for value in values]
    texts = [as_text(value, digits[0]) for value in values]
    for more in digits[1:]:
        meanings = Counter(text for text, _ in set(zip(texts, exact, strict=True)))
        texts = [
            as_text(value, more) if meanings[text] > 1 else text for value, text in zip(values, texts, strict=True)
        ]
    return texts


def _setting(value: Any, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_setting(item, digits) for item in value)}]"
    if isinstance(value, str) and (digits == _SETTINGS_DIGITS[-1] or not value):
        return repr(value)  # Only its quotes tell "1" from 1.
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if value.is_integer() or len(repr(value)) <= _LONGEST_AS_TYPED:
        return repr(value).removesuffix(".0")
    text = f"{value:.{digits}g}"
    # A discount of 0.99987 is not 1.
    return _setting(value, digits + 1) if float(text).is_integer() else text


def _score(value: float | None, digits: int) -> str:
    if value is None:
        return ""
    more = digits - _SCORES_DIGITS[0]
    if not more or not math.isfinite(value):
        return number(value)
    return f"{value:,.{more}f}" if 1000 <= abs(value) < 1e12 else f"{value:.{digits}g}"
