"""Numbers and text as people read them, and as files can hold them."""

import math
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
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str, stream: object) -> str:
    """`text` with what the stream's encoding lacks spelled out, as a log file on Windows lacks most scripts."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
