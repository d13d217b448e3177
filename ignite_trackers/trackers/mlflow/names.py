"""Keys as MLflow takes them. One that it refuses would cost the whole batch."""

import hashlib
import re
from collections.abc import Iterable

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.formatting import printable

_LONGEST = 250
_MOST_NAMED = 5
_SPELLED_OUT = {"@": "_at_", "+": "_plus_", "%": "_percent", "=": "_is_"}


class MLflowNames:
    """Gives each key a valid name of its own."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()

    def of(self, keys: Iterable[str], errors: ErrorReporter) -> list[str]:
        keys = list(keys)
        new = {key: _valid(key) for key in keys if key not in self._names}
        for key in sorted(new, key=lambda key: new[key] != key):  # A key that is valid keeps its name.
            name = new[key]
            if name in self._taken or len(name) > _LONGEST:
                name = f"{name[: _LONGEST - 7]}_{hashlib.sha256(key.encode()).hexdigest()[:6]}"
            self._names[key] = name
            self._taken.add(name)
        if renamed := [f"{key[:80]!r} as {self._names[key][:80]!r}" for key in new if self._names[key] != key]:
            listed = printable(", ".join(renamed[:_MOST_NAMED]))
            errors.announce_once("MLflow keys", f"MLflow refuses some keys, so it gets {listed}, and others alike.")
        return [self._names[key] for key in keys]


def _valid(key: str) -> str:
    """Letters, digits, `_-.:/` and spaces, as a path with no empty or dotted part."""
    text = re.sub(r"[^\w./: -]", lambda found: _SPELLED_OUT.get(found[0], "_"), key)
    parts = ["_" * len(part) if part in (".", "..") else part for part in text.split("/") if part]
    return re.sub(r"^\.\.", "__", "/".join(parts)) or "_"
