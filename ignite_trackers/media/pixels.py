"""Turns arrays in any layout and dtype into 8-bit pixels, for pictures and video alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ignite_trackers.core.device import Array, HostCopy, real_array
from ignite_trackers.core.libraries import import_pillow, is_instance

CHANNEL_COUNTS = (1, 3, 4)
_DEEP_MODES = ("I", "F")
_GRID_GAP = 2
_MOST_CLASSES = 40  # A picture whose values stay below this, but for a label 255 to ignore, is too dark to be one.


def is_pil_image(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def _arrays_of(pictures: Sequence[Any]) -> list[Array]:
    """Each as (H, W, C). Pillow would clip those with more than 8 bits, so their numbers count as an array's do."""
    deep = [_numbers_of(picture) for picture in pictures if picture.mode.startswith(_DEEP_MODES)]
    if len(deep) == len(pictures) and len({array.dtype for array in deep}) == 1:
        return [array[..., None] for array in deep]
    import PIL.Image

    mode = "RGBA" if any(picture.has_transparency_data for picture in pictures) else "RGB"
    shallow = [
        PIL.Image.fromarray(to_bytes(_numbers_of(picture), None)) if picture.mode.startswith(_DEEP_MODES) else picture
        for picture in pictures
    ]
    return [np.asarray(picture.convert(mode)) for picture in shallow]


def _numbers_of(picture: Any) -> Array:
    """Pillow also opens 16-bit files in its 32-bit mode."""
    array = np.asarray(picture)
    fits_16_bits = array.dtype.kind in "iu" and np.array_equal(array, array.astype(np.uint16))
    return array.astype(np.uint16) if fits_16_bits else array


def _guess_layout(shape: tuple[int, ...], outer: str) -> str:
    """Channels come first wherever the shape could be read both ways."""
    extra = len(shape) - 3
    if extra < 0 or extra > len(outer):
        return "HW"
    lead = outer[len(outer) - extra :]
    if shape[-3] in CHANNEL_COUNTS:
        return lead + "CHW"
    if shape[-1] in CHANNEL_COUNTS:
        return lead + "HWC"
    return outer[-extra - 1 :] + "HW"


class Pixels:
    """A copy of a picture, a batch (axis N) or a film (axis T). `outer` names which of those axes may occur."""

    def __init__(self, data: Any, layout: str | None, value_range: tuple[float, float] | None, outer: str) -> None:
        several = isinstance(data, (list, tuple)) and data and is_pil_image(data[0])
        self._is_from_pillow = several or is_pil_image(data)
        if self._is_from_pillow:
            data = _arrays_of(data if several else [data])
            layout = outer[-1] + "HWC"
        array = real_array(data)
        shape = tuple(array.shape)
        if layout is None and len(shape) == 3 and "T" in outer:
            layout = "THW"
        self._layout = layout = (layout or _guess_layout(shape, outer)).upper()
        self.sizes = sizes = dict(zip(layout, shape, strict=False))
        if not (
            len(sizes) == len(layout) == len(shape)
            and {"H", "W"} <= set(layout) <= set(outer + "CHW")
            and sizes.get("C", 1) in CHANNEL_COUNTS
            and all(shape)
        ):
            raise ValueError(
                f"can't read shape {shape} as {layout}: pixels need the axes H and W, may have "
                f"{', '.join(outer)} and C (1, 3 or 4 channels), and can't be empty"
            )
        if value_range is not None and not value_range[0] < value_range[1]:
            raise ValueError(f"value_range must be (low, high), not {value_range!r}")
        import_pillow()
        self._range = value_range
        self._copy = HostCopy(array)
        self.nbytes = self._copy.nbytes

    def doubt(self) -> str | None:
        """Why pixels that came without a `value_range` may not look as the user expects."""
        pixels = self._copy.read()
        if self._range is not None:
            return None
        if pixels.dtype.kind not in "iu":  # Pillow's own conversion to floats leaves them between 0 and 255.
            is_white = self._is_from_pillow and (pixels >= 2).any()
            return "its floats go well over 1, which is white. Give their value_range=." if is_white else None
        highest = int(pixels.max())
        if highest > 255 and pixels.dtype.itemsize > 2:
            return f"its values reach {highest:,}, and all from 255 up are white. Give their value_range=."
        is_grey = self.sizes.get("C", 1) == 1
        if (
            is_grey
            and highest <= 255
            and pixels.min() <= 0 < pixels.max(where=pixels != 255, initial=0) <= _MOST_CLASSES
        ):
            return "it is all but black, and looks like class numbers. Pass those as Image(picture, masks=...)."
        return None

    def frames(self) -> Array:
        """uint8 of shape (T, H, W, C), with a batch laid out as a grid."""
        return grid(self.batch())

    def batch(self) -> Array:
        """uint8 of shape (N, T, H, W, C)."""
        missing = "".join(axis for axis in "NTC" if axis not in self._layout)
        pixels = to_bytes(self._copy.read(), self._range)[(None,) * len(missing)]
        return np.asarray(pixels.transpose([(missing + self._layout).index(axis) for axis in "NTHWC"]))


def to_bytes(pixels: Array, value_range: tuple[float, float] | None) -> Array:
    if value_range is None and pixels.dtype.kind in "iu" and pixels.dtype.itemsize == 2 and pixels.max() > 255:
        value_range = (0, np.iinfo(pixels.dtype).max)
    if value_range is None and pixels.dtype.kind in "iu":
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.int64).clip(0, 255).astype(np.uint8)
    low, high = value_range or (0.0, 1.0)
    # fmax and fmin clip, and turn NaN into black.
    scaled = np.fmin(np.fmax(pixels, low, dtype=np.result_type(pixels, np.float32)), high)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.asarray(np.rint(scaled, out=scaled), dtype=np.uint8)


def grid(batch: Array) -> Array:
    count, length, height, width, channels = batch.shape
    if count == 1:
        return np.asarray(batch[0])
    columns = count if count <= 8 else max(8, math.ceil(math.sqrt(count)))
    down = height + _GRID_GAP
    across = width + _GRID_GAP
    shape = (length, math.ceil(count / columns) * down - _GRID_GAP, columns * across - _GRID_GAP, channels)
    grid = np.full(shape, 128, np.uint8)
    for index, item in enumerate(batch):
        top = index // columns * down
        left = index % columns * across
        grid[:, top : top + height, left : left + width] = item
    return grid
