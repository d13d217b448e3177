"""Numbers and text as people read them, and as files can hold them."""

import math
import unicodedata
from collections.abc import Sequence
from datetime import timedelta


def number(value: float) -> str:
    """Four significant digits, and whole numbers in full."""
    if math.isfinite(value) and 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def short_time(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1 s"
    return f"{seconds:.3g} s" if seconds < 600 else clock_time(seconds)


def clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if abs(seconds) < 1e12 else "?"


def some_of(items: Sequence[str], most: int = 8) -> str:
    """A list for a message, such as "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def rank_names(ranks: Sequence[int]) -> str:
    return some_of([f"rank {rank}" for rank in ranks])


def distinct_hue(place: int) -> float:
    """From 0 to 1. Steps of the golden ratio round the colour wheel keep any number of classes or runs apart."""
    return place * 0.618 % 1


def encode_float(number: float) -> float | str:
    """Strict JSON has no NaN or infinity. `float` reads these strings back."""
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def storable(text: str) -> str:
    """`text` with lone surrogates, as in undecodable file names, spelled out so that UTF-8 can hold it."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it can't move the cursor or recolour a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str, stream: object) -> str:
    """`text` with what the stream's encoding lacks spelled out, as a log file on Windows lacks most scripts."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def padded(text: str, width: int) -> str:
    """Like `str.ljust`, in a terminal's columns."""
    return text + " " * (width - width_of(text))


def shortened(text: str, width: int) -> str:
    """Without its middle, since names and keys mostly differ at an end."""
    kept = min(len(text), width)
    short = text
    while width_of(short) > width and kept > 1:
        kept -= 1
        short = f"{text[: kept // 2]}~{text[len(text) - (kept + 1) // 2 :]}"
    return short
