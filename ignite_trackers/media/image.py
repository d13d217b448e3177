"""Pictures: arrays, PIL images and Matplotlib figures, all encoded as PNG."""

import io
from typing import Any

import numpy as np

from ignite_trackers.core.device import Array
from ignite_trackers.core.libraries import if_imported, import_extra, is_instance
from ignite_trackers.core.media import Media, computed_once
from ignite_trackers.media.encoding import EncodedImage
from ignite_trackers.media.overlays import Boxes, Layers, Masks, as_class_names, class_colour, draw_boxes, is_coloured
from ignite_trackers.media.pixels import Pixels, grid


def _encode_png(pixels: Array) -> EncodedImage:
    import PIL.Image

    file = io.BytesIO()
    # The lowest level is several times quicker than the default, for slightly larger files.
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG", compress_level=1)
    return EncodedImage(file.getvalue(), *pixels.shape[:2])


class Picture(Media):
    """Anything that is shown as one PNG."""

    kind = "image"
    suffix = "png"

    def pixels(self) -> Array:
        """uint8 of shape (H, W, C)."""
        raise NotImplementedError

    @computed_once
    def png(self) -> EncodedImage:
        return _encode_png(self.pixels())

    def encode(self) -> bytes:
        return self.png.data

    def metadata(self) -> dict[str, Any]:
        return {"height": self.png.height, "width": self.png.width}


class Image(Picture):
    """One picture, or a batch shown as a grid.

    Args:
        data: a tensor, an array or a PIL image, or a list of them. Floats run from 0 to 1 and integers from 0 to
            255, or over all 16 bits if they are of that size and exceed 255. Values outside are clipped. PIL's modes
            "I;16" and "F" count as such arrays, and "I" as 16 bits if its values fit.
        caption: shown with the picture.
        layout: the order of the axes, such as "HWC" or "NHW". By default it is read from the shape, and channels
            come first if both readings fit, as for (3, 8, 3).
        value_range: the values that mean black and white, such as (-1, 1).
        masks: a class number for each pixel, as (H, W), or (N, H, W) for a batch. Each class is laid over the picture
            in a colour of its own. 0, 255 and negative numbers are left clear.
        boxes: rows of left, top, right and bottom in pixels, or for a batch a list of such.
        labels: a class number or a text for each box.
        class_names: the names of the class numbers, as a list or a dict.

    Example:
        >>> logger.log({"inputs": Image(torch.rand(16, 3, 32, 32), "first batch")}, step=1)
    """

    def __init__(
        self,
        data: Any,
        caption: str | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
        masks: Any = None,
        boxes: Any = None,
        labels: Any = None,
        class_names: Any = None,
    ) -> None:
        self._pixels = Pixels(data, layout, value_range, outer="N")
        self._masks = None if masks is None else Masks(masks, self._pixels.sizes)
        if labels is not None and boxes is None:
            raise ValueError("labels name boxes, and there are none. For a text below the picture, give a caption")
        self._boxes = None if boxes is None else Boxes(boxes, labels, self._pixels.sizes.get("N", 1))
        self._class_names = as_class_names(class_names)
        super().__init__(self._pixels.nbytes + (self._masks.nbytes if self._masks else 0), caption)

    def pixels(self) -> Array:
        batch = self._pixels.batch()
        if self._masks:
            batch = self._masks.draw_on(batch)
        if self._boxes:
            batch = draw_boxes(batch, self._boxes.read(self._class_names))
        return np.asarray(grid(batch)[0])

    def layers(self) -> Layers | None:
        """None without overlays, for a batch, and for class numbers that don't fit a byte."""
        mask = self._masks.numbers()[0] if self._masks else None
        if (
            self._pixels.sizes.get("N", 1) > 1
            or not (self._masks or self._boxes)
            or (mask is not None and mask.max() > 255)
        ):
            return None
        png = _encode_png(self._pixels.batch()[0, 0]).data
        boxes = self._boxes.read(self._class_names)[0] if self._boxes else []
        return Layers(png, None if mask is None else mask.clip(0).astype(np.uint8), boxes, self._class_names)

    def metadata(self) -> dict[str, Any]:
        """With the names and colours of a mask's classes, as a legend."""
        numbers = np.unique(self._masks.numbers()).tolist() if self._masks else []
        names = self._class_names
        legend = {names[n]: bytes(class_colour(n)).hex() for n in numbers if n in names and is_coloured(n)}
        return {**super().metadata(), **({"legend": legend} if legend else {})}

    def warning(self) -> str | None:
        return self._pixels.doubt()


def is_figure(value: object) -> bool:
    return is_instance(value, "matplotlib.figure", "Figure")


class Figure(Image):
    """A Matplotlib figure. It is drawn at once, because Matplotlib can't be used from two threads.

    With `close`, pyplot then forgets the figure, so that a figure for each step does not fill the memory.

    Example:
        >>> import matplotlib.pyplot as plt
        >>> figure, axes = plt.subplots()
        >>> _ = axes.plot([1, 4, 9])
        >>> logger.log({"squares": Figure(figure)}, step=1)
    """

    def __init__(self, data: Any, caption: str | None = None, *, close: bool = True) -> None:
        agg = import_extra("matplotlib.backends.backend_agg", "plot")
        if not is_figure(data):
            raise TypeError(f"Figure takes a Matplotlib figure, not {type(data).__name__}")
        own_canvas = data.canvas
        try:
            canvas = agg.FigureCanvasAgg(data)
            canvas.draw()
            super().__init__(np.asarray(canvas.buffer_rgba()), caption, layout="HWC")
        finally:
            data.set_canvas(own_canvas)
        if close and (forget := if_imported("matplotlib.pyplot", "close")):
            forget(data)
