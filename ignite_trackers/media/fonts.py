"""The font for text that we draw into pictures."""

import contextlib
import importlib.util
from pathlib import Path
from typing import Any


def font_for(text: str, size: float) -> Any:
    """Pillow's own has only ASCII, so other text gets DejaVu Sans, from Matplotlib or the system, if either has it."""
    import PIL.ImageFont

    if not text.isascii():
        matplotlib = importlib.util.find_spec("matplotlib")
        bundled = [Path(matplotlib.origin).parent / "mpl-data/fonts/ttf"] if matplotlib and matplotlib.origin else []
        for path in [*(folder / "DejaVuSans.ttf" for folder in bundled), "DejaVuSans.ttf", "Arial.ttf"]:
            with contextlib.suppress(OSError):
                return PIL.ImageFont.truetype(str(path), size)
    return PIL.ImageFont.load_default(size)
