"""Tables, and curves whose x axis isn't the step."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch

from ignite_trackers.core.device import HostCopy, real_array
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.libraries import import_pillow, is_instance
from ignite_trackers.core.media import Media, computed_once
from ignite_trackers.media.image import Image
from ignite_trackers.media.pixels import is_pil_image
from ignite_trackers.media.tabular import CurveData, MediaCell, TableData

MAX_CELLS = 100_000
MAX_BYTES = 64 * 2**20
MAX_POINTS = 100_000


class Table(Media):
    """Rows of numbers, text, pictures and sounds. It takes 100,000 cells and 64 MiB at most.

    Args:
        data: a DataFrame, a list of dicts, a dict of columns, or rows. A cell may be an `Image` or an `Audio`.
        columns: the names of the rows' columns. For data that have names, it chooses among them.

    Example:
        >>> rows = [{"input": Image(torch.rand(3, 8, 8)), "label": "cat", "score": 0.9}]
        >>> logger.log({"predictions": Table(rows)}, step=1)
    """

    kind = "table"
    suffix = "json"

    def __init__(self, data: Any, columns: Iterable[Any] | None = None) -> None:
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, not the one string {columns!r}")
        names, rows = _names_and_rows(data, None if columns is None else list(columns))
        self._columns = [storable(str(name)) for name in names]
        if len(set(self._columns)) < len(names):
            raise ValueError(f"each column needs a name of its own, unlike {self._columns[:20]}")
        self._rows = []
        for index, row in enumerate(rows):
            if (index + 1) * len(names) > MAX_CELLS:
                raise ValueError(f"a table has at most {MAX_CELLS:,} cells. Log fewer rows, or a file with log_file")
            if len(row) != len(names):
                raise ValueError(f"row {index} has {len(row)} cells, and the table has {len(names)} columns")
            self._rows.append(list(map(_copy_cell, row)))
        super().__init__(sum(len(c) if isinstance(c, str) else getattr(c, "nbytes", 8) for r in self._rows for c in r))

    @computed_once
    def table(self) -> TableData:
        """Its columns and rows, with the media encoded."""
        return TableData(self._columns, [list(map(_read_cell, row)) for row in self._rows])

    def encode(self) -> bytes:
        """As JSON."""
        data = self.table.to_bytes()
        if len(data) > MAX_BYTES:
            raise ValueError(f"the table takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}. Log fewer rows")
        return data

    def metadata(self) -> dict[str, Any]:
        """Its size."""
        return {"columns": self._columns, "rows": len(self._rows)}


def _names_and_rows(data: Any, columns: list[Any] | None) -> tuple[list[Any], Iterable[Any]]:
    if is_instance(data, "pandas", "DataFrame"):
        has_labels = data.index.name is not None or not is_instance(data.index, "pandas", "RangeIndex")
        is_named = has_labels and (data.index.name is not None or data.index.dtype.kind not in "iu")
        frame = data.reset_index() if is_named else data
        frame = frame if columns is None else frame[columns]
        return list(frame.columns), frame.itertuples(index=False, name=None)
    if isinstance(data, Mapping):
        names = list(data) if columns is None else columns
        if not all(_is_row(data[name]) and len(data[name]) == len(data[names[0]]) for name in names):
            raise ValueError("the columns of a dict must be lists of one length")
        return names, zip(*(data[name] for name in names), strict=True)
    if isinstance(data, (str, bytes)) or not isinstance(data, Iterable):
        raise TypeError(f"Table takes a DataFrame, a list of dicts or rows, not {type(data).__name__}")
    rows = list(itertools.islice(data, MAX_CELLS + 1))
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row)) if columns is None else columns
        return names, ([row.get(name) for name in names] for row in rows)
    if not all(map(_is_row, rows)):
        raise TypeError("each row of a table must be a list of cells, or each a dict")
    if columns is None:
        columns = list(getattr(rows[0], "_fields", range(len(rows[0])))) if rows else []
    return columns, rows


def _is_row(row: Any) -> bool:
    return isinstance(row, Sized) and not isinstance(row, (str, bytes, Mapping)) and getattr(row, "ndim", 1) > 0


def _copy_cell(cell: Any) -> Any:
    if isinstance(cell, Media):
        if cell.kind not in ("image", "audio"):
            raise TypeError(f"a cell can hold an Image or an Audio, and no {cell.kind}")
        return cell
    if is_pil_image(cell):
        return Image(cell)
    if isinstance(cell, torch.Tensor):
        return HostCopy(real_array(cell))
    return _plain(cell)


def _plain(cell: Any) -> Any:
    if isinstance(cell, (np.ndarray, np.generic)) and cell.dtype.kind in "biuf":
        cell = cell.item() if cell.size == 1 else cell
    if cell is None or isinstance(cell, bool) or type(cell).__name__ in ("NAType", "NaTType"):
        return cell if isinstance(cell, bool) else None
    if isinstance(cell, numbers.Real):
        return int(cell) if isinstance(cell, numbers.Integral) else float(cell)
    return storable(str(cell))


def _read_cell(cell: Any) -> Any:
    if isinstance(cell, Media):
        return MediaCell(cell.kind, str(cell.suffix), cell.data, cell.caption)
    return _plain(cell.read()) if isinstance(cell, HostCopy) else cell


class Curve(Media):
    """A line through points, such as precision over recall. It takes 100,000 points at most.

    Example:
        >>> logger.log({"roc": Curve([0, 0.1, 1], [0, 0.8, 1], x_label="false positives")}, step=1)
    """

    kind = "curve"
    suffix = "json"

    def __init__(self, x: Any, y: Any, *, x_label: str | None = None, y_label: str | None = None) -> None:
        x = real_array(x)
        y = real_array(y)
        if x.ndim != 1 or tuple(x.shape) != tuple(y.shape) or not len(x):
            raise ValueError(f"x and y must be vectors of one length, not {tuple(x.shape)} and {tuple(y.shape)}")
        if len(x) > MAX_POINTS:
            raise ValueError(f"a curve has at most {MAX_POINTS:,} points, not {len(x):,}. Take every nth")
        import_pillow()
        self._labels = [storable(str(label or name)) for label, name in ((x_label, "x"), (y_label, "y"))]
        if self._labels[0] == self._labels[1]:
            self._labels[1] += " (y)"
        self._copies = (HostCopy(x), HostCopy(y))
        super().__init__(x.nbytes + y.nbytes)

    @computed_once
    def curve(self) -> CurveData:
        """Its labels and points."""
        x, y = (copy.read().astype(float).tolist() for copy in self._copies)
        return CurveData(self._labels[0], self._labels[1], x, y)

    def encode(self) -> bytes:
        """As JSON, in the form of a table."""
        return self.curve.as_table().to_bytes()
