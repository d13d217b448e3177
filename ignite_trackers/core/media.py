"""The base class of all values that are not scalars."""

from typing import Any

from ignite_trackers.core.formatting import storable
from ignite_trackers.core.once import computed_once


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
