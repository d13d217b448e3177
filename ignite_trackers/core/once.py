"""Work that several destinations' threads may ask for, and that is done once."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Lock:
    """A lock that doesn't stop its owner from being pickled or copied."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()


class computed_once(Generic[T]):
    """Like `functools.cached_property`, with a lock for each instance."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        attributes = vars(instance)
        name = self._compute.__name__
        with attributes.setdefault("_once", _Lock()).lock:
            if name not in attributes:
                attributes[name] = self._compute(instance)
        result: T = attributes[name]
        return result
