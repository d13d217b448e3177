"""The commands `ls` and `watch`."""

import functools
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.errors import announce
from ignite_trackers.core.failures import failure_message
from ignite_trackers.core.formatting import encode_float, number, some_of
from ignite_trackers.core.keys import chosen_keys
from ignite_trackers.report.headline import MOST_CANDIDATES, full_key, headline
from ignite_trackers.report.rounding import scores_as_text
from ignite_trackers.report.terminal import show, table, terminal_width, wrapped
from ignite_trackers.runs.discovery import by_number, named_locations, read_each
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.runs.state import RunState, run_names
from ignite_trackers.storage.source import Tail

# In the order of --sort status: what may need a look comes first.
STATUSES = ("running", "failed", "killed", "interrupted", "pruned", "finished", "unknown")

_OWN_COLUMNS = ("name", "status", "step", "age")
_END = Tail(records=80, evaluation=True)
_HEADLINE_KEYS = 3
_MOST_WATCHED_KEYS = 12
_MOST_FINDINGS = 5
_TREND_LENGTH = 40
_BARS = "▁▂▃▄▅▆▇█"
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def read_end(location: str) -> RunState:
    """Only the last points of its curves, at a cost that doesn't depend on its length."""
    return RunState(RunReader(location, _END).read())


def listed(
    runs: Sequence[RunState], statuses: Sequence[str], sort: str | None, reverse: bool
) -> tuple[dict[RunState, str], str | None]:
    """The runs to show, in their order and with their names, and the key by which they are sorted, if any."""
    names = run_names(runs)
    key = None if sort is None or sort in _OWN_COLUMNS else _key_to_sort_by(runs, sort)
    chosen = [run for run in runs if not statuses or run.status in statuses]
    places = {run: index if sort is None else _place(run, names[run], key or sort) for index, run in enumerate(chosen)}
    ordered = sorted((run for run in chosen if places[run] is not None), key=places.__getitem__, reverse=reverse)
    ordered += [run for run in chosen if places[run] is None]
    return {run: names[run] for run in ordered}, key


def _key_to_sort_by(runs: Sequence[RunState], sort: str) -> str:
    key = full_key(runs, sort)
    if not any(run.has(key) for run in runs):
        known = some_of(list(dict.fromkeys(each for run in runs for each in headline(run))), MOST_CANDIDATES) or "none"
        raise KeyError(f"--sort takes {', '.join(_OWN_COLUMNS)} or a key, unlike {sort!r}. The runs' keys: {known}")
    if Directions().best_of(key) is None:
        announce(f"The name {key!r} doesn't tell which is better, so it is taken to be the highest. See --reverse.")
    return key


def _place(run: RunState, name: str, sort: str) -> Any:
    """The lowest comes first. None if the run has no such value."""
    if sort == "name":
        return by_number(name)
    if sort == "status":
        return STATUSES.index(run.status)
    value = {"step": run.step_reached, "age": run.last_seen}.get(sort, run.last_values.get(sort))
    if value is None or math.isnan(value):
        return None
    return value if Directions().best_of(sort) == "lowest" else -value


def count_of_statuses(runs: Sequence[RunState]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(run.status for run in runs).most_common())


def status_with_mark(run: RunState) -> str:
    return run.status + " (!)" * bool(run.damage)


def last_values_as_text(runs: Sequence[RunState], key: str) -> list[str]:
    return scores_as_text([run.last_values.get(key) for run in runs])


def list_as_text(names: dict[RunState, str], patterns: Sequence[str], first_key: str | None = None) -> str:
    runs = list(names)
    if patterns:
        keys = list(dict.fromkeys(key for run in runs for key in chosen_keys(run.last_values, patterns)))
    else:
        counts = Counter(key for run in runs for key in headline(run)[:_HEADLINE_KEYS])
        # Runs that share no loss still share the learning rate's key, which says the least about them.
        keys = sorted(counts, key=lambda key: (key.startswith("lr-"), -counts[key]))[:_HEADLINE_KEYS]
        for run in runs:  # An empty row would read as a run that logged nothing.
            if not any(map(run.has, keys)):
                keys += headline(run)[:1]
    if first_key is not None:
        keys = list(dict.fromkeys([first_key, *keys]))
    values = [last_values_as_text(runs, key) for key in keys]
    rows = [
        [names[run], status_with_mark(run), progress(run), _age_as_text(run), *own]
        for run, *own in zip(runs, *values, strict=True)
    ]
    damage = [f"(!) {sentence}" for run in runs for sentence in run.damage]
    return table(["run", "status", "step", "age", *keys], rows, "--key GLOB chooses the keys.") + _below(
        [*damage, *(remark for run in runs for remark in run.remarks)]
    )


def list_as_json(names: dict[RunState, str]) -> str:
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
        for run, name in names.items()
    ]
    return json.dumps(rows, indent=2)


def watch(locations: Sequence[str], patterns: Sequence[str], seconds: float, once: bool) -> None:
    """Follow the runs until they end. A sweep's folder may always get another run, so that is followed for ever.

    A job that has yet to start is waited for.
    """
    named = named_locations(locations)
    reader_of = functools.cache(lambda location: RunReader(location, _END._replace(findings=True)))
    say_once = functools.cache(announce)
    shown = None
    while True:
        try:
            found, skipped = read_each(locations, lambda at: (at, RunState(reader_of(at).read())), say_once)
        except FileNotFoundError as error:
            if once:
                raise
            runs = []
            is_over = False
            text = wrapped(f"Waiting for a run. {error}")
        else:
            runs = [run for _, run in found]
            is_a_sweep = any(location not in named for location, _ in found)
            # A run that doesn't say how it stands may still be growing.
            have_ended = not any(run.status in ("running", "unknown") for run in runs)
            is_over = have_ended and not is_a_sweep
            text = _view(runs[0], patterns) if len(runs) == 1 else list_as_text(run_names(runs), patterns)
            if sys.stdout.isatty() and not once:  # The warnings are cleared off the screen.
                text += _below([f"A folder was skipped. {why}" for why in skipped])
            if is_a_sweep and not once:
                text += _below([f"{'Waiting for the next run. ' * have_ended}Ctrl-C stops watching."])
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
        if once or is_over:
            return
        time.sleep(seconds)


def _view(run: RunState, patterns: Sequence[str]) -> str:
    host = f" on {run.last_launch['host']}" if run.last_launch.get("host") else ""
    title = f"{run_names([run])[run]}: {run.status}{host}, step {progress(run)}, last seen {_age_as_text(run)} ago"
    rates = [key for key in run.last_values if key.endswith(("samples_per_sec", "tokens_per_sec"))]
    keys = chosen_keys(run.last_values, patterns) if patterns else [*headline(run)[:_MOST_WATCHED_KEYS], *rates]
    notes = [f"{finding.kind}: {finding.message}" for finding in run.stored_findings[-_MOST_FINDINGS:]]
    if run.status == "failed":
        notes.append(f"failed: {failure_message(run.error or {})}")
    rows = [[key, number(run.last_values[key]), _trend(run.curve(key)[1])] for key in keys]
    values = table(["key", "last", "lately"], rows, "Widen the terminal.") if rows else "It has no such values."
    return f"{wrapped(title)}\n\n{values}{_below([*notes, *run.damage, *run.remarks])}"


def _below(notes: Sequence[str]) -> str:
    """What follows a table."""
    return "\n\n" + "\n".join(map(wrapped, notes)) if notes else ""


def _trend(values: Sequence[float]) -> str:
    values = values[-min(_TREND_LENGTH, terminal_width() // 3) :]
    finite = [value / 2 for value in values if math.isfinite(value)]
    bars = _BARS if "utf" in (sys.stdout.encoding or "utf").lower() else "_.-^"
    low = min(finite, default=0)
    span = max(finite, default=0) - low
    return "".join(
        bars[int((v / 2 - low) / (span or 1) * (len(bars) - 1))] if math.isfinite(v) else "x" for v in values
    )


def progress(run: RunState) -> str:
    step = run.step_reached
    total = run.last_launch.get("total")
    if step is None:
        return "-"
    return f"{step:,}" + (f" ({min(step / total, 1):.0%})" if total else "")


def _age(run: RunState) -> float | None:
    return None if run.last_seen is None else max(time.time() - run.last_seen, 0)


def _age_as_text(run: RunState) -> str:
    seconds = _age(run)
    if seconds is None or not math.isfinite(seconds):
        return "?"
    unit, name = next((pair for pair in _AGES if seconds >= 2 * pair[0]), _AGES[-1])
    return f"{seconds // unit:.0f} {name}"
