"""The command `export`."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from ignite_trackers.core.formatting import storable
from ignite_trackers.core.keys import matches
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report.runs import Runs
from ignite_trackers.runs.state import run_names

_OWN_COLUMNS = ("run", "status", "step")
_STARTS_OF_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
_NUMBER_TYPES: list[tuple[str, set[type], int, int]] = [
    ("int64", {int}, -(2**63), 2**63),
    ("uint64", {int}, 0, 2**64),
    ("float64", {int, float}, -(2**53), 2**53),
]

Rows = tuple[list[str], Iterator[list[Any]]]


def curve_rows(runs: Runs, patterns: Sequence[str]) -> Rows:
    """A row for each run and step, and a column for each key. A step that a curve has twice gets two rows."""
    keys = sorted({key for run in runs for key in run.keys() if not patterns or matches(key, patterns)})  # noqa: SIM118
    if patterns and not keys:
        raise KeyError(f"No key matches {', '.join(patterns)}")

    def rows() -> Iterator[list[Any]]:
        for run, name in run_names(runs).items():
            by_step: dict[int, list[list[Any]]] = {}
            own = set(run.keys())
            for column, key in enumerate(keys):
                if key not in own:
                    continue
                filled: Counter[int] = Counter()  # The rows of each step that have a value of this key.
                for step, value in run.scalars(key):
                    at_step = by_step.setdefault(step, [])
                    if filled[step] == len(at_step):
                        at_step.append([None] * len(keys))
                    at_step[filled[step]][column] = value
                    filled[step] += 1
            yield from ([name, run.status, step, *row] for step in sorted(by_step) for row in by_step[step])

    return [*_OWN_COLUMNS, *(f"scalars/{key}" if key in _OWN_COLUMNS else key for key in keys)], rows()


def summary_rows(runs: Runs, patterns: Sequence[str] = ()) -> Rows:
    rows = runs.rows()
    unwanted = {key for run in runs for key in run.last_values if patterns and not matches(key, patterns)}
    unwanted -= {"name", *_OWN_COLUMNS}
    columns = list(dict.fromkeys(column for row in rows for column in row if column not in unwanted))
    return columns, ([row.get(column) for column in columns] for row in rows)


def write_csv(rows: Rows, file: TextIO) -> None:
    # The writer quotes only the line breaks that its own rows end with. So it keeps "\r\n", and the file gets "\n".
    writer = csv.writer(SimpleNamespace(write=lambda row: file.write(row.removesuffix("\r\n") + "\n")))
    writer.writerow(map(_as_text, rows[0]))
    writer.writerows(map(_as_text, row) for row in rows[1])


def write_parquet(rows: Rows, path: Path) -> None:
    """A missing value is null, and a NaN stays NaN."""
    arrow = import_extra("pyarrow", "parquet")
    columns = list(zip(*rows[1], strict=True)) or [() for _ in rows[0]]
    table = arrow.table([arrow.array(*_of_one_type(column)) for column in columns], names=list(map(storable, rows[0])))
    import_extra("pyarrow.parquet", "parquet").write_table(table, path)


def _of_one_type(column: Sequence[Any]) -> tuple[Sequence[Any], str | None]:
    """The cells and Arrow's name for their type. It is text if no type of number holds them all exactly."""
    kinds = {type(cell) for cell in column} - {type(None)}
    whole = [cell for cell in column if type(cell) is int]
    if kinds <= {bool}:
        return column, None
    for name, allowed, low, high in _NUMBER_TYPES:
        if kinds <= allowed and all(low <= cell < high for cell in whole):
            return column, name
    return [None if cell is None else storable(str(cell)) for cell in column], "string"


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a text that looks like a formula, unless an apostrophe comes first."""
    if cell is None or isinstance(cell, (int, float)):
        return cell
    text = storable(str(cell))
    return f"'{text}" if text.lstrip(" ").startswith(_STARTS_OF_A_FORMULA) else text
