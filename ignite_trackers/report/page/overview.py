"""What the page says of each run and of the sweep, apart from curves and media."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.directions import Directions, split_key
from ignite_trackers.core.errors import as_shown
from ignite_trackers.core.formatting import encode_float, short_time
from ignite_trackers.core.keys import chosen_keys, is_diagnostic, sounds_like_training_loss
from ignite_trackers.diagnosis.curves import is_reinforcement_learning
from ignite_trackers.report import text
from ignite_trackers.report.charts import charts_of
from ignite_trackers.report.headline import headline, is_total_loss
from ignite_trackers.report.page.curves import counters_among, counts_epochs
from ignite_trackers.report.ranking import main_keys
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.state import run_names
from ignite_trackers.runs.sweep import (
    differing_settings,
    most_telling_first,
    setting_text,
    settings_without,
)

_LAST_OUTPUT = 200_000
_STOPS = {"killed": "was killed, with no chance to close,", "interrupted": "was interrupted"}


class Options(NamedTuple):
    """What the command was told. `view` is the page's first, in the form that it has in the address."""

    directions: Directions = Directions()
    over: str = "seed"
    view: str = ""
    with_hidden: bool = False
    keys: tuple[str, ...] = ()

    def chosen(self, keys: Iterable[str]) -> list[str]:
        """Those that get a chart, or whose media are shown."""
        return chosen_keys(keys, self.keys or ["*"])


def describe_sweep(runs: Sequence[RunData], options: Options) -> dict[str, Any]:
    """What depends on all runs together. It changes only with their names, keys and settings."""
    settings = differing_settings(runs)
    keys = list(dict.fromkeys(key for run in runs for key in run.keys()))  # noqa: SIM118
    counters = set(counters_among(tuple(keys)).values())
    leading = [key for key in main_keys(runs) if key not in counters] if keys else []
    scores = dict.fromkeys([*leading, *chosen_keys(keys), *chosen_keys(keys, text.KEY_DIAGNOSTICS)])
    charts = charts_of(key for key in options.chosen(keys) if split_key(key).section != "range")
    places = {key: place for place, key in enumerate(leading)}
    is_loss_first = not is_reinforcement_learning(keys)
    order = sorted(charts, key=lambda title: _chart_order(title, list(charts[title]), places, is_loss_first))
    shared = {name: value for run in runs[:1] for name, value in config_rows(run.config) if name not in settings}
    return {
        "runs": [{"id": run.location, "name": name} for run, name in run_names(runs).items()],
        "settings": [
            {"name": name, "values": [None if value is None else setting_text(value) for value in settings[name]]}
            for name in most_telling_first(settings)
        ],
        "shared": [[name, setting_text(value)] for name, value in shared.items()],
        "over": {"name": options.over, "others": list(settings_without(runs, options.over, lambda _: None))},
        "scores": [{"key": key, "best": options.directions.best_of(key)} for key in scores],
        "charts": [
            {"title": title, "keys": list(charts[title]), "isDiagnostic": is_diagnostic(next(iter(charts[title])))}
            for title in order
        ],
    }


def _chart_order(title: str, keys: list[str], places: dict[str, int], is_loss_first: bool) -> tuple[bool, bool, int]:
    """The total loss, then the scores in the table's order, and the timers' and monitors' last."""
    is_first = is_loss_first and any(map(is_total_loss, [title, *keys]))
    return is_diagnostic(keys[0]), not is_first, min(places.get(key, len(places)) for key in keys)


def describe_run(run: RunData, options: Options, is_read: bool = True) -> dict[str, Any]:
    """Until all of a run is read, its last values and its findings aren't known."""
    stored = {(finding.step, finding.key) for finding in run.stored_findings}
    media = run.media
    return {
        "status": run.status,
        "isRead": is_read,
        "step": run.step_reached if is_read else None,
        "total": run.last_launch.get("total"),
        "keys": options.chosen(run.keys()),
        "values": {
            value.key: {
                "last": [encode_float(value.last), value.last_step],
                "lowest": None if value.lowest is None else [value.lowest, value.lowest_step],
                "highest": None if value.highest is None else [value.highest, value.highest_step],
            }
            for value in (text.values_of(run, options.directions) if is_read else ())
        },
        "findings": [_placed(run, finding, stored) for finding in (_findings(run) if is_read else ())],
        "allClear": text.no_findings(run),
        "notes": _notes(run) if is_read else [],
        # With a sign that changes when the page has to ask for a key's steps again.
        "media": [[key, f"{len(media[key])} {len(run.resumes)} {media[key][-1][0]}"] for key in options.chosen(media)],
    }


def _findings(run: RunData) -> list[dict[str, Any]]:
    """A run that was killed or interrupted has no finding of its own that says so."""
    if run.status not in _STOPS:
        return run.findings
    step = run.step_reached or 0
    message = f"It {_STOPS[run.status]} at step {step:,}."
    return [*run.findings, {"kind": run.status, "message": message, "key": None, "step": step}]


def _notes(run: RunData) -> list[str]:
    """What has to be known before the table is believed, such as a better score that a restart hides."""
    notes = [*run.damage, *([text.outcome_rows(run)["Note"]] if run.remarks else [])]
    if any(counts_epochs(run, key) for key in run.last_values):
        notes.append(f"In {run.location}, the validation's steps are epochs. The x axis 'epoch' lines all curves up.")
    return list(map(as_shown, notes))


def _placed(run: RunData, finding: dict[str, Any], stored: set[tuple[int | None, str | None]]) -> dict[str, Any]:
    """With the curve that it is about, and its step there. A monitor's own `step` counts iterations."""
    curve = _curve_of(run, finding["key"])
    step = finding["step"]
    is_iteration = finding["kind"] in ("failed", *_STOPS) or (step, finding["key"]) in stored
    if curve and step is not None and is_iteration:
        step = run.step_at(step, curve)
    return {"kind": finding["kind"], "message": finding["message"], "curve": curve, "step": step}


def _curve_of(run: RunData, subject: str | None) -> str | None:
    """A monitor names a loss without its section. A finding about no curve is marked on the training loss."""
    if subject is not None and run.has(subject):
        return subject
    keys = chosen_keys(run.last_values)
    named = [key for key in keys if split_key(key).name == subject]
    named.sort(key=lambda key: not sounds_like_training_loss(key))
    return next(iter(named or headline(run)), None)


def run_details(run: RunData) -> dict[str, Any]:
    """What the page shows of one run at a time."""
    budget = [
        {"label": part.label, "time": short_time(part.seconds), "share": part.share, "isWithin": part.within_step}
        for part in text.time_budget(run)
    ]
    output = run.output
    if len(output) > _LAST_OUTPUT:
        output = f"(This is its end. read_run(...).output has all.)\n{output[-_LAST_OUTPUT:]}"
    return {
        "outcome": [["Folder", run.location], *text.outcome_rows(run).items()],
        "texts": [*text.traces(run).items(), *([["Output", output]] if output else [])],
        "budget": budget,
        "wall": short_time(run.seconds.get("wall", 0)),
        "model": [[row["module"], f"{row['parameters']:,}", row["state"]] for row in run.model],
        "config": [[name, str(value)] for name, value in config_rows(run.config)],
        "environment": [[name, str(value)] for name, value in config_rows(run.environment)],
    }
