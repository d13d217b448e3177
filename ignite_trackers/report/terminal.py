"""Tables and sentences that fit the terminal."""

import itertools
import re
import shutil
import sys
from collections.abc import Sequence

from ignite_trackers.core.errors import as_shown
from ignite_trackers.core.formatting import encodable, padded, printable, shortened, some_of, width_of

_GAP = "  "
_NARROWEST = 14
_LINES_OF_A_LONG_CELL = 3
_LONGEST_LABEL = len("highest ")
_WIDTH_OF_A_FILE = 160
_NUMBER = re.compile(r"-?\d+(?:[.,]\d{3}(?!\d))*(?:\.\d+)?(?:e[-+]?\d+)?")
# Where a line may end, the best first: after a word, after a slash, after a name's part, and anywhere but in a number.
_PIECES = (r"\s*\S+\s*", r"[^/]*/|[^/]+", rf"(?:{_NUMBER.pattern}|[^\W_])+.?|.", rf"{_NUMBER.pattern}|.")


def show(text: str) -> None:
    print(encodable(as_shown(text), sys.stdout), flush=True)


def terminal_width() -> int:
    return shutil.get_terminal_size((_WIDTH_OF_A_FILE, 24)).columns


def wrapped(sentence: str, indent: str = "") -> str:
    """Its further lines stand further in than the first."""
    first, *others = _folded(_as_printed(sentence), terminal_width() - len(indent + _GAP))
    return "\n".join([indent + first, *(indent + _GAP + line for line in others)])


def table(header: Sequence[str], rows: Sequence[Sequence[str]], way_out: str, indent: str = "") -> str:
    """The widest columns are narrowed. If that isn't enough, the last ones are left out.

    Args:
        header: may be empty.
        way_out: a sentence that says how to see the columns that are left out.
    """
    columns = _columns(rows)
    titles = [_as_printed(title) for title in header] or [""] * len(columns)
    room = terminal_width() - len(indent)
    widths = _widths(titles, columns, room)
    lines = []
    if header:
        lines += _side_by_side([_folded(*each) for each in zip(titles, widths, strict=False)], widths)
    for row in zip(*map(_narrowed, columns, widths), strict=True):
        lines += _side_by_side(row, widths)
    lines = [indent + line for line in lines]
    if left_out := titles[len(widths) :]:
        which = some_of(left_out, 4) if header else f"{len(left_out)} more column(s)"
        lines.append(wrapped(f"(No room for {which}. {way_out})", indent))
    return "\n".join(lines)


def fits(rows: Sequence[Sequence[str]], indent: str = "") -> bool:
    """Whether a table of them needs no narrowing."""
    return len(indent) + _total([max(map(width_of, column)) for column in _columns(rows)]) <= terminal_width()


def _as_printed(text: str) -> str:
    return encodable(printable(as_shown(text)), sys.stdout)


def _columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [list(map(_as_printed, column)) for column in itertools.zip_longest(*rows, fillvalue="")]


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _widths(titles: list[str], columns: list[list[str]], room: int) -> list[int]:
    """Of as many columns as there is room for."""
    least: list[int] = []
    for title, cells in zip(titles, columns, strict=True):
        width = _least_width(title, cells)
        if least and _total([*least, width]) > room:
            break
        least.append(min(width, room))
    widths = [max(map(width_of, [title, *cells])) for title, cells in zip(titles, columns[: len(least)], strict=False)]
    while _total(widths) > room:
        widest = max((index for index, width in enumerate(widths) if width > least[index]), key=widths.__getitem__)
        widths[widest] -= 1
    return widths


def _least_width(title: str, cells: list[str]) -> int:
    texts = [*re.findall(_PIECES[1], title), *cells]
    width = min(max(map(width_of, texts)), _NARROWEST)
    width = max([width, *(width_of(cell) for cell in cells if _is_a_figure(cell))])
    if _shortened_apart(cells, width) is None:
        numbers = [len(each) for cell in cells for each in _NUMBER.findall(cell)]
        return max(width, max(map(width_of, cells)) // _LINES_OF_A_LONG_CELL, *numbers)
    return width


def _is_a_figure(cell: str) -> bool:
    """Whether it has only numbers, and perhaps a word such as their unit."""
    return len(_NUMBER.sub("", cell)) <= _LONGEST_LABEL


def _narrowed(cells: list[str], width: int) -> list[list[str]]:
    """The lines of each cell. Texts that would look the same without their middles take several."""
    short = _shortened_apart(cells, width)
    return [[cell] for cell in short] if short else [_folded(cell, width) for cell in cells]


def _shortened_apart(cells: list[str], width: int) -> list[str] | None:
    short = [_without_middle(cell, width) for cell in cells]
    return short if len(set(short)) == len(set(cells)) else None


def _without_middle(text: str, width: int) -> str:
    """A number goes whole or stays whole, since a part of one reads as another."""
    if width_of(text) <= width or _is_a_figure(text):
        return text
    kept = len(shortened(text, width)) - 1
    start = kept // 2
    end = len(text) - (kept - start)
    for found in _NUMBER.finditer(text):
        if found.start() < start < found.end():
            start = found.start()
        if found.start() < end < found.end():
            end = found.end()
    return f"{text[:start]}~{text[end:]}"


def _folded(text: str, width: int) -> list[str]:
    lines = [""]
    for piece in _pieces(text, width, _PIECES):
        if lines[-1].strip() and width_of((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def _pieces(text: str, width: int, patterns: Sequence[str]) -> list[str]:
    if width_of(text.rstrip()) <= width or not patterns:
        return [text]
    return [piece for part in re.findall(patterns[0], text) for piece in _pieces(part, width, patterns[1:])]


def _side_by_side(cells: Sequence[list[str]], widths: list[int]) -> list[str]:
    return [_GAP.join(map(padded, parts, widths)).rstrip() for parts in itertools.zip_longest(*cells, fillvalue="")]
