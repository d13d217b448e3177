"""The names of values: their text, their limits, and glob patterns that choose among them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, TypeVar

T = TypeVar("T")
Patterns = str | Iterable[str]

MAX_DEPTH = 32
MAX_KEYS = 100_000

_WORD = re.compile(r"mAP|m?IoU|[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*")
_DIAGNOSTIC = re.compile(r"(range|timing|throughput|grad|health)-|(system|timing)/")
_OFTEN_UNDEFINED = re.compile(
    r"\b(m?a[pr]\d*|m?iou|jaccard|dice|hausdorff|hd\d*|precision|recall|f\d|fscore|sensitivity|specificity|auc|auroc"
    r"|r2|explained|corr|correlation|pearson|spearman|mcc|kappa|rew|rewards?|returns?|episodes?|episodic|ep)\b"
)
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


def under(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """The values whose keys begin with `prefix`, by the rest of their keys."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def words_of(key: str) -> str:
    """Its words in lower case with spaces between them: "train grad norm" for "train/gradNorm"."""
    return " ".join(_WORD.findall(key)).lower()


def is_diagnostic(key: str) -> bool:
    """Whether it is a timer's or a monitor's."""
    return _DIAGNOSTIC.match(key) is not None


def may_be_undefined(key: str) -> bool:
    """Whether it is a score that is NaN in healthy runs: for a class with no example, or before an episode ends."""
    name = re.sub(r"^loss-[^/]*/", "", key)  # All numbers of a plain dict are logged there.
    words = words_of(re.sub(r"\b(A[PR])[sml]\b", r"\1", name))  # COCO's APs would be split after its A.
    return "loss" not in words and _OFTEN_UNDEFINED.search(words) is not None


def sounds_like_evaluation(name: str) -> bool:
    """Whether a key or a tag has a word such as "val" or "test" in it."""
    return _EVALUATION.search(name) is not None


def sounds_like_training_loss(name: str) -> bool:
    return "loss" in name.lower() and not sounds_like_evaluation(name)


def by_class_name(things: Iterable[T], class_of: Callable[[T], type]) -> dict[str, T]:
    """Each under the name of its class, with a number for the second of a class and later ones."""
    named = {}
    seen: Counter[str] = Counter()
    for thing in things:
        kind = class_of(thing).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = thing
    return named


def as_class_names(class_names: Iterable[Any] | None) -> tuple[str, ...]:
    if class_names is None:
        return ()
    if isinstance(class_names, (str, set)) or not isinstance(class_names, Iterable):
        raise TypeError(f"class_names must be a list of names, not {type(class_names).__name__}")
    names = [str(name) for name in class_names]
    # ImageNet has two classes named "crane". Each needs a curve of its own.
    seen: set[str] = set()
    for index, name in enumerate(names):
        names[index] = f"{name} ({index})" if name in seen else name
        seen.add(name)
    return tuple(names)


def chosen_keys(keys: Iterable[str], patterns: Sequence[str] | None = None) -> list[str]:
    """Those that match `patterns`; by default all but those of timers and monitors."""
    return [key for key in keys if (not is_diagnostic(key) if patterns is None else matches(key, patterns))]


def plain_name(name: str) -> str:
    """A module's or a parameter's, without what `torch.compile` and `DistributedDataParallel` put before it."""
    return name.replace("_orig_mod.", "").removeprefix("module.")
