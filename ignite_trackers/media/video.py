"""Films: a GIF for TensorBoard, which plays nothing else, and a GIF or an MP4 for the other destinations."""

import os
from pathlib import Path
from typing import Any

from ignite_trackers.core.device import Array
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.media import Media, computed_once
from ignite_trackers.media.encoding import DEFAULT_FPS, EncodedImage, convert_to_gif, encode_gif, encode_mp4
from ignite_trackers.media.files import read_bounded
from ignite_trackers.media.pixels import Pixels

FILE_FORMATS = ("gif", "mp4", "webm", "ogg")


class Video(Media):
    """A film, from frames or from a file.

    Args:
        data: frames as (T, H, W), (T, C, H, W) or (T, H, W, C), a batch of those with colour, a list of pictures,
            or a GIF, MP4, WebM or Ogg file, as its path or as bytes in that `format`.
            Pixels are read as for `Image`.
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
        fps: float = DEFAULT_FPS,
        format: str = "gif",
        caption: str | None = None,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        if not 0 < fps <= 1000:
            raise ValueError(f"fps must be above 0 and at most 1,000, not {fps}")
        self.fps = float(fps)
        self.format = format.lower()
        self._pixels: Pixels | None = None
        if isinstance(data, (str, os.PathLike)):
            self.format = Path(data).suffix[1:].lower()
            if self.format not in FILE_FORMATS:
                raise ValueError(f"a video file must end in one of {FILE_FORMATS}, unlike {os.fspath(data)!r}")
            self.data = read_bounded(data)
        elif isinstance(data, bytes) and self.format in FILE_FORMATS:
            self.data = data
        elif self.format in ("gif", "mp4"):
            if self.format == "mp4":
                import_extra("av", "video")
            self._pixels = Pixels(data, layout, value_range, outer="NT")
        else:
            raise ValueError(f"format must be 'gif' or 'mp4', not {format!r}")
        self.suffix = self.format
        super().__init__(self._pixels.nbytes if self._pixels else len(self.data), caption)

    def encode(self) -> bytes:
        return self.gif.data if self.format == "gif" else encode_mp4(self._frames(), self.fps)

    @property
    def file(self) -> bytes:
        """The film in its `format`."""
        return self.data

    @computed_once
    def gif(self) -> EncodedImage:
        if self._pixels:
            return encode_gif(self._frames(), self.fps)
        return convert_to_gif(self.data, self.format, self.fps)

    def metadata(self) -> dict[str, Any]:
        if self.format == "gif":
            _ = self.gif  # A file that is no GIF is refused here, for every destination alike.
        return {}

    def _frames(self) -> Array:
        assert self._pixels
        frames = self._pixels.frames()
        return frames.repeat(3, -1) if frames.shape[-1] == 1 else frames[..., :3]
