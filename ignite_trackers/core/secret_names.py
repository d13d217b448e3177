"""Whether a value is a secret, by the name that it stands under."""

import functools
import re
from typing import Any, Literal

# Under a "hint", a value is a secret only if it looks like a generated key.
Kind = Literal["password", "secret", "service token", "token", "hint"]

# Each name that has a kind holds one of these, so text without any needs no closer look.
CLUES = ("key", "token", "pass", "pw", "secret", "credential", "auth", "bearer", "cookie", "hook", "dsn", "conn", "pat")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A name is matched by its last words, joined with "_". So `password_file` and `max_tokens` are ordinary settings.
_PASSWORD = re.compile(
    r"(pass_?(word|phrase)|passwd|(^|_)pwd|sshpass"
    r"|(db|database|sql|pg|postgres|redis|mongo|smtp|mail|ftp|proxy|auth|user|admin|root)_(pass|pw))s?$"
)
_SECRET = re.compile(
    r"(secrets?|credentials?|authorization|(^|_)auth|bearer|cookies?|webhook(_url)?|(^|_)dsn|connection_string)$"
    r"|(api|access|secret|private|auth|license|account|signing|encryption|subscription|client|app|service|ssh|master"
    r"|storage|wandb|comet|neptune|openai|anthropic|hf|hub|aws|azure|kaggle)_?keys?(_id)?$"
    r"|(api|access|auth|hub|hf)_?tokens$"
)
_TOKEN = re.compile(r"(^|_)token$")
_SERVICE_TOKEN = re.compile(
    r"(api|auth|access|hub|hf|wandb|git|gh|github|gitlab|slack|bot|session|security|refresh|secret|private)_?token$"
)
# Tokenizers and models have settings with such names, and `<pad>` or `[CLS]` is no secret under any name.
_TEXT_TOKEN = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|padding|unk|unknown|sep|cls|class|mask|start|end|stop|special|blank|image|video|audio"
    r"|prefix|suffix|placeholder|initializer|instance|trigger|delimiter|boundary|per|next|first|last|lang)_token$"
)
_BRACKETED = re.compile(r"[<\[].*[>\]]")
_HINT = re.compile(r"(^|_)(keys?|tokens?|pat|secret|password)(_|$)")
_NO_HINT = re.compile(r"(cache|run|sort|split|metric|s3|object|checkpoint|data|dataset)_keys?$|error$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    words = "_".join(_WORDS.findall(name)).lower()
    if _PASSWORD.search(words):
        return "password"
    if _SERVICE_TOKEN.search(words):
        return "service token"
    if _TOKEN.search(words):
        return None if _TEXT_TOKEN.search(words) else "token"
    if _SECRET.search(words):
        return "secret"
    return "hint" if _HINT.search(words) and not _NO_HINT.search(words) else None


def is_secret(name: str, value: Any) -> bool:
    kind = kind_of(name)
    if kind is None or str(value).lower() in ("true", "false", "none", "null"):  # Such as `use_auth_token=True`.
        return False
    if kind == "password":
        return not (name.lower() == "pwd" and str(value).startswith("/"))  # The working directory.
    if not isinstance(value, str):
        return False
    if kind == "hint":
        return _looks_generated(value)
    if kind == "token" and name.lstrip("-").lower() != "token" and (value.isdigit() or len(value) <= 4):
        return False
    return kind == "secret" or not _BRACKETED.fullmatch(value)


def _looks_generated(value: str) -> bool:
    """Unlike a metric's name, a key has a long stretch of letters and digits that doesn't read as words."""
    if not re.fullmatch(r"[\w+-]{20,}=*", value):
        return False
    for stretch in re.findall(r"[A-Za-z0-9]{12,}", value):
        numbers = len(re.findall(r"\d+", stretch))
        in_words = sum(map(len, re.findall(r"[A-Z][a-z]{2,}|[a-z]{4,}", stretch)))
        if numbers > 3 or (numbers and not stretch.isdigit() and in_words < len(stretch) / 2):
            return True
    return bool(_UUID.fullmatch(value))
