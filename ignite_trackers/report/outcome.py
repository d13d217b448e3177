"""How a run ended and what was checked, in the sentences with which a report opens."""

import time
from datetime import datetime
from typing import Any

from ignite_trackers.core.formatting import number
from ignite_trackers.runs.data import RunData
from ignite_trackers.storage.status import that_trained

_ENDINGS = {"running": "running", "killed": "killed, with no chance to close"}
_NEARLY_FULL_PERCENT = 90


def outcome_rows(run: RunData) -> dict[str, str]:
    rows = {"Status": _status(run), "Checked": _checked(run)}
    if run.resumes:
        earlier = [launch["status"] for launch in that_trained(run.launches)][:-1]
        endings = f"; the earlier launches ended as {', '.join(earlier)}" if earlier else ""
        rows["Resumed"] = f"after step {', '.join(f'{step:,}' for step in run.resumes)}{endings}"
    if run.damage:
        rows["Damaged"] = " ".join(run.damage)
    return rows


def _status(run: RunData) -> str:
    launch = run.last_launch
    if run.status == "unknown":
        return "unknown: the run doesn't say how it ended"
    # A sign of life is some seconds old, and the curves may have got further since.
    steps = [run.curve(key)[0][-1] for key in run.keys() if key.startswith("loss-train/")]  # noqa: SIM118
    step = max([launch["step"] or 0, *(steps if run.status in _ENDINGS else ())])
    job = f", Slurm job {launch['slurm_job']}" if launch["slurm_job"] else ""
    when = "last sign of life" if run.status in _ENDINGS else "ended"
    where = f"at step {step:,} on {launch['host']}{job}"
    return f"{_ENDINGS.get(run.status, run.status)}, {where}; {when} {_time(launch['seen'])}{_memory(run)}"


def _memory(run: RunData) -> str:
    key = "system/host_memory_percent"
    percent = run.curve(key)[1][-1] if run.status == "killed" and key in run.keys() else 0  # noqa: SIM118
    return (
        f". {number(percent)}% of the memory was in use, so it may have run out"
        if percent >= _NEARLY_FULL_PERCENT
        else ""
    )


def _time(seconds: Any) -> str:
    if seconds is None or not 0 < seconds < time.time() * 2:
        return "at an unknown time"
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _checked(run: RunData) -> str:
    if not run.checked:
        return "nothing, since the run has no curves"
    if run.checked == ["nonfinite"]:
        return 'only for NaN, since no curve has "loss" in its name'
    source = "while training" if "data_bound" in run.checked else "in the stored curves alone"
    return f"for {', '.join(run.checked)}, {source}"
