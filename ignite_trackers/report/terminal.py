"""Tables that fit the terminal."""

import shutil
import sys
from collections.abc import Sequence

from ignite_trackers.core.errors import as_shown
from ignite_trackers.core.formatting import encodable, padded, printable, shortened, width_of

_GAP = "  "
_NARROWEST = 14
_WIDTH_OF_A_FILE = 160


def show(text: str) -> None:
    print(encodable(as_shown(text), sys.stdout), flush=True)


def terminal_width() -> int:
    return shutil.get_terminal_size((_WIDTH_OF_A_FILE, 24)).columns


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The widest columns are shortened. If that isn't enough, the last ones are left out, and a line says so."""
    cells = [[encodable(printable(cell), sys.stdout) for cell in row] for row in [header, *rows]]
    wanted = [max(width_of(row[column]) for row in cells) for column in range(len(header))]
    room = terminal_width()
    widths = list(wanted)
    while len(widths) > 1 and sum(min(width, _NARROWEST) + len(_GAP) for width in widths) - len(_GAP) > room:
        widths.pop()
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in cells:
        shown = [shortened(cell, width) for cell, width in zip(row, widths, strict=False)]
        lines.append(_GAP.join(map(padded, shown, widths)).rstrip())
    if len(widths) < len(header):
        lines.append(shortened(f"({len(header) - len(widths)} more columns with --json)", room))
    return "\n".join(lines)
