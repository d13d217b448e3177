"""The report as one page that needs no network. Plotly draws its charts."""

import html
import importlib.resources
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.directions import Directions, is_main_score
from ignite_trackers.core.formatting import distinct_hue, number, short_time
from ignite_trackers.core.libraries import require_extra
from ignite_trackers.report import text
from ignite_trackers.report.page_curves import chart_data
from ignite_trackers.report.page_media import media_data
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.sweep import differing_settings, run_names

_MOST_SETTINGS = 6
_MOST_HEADLINE_KEYS = 4


def render(
    runs: Sequence[RunData], skipped: Sequence[str] = (), full: bool = False, directions: Directions | None = None
) -> str:
    """With `full`, nothing is thinned."""
    import jinja2

    require_extra("plotly", "plot")
    loader = jinja2.PackageLoader("ignite_trackers.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=number, short_time=short_time, rows=config_rows)
    names = run_names(runs)
    colours = [
        f"hsl({(210 - 360 * distinct_hue(place)) % 360:.1f}, 70%, {(48, 62, 38)[place // 8 % 3]}%)"
        for place in range(len(runs))
    ]
    notices = [f"A folder was skipped. {why}" for why in skipped]
    values = {run: text.values_of(run, directions or Directions()) for run in runs}
    keys = dict.fromkeys(value.key for run in runs for value in values[run])
    data = {
        "runs": [{"name": name, "colour": colour} for name, colour in zip(names.values(), colours, strict=True)],
        "charts": chart_data(runs, full, notices),
        "media": media_data(runs, full, notices),
    }
    files = importlib.resources.files("ignite_trackers.report") / "templates"
    return environment.get_template("report.html.jinja").render(
        names=names,
        colours=dict(zip(runs, colours, strict=True)),
        notices=notices,
        outcome_rows=text.outcome_rows,
        traces=text.traces,
        no_findings=text.no_findings,
        settings=dict(list(differing_settings(runs).items())[:_MOST_SETTINGS]),
        headline=sorted(keys, key=lambda key: not is_main_score(key))[:_MOST_HEADLINE_KEYS],
        values=values,
        budgets={run: text.time_budget(run) for run in runs},
        config=text.config_table(runs),
        data=data,
        plotly=_plotly_script(),
        style=(files / "report.css").read_text(encoding="utf-8"),
        script=(files / "report.js").read_text(encoding="utf-8"),
    )


def notebook_html(runs: Sequence[RunData], skipped: Sequence[str] = ()) -> str:
    """In a frame, so that the page and the notebook can't disturb each other."""
    try:
        page = html.escape(render(runs, skipped))
    except ModuleNotFoundError as error:
        return f"<pre>{html.escape(f'{list(runs)!r}. {error}')}</pre>"
    style = "width: 100%; height: 800px; border: 0"
    return f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'


def _plotly_script() -> str:
    """Read from the package, which takes a second to import."""
    spec = importlib.util.find_spec("plotly")
    assert spec
    assert spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
