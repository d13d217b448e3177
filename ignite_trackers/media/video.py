"""Films: a GIF for TensorBoard, which plays nothing else, and a GIF or an MP4 for the other destinations."""

import io
import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.device import Array
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.media import Media
from ignite_trackers.core.once import computed_once
from ignite_trackers.media.files import read_bounded
from ignite_trackers.media.image import Encoded
from ignite_trackers.media.pixels import Pixels

FILE_FORMATS = ("gif", "mp4", "webm", "ogg")
_SHORTEST_GIF_FRAME_MS = 20  # Browsers slow anything quicker down to a tenth of a second.


class Video(Media):
    """A film, from frames or from a file.

    Args:
        data: frames as (T, H, W), (T, C, H, W) or (T, H, W, C), a batch of those with colour, a list of pictures,
            or the path of a GIF, MP4, WebM or Ogg file. Pixels are read as for `Image`.
        fps: frames per second, for frames.
        format: "gif", or "mp4", which is much smaller and needs the `video` extra.
        caption, layout, value_range: as for `Image`; T is time.

    Example:
        >>> logger.log({"rollout": Video(torch.rand(8, 3, 32, 32), fps=8)}, step=1)
    """

    kind = "video"

    def __init__(
        self,
        data: Any,
        fps: float = 4,
        format: str = "gif",
        caption: str | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        if not 0 < fps <= 1000:
            raise ValueError(f"fps must be above 0 and at most 1,000, not {fps}")
        self.fps, self.format = float(fps), format.lower()
        self._pixels: Pixels | None = None
        if isinstance(data, (str, os.PathLike)):
            self.format = Path(data).suffix[1:].lower()
            if self.format not in FILE_FORMATS:
                raise ValueError(f"a video file must end in one of {FILE_FORMATS}, unlike {os.fspath(data)!r}")
            self.file = read_bounded(data)
        elif self.format in ("gif", "mp4"):
            if self.format == "mp4":
                import_extra("av", "video")
            self._pixels = Pixels(data, layout, value_range, outer="NT")
        else:
            raise ValueError(f"format must be 'gif' or 'mp4', not {format!r}")
        super().__init__(self._pixels.nbytes if self._pixels else len(self.file), caption)

    def prepare(self) -> None:
        _ = self.gif if self.format == "gif" else self.file

    @computed_once
    def file(self) -> bytes:
        """The film in its `format`."""
        return self.gif.data if self.format == "gif" else _encode_mp4(self._frames(), self.fps)

    @computed_once
    def gif(self) -> Encoded:
        import PIL.Image

        if self._pixels:
            return _encode_gif(self._frames(), self.fps)
        if self.format == "gif":
            return Encoded(self.file, *reversed(PIL.Image.open(io.BytesIO(self.file), formats=["GIF"]).size))
        # Named, so that a playlist under a video's suffix can't make the decoder open other files.
        with import_extra("av", "video").open(io.BytesIO(self.file), format=self.format) as container:
            frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
            return _encode_gif(frames, float(container.streams.video[0].guessed_rate or self.fps))

    def _frames(self) -> Array:
        assert self._pixels
        frames = self._pixels.frames()
        return frames.repeat(3, -1) if frames.shape[-1] == 1 else frames[..., :3]


def _encode_gif(frames: Iterable[Array], fps: float) -> Encoded:
    import PIL.Image

    pictures, file = map(PIL.Image.fromarray, frames), io.BytesIO()
    first, duration = next(pictures), max(round(1000 / fps), _SHORTEST_GIF_FRAME_MS)
    first.save(file, "GIF", save_all=True, append_images=pictures, duration=duration, loop=0)
    return Encoded(file.getvalue(), first.height, first.width)


def _encode_mp4(frames: Array, fps: float) -> bytes:
    av, file = import_extra("av", "video"), io.BytesIO()
    # Browsers play H.264 only with halved colour planes, which need even sides.
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], mode="edge")
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
