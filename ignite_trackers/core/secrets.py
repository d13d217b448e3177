"""Masks tokens, passwords and keys in settings, commands and printed text, before any destination sees them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import printable, storable
from ignite_trackers.core.keys import Patterns, as_patterns, matches
from ignite_trackers.core.secret_names import is_secret
from ignite_trackers.core.secret_shapes import Span, is_list_of_names, named_secrets, shaped_secrets

MASK = "***"

_NAME_FIELD = re.compile("(parameter)?(name|key)", re.IGNORECASE)
_VALUE_FIELD = re.compile("(parameter)?value", re.IGNORECASE)


class SecretMasker:
    """Finds secrets by the names of settings and by their own shape, and says once which it has masked.

    Args:
        mask, unmask: glob patterns of further names to mask, and of names to leave as they are.
    """

    def __init__(self, mask: Patterns = (), unmask: Patterns = ()) -> None:
        self._mask = as_patterns(mask, "mask")
        self._unmask = as_patterns(unmask, "unmask")
        self._masked: dict[str, bool] = {}  # Whether each name has been announced.
        self._values: set[str] = set()

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        """A masked copy of a plain config."""
        return {key: self._value(key, value, False) for key, value in config.items()}

    def arguments(self, arguments: Sequence[str], path: str = "the command") -> list[str]:
        """A masked copy of a command line."""
        masked: list[str] = []
        flag = ""
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            # A flag such as `--api_keys` takes several values.
            takes_more = (
                masked[-1:] == [MASK] and re.search("(key|token|secret|word)s$", flag) and not argument.startswith("-")
            )
            flag = flag if takes_more else previous
            name, equals, value = argument.partition("=")
            if (
                flag.startswith("-")
                and "=" not in flag
                and not argument.startswith("--")
                and self._hides(flag, argument)
            ):
                masked.append(MASK)
            elif equals and re.fullmatch(r"[\w.+~/-]+", name) and self._hides(name, value):
                masked.append(f"{name}={MASK}")
            else:
                masked.append(self.text(argument, flag if flag.startswith("-") else path))
        return masked

    def environment(self, facts: dict[str, Any]) -> dict[str, Any]:
        """A run's environment, with the command as one masked line. A monitor gives that as a list."""
        command = facts.get("command", "")
        line = self.text(command, "the command") if isinstance(command, str) else shlex.join(self.arguments(command))
        self.announce()
        return {**facts, "command": storable(line)}

    def text(self, text: str, path: str) -> str:
        """The text without the secrets inside it, such as the password of a URL. `path` names it in the notice."""
        if self._is_chosen(path, self._unmask):
            return text
        known = [re.escape(value) for value in list(self._values) if value in text]
        repeated = [found.span() for pattern in known for found in re.finditer(pattern, text)]
        chosen = self._choice if self._mask or self._unmask else None
        masked = _without(text, [*repeated, *shaped_secrets(text), *named_secrets(text, chosen)])
        if masked != text:
            self._masked.setdefault(path, False)
        return masked

    def remember(self, secrets: Sequence[str]) -> None:
        """Mask these wherever they turn up."""
        self._values.update(filter(None, secrets))

    def announce(self) -> None:
        """Name what has been masked since the last notice."""
        if names := [name for name, was_announced in list(self._masked.items()) if not was_announced]:
            self._masked = dict.fromkeys(self._masked, True)
            listed = printable(", ".join(names))
            announce(f"Secrets are logged as {MASK} in: {listed}. The logger's mask= and unmask= change the choice.")

    def _value(self, path: str, value: Any, is_under_secret: bool) -> Any:
        if self._is_chosen(path, self._unmask):
            return value
        if isinstance(value, (dict, list)):
            # `auth` or `token` may head a group of ordinary settings, but all text under `credentials` is secret.
            is_group = isinstance(value, dict) and not re.search("secret|credential|passw|keys", path.lower())
            is_under_secret |= self._is_chosen(path, self._mask) or (not is_group and self._is_secret(path, "text"))
        if isinstance(value, dict):
            # In {"name": "DB_PASSWORD", "value": ...}, the value goes by the name beside it.
            name = next((item for key, item in value.items() if _NAME_FIELD.fullmatch(key)), None)
            names = {key: name for key in value if isinstance(name, str) and _VALUE_FIELD.fullmatch(key)}
            return {key: self._value(f"{path}/{names.get(key, key)}", value[key], is_under_secret) for key in value}
        if isinstance(value, list):
            is_flat = not any(isinstance(item, (dict, list)) for item in value)
            if is_under_secret or not (is_flat and any(isinstance(item, str) for item in value)):
                return [self._value(path, item, is_under_secret) for item in value]
            if len(value) == 2 and _is_pair(*value) and self._hides(value[0], value[1]):
                return [value[0], MASK]
            masked = self.arguments(list(map(str, value)), path)
            return [item if text == str(item) else text for item, text in zip(value, masked, strict=True)]
        if self._hides(path, value, is_under_secret and isinstance(value, str)):
            return MASK
        return self.text(value, path) if isinstance(value, str) else value

    def _hides(self, name: str, value: Any, is_known: bool = False) -> bool:
        """Whether the value is a secret. If so, it is remembered, to be masked wherever else it turns up."""
        if not (is_known or self._is_secret(name, value)):
            return False
        self._masked.setdefault(name.lstrip("-"), False)
        # A short one or a plain word may be part of any text.
        if isinstance(value, str) and len(value) >= (12 if value.isalpha() or value.isdigit() else 8):
            self._values.add(value)
        return True

    def _is_secret(self, name: str, value: Any) -> bool:
        if value is None or value in ("", MASK):
            return False
        choice = self._choice(name)
        return is_secret(name, value) if choice is None else choice

    def _choice(self, name: str) -> bool | None:
        """Whether the user wants it masked, or None if no pattern says."""
        return False if self._is_chosen(name, self._unmask) else self._is_chosen(name, self._mask) or None

    @staticmethod
    def _is_chosen(name: str, patterns: tuple[str, ...]) -> bool:
        """A pattern matches the whole path of a setting, or its last part."""
        name = name.lstrip("-")
        return bool(patterns) and any(matches(form, patterns) for form in (name, re.split("[/.]", name)[-1]))


def _is_pair(name: Any, value: Any) -> bool:
    """Such as a header, and unlike the columns ["password", "label"]."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w-]*", name)) and not is_list_of_names(name, str(value))


def _without(text: str, spans: Iterable[Span]) -> str:
    """Spans that overlap get one mask."""
    kept = []
    at = 0
    for start, end in sorted(spans):
        if start >= at:
            kept.append(text[at:start])
        at = max(at, end)
    return MASK.join([*kept, text[at:]])
