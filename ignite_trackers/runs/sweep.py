"""Several runs side by side: the settings that differ, groups over seeds, and each group's mean."""

import difflib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.errors import announce, warn
from ignite_trackers.core.formatting import some_of
from ignite_trackers.core.keys import is_diagnostic, words_of
from ignite_trackers.runs.data import RunData

_AT = {"last": lambda values: values[-1], "min": np.min, "max": np.max}  # A NaN wins, so it shows.
_NEARLY_ALL = 0.98  # Runs of episodes end a few steps apart. The page's script has the same share.
_OF_ONE_RUN = re.compile(r"\b(dir|folder|path|name|id|output|out|time|date|host|port)\b")
_RATE = re.compile(r"\b(lr0?|learning rate)$")
_TUNED = re.compile(r"\b(lr|model|arch|algo|algorithm|optimizer|batch|decay|wd|dropout|layers|depth|width|hidden)\b")


class Group(NamedTuple):
    """Runs with the same settings. Those in `left_out`, each with the reason, are in no mean."""

    settings: dict[str, Any]
    runs: list[RunData]
    left_out: dict[RunData, str]


class Summary(NamedTuple):
    group: Group
    mean: float
    std: float
    count: int  # type: ignore[assignment]


def differing_settings(runs: Sequence[RunData]) -> dict[str, list[Any]]:
    """For each such setting, the value of each run, or None."""
    configs = [dict(config_rows(run.config)) for run in runs]
    rows = {key: [each.get(key) for each in configs] for key in dict.fromkeys(key for each in configs for key in each)}
    return {key: row for key, row in rows.items() if len(set(map(_identity, row))) > 1}


def most_telling_first(settings: dict[str, list[Any]]) -> list[str]:
    """The names of `differing_settings`: those that people tune, then the others, then seeds and output folders."""

    def place(name: str) -> tuple[bool, bool, bool, bool]:
        words = words_of(name)
        is_own = _OF_ONE_RUN.search(words) is not None and _is_one_for_each(settings[name])
        return is_own, "seed" in words, not _RATE.search(words), not _TUNED.search(words)

    return sorted(settings, key=place)


def group_runs(runs: Sequence[RunData], key: str, over: str | None, unfinished: bool = False) -> list[Group]:
    """Without `over`, each run is a group. With `unfinished`, such runs count too."""
    if not any(run.has(key) for run in runs):
        known = sorted({each for run in runs for each in run.keys()})  # noqa: SIM118
        raise KeyError(f"No run has the key {key!r}. {_keys_like(key, known)}")
    settings = differing_settings(runs) if over is None else settings_without(runs, over)
    groups: dict[object, Group] = {}
    for index, run in enumerate(runs):
        own = {name: row[index] for name, row in settings.items()}
        identity = index if over is None else tuple(map(_identity, own.values()))
        groups.setdefault(identity, Group(own, [], {})).runs.append(run)
    for group in groups.values():
        _leave_out(group, key, unfinished)
    return list(groups.values())


def summarize(groups: Sequence[Group], key: str, at: str) -> list[Summary]:
    """The spread is the sample's standard deviation, and NaN for one run."""
    if at not in _AT:
        raise ValueError(f"at must be one of {tuple(_AT)}, not {at!r}")
    summaries = []
    for group in groups:
        values = np.array([_AT[at](run.curve(key)[1]) for run in group.runs])  # type: ignore[operator]
        with np.errstate(all="ignore"):
            mean = float(values.mean()) if len(values) else math.nan
            summaries.append(
                Summary(group, mean, float(values.std(ddof=1)) if len(values) > 1 else math.nan, len(values))
            )
    return summaries


def warn_of_left_out(groups: Sequence[Group], names: dict[RunData, str]) -> None:
    if left_out := [f"{names[run]} ({why})" for group in groups for run, why in group.left_out.items()]:
        warn(f"These runs are in no mean: {some_of(left_out)}. unfinished=True counts unfinished ones.")


def _keys_like(key: str, known: list[str]) -> str:
    names = {each: each.rpartition("/")[2] for each in known}
    close = difflib.get_close_matches(key.rpartition("/")[2], set(names.values()))
    near = [each for each in known if key.lower() in each.lower()] or [each for each in known if names[each] in close]
    if near:
        return f"Give one of these in full: {some_of(near, 12)}"
    return f"They have: {some_of(sorted(known, key=is_diagnostic), 12) or 'none'}"


def settings_without(runs: Sequence[RunData], over: str, say: Callable[[str], None] = announce) -> dict[str, list[Any]]:
    """Those that differ, and so part the runs into groups for a mean over the setting `over`."""
    known = {name for run in runs for name, _ in config_rows(run.config)}
    is_over = {name for name in known if over in (name, re.split("[/.]", name)[-1])}
    if not is_over and over != "seed":
        raise KeyError(f"No run has the setting {over!r}. They have: {', '.join(sorted(known)[:20]) or 'none'}")
    settings = {name: row for name, row in differing_settings(runs).items() if name not in is_over}
    # Such as an output folder, which would put each run in a group of its own.
    own = [name for name, row in settings.items() if _OF_ONE_RUN.search(words_of(name)) and _is_one_for_each(row)]
    has_repeats = any(name in differing_settings(runs) for name in is_over)
    if own and has_repeats:
        say(f"Each run has its own {', '.join(own)}, so that is taken for no setting.")
    return {name: row for name, row in settings.items() if not (has_repeats and name in own)}


def _is_one_for_each(row: list[Any]) -> bool:
    return len(set(map(_identity, row))) == len(row)


def setting_text(value: Any) -> str:
    """1.0 and 1 are one setting."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _identity(value: Any) -> str:
    return repr(value) if isinstance(value, str) else setting_text(value)


def _leave_out(group: Group, key: str, unfinished: bool) -> None:
    """A run that doesn't say how it ended counts as unfinished if it is clearly shorter than the others."""
    last_steps = {run: run.curve(key)[0][-1] for run in group.runs if run.has(key)}
    furthest = max(last_steps.values(), default=0)
    for run in group.runs:
        is_short = run.status == "unknown" and run in last_steps and last_steps[run] < _NEARLY_ALL * furthest
        if run not in last_steps:
            group.left_out[run] = f"no {key}" if run.status in ("finished", "unknown") else run.status
        elif not unfinished and (is_short or run.status not in ("finished", "unknown")):
            group.left_out[run] = f"ends at step {last_steps[run]}" if is_short else run.status
    group.runs[:] = [run for run in group.runs if run not in group.left_out]
