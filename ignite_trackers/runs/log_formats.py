"""Turns the text of another trainer's log into rows: CSV, JSON lines, or one JSON document."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ignite_trackers.core.formatting import some_of
from ignite_trackers.runs.dialects import TRAINER_STATE, Row, column_among, dialect_of, flat_cells

Rows = Iterator[tuple[int, Row | str]]  # By the number of the line: its cells, or what is wrong with it.

_HEAD_BYTES = 2**18
_HEAD_LINES = 30
_DELIMITERS = ",;\t|"
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL", "-"}
# A number whose mark can't be a separator of thousands, as it could in 1,234.
_DECIMAL_COMMA = re.compile(r"(?<![\w.,])(0,\d+|\d+,(\d\d?|\d{4,}))(?![\d,])")
_QUOTED_DECIMAL_COMMA = re.compile(f'"-?{_DECIMAL_COMMA.pattern}"')
_IN_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[,. \xa0\u202f'])\d{3}((?P=mark)\d{3})*(?P<rest>[,.]\d+)?")
_NO_STEP = "a column that counts, such as step, iteration or epoch"


class Format:
    """One for each file, since it remembers what came before.

    Attributes:
        step: the name of the column that counts.
        dialect: what its rows mean.
        is_whole: whether more text can only be understood by reading all again.
        state: the fields of a document beside its rows.
    """

    unit = "line"

    def __init__(self, step: str, names: Collection[str] = ()) -> None:
        self.step = step
        self.dialect = dialect_of(step, names)
        self.is_whole = False
        self.state: Row = {}
        self._lines_before = 0

    def rows(self, text: str) -> Rows:
        """Those of the text that follows what it was given before."""
        raise NotImplementedError


class CsvRows(Format):
    def __init__(self, step: str, header: list[str], delimiter: str) -> None:
        super().__init__(step, header)
        self._delimiter = delimiter
        self._header: list[str] = []
        self._has_decimal_comma = False

    def rows(self, text: str) -> Rows:
        decimal_comma = _QUOTED_DECIMAL_COMMA if self._delimiter == "," else _DECIMAL_COMMA
        self._has_decimal_comma |= decimal_comma.search(text) is not None
        lines = io.StringIO(text.replace("\r\r\n", "\n"), newline=None)  # Keras ends lines so on Windows.
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        while True:
            number = self._lines_before + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                break
            except csv.Error as error:
                yield number, f"the CSV can't be parsed ({error}), as after a stray quotation mark"
                continue
            self.is_whole |= self._lines_before + reader.line_num > number  # A quoted cell may not have ended.
            if row := self._row([cell.strip() for cell in cells]):
                yield number, row
        self._lines_before += reader.line_num

    def _row(self, cells: list[str]) -> Row | str:
        header = self._header
        if self.step in cells:  # A later launch may write a header again, with other columns.
            self._header = cells
            if twice := [name for name, count in Counter(cells).items() if name and count > 1]:
                raise ValueError(f"it has several columns named {twice[0]!r}. Give each a name of its own")
            return {}
        if not header or not any(cells):
            return {}
        if cells[0].startswith(("<<<<<<<", "=======", ">>>>>>>", "|||||||")):
            return "there is one of git's conflict markers, and the rows of both sides were read"
        if cells[0].lower() in ("total", "sum", "average"):
            return f"there is a spreadsheet's {cells[0]!r} of the other rows"
        # A log by the epoch fills every cell, so a shorter row comes from a launch with other columns.
        is_short = any(header[len(cells) :]) and self.step.lower() == "epoch"
        if is_short or any(cells[len(header) :]):
            return f"there are {len(cells)} cells, and the header has {len(header)}"
        return {
            name: self._value(cell) for name, cell in zip(header, cells, strict=False) if name and cell not in _MISSING
        }

    def _value(self, cell: str) -> float | str:
        """A spreadsheet writes numbers as its country does. One that can be read in two ways stays text."""
        if not self._has_decimal_comma and isinstance(number := _number_or(cell, cell), float):
            return number
        text = cell.replace("\N{MINUS SIGN}", "-")
        if grouped := _IN_THOUSANDS.fullmatch(text):
            mark = grouped["mark"]
            if mark not in ",." or (grouped["rest"] or mark)[0] != mark:
                return _number_or(text.replace(mark, "").replace(",", "."), cell)
            if mark == ".":
                return cell
        return _number_or(text.replace(",", ".") if self._has_decimal_comma else text, cell)


class JsonLines(Format):
    def rows(self, text: str) -> Rows:
        for line in io.StringIO(text, newline=None):
            self._lines_before += 1
            if line.strip():
                yield self._lines_before, _json_row(_parsed(line))


class JsonDocument(Format):
    """The state of a Hugging Face `Trainer`, or only its list of rows."""

    unit = "row"

    def rows(self, text: str) -> Rows:
        self.is_whole = True
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its JSON is damaged or cut off ({error})") from None
        self.state = document if isinstance(document, dict) else {"log_history": document}
        rows = self.state.pop("log_history", None)
        if not isinstance(rows, list):
            raise ValueError("it has no list of rows as log_history")
        yield from enumerate(map(_json_row, rows), 1)


def _number_or(text: str, otherwise: str) -> float | str:
    try:
        return otherwise if "_" in text else float(text)  # Python would take the date 2024_01 for a number.
    except ValueError:
        return otherwise


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json_row(parsed: Any) -> Row | str:
    if not isinstance(parsed, dict):
        return "there is no JSON object"
    try:
        return {
            key: _number_or(value, value) if isinstance(value, str) else float(value)
            for name, cell in parsed.items()
            for key, value in flat_cells(name, cell)
            if value is not None
        }
    except (OverflowError, RecursionError):
        return "a value is too large or nested too deeply"


def format_of(path: Path) -> Format:
    """By the file's beginning. It raises a ValueError that says why a file is no log."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
    found = _json_format(path, head) or _csv_format(head)
    if isinstance(found, str):
        raise ValueError(f"{path} is no log of a training: {found}.")
    return found


def _json_format(path: Path, head: str) -> Format | str | None:
    is_object = head.lstrip().startswith("{")
    if is_object and ('"log_history"' in head or path.name == TRAINER_STATE):
        return JsonDocument("step")
    if re.match(r"\s*\[\s*\{", head):
        found = re.findall(r'"([\w/ ]+)"\s*:', head)
        step = column_among(found)
        return JsonDocument(step, found) if step else f"its rows lack {_NO_STEP}"
    lines = re.split(r"[\r\n]+", head.lstrip(), maxsplit=_HEAD_LINES)[:_HEAD_LINES]
    rows = [row for row in map(_parsed, lines) if isinstance(row, dict)]
    # Settings have names such as "epochs" too, but only in one row.
    names = Counter(name for row in rows for name in row)
    step = column_among([name for name in names if names[name] > 1 or not name.endswith("s") or "/" in name])
    if any("format" in row and ("scalars" in row or "start" in row) for row in rows):
        return "it holds lines of this package"
    # `json.dump` ends no line, and final scores often name their epoch.
    if step and (len(lines) > 1 or path.suffix != ".json"):
        return JsonLines(step, names)
    if len(rows) > 1:
        return f"its rows lack {_NO_STEP}"
    return "it holds one JSON object, such as final scores or settings, and no row on each line" if is_object else None


def _csv_format(head: str) -> Format | str:
    lines = [line for line in head.splitlines() if line.strip()][:_HEAD_LINES]
    if not lines:
        return "it is empty"
    if "\0" in lines[0]:
        return "it is no UTF-8 text. Save it as UTF-8"
    for line in lines:
        for delimiter in _DELIMITERS:
            header = _cells(line, delimiter)
            if len(header) > 1 and (step := column_among(header)):
                if "\ufffd" in line:
                    return "its header is no UTF-8 text. Save it as UTF-8"
                if header[:2] == ["run", "step"] or header[:3] == ["run", "status", "step"]:
                    return "it is an export of several runs. Name their folders"
                return CsvRows(step, header, delimiter)
    header = max((_cells(lines[0], delimiter) for delimiter in _DELIMITERS), key=len)
    if len(header) > 1:
        return f"it lacks {_NO_STEP}. Its first line has {some_of([repr(cell[:30]) for cell in header])}"
    return f"it is plain text, with no JSON lines and no header with {_NO_STEP}"


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
