"""Lays the console's values out so that those of consecutive lines stand below each other."""

from collections.abc import Sequence
from typing import NamedTuple

from ignite_trackers.core.formatting import padded, shortened, width_of

GAP = "  "
_MOST_COLUMNS = 48
_MOST_LAYOUTS = 64


class Cell(NamedTuple):
    """The `text` in the column of that `name`, which is at least `width` wide. One without a name has no column."""

    name: str
    text: str
    width: int = 0


class Columns:
    """Remembers the columns of each kind of line. They only ever widen, and one that a line lacks stays blank."""

    def __init__(self) -> None:
        self._widths: dict[object, dict[str, int]] = {}

    def line_up(self, kind: object, cells: Sequence[Cell]) -> list[str]:
        texts = {cell.name: cell.text for cell in cells if cell.name}
        if len(self._widths) > _MOST_LAYOUTS:  # Keys that change at every step have no columns to keep.
            self._widths = {}
        widths = self._widths.get(kind, {})
        if len(widths.keys() | texts.keys()) > _MOST_COLUMNS:
            widths = {}
        self._widths[kind] = widths
        for name, text, least in cells:
            if name:
                widths[name] = max(widths.get(name, 0), width_of(text), least)
        columns = [padded(texts.get(name, ""), width) for name, width in widths.items()]
        return columns + [cell.text for cell in cells if not cell.name]


def wrapped(parts: Sequence[str], width: int | None) -> list[str]:
    """Lines that are no wider than `width`, broken between the parts. All but the first are indented."""
    lines = [""]
    for part in parts:
        if width is not None:
            part = shortened(part, width - len(GAP)) if width_of(part) > width - len(GAP) else part
            if lines[-1].strip() and width_of(lines[-1] + part) > width:
                lines.append(GAP)
        lines[-1] += part + GAP
    return [line.rstrip() for line in lines if line.strip()]


def fitted(parts: Sequence[str], width: int) -> str:
    """As many parts as fit, each whole, since a number that is cut off reads as another."""
    while parts and width_of(GAP.join(parts)) > width:
        parts = parts[:-1]
    return GAP.join(parts)
