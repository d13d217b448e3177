"""The command `compare`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import encode_float, number
from ignite_trackers.report.terminal import table
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.sweep import Group, group_runs, run_names, summarize


def rank(
    runs: Sequence[RunData], key: str, over: str | None, at: str, directions: Directions, unfinished: bool
) -> list[dict[str, Any]]:
    """The best first. Those without a number come last, and have no `rank`."""
    key = _full_key(runs, key)
    groups = group_runs(runs, key, over, unfinished)
    best = directions.best_of(key) or {"min": "lowest", "max": "highest"}.get(at)
    if best is None:
        announce(
            f"The name {key!r} doesn't tell which is better, so the highest comes first. --lower KEY changes that."
        )
    sign = 1 if best == "lowest" else -1
    summaries = sorted(
        summarize(groups, key, at),
        key=lambda each: (math.isnan(each.mean), 0 if math.isnan(each.mean) else sign * each.mean),
    )
    names = run_names(runs)
    return [
        {
            "rank": None if math.isnan(mean) else place,
            "key": key,
            "mean": mean if count else None,
            "std": std if count > 1 else None,
            "count": count,
            "settings": group.settings,
            "runs": [{"name": names[run], "status": run.status} for run in group.runs],
            "left_out": _left_out(group, names, key, at),
        }
        for place, (group, mean, std, count) in enumerate(summaries, 1)
    ]


def ranking_as_json(rows: list[dict[str, Any]]) -> str:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: strict(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(strict, value))
        return encode_float(value) if isinstance(value, float) else value

    return json.dumps(strict(rows), indent=2)


def ranking_as_text(rows: list[dict[str, Any]], is_grouped: bool) -> str:
    settings = list(rows[0]["settings"])
    lines = []
    for row in rows:
        values = ["" if row["settings"][name] is None else str(row["settings"][name]) for name in settings]
        if is_grouped:
            left_out = ", ".join(f"{each['name']} ({each['why']})" for each in row["left_out"])
            lines.append(
                [
                    str(row["rank"] or "-"),
                    _number(row["mean"]),
                    _number(row["std"]),
                    str(row["count"]),
                    *values,
                    left_out,
                ]
            )
        else:
            (run,) = row["runs"] or row["left_out"]
            lines.append(
                [str(row["rank"] or "-"), _number(run.get("value", row["mean"])), run["name"], run["status"], *values]
            )
    if not is_grouped:
        return table(["#", rows[0]["key"], "run", "status", *settings], lines)
    text = table(["#", rows[0]["key"], "std", "runs", *settings], [line[:-1] for line in lines])
    omitted = [[line[0], line[-1]] for line in lines if line[-1]]
    return text + (f"\n\n{table(['#', 'in no mean'], omitted)}" if omitted else "")


def _left_out(group: Group, names: dict[RunData, str], key: str, at: str) -> list[dict[str, Any]]:
    described = []
    for run, why in group.left_out.items():
        (own,) = summarize([Group({}, [run] * (run.has(key)), {})], key, at)
        described.append(
            {"name": names[run], "status": run.status, "why": why, "value": own.mean if own.count else None}
        )
    return described


def _full_key(runs: Sequence[RunData], key: str) -> str:
    """The end of a key will do, if only one has it."""
    known = {each for run in runs for each in run.keys()}  # noqa: SIM118
    fitting = [each for each in known if each.endswith((f"/{key}", f"-{key}"))]
    return fitting[0] if key not in known and len(fitting) == 1 else key


def _number(value: float | None) -> str:
    return "" if value is None else number(value)
