"""Work that several destinations' threads may ask for, and that is done once."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class computed_once(Generic[T]):
    """Like `functools.cached_property`, with a lock for each instance."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        stored, name = vars(instance), self._compute.__name__
        with stored.setdefault("_once_lock", threading.RLock()):
            if name not in stored:
                stored[name] = self._compute(instance)
        result: T = stored[name]
        return result
