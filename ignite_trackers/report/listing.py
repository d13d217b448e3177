"""The commands `ls` and `watch`."""

import json
import math
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.failures import failure_message
from ignite_trackers.core.formatting import encode_float, number, printable, shortened
from ignite_trackers.core.keys import is_diagnostic, matches
from ignite_trackers.report.terminal import show, table, terminal_width
from ignite_trackers.runs.discovery import read_each
from ignite_trackers.runs.glance import Glance, glance_at
from ignite_trackers.runs.sweep import short_names
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import split_location
from ignite_trackers.storage.tail import parse_or_none

_HEADLINE_KEYS = 3
_MOST_WATCHED_KEYS = 12
_MOST_FINDINGS = 5
_TREND_LENGTH = 40
_BARS = "▁▂▃▄▅▆▇█"
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def glance_at_all(locations: Sequence[str]) -> dict[str, Glance]:
    """By name."""
    glances, _ = read_each(locations, glance_at)
    names = short_names([each.name for each in glances], [each.location for each in glances])
    return dict(zip(names, glances, strict=True))


def list_as_text(glances: dict[str, Glance], patterns: Sequence[str]) -> str:
    if patterns:
        keys = list(dict.fromkeys(key for each in glances.values() for key in each.recent if matches(key, patterns)))
    else:
        counts = Counter(key for each in glances.values() for key in each.headline()[:_HEADLINE_KEYS])
        # Runs that share no loss still share the learning rate's key, which says the least about them.
        keys = sorted(counts, key=lambda key: (key.startswith("lr-"), -counts[key]))[:_HEADLINE_KEYS]
        for each in glances.values():  # An empty row would read as a run that logged nothing.
            if each.recent.keys().isdisjoint(keys):
                keys += each.headline()[:1]
    rows = [
        [
            name,
            each.status,
            _progress(each),
            _age(each.age),
            *(number(each.recent[k][-1]) if k in each.recent else "" for k in keys),
        ]
        for name, each in glances.items()
    ]
    return table(["run", "status", "step", "age", *keys], rows)


def list_as_json(glances: dict[str, Glance]) -> str:
    rows = [
        {
            "name": name,
            "folder": each.location,
            "status": each.status,
            "step": each.step,
            "total": each.total,
            "age": each.age,
            "values": {key: encode_float(values[-1]) for key, values in each.recent.items() if not is_diagnostic(key)},
        }
        for name, each in glances.items()
    ]
    return json.dumps(rows, indent=2)


def watch(locations: Sequence[str], patterns: Sequence[str], seconds: float, once: bool) -> None:
    """Until no run is running. A job that has yet to start is waited for."""
    findings = _FindingsSoFar()
    shown: object = None
    while True:
        try:
            glances = glance_at_all(locations)
        except FileNotFoundError as error:
            if once:
                raise
            glances = {}
            text = printable(f"Waiting for a run. {error}")
        else:
            views = [_view(name, each, patterns, findings) for name, each in glances.items()]
            text = views[0] if len(views) == 1 else list_as_text(glances, patterns)
        state = [(each.status, each.step, each.recent) for each in glances.values()], findings.count
        if sys.stdout.isatty() and not once:
            show(_CLEAR_SCREEN + text)
        elif repr(state) != shown:  # A log file gets no frame that says nothing new.
            show(text + "\n")
            shown = repr(state)
        # A run that doesn't say how it stands may still be growing.
        if once or (glances and not any(each.status in ("running", "unknown") for each in glances.values())):
            return
        time.sleep(seconds)


class _FindingsSoFar:
    """Reads only what has been added since it last looked."""

    def __init__(self) -> None:
        self.count = 0
        self._read: dict[str, tuple[int, list[tuple[float, str]]]] = {}

    def of(self, location: str) -> list[str]:
        url, folder = split_location(location)
        path = layout.metrics_path(folder)
        if url or not path.is_file():
            return []
        offset, found = self._read.get(location, (0, []))
        if path.stat().st_size < offset:  # Another run has taken the folder.
            offset = 0
            found = []
        with path.open("rb") as file:
            file.seek(offset)
            for text in file:
                if text.endswith(b"\n"):
                    offset += len(text)
                    line = parse_or_none(text) if b'"findings"' in text or b'"start"' in text else None
                    found = self._with(found, line or {})
        self._read[location] = (offset, found)
        self.count = sum(len(each) for _, each in self._read.values())
        return [text for _, text in found]

    def _with(self, found: list[tuple[float, str]], line: dict[str, Any]) -> list[tuple[float, str]]:
        if line.get("start", {}).get("resume_after") is not None:
            return [each for each in found if each[0] <= float(line["start"]["resume_after"])]
        try:
            noted = [each for each in line["notes"]["findings"] if each["kind"] != "failed"]
            return found + [(line["position"], f"{each['kind']}: {each['message']}") for each in noted]
        except (KeyError, TypeError):
            return found


def _view(name: str, glance: Glance, patterns: Sequence[str], findings: _FindingsSoFar) -> str:
    host = f" on {glance.launch['host']}" if glance.launch.get("host") else ""
    lines = [f"{name}: {glance.status}{host}, step {_progress(glance)}, last seen {_age(glance.age)} ago"]
    rates = [key for key in glance.recent if key.endswith(("samples_per_sec", "tokens_per_sec"))]
    keys = (
        [key for key in glance.recent if matches(key, patterns)]
        if patterns
        else [*glance.headline()[:_MOST_WATCHED_KEYS], *rates]
    )
    notes = findings.of(glance.location)[-_MOST_FINDINGS:]
    if glance.status == "failed":
        notes.append(f"failed: {failure_message(glance.launch['error'])}")
    rows = [[key, number(glance.recent[key][-1]), _trend(glance.recent[key])] for key in keys]
    width = terminal_width()
    fitted = [shortened(printable(line), width) for line in lines]
    wrapped = [part for note in notes for part in textwrap.wrap(printable(note), width, subsequent_indent="  ")]
    return "\n".join([*fitted, "", table(["key", "last", "lately"], rows), *([""] if notes else []), *wrapped])


def _trend(values: list[float]) -> str:
    values = values[-min(_TREND_LENGTH, terminal_width() // 3) :]
    finite = [value / 2 for value in values if math.isfinite(value)]
    bars = _BARS if "utf" in (sys.stdout.encoding or "utf").lower() else "_.-^"
    low = min(finite, default=0)
    span = max(finite, default=0) - low
    return "".join(
        bars[int((v / 2 - low) / (span or 1) * (len(bars) - 1))] if math.isfinite(v) else "x" for v in values
    )


def _progress(glance: Glance) -> str:
    if glance.step is None:
        return "-"
    return f"{glance.step:,}" + (f" ({min(glance.step / glance.total, 1):.0%})" if glance.total else "")


def _age(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "?"
    unit, name = next((pair for pair in _AGES if seconds >= 2 * pair[0]), _AGES[-1])
    return f"{seconds // unit:.0f} {name}"
