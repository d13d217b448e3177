"""Which kind of media a bare value becomes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ignite_trackers.core.device import is_masked, real_array
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.keys import MAX_KEYS
from ignite_trackers.core.libraries import is_instance
from ignite_trackers.core.media import Media
from ignite_trackers.media.heat_map import HeatMap
from ignite_trackers.media.histogram import Histogram
from ignite_trackers.media.image import Figure, Image, is_figure
from ignite_trackers.media.pixels import is_pil_image
from ignite_trackers.media.table import Table
from ignite_trackers.media.text import Text


def to_loggable(value: Any, class_names: Sequence[str]) -> Any:
    """The value as media, a scalar, a mapping of further values, or None."""
    if value is None or isinstance(value, (Media, Mapping)) or as_scalar(value) is not None:
        return value
    if isinstance(value, str):
        return Text(value)
    if is_pil_image(value):
        return Image(value)
    if is_instance(value, "pandas", "DataFrame"):
        return Table(value)
    if is_figure(value):
        return Figure(value)
    if isinstance(value, (list, tuple)) and value and all(isinstance(item, (Media, str)) for item in value):
        return dict(enumerate(value[: MAX_KEYS + 1]))
    if is_masked(value):
        by_class = class_names and value.shape == (len(class_names),)
        return dict(zip(class_names, value, strict=True)) if by_class else Histogram(value.compressed())
    array = real_array(value)
    if math.prod(array.shape) == 1 and as_scalar(array) is not None:
        return array
    if class_names and array.shape == (len(class_names),):
        return dict(zip(class_names, array, strict=True))
    if class_names and array.shape == (len(class_names), len(class_names)):
        return HeatMap(array, class_names)
    return Histogram(array)
