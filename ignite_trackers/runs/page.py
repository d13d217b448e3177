"""The report as one page that needs no network and runs no script."""

import base64
import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.formatting import number, short_time
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.media.tabular import CurveData, MediaCell, TableData, cell_text
from ignite_trackers.runs import report
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.outcome import outcome_rows
from ignite_trackers.runs.plots import MOST_CHARTS, charts, draw, new_figure

_MOST_OF_A_KIND = 24
_MOST_ROWS = 200
_DAMAGE = (OSError, ValueError, KeyError, TypeError)
_LARGEST_IMAGE = (720, 720)
_ALSO_DRAWN = ("throughput-*/samples_per_sec", "throughput-*/tokens_per_sec", "grad-*/norm", "system/*_memory_gib")


def render(runs: Sequence[RunData], whole_page: bool) -> str:
    import jinja2

    loader = jinja2.PackageLoader("ignite_trackers.runs", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=number, short_time=short_time, rows=config_rows)
    names = report.run_names(runs)
    found = {**charts(runs, None), **charts(runs, _ALSO_DRAWN)}
    labels = names if len(runs) > 1 else {}
    return environment.get_template("report.html.jinja").render(
        whole_page=whole_page,
        names=names,
        outcome_rows=outcome_rows,
        traces=report.traces,
        no_findings=report.no_findings,
        values={run: report.values_of(run) for run in runs},
        budgets={run: report.time_budget(run) for run in runs},
        images={run: list(_latest_images(run)) for run in runs},
        tables={run: list(_latest_tables(run)) for run in runs},
        texts={run: _latest(run, "text") for run in runs},
        charts={title: _chart(title, found[title], labels) for title in list(found)[:MOST_CHARTS]},
        charts_left_out=max(0, len(found) - MOST_CHARTS),
        config=report.config_table(runs),
    )


def _data_url(kind: str, data: bytes, family: str = "image") -> str:
    return f"data:{family}/{kind};base64,{base64.b64encode(data).decode()}"


def _chart(title: str, curves: Any, names: dict[RunData, str]) -> str:
    """As a picture and not as inline SVG, so that nothing in it can act on the page."""
    figure = new_figure(4.6, 2.9)
    file = io.BytesIO()
    draw(figure.add_subplot(), title, curves, names)
    # The browser draws the text, with fonts for scripts that Matplotlib's lack.
    with import_extra("matplotlib", "plot").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return _data_url("svg+xml", file.getvalue())


def _latest(run: RunData, kind: str) -> list[tuple[str, int, dict[str, Any]]]:
    return [(key, *points[-1]) for key, points in run.media.items() if points[-1][1]["kind"] == kind][:_MOST_OF_A_KIND]


def _latest_images(run: RunData) -> Iterator[dict[str, Any]]:
    import PIL.Image

    for key, step, entry in _latest(run, "image"):
        url = None
        with contextlib.suppress(*_DAMAGE):  # The page then says that it is missing.
            picture = PIL.Image.open(run.file(entry["path"]), formats=["PNG"])
            file = io.BytesIO()
            picture.thumbnail(_LARGEST_IMAGE)
            picture.save(file, "PNG")
            url = _data_url("png", file.getvalue())
        yield {"key": key, "step": step, "caption": entry.get("caption"), "url": url, "legend": _legend(entry)}
    for key, step, entry in _latest(run, "curve"):
        url = None
        with contextlib.suppress(*_DAMAGE):
            url = _data_url("png", CurveData.from_bytes(run.file(entry["path"]).read_bytes()).draw().data)
        yield {"key": key, "step": step, "url": url}


def _legend(entry: dict[str, Any]) -> dict[str, str]:
    legend = entry.get("legend")
    pairs = legend.items() if isinstance(legend, dict) else ()
    return {name: colour for name, colour in pairs if re.fullmatch("[0-9a-f]{6}", str(colour))}


def _latest_tables(run: RunData) -> Iterator[dict[str, Any]]:
    def shown(cell: Any) -> dict[str, str]:
        if not isinstance(cell, MediaCell):
            return {"text": cell_text(cell)}
        return (
            {"audio": _data_url("wav", cell.data, "audio")}
            if cell.kind == "audio"
            else {"image": _data_url("png", cell.data)}
        )

    for key, step, entry in _latest(run, "table"):
        table = None
        with contextlib.suppress(*_DAMAGE):
            table = TableData.from_bytes(run.file(entry["path"]).read_bytes())
        rows = [list(map(shown, row)) for row in table.rows[:_MOST_ROWS]] if table else []
        yield {"key": key, "step": step, "table": table, "rows": rows}
