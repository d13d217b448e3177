"""One value of every kind."""

import math

import matplotlib.figure
import numpy as np
import torch

from ignite_trackers import Audio, Curve, Figure, Histogram, Image, Media, PointCloud, Table, Text, Video

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
FRAMES = np.stack([np.full((16, 16, 3), shade, np.uint8) for shade in (0, 80, 160, 240)])
SOUND = (np.sin(np.arange(800) / 5) * 20000).astype(np.int16)
POINTS = np.random.default_rng(1).random((2, 50, 3)).astype(np.float32)
TEXT = "a|b __init__ <b> ![x](y)\n# 1. &amp; `c` \\"
SCALARS = {"acc@1(%)": 0.5, "val/a b": 2.5e-8, "损失": 0.1, "nan": math.nan, "-inf": -math.inf}


CELL = "<b>a|b</b> *x* &amp;"


class Molecule(Media):
    """A user's own kind."""

    kind = "molecule"
    suffix = "smi"

    def __init__(self, smiles, caption=None):
        super().__init__(len(smiles), caption)
        self.smiles, self.encodings = smiles, 0

    def encode(self):
        self.encodings += 1
        return self.smiles.encode()

    def metadata(self):
        return {"atoms": len(self.smiles)}


def every_kind():
    return {
        **SCALARS,
        "../image": Image(PIXELS, "a <caption>"),
        "figure": Figure(matplotlib.figure.Figure((1, 1), dpi=20, facecolor="red")),
        "gif": Video(FRAMES),
        "mp4": Video(FRAMES, format="mp4"),
        "audio": Audio(SOUND, 8000),
        "table": Table([[CELL, 1.5, Image(PIXELS)], ["", 2, Image(PIXELS)]], ["text", "number", "picture"]),
        "roc": Curve([0, 0.5, 1], [0, 0.75, 1], x_label="fpr", y_label="tpr"),
        "overlaid": overlaid(),
        "text": Text(TEXT),
        "histogram": Histogram(torch.arange(100), bins=4),
        "cloud": PointCloud(POINTS[0], POINTS[1]),
        "clouds": PointCloud(POINTS),
    }


def overlaid():
    masks = np.zeros((64, 64), int)
    masks[40:] = 2
    return Image(np.zeros((64, 64)), masks=masks, boxes=[[5, 15, 30, 30]], labels=[1], class_names=["", "cat", "road"])


HOSTILE = '</td><script>document.title = "ran"</script><img src="missing.png"> $x_$ {{ 7 * 7 }} \x1b[31m'
