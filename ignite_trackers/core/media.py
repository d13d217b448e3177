"""The base class of all values that are not scalars, and how the trackers' threads share the work of encoding one."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ignite_trackers.core.formatting import storable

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


class Media:
    """A value that is not a scalar. For a new kind, set `kind` and `suffix` and write `encode`.

    The constructor runs on the training thread, and should only copy what it needs. `encode` runs later, once, in the
    background. A destination that has no form of its own for the kind stores the encoded file.

    Args:
        nbytes: about how much memory the value holds, which counts towards a tracker's queue.
        caption: shown with the value.

    Example:
        >>> class Molecule(Media):
        ...     kind = "molecule"
        ...     suffix = "smi"
        ...     def __init__(self, smiles):
        ...         super().__init__(nbytes=len(smiles))
        ...         self.smiles = smiles
        ...     def encode(self):
        ...         return self.smiles.encode()
        >>> logger.log({"best": Molecule("CCO")}, step=1)
    """

    kind = "data"
    suffix: str | None = "bin"
    """The ending of its file, or None if `metadata` holds the whole value."""

    nbytes = 0
    caption: str | None = None

    def __init__(self, nbytes: int = 0, caption: str | None = None) -> None:
        if caption is not None and not isinstance(caption, str):
            raise TypeError(f"caption must be a string, not {type(caption).__name__}")
        self.nbytes = nbytes
        self.caption = caption and storable(caption)

    def encode(self) -> bytes:
        """The content of its file. If this raises, the value is left out of every destination, with a warning."""
        raise NotImplementedError(f"{type(self).__name__} needs an encode method")

    def metadata(self) -> dict[str, Any]:
        """Plain values that are stored beside the file's path, such as a picture's size."""
        return {}

    def warning(self) -> str | None:
        """What the user should know was left out of this value, if anything."""
        return None

    @computed_once
    def data(self) -> bytes:
        """The result of `encode`, which all destinations share."""
        data = self.encode()
        if not isinstance(data, bytes):
            raise TypeError(f"{type(self).__name__}.encode must return bytes, not {type(data).__name__}")
        return data
