"""The command `compare`."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ignite_trackers.core.directions import Directions, is_main_score
from ignite_trackers.core.errors import announce
from ignite_trackers.core.formatting import encode_float, number, some_of
from ignite_trackers.core.keys import chosen_keys, sounds_like_evaluation, words_of
from ignite_trackers.report.deciding import deciding_first
from ignite_trackers.report.headline import MOST_CANDIDATES, full_key, headline
from ignite_trackers.report.rounding import scores_as_text, settings_as_text
from ignite_trackers.report.terminal import table, wrapped
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.state import run_names
from ignite_trackers.runs.sweep import Group, group_runs, summarize

_EXTREMES = {"min": "lowest", "max": "highest"}
_WHOLE_LOSS = re.compile(r"((loss|total|train|training|val|valid|validation|eval|test|metrics|epoch)\b ?)+")


def main_keys(runs: Sequence[RunData]) -> list[str]:
    """The keys that most runs have, the most telling first: main scores, an evaluation's, the training loss."""
    # Trials that were cut short may never have been evaluated.
    ended = [run for run in runs if run.status in ("finished", "unknown") and headline(run)]
    counts = Counter(key for run in ended or runs for key in headline(run))

    def place(key: str) -> tuple[int, ...]:
        best = Directions().best_of(key)
        words = words_of(key).split()
        is_evaluation = sounds_like_evaluation(key) and best is not None
        is_loss = "loss" in words
        return (
            best is None,
            not is_main_score(key),
            not is_evaluation,
            "train" in words and is_evaluation,
            "test" in words,  # A test set is not for choosing.
            is_loss == is_evaluation,  # An evaluation's scores come before its loss, and those of training after.
            best != "highest",
            not _WHOLE_LOSS.fullmatch(" ".join(words)),
            -counts[key],
        )

    # Runs that share no score still share the learning rate, which must not crowd out their scores.
    most = max((count for key, count in counts.items() if Directions().best_of(key)), default=0)
    return sorted((key for key, count in counts.items() if 2 * count > most), key=place)


def rank(
    runs: Sequence[RunData],
    key: str | None,
    over: str | None,
    at: str,
    directions: Directions,
    unfinished: bool,
    columns: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """The best first. Those without a number come last, and have no `rank`.

    Args:
        key: by default the first of `main_keys`.
        columns: globs that choose the `settings`, and the keys whose last values each row has as `values`.
    """
    key = _most_telling_key(runs) if key is None else full_key(runs, key)
    groups = group_runs(runs, key, over, unfinished)
    best = directions.best_of(key) or _EXTREMES.get(at)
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
    settings = list(groups[0].settings)
    keys: list[str] = []
    if columns:
        settings, keys = _chosen_columns(runs, settings, columns)
    return [
        {
            "rank": None if math.isnan(mean) else place,
            "key": key,
            "mean": mean if count else None,
            "std": std if count > 1 else None,
            "count": count,
            "settings": {name: group.settings[name] for name in settings},
            **({"values": {each: _last_value(group, each, over) for each in keys}} if columns else {}),
            "runs": [{"name": names[run], "status": run.status} for run in group.runs],
            "left_out": _left_out(group, names, key, at),
        }
        for place, (group, mean, std, count) in enumerate(summaries, 1)
    ]


def view_of(key: str, over: str | None, at: str, directions: Directions, unfinished: bool) -> dict[str, object]:
    """The same ranking as a view of the page."""
    column = f"{_EXTREMES.get(at, at)}:{key}"
    best = directions.best_of(key) or _EXTREMES.get(at)
    switches = {name: 1 for name, is_on in (("over", over), ("unfinished", unfinished)) if is_on}
    return {"sort": column, "order": "up" if best == "lowest" else "down", "add": column, **switches}


def ranking_as_json(rows: list[dict[str, Any]]) -> str:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: strict(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(strict, value))
        return encode_float(value) if isinstance(value, float) else value

    return json.dumps(strict(rows), indent=2)


def ranking_as_text(rows: list[dict[str, Any]], is_grouped: bool) -> str:
    columns = [("#", [str(row["rank"] or "-") for row in rows])]
    key = rows[0]["key"]
    if is_grouped:
        columns.append((key, scores_as_text([row["mean"] for row in rows])))
        columns.append(("std", ["" if row["std"] is None else number(row["std"]) for row in rows]))
        columns.append(("runs", [str(row["count"]) for row in rows]))
    else:
        runs = [(row["runs"] or row["left_out"])[0] for row in rows]
        values = [run.get("value", row["mean"]) for run, row in zip(runs, rows, strict=True)]
        columns.append((key, scores_as_text(values)))
        columns.append(("run", [run["name"] for run in runs]))
        columns.append(("status", [run["status"] for run in runs]))
    settings = {name: [row["settings"][name] for row in rows] for name in rows[0]["settings"]}
    are_chosen = "values" in rows[0]
    order = list(settings) if are_chosen else deciding_first(settings, [row["mean"] for row in rows])
    columns += [(name, settings_as_text(settings[name])) for name in order]
    columns += [(each, scores_as_text([row["values"][each] for row in rows])) for each in rows[0].get("values", ())]
    header, cells = zip(*columns, strict=True)
    lines = [table(header, list(zip(*cells, strict=True)), "--columns GLOB chooses among settings and keys.")]
    if is_grouped and any(row["left_out"] for row in rows):
        lines += ["", "In no mean"]
        for row in rows:
            if left_out := ", ".join(f"{each['name']} ({each['why']})" for each in row["left_out"]):
                lines.append(wrapped(f"{row['rank'] or '-'}  {left_out}"))
    return "\n".join(lines)


def _most_telling_key(runs: Sequence[RunData]) -> str:
    keys = main_keys(runs)
    if not keys:
        raise ValueError("These runs have no loss or score to rank by. --by KEY takes any curve.")
    announce(f"Ranked by {keys[0]!r}. --by KEY takes another.")
    return keys[0]


def _chosen_columns(
    runs: Sequence[RunData], settings: list[str], patterns: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The settings and the keys, in the patterns' order. A last part will do, but for a timer's or monitor's."""
    keys = list(dict.fromkeys(key for run in runs for key in run.last_values))
    chosen = []
    for pattern in patterns:
        by_last_part = chosen_keys([*settings, *chosen_keys(keys)], [f"*[/.]{pattern}"])
        found = [*chosen_keys([*settings, *keys], [pattern]), *by_last_part]
        if not found:
            known = some_of([*settings, *chosen_keys(keys)], 2 * MOST_CANDIDATES)
            raise KeyError(f"--columns {pattern!r} fits no key, and no setting that differs. There are: {known}")
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    return [name for name in chosen if name in settings], [name for name in chosen if name in keys]


def _last_value(group: Group, key: str, over: str | None) -> float | None:
    """A mean over only some of the group's runs would pass for that of all."""
    runs = group.runs if over else [*group.runs, *group.left_out]
    if not runs or not all(run.has(key) for run in runs):
        return None
    return sum(run.last_values[key] for run in runs) / len(runs)


def _left_out(group: Group, names: dict[RunData, str], key: str, at: str) -> list[dict[str, Any]]:
    described = []
    for run, why in group.left_out.items():
        (own,) = summarize([Group({}, [run] * (run.has(key)), {})], key, at)
        described.append(
            {"name": names[run], "status": run.status, "why": why, "value": own.mean if own.count else None}
        )
    return described
