"""What the command `report` prints: one run in detail, or an overview of several."""

from collections.abc import Sequence

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.formatting import number, short_time, some_of
from ignite_trackers.report.deciding import deciding_first
from ignite_trackers.report.listing import count_of_statuses, last_values_as_text, progress, status_with_mark
from ignite_trackers.report.ranking import main_keys
from ignite_trackers.report.rounding import settings_as_text
from ignite_trackers.report.terminal import fits, table, wrapped
from ignite_trackers.report.text import no_findings, outcome_rows, time_budget, traces, values_of
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.state import run_names
from ignite_trackers.runs.sweep import differing_settings

_BY_NAME = Directions()
_INDENT = "  "
_HOW_TO_SEE_MORE = "For a run's values, times and traceback, give its folder alone. --each gives those of all."


def as_text(runs: Sequence[RunData], directions: Directions = _BY_NAME, each: bool = False) -> str:
    """With `each`, every run's details follow the overview."""
    names = run_names(runs)
    blocks = [_overview(names), _findings(names), _outcomes(names)] if len(runs) > 1 else []
    if each or len(runs) == 1:
        blocks += [block for run, name in names.items() for block in _details(run, name, directions)]
    else:
        blocks.append([wrapped(_HOW_TO_SEE_MORE)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _overview(names: dict[RunData, str]) -> list[str]:
    runs = list(names)
    keys = main_keys(runs)[:1]
    settings = differing_settings(runs)
    # A run that was cut short says little about its settings.
    scores = [run.last_values.get(keys[0]) if keys and run.status in ("finished", "unknown") else None for run in runs]
    order = deciding_first(settings, scores)
    columns = [
        list(names.values()),
        list(map(status_with_mark, runs)),
        list(map(progress, runs)),
        *(last_values_as_text(runs, key) for key in keys),
        *(settings_as_text(settings[name]) for name in order),
    ]
    header = ["run", "status", "step", *keys, *order]
    rows = list(zip(*columns, strict=True))
    return [
        wrapped(f"{len(runs):,} runs: {count_of_statuses(runs)}"),
        "",
        table(header, rows, "compare --columns GLOB shows any."),
    ]


def _findings(names: dict[RunData, str]) -> list[str]:
    lines = []
    without: dict[str, list[str]] = {}
    for run, name in names.items():
        if run.findings:
            lines += [wrapped(name, _INDENT), *_findings_of(run, 2 * _INDENT)]
        else:
            without.setdefault(no_findings(run), []).append(name)
    others = [wrapped(f"{_which(alike, names)}: {sentence}") for sentence, alike in without.items()]
    return ["Findings", *lines, *others] if lines else others


def _outcomes(names: dict[RunData, str]) -> list[str]:
    """What the table doesn't tell. Runs that say the same share a sentence."""
    said: dict[tuple[str, str], list[str]] = {}
    for run, name in names.items():
        for label, text in outcome_rows(run).items():
            # A killed run has no finding that says where it ended.
            if label != "Resumed" and (label != "Status" or run.status == "killed"):
                said.setdefault((label, text), []).append(name)
    return [wrapped(f"{label} ({_which(alike, names)}): {text}") for (label, text), alike in said.items()]


def _which(some: list[str], names: dict[RunData, str]) -> str:
    return f"{len(some):,} runs" if len(some) == len(names) else some_of(some, 4)


def _findings_of(run: RunData, indent: str) -> list[str]:
    return [wrapped(f"{finding['kind']}: {finding['message']}", indent) for finding in run.findings]


def _details(run: RunData, name: str, directions: Directions) -> list[list[str]]:
    budget = [
        [_INDENT * share.within_step + share.label, short_time(share.seconds), f"{share.share:.1%}"]
        for share in time_budget(run)
    ]
    return [
        [wrapped(f"Run {name}"), *(wrapped(f"{label}: {text}") for label, text in outcome_rows(run).items())],
        [wrapped("Findings" if run.findings else no_findings(run)), *_findings_of(run, _INDENT)],
        *([wrapped(title), *_trace(text)] for title, text in traces(run).items()),
        _section("Last and best values", _value_rows(run, directions)),
        _section("Model", [[row["module"], f"{row['parameters']:,}", row["state"]] for row in run.model]),
        _section(f"Time: {short_time(run.seconds.get('wall', 0))}", budget),
    ]


def _trace(text: str) -> list[str]:
    lines: list[str] = []
    for line in text.splitlines():
        # Python's carets would point at nothing below a line that is wrapped.
        if line.strip(" ^~") or (lines and "\n" not in lines[-1]):
            lines.append(wrapped(line, _INDENT))
    return lines


def _value_rows(run: RunData, directions: Directions) -> list[list[str]]:
    """A key with both extremes takes two rows where one doesn't fit."""
    wide = []
    narrow = []
    for value in values_of(run, directions):
        last = [value.key, number(value.last), f"at {value.last_step}"]
        extremes = [
            cell for which, extreme, step in value.extremes() for cell in (f"{which} {number(extreme)}", f"at {step}")
        ]
        wide.append([*last, *extremes])
        narrow.append([*last, *extremes[:2]])
        if extremes[2:]:
            narrow.append(["", "", "", *extremes[2:]])
    return wide if fits(wide, _INDENT) else narrow


def _section(title: str, rows: list[list[str]]) -> list[str]:
    return [title, table([], rows, "--json has all.", _INDENT)] if rows else []
