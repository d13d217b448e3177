"""Sound, encoded as 16-bit WAV."""

import io
import operator
import wave
from typing import Any

import numpy as np

from ignite_trackers.core.device import HostCopy, real_array
from ignite_trackers.core.media import Media

_MOST_CHANNELS = 2


class Audio(Media):
    """One clip of sound.

    Args:
        data: mono as (L,) or (1, L), or stereo as (2, L) or (L, 2). Floats run from -1 to 1, and are clipped.
            uint8 and int32 use their whole range, and other integers that of int16.
        sample_rate: samples per second.

    Example:
        >>> tone = torch.sin(torch.arange(8000) * 2 * torch.pi * 440 / 8000)
        >>> logger.log({"tone": Audio(tone, sample_rate=8000)}, step=1)
    """

    kind = "audio"
    suffix = "wav"

    def __init__(self, data: Any, sample_rate: int = 44100, caption: str | None = None) -> None:
        self.sample_rate = operator.index(sample_rate)
        if not 0 < self.sample_rate <= 1_000_000:
            raise ValueError(f"sample_rate must be from 1 to 1,000,000, not {sample_rate}")
        samples = real_array(data)
        shape = tuple(samples.shape)
        samples = samples.squeeze() if len(shape) > 1 else samples
        if not all(shape) or samples.ndim > 2 or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
            raise ValueError(f"can't read shape {shape} as one clip of mono or stereo sound")
        self._samples = HostCopy(samples)
        super().__init__(self._samples.nbytes, caption)

    @property
    def wav(self) -> bytes:
        return self.data

    def metadata(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate}

    def encode(self) -> bytes:
        samples = np.atleast_2d(self._samples.read())
        frames = samples.T if samples.shape[0] <= samples.shape[1] else samples
        if frames.dtype.kind in "fb":
            frames = np.rint(np.nan_to_num(frames.astype(np.float64)).clip(-1, 1) * 32767)
        elif frames.dtype == np.uint8:
            frames = (frames.astype(np.int64) - 128) * 256
        elif frames.dtype == np.int32:
            frames = frames >> 16
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((frames.shape[1], 2, self.sample_rate, len(frames), "NONE", ""))
            writer.writeframes(frames.astype(np.int64).clip(-32768, 32767).astype(np.int16).tobytes())
        return file.getvalue()
