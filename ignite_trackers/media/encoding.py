"""Encoded forms and video codecs. They need no torch, so a stored run can use them too."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.libraries import import_extra

_SHORTEST_GIF_FRAME_MS = 20  # Browsers slow anything quicker down to a tenth of a second.
DEFAULT_FPS = 4


class EncodedImage(NamedTuple):
    """A picture or a film as the bytes of a file."""

    data: bytes
    height: int
    width: int

    @classmethod
    def of_png(cls, data: bytes) -> "EncodedImage":
        import PIL.Image

        width, height = PIL.Image.open(io.BytesIO(data), formats=["PNG"]).size
        return cls(data, height, width)


class Bins(NamedTuple):
    """`counts[i]` finite values lie between `edges[i]` and `edges[i + 1]`. Both are empty if none was finite."""

    edges: list[float]
    counts: list[int]
    min: float
    max: float
    sum: float
    sum_squares: float
    nonfinite: int


def encode_gif(frames: Iterable[Any], fps: float) -> EncodedImage:
    import PIL.Image

    pictures = map(PIL.Image.fromarray, frames)
    first = next(pictures)
    duration = max(round(1000 / fps), _SHORTEST_GIF_FRAME_MS)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=pictures, duration=duration, loop=0)
    return EncodedImage(file.getvalue(), first.height, first.width)


def encode_mp4(frames: Any, fps: float) -> bytes:
    av = import_extra("av", "video")
    # Browsers play H.264 only with halved colour planes, which need even sides.
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], mode="edge")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def convert_to_gif(data: bytes, format: str, fps: float = DEFAULT_FPS) -> EncodedImage:
    """`fps` counts only if the file states no rate."""
    import PIL.Image

    if format == "gif":
        width, height = PIL.Image.open(io.BytesIO(data), formats=["GIF"]).size
        return EncodedImage(data, height, width)
    # The format is named, so that a playlist under a video's suffix can't make the decoder open other files.
    with import_extra("av", "video").open(io.BytesIO(data), format=format) as container:
        frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
        return encode_gif(frames, float(container.streams.video[0].guessed_rate or fps))
