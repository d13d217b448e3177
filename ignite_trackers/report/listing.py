"""The commands `ls` and `watch`."""

import functools
import json
import math
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence

from ignite_trackers.core.errors import announce, as_shown
from ignite_trackers.core.failures import failure_message
from ignite_trackers.core.formatting import encode_float, number, printable, shortened
from ignite_trackers.core.keys import chosen_keys
from ignite_trackers.report.terminal import show, table, terminal_width
from ignite_trackers.report.text import headline
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.discovery import read_each
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.runs.sweep import run_names
from ignite_trackers.storage.source import Tail

_END = Tail(records=80, evaluation=True)
_HEADLINE_KEYS = 3
_MOST_WATCHED_KEYS = 12
_MOST_FINDINGS = 5
_TREND_LENGTH = 40
_BARS = "▁▂▃▄▅▆▇█"
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def read_end(location: str) -> RunData:
    """Only the last points of its curves, at a cost that doesn't depend on its length."""
    return RunData(RunReader(location, _END).read())


def list_as_text(runs: Sequence[RunData], patterns: Sequence[str]) -> str:
    if patterns:
        keys = list(dict.fromkeys(key for run in runs for key in chosen_keys(run.last_values, patterns)))
    else:
        counts = Counter(key for run in runs for key in headline(run)[:_HEADLINE_KEYS])
        # Runs that share no loss still share the learning rate's key, which says the least about them.
        keys = sorted(counts, key=lambda key: (key.startswith("lr-"), -counts[key]))[:_HEADLINE_KEYS]
        for run in runs:  # An empty row would read as a run that logged nothing.
            if not any(map(run.has, keys)):
                keys += headline(run)[:1]
    rows = []
    for run, name in run_names(runs).items():
        values = [number(run.last_values[key]) if run.has(key) else "" for key in keys]
        rows.append([name, run.status + " (!)" * bool(run.damage), _progress(run), _age_as_text(run), *values])
    damage = [f"(!) {sentence}" for run in runs for sentence in run.damage]
    return table(["run", "status", "step", "age", *keys], rows) + _below(
        [*damage, *(remark for run in runs for remark in run.remarks)]
    )


def list_as_json(runs: Sequence[RunData]) -> str:
    rows = [
        {
            "name": name,
            "folder": run.location,
            "status": run.status,
            "step": run.step_reached,
            "total": run.last_launch.get("total"),
            "age": _age(run),
            "damage": run.damage,
            "remarks": run.remarks,
            "values": {key: encode_float(run.last_values[key]) for key in chosen_keys(run.last_values)},
        }
        for run, name in run_names(runs).items()
    ]
    return json.dumps(rows, indent=2)


def watch(locations: Sequence[str], patterns: Sequence[str], seconds: float, once: bool) -> None:
    """Until no run is running. A job that has yet to start is waited for."""
    reader_of = functools.cache(lambda location: RunReader(location, _END._replace(findings=True)))
    say_once = functools.cache(announce)
    shown = None
    while True:
        try:
            runs, skipped = read_each(locations, lambda location: RunData(reader_of(location).read()), say_once)
        except FileNotFoundError as error:
            if once:
                raise
            runs = []
            text = printable(f"Waiting for a run. {error}")
        else:
            text = _view(runs[0], patterns) if len(runs) == 1 else list_as_text(runs, patterns)
            if sys.stdout.isatty() and not once:  # The warnings are cleared off the screen.
                text += _below([f"A folder was skipped. {why}" for why in skipped])
        state = repr(
            [
                (run.status, run.step_reached, run.last_step, run.last_values, run.stored_findings, run.damage)
                for run in runs
            ]
        )
        if sys.stdout.isatty() and not once:
            show(_CLEAR_SCREEN + text)
        elif state != shown:  # A log file gets no frame that says nothing new.
            show(text + "\n")
            shown = state
        # A run that doesn't say how it stands may still be growing.
        if once or (runs and not any(run.status in ("running", "unknown") for run in runs)):
            return
        time.sleep(seconds)


def _view(run: RunData, patterns: Sequence[str]) -> str:
    host = f" on {run.last_launch['host']}" if run.last_launch.get("host") else ""
    title = f"{run_names([run])[run]}: {run.status}{host}, step {_progress(run)}, last seen {_age_as_text(run)} ago"
    rates = [key for key in run.last_values if key.endswith(("samples_per_sec", "tokens_per_sec"))]
    keys = chosen_keys(run.last_values, patterns) if patterns else [*headline(run)[:_MOST_WATCHED_KEYS], *rates]
    notes = [f"{finding.kind}: {finding.message}" for finding in run.stored_findings[-_MOST_FINDINGS:]]
    if run.status == "failed":
        notes.append(f"failed: {failure_message(run.error or {})}")
    rows = [[key, number(run.last_values[key]), _trend(run.curve(key)[1])] for key in keys]
    values = table(["key", "last", "lately"], rows)
    return f"{shortened(printable(title), terminal_width())}\n\n{values}{_below([*notes, *run.damage, *run.remarks])}"


def _below(notes: Sequence[str]) -> str:
    """What follows a table."""
    wrapper = textwrap.TextWrapper(terminal_width(), subsequent_indent="  ", break_on_hyphens=False)
    return "\n\n" + "\n".join(wrapper.fill(printable(as_shown(note))) for note in notes) if notes else ""


def _trend(values: Sequence[float]) -> str:
    values = values[-min(_TREND_LENGTH, terminal_width() // 3) :]
    finite = [value / 2 for value in values if math.isfinite(value)]
    bars = _BARS if "utf" in (sys.stdout.encoding or "utf").lower() else "_.-^"
    low = min(finite, default=0)
    span = max(finite, default=0) - low
    return "".join(
        bars[int((v / 2 - low) / (span or 1) * (len(bars) - 1))] if math.isfinite(v) else "x" for v in values
    )


def _progress(run: RunData) -> str:
    step = run.step_reached
    total = run.last_launch.get("total")
    if step is None:
        return "-"
    return f"{step:,}" + (f" ({min(step / total, 1):.0%})" if total else "")


def _age(run: RunData) -> float | None:
    return None if run.last_seen is None else max(time.time() - run.last_seen, 0)


def _age_as_text(run: RunData) -> str:
    seconds = _age(run)
    if seconds is None or not math.isfinite(seconds):
        return "?"
    unit, name = next((pair for pair in _AGES if seconds >= 2 * pair[0]), _AGES[-1])
    return f"{seconds // unit:.0f} {name}"
