"""The findings that a run's monitors stored while it trained, each once."""

import bisect
import math

from ignite_trackers.core.finding import Finding, stored_finding, without_curves_step
from ignite_trackers.storage.history import History
from ignite_trackers.storage.series import Series

_INCIDENTS = ("spike", "nonfinite", "stall")  # The other kinds are conditions that last.


def stored_findings(history: History) -> list[Finding]:
    """What a resumed run found again is left out, and so is a failure, which the run's status has."""
    findings: list[Finding] = []
    first_found_in: dict[str, int] = {}
    series = history.notes.get("findings") or Series([])
    for line, noted in zip(series.lines, series.values, strict=True):
        start = bisect.bisect(history.starts, line)
        for entry in noted:
            finding = stored_finding(entry)
            identity = repr([finding.kind, finding.key, finding.step if finding.kind in _INCIDENTS else None])
            if first_found_in.setdefault(identity, start) != start or finding in findings or finding.kind == "failed":
                continue
            stalls = [index for index, each in enumerate(findings) if (each.kind, each.step) == ("stall", finding.step)]
            if finding.kind == "nonfinite":  # One that names the cause may follow, as from the rank that knows it.
                findings = [each for each in findings if not _is_explained_by(each, finding)]
            if finding.kind == "stall" and stalls:  # It says that training went on.
                stall = findings[stalls[-1]]
                findings[stalls[-1]] = stall._replace(message=f"{stall.message} ({without_curves_step(finding)})")
            else:
                findings.append(finding)
    return findings


def _is_explained_by(earlier: Finding, later: Finding) -> bool:
    is_same_loss = (earlier.kind, earlier.key) == (later.kind, later.key)
    return is_same_loss and 0 <= step_of(earlier) - step_of(later) <= 1


def step_of(finding: Finding) -> float:
    """One without a step sorts last."""
    return math.inf if finding.step is None else finding.step
