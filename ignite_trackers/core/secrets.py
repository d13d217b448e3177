"""Masks tokens, passwords and keys in settings and commands, before any destination sees them."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import printable, storable
from ignite_trackers.core.keys import Patterns, as_patterns, matches

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A name is matched by its last words, joined with "_". So `password_file` and `max_tokens` are ordinary settings.
_PASSWORD = re.compile(r"(pass_?(word|phrase)|passwd|(^|_)pwd|(db|smtp|user|admin)_pass)s?$")
_SECRET = re.compile(
    r"(secrets?|credentials?|authorization|(^|_)auth|bearer|cookie|webhook(_url)?|(^|_)dsn|connection_string)$"
    r"|(api|access|secret|private|auth|license|account|signing|encryption|subscription|client|app|service|ssh|master"
    r"|wandb|comet|neptune|openai|anthropic|hf|hub|aws|azure|kaggle)_?keys?(_id)?$"
    r"|(api|access|auth|hub|hf)_?tokens$"
)
_TOKEN = re.compile(r"(^|_|api|auth|access|hf)token$")
# Tokenizers and models have settings with such names, and `<pad>` or `[CLS]` is no secret under any name.
_TEXT_TOKEN = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|special|blank|image|video|audio"
    r"|prefix|suffix|placeholder|initializer|instance|trigger|delimiter|boundary|per|next|first|last|lang)_token$"
)
# Under any other name with one of these words, a value counts if it looks like a generated key.
_HINT = re.compile(r"(^|_)(keys?|tokens?|pat)(_|$)")
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{20,}")
_NOT_GENERATED = re.compile(r"(cache|run|sort|split|metric|s3|object|checkpoint|data|dataset)_keys?$")
_SERVICE_TOKEN = re.compile(r"(^|api|auth|access|hub|hf|wandb|git|github|slack|bot|session|refresh|secret)_?token$")
_BRACKETED = re.compile(r"[<\[].*[>\]]")

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)(?:[^\s/]+|(?!\d+/)[^\s@]+)(?=@)")  # Digits before a slash are a port.
_URL_TOKEN = re.compile(r"(https?://)[^/\s:@]{20,}(?=@)")
_URL_PARAMETER = re.compile(r"([?&](?:key|sig|[\w-]*signature)=)[^&\s#]+", re.IGNORECASE)
_WEBHOOK = re.compile(r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[^\s'\"]+")
_BEARER = re.compile(r"(\bBearer )[\w.~+/=-]{8,}")
_KNOWN_SHAPE = re.compile(
    r"()\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{32,}"
    r"|xox[abp]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|wandb_v1_\w{30,}|AIza[\w-]{30,}|gsk_\w{30,})"
)
_SHAPES = (_URL_PASSWORD, _URL_TOKEN, _URL_PARAMETER, _WEBHOOK, _BEARER, _KNOWN_SHAPE)
# `--name value`, `name=value`, and `"name": "value"` as in JSON. The value is only looked at, since it may hold more.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?:--(?P<flag>[\w.-]{1,80})\s+(?!-)|(?P<name>[\w.-]{1,80})(?:=|["']:\s*|: ))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s&;,}]+))"""
)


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
        masked = text
        for value in list(self._values):
            masked = masked.replace(value, MASK)
        for shape in _SHAPES:
            masked = shape.sub(rf"\1{MASK}", masked)
        for found in reversed(list(_NAMED_VALUE.finditer(masked))):
            if self._is_secret(found["flag"] or found["name"], found["value"].strip("'\"")):
                masked = masked[: found.start("value")] + MASK + masked[found.end("value") :]
        if masked != text:
            self._masked.setdefault(path, False)
        return masked

    def remember(self, secrets: Sequence[str]) -> None:
        """Mask these wherever they turn up."""
        self._values.update(secrets)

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
            return {key: self._value(f"{path}/{key}", item, is_under_secret) for key, item in value.items()}
        if isinstance(value, list):
            if not is_under_secret and all(isinstance(item, str) for item in value):
                return self.arguments(value, path)
            return [self._value(path, item, is_under_secret) for item in value]
        if self._hides(path, value, is_under_secret and isinstance(value, str)):
            return MASK
        return self.text(value, path) if isinstance(value, str) else value

    def _hides(self, name: str, value: Any, is_known: bool = False) -> bool:
        """Whether the value is a secret. If so, it is remembered, to be masked wherever else it turns up."""
        if not (is_known or self._is_secret(name, value)):
            return False
        self._masked.setdefault(name.lstrip("-"), False)
        if isinstance(value, str) and len(value) >= 12:
            self._values.add(value)
        return True

    def _is_secret(self, name: str, value: Any) -> bool:
        if value is None or value in ("", MASK) or self._is_chosen(name, self._unmask):
            return False
        if self._is_chosen(name, self._mask):
            return True
        if str(value).lower() in ("true", "false", "none", "null"):  # Such as `use_auth_token=True`.
            return False
        words = "_".join(_WORDS.findall(name)).lower()
        if _PASSWORD.search(words):
            return not (words == "pwd" and str(value).startswith("/"))  # The working directory.
        if not isinstance(value, str):
            return False
        if _TOKEN.search(words):
            is_ordinary = (value.isdigit() or len(value) <= 4) and not _SERVICE_TOKEN.search(words)
            return not (is_ordinary or _TEXT_TOKEN.search(words) or _BRACKETED.fullmatch(value))
        if _HINT.search(words) and _GENERATED.fullmatch(value) and value.count("_") < 3:
            return not _NOT_GENERATED.search(words)
        return bool(_SECRET.search(words))

    @staticmethod
    def _is_chosen(name: str, patterns: tuple[str, ...]) -> bool:
        """A pattern matches the whole path of a setting, or its last part."""
        name = name.lstrip("-")
        return bool(patterns) and any(matches(form, patterns) for form in (name, re.split("[/.]", name)[-1]))
