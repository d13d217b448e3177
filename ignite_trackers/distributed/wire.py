"""A rank's part of a window as bytes: the length of a header, the header, the host's arrays, and a device's.

The header names the keys only by a digest. Their names go through the store, once however many ranks have them.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_trackers.core.device import Array, from_bytes
from ignite_trackers.distributed.store import Connection
from ignite_trackers.windows.stats import MetricKey, MetricRows, MetricStats, Piece, fold_pieces

Keys = tuple[MetricKey, ...]

_LENGTH_BYTES = 8
_MOST_REMEMBERED = 4096


class Packet(NamedTuple):
    """The bytes are `head`, and then those of the `tensors`."""

    head: bytes
    tensors: list[torch.Tensor]
    names: dict[str, Keys]

    @property
    def nbytes(self) -> int:
        return len(self.head) + sum(tensor.nbytes for tensor in self.tensors)


@functools.lru_cache(maxsize=256)
def _digest(keys: Keys) -> str:
    return hashlib.blake2b(json.dumps(keys).encode(), digest_size=8).hexdigest()


def pack(pieces: Sequence[Piece]) -> Packet:
    """Tensors stay on their device, which must be the same for all."""
    on_device = [piece for piece in pieces if any(isinstance(array, torch.Tensor) for array in piece[1:])]
    folded = fold_pieces([piece for piece in pieces if not any(piece is other for other in on_device)])
    pieces = [piece for piece in (folded, *on_device) if piece.keys]
    arrays = [array for piece in pieces for array in piece[1:]]
    on_host: list[Any] = [array for array in arrays if isinstance(array, np.ndarray)]
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    starts = {}
    size = 0
    for array in [*on_host, *tensors]:
        starts[id(array)] = size
        size += array.nbytes
    digests = [_digest(piece.keys) for piece in pieces]
    described = [
        [digest, *([starts[id(array)], str(array.dtype).removeprefix("torch."), array.shape] for array in piece[1:])]
        for digest, piece in zip(digests, pieces, strict=True)
    ]
    header = json.dumps(described).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # So that the arrays are aligned.
    head = b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *(array.tobytes() for array in on_host)])
    return Packet(head, tensors, {digest: piece.keys for digest, piece in zip(digests, pieces, strict=True)})


def digests_in(data: Array) -> list[str]:
    return [digest for digest, *_ in _split(data)[0]]


def unpack(packets: Iterable[Array], names: Mapping[str, Keys]) -> MetricStats:
    """The statistics of one rank's packets, each a vector of bytes."""
    pieces: list[Piece] = []
    for described, body in map(_split, packets):
        for digest, *places in described:
            arrays = [from_bytes(body, start, getattr(torch, dtype), shape) for start, dtype, shape in places]
            pieces.append((MetricStats if len(arrays) == 1 else MetricRows)(names[digest], *arrays))
    return fold_pieces(pieces)


def _split(data: Array) -> tuple[Any, Array]:
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    return _parse(data[_LENGTH_BYTES:end].tobytes()), data[end:]


_parse = functools.lru_cache(maxsize=256)(json.loads)


class Names:
    """The keys behind the digests that one exchange has met lately.

    Args:
        leftovers: gains the keys of the store that this rank makes.
    """

    def __init__(self, exchange: str, leftovers: set[str]) -> None:
        self._prefix = f"{exchange}/names"
        self._leftovers = leftovers
        self._known: dict[str, Keys] = {}

    def publish(self, connection: Connection, names: Mapping[str, Keys]) -> None:
        for digest, keys in names.items():
            if digest not in self._known:
                if connection.store.add(f"{self._prefix}/{digest}/ranks", 1) == 1:
                    connection.store.set(f"{self._prefix}/{digest}", json.dumps(keys))
                    self._leftovers.update([f"{self._prefix}/{digest}", f"{self._prefix}/{digest}/ranks"])
                self._remember(digest, keys)

    def look_up(self, connection: Connection, digests: Iterable[str]) -> dict[str, Keys] | None:
        """None if the rank that was the first to have some of them has yet to store them."""
        found = {}
        for digest in digests:
            keys = self._known.get(digest)
            if keys is None:
                if (text := connection.peek(f"{self._prefix}/{digest}")) is None:
                    return None
                keys = tuple(MetricKey(*key) for key in json.loads(text))
                self._remember(digest, keys)
            found[digest] = keys
        return found

    def _remember(self, digest: str, keys: Keys) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known = {}
        self._known[digest] = keys
