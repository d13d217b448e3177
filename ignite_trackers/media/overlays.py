"""What is drawn over a picture."""

import colorsys
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ignite_trackers.core.device import Array, HostCopy, real_array

_IGNORED = 255  # The usual label for pixels that count for no class.
_GOLDEN_RATIO = 0.618  # Steps of this size round the colour wheel keep any number of classes apart.


def class_colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.85, 1))


class Masks:
    """A copy of the class numbers for pictures whose axes have the given `sizes`."""

    def __init__(self, masks: Any, sizes: Mapping[str, int]) -> None:
        array = real_array(masks)
        self._shape = (sizes.get("N", 1), 1, sizes["H"], sizes["W"])
        if tuple(array.shape[-2:]) != self._shape[2:] or math.prod(array.shape) != math.prod(self._shape):
            raise ValueError(
                f"masks must have a class number for each pixel, {self._shape}, not be {tuple(array.shape)}"
            )
        self._copy = HostCopy(array)
        self.nbytes = self._copy.nbytes

    def draw_on(self, batch: Array) -> Array:
        """Both are uint8 of shape (N, 1, H, W, C)."""
        masks = np.nan_to_num(self._copy.read()).reshape(self._shape).astype(np.int64)
        numbers, index = np.unique(masks, return_inverse=True)
        colours = np.array([class_colour(number) for number in numbers.tolist()])[index.reshape(masks.shape)]
        picture = np.broadcast_to(batch[..., :3], colours.shape)
        is_clear = ((masks <= 0) | (masks == _IGNORED))[..., None]
        return np.where(is_clear, picture, (picture + colours) // 2).astype(np.uint8)
