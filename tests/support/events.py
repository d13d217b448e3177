"""Reads event files back with TensorBoard's own reader."""

import io
from pathlib import Path

import google_crc32c
import numpy as np
import PIL.Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

# Its own checksum goes byte by byte in Python. That one still checks our files wherever a test starts the server.
pywrap_tensorflow.crc32c = google_crc32c.value


def decode(picture):
    return np.asarray(PIL.Image.open(io.BytesIO(picture)))


class EventFiles:
    def __init__(self, folder):
        files = sorted(Path(folder).glob("*tfevents*"))
        self.events = [e for f in files for e in LegacyEventFileLoader(str(f)).Load() if e.HasField("summary")]
        self.values = {}
        for event in self.events:
            for value in event.summary.value:
                self.values.setdefault(value.tag, []).append((event.step, value))

    def keys(self, prefix=""):
        return {key for key in self.values if key.startswith(prefix)}

    def scalars(self, key):
        return [(step, value.simple_value) for step, value in self.values[key]]

    def steps(self, key):
        return [step for step, _ in self.values[key]]

    def last_scalars(self, prefix=""):
        return {
            key.removeprefix(prefix): self.values[key][-1][1].simple_value
            for key in self.keys(prefix)
            if self.values[key][-1][1].HasField("simple_value")
        }

    def image(self, key):
        return decode(self.values[key][-1][1].image.encoded_image_string)

    def histogram(self, key):
        return self.values[key][-1][1].histo

    def text(self, key):
        return self.values[key][-1][1].tensor.string_val[0].decode()
