"""What is drawn over a picture."""

import colorsys
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.device import Array, HostCopy, real_array
from ignite_trackers.core.formatting import distinct_hue, storable
from ignite_trackers.media.fonts import font_for

_IGNORED = 255  # The usual label for pixels that count for no class.
_SMALLEST_SIDE_FOR_TEXT = 48  # In a smaller picture a label would cover it all.


def is_coloured(number: Any) -> Any:
    return (number > 0) & (number != _IGNORED)


def class_colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(distinct_hue(number), 0.85, 1))


class Layers(NamedTuple):
    """One picture and its overlays apart, for a destination that draws those itself."""

    png: bytes
    mask: Array | None
    boxes: list["Box"]
    class_names: dict[int, str]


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
        masks = self.numbers()[:, None]
        numbers, index = np.unique(masks, return_inverse=True)
        colours = np.array([class_colour(number) for number in numbers.tolist()])[index.reshape(masks.shape)]
        picture = np.broadcast_to(batch[..., :3], colours.shape)
        is_clear = ~is_coloured(masks)[..., None]
        return np.where(is_clear, picture, (picture + colours) // 2).astype(np.uint8)

    def numbers(self) -> Array:
        """The class numbers as (N, H, W)."""
        return np.asarray(np.nan_to_num(self._copy.read()).reshape(self._shape)[:, 0].astype(np.int64))


class Box(NamedTuple):
    """In pixels. `number` is its class, and `text` what is written beside it."""

    left: float
    top: float
    right: float
    bottom: float
    number: int
    text: str


def as_class_names(class_names: Any) -> dict[int, str]:
    if isinstance(class_names, (str, set)):
        raise TypeError(f"class_names must be a list or a dict of names, not {type(class_names).__name__}")
    named = (
        class_names.items()
        if isinstance(class_names, Mapping)
        else enumerate(() if class_names is None else class_names)
    )
    return {int(number): storable(str(name)) for number, name in named}


class Boxes:
    """A copy of the boxes and labels of `count` pictures."""

    def __init__(self, boxes: Any, labels: Any, count: int) -> None:
        is_nested = getattr(boxes, "ndim", 0) == 3 or any(_depth(each) == 2 for each in _if_list(boxes))
        boxes_of_each = boxes if is_nested else [boxes]
        labels_of_each = labels if is_nested else [labels]
        if labels is None:
            labels_of_each = [None] * len(boxes_of_each)
        if not len(boxes_of_each) == len(labels_of_each) == count:
            raise ValueError(f"boxes and labels must have an entry for each of the {count} pictures")
        self._copies = [_copy_boxes(*pair) for pair in zip(boxes_of_each, labels_of_each, strict=True)]

    def read(self, class_names: Mapping[int, str]) -> list[list[Box]]:
        """Those of each picture. One with a NaN is left out."""
        numbers = {name: number for number, name in class_names.items()}
        found: list[list[Box]] = []
        for corners, labels in self._copies:
            found.append([])
            labels = labels.read().tolist() if isinstance(labels, HostCopy) else labels
            for (x1, y1, x2, y2), label in zip(corners.read().reshape(-1, 4).tolist(), labels, strict=True):
                number, text = _number_and_text(label, class_names, numbers)
                if math.isfinite(x1 + y1 + x2 + y2):
                    found[-1].append(Box(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2), number, text))
        return found


def _number_and_text(label: Any, class_names: Mapping[int, str], numbers: dict[str, int]) -> tuple[int, str]:
    """A name that is new gets the next free number, in `numbers` too."""
    if label is None:
        return 1, ""
    if isinstance(label, str):
        return numbers.setdefault(label, max(numbers.values(), default=0) + 1), label
    return int(label), class_names.get(label, str(int(label)))


def _if_list(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else ()


def _depth(value: Any) -> int:
    """An empty list stands for a picture without boxes."""
    if isinstance(value, (list, tuple)):
        return 1 + _depth(value[0]) if value else 2
    return int(getattr(value, "ndim", 0))


def _copy_boxes(boxes: Any, labels: Any) -> tuple[HostCopy, Any]:
    corners = real_array(boxes)
    if len(corners.shape) == 0 or (len(corners) and (corners.shape[-1] != 4 or corners.ndim > 2)):
        raise ValueError(f"boxes must be rows of left, top, right and bottom, not of shape {tuple(corners.shape)}")
    count = math.prod(corners.shape) // 4
    if labels is not None and len(labels) != count:
        raise ValueError(f"there are {count} boxes and {len(labels)} labels")
    if labels is None or all(isinstance(label, str) for label in _if_list(labels) or [None] * count):
        return HostCopy(corners), [None] * count if labels is None else [storable(label) for label in labels]
    return HostCopy(corners), HostCopy(real_array(labels))


def draw_boxes(batch: Array, boxes_of_each: list[list[Box]]) -> Array:
    """Both are uint8 of shape (N, 1, H, W, C)."""
    import PIL.Image
    import PIL.ImageDraw

    drawn = []
    for (pixels,), boxes in zip(batch, boxes_of_each, strict=True):
        picture = PIL.Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))))
        draw = PIL.ImageDraw.Draw(picture)
        side = min(picture.size)
        font = font_for("".join(box.text for box in boxes), max(10, side // 32))
        for box in boxes:
            colour = class_colour(box.number)
            corners = np.clip(box[:4], -side, 2 * max(picture.size)).tolist()
            draw.rectangle(corners, outline=colour, width=max(1, side // 200))
            if box.text and side >= _SMALLEST_SIDE_FOR_TEXT:
                text = " ".join(box.text.split())
                at = (max(corners[0], 0) + 1, max(corners[1] - font.size - 2, 0))
                draw.rectangle(draw.textbbox(at, text, font), colour)
                draw.text(at, text, "black", font)
        drawn.append(np.asarray(picture)[None])
    return np.stack(drawn)
