"""Which files of a folder are another trainer's logs."""

import re
from pathlib import Path
from typing import NamedTuple

from ignite_trackers.runs.dialects import TRAINER_STATE, TRAINERS_FILES
from ignite_trackers.runs.log_formats import format_of

CHECKPOINT = re.compile(r"(tmp-)?checkpoint-(\d+)")
# Data sets hold text and JSON files by the thousand, so those are opened only if their names sound like logs.
_WORTH_OPENING = re.compile(
    r".*\.(csv|tsv|log|jsonl)|[^.]*(log|hist|metric|progress|scalars|stats|training)[^.]*(\.(txt|json))?", re.IGNORECASE
)
_GLOBAL_STEP = re.compile(rb'"global_step":\s*(\d{1,18})')
_HEAD_BYTES = 4096


class Found(NamedTuple):
    """A folder's logs, and a sentence for each file that might have been taken for one."""

    logs: list[Path]
    skipped: list[str]


def logs_in(folder: Path) -> Found:
    """One under a trainer's own name is the folder's only log. Else each file that reads as a log is one."""
    named = trainers_files_in(folder)
    others = sorted(path for path in folder.iterdir() if _WORTH_OPENING.fullmatch(path.name) and path.is_file())
    logs = []
    skipped = []
    for path in dict.fromkeys([*named, *others]):
        try:
            format_of(path)
            logs.append(path)
        except (OSError, ValueError) as error:
            if path in named or path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
                skipped.append(str(error))
    if logs and logs[0] in named:
        rest = [path for path in logs[1:] if path.name != TRAINER_STATE]
        return Found(logs[:1], [f"{path} lies beside the folder's log, {logs[0].name}." for path in rest])
    return Found(logs, skipped)


def trainers_files_in(folder: Path) -> list[Path]:
    """Each checkpoint of a `Trainer` has a copy of its state. The one that got furthest has all rows."""
    copies = [path for path in folder.glob(f"checkpoint-*/{TRAINER_STATE}") if CHECKPOINT.fullmatch(path.parent.name)]
    own = [folder / name for name in TRAINERS_FILES if (folder / name).is_file()]
    states = [path for path in own if path.name == TRAINER_STATE] + sorted(copies)
    return list(dict.fromkeys([max(states, key=_global_step), *own])) if states else own


def _global_step(path: Path) -> int:
    with path.open("rb") as file:
        found = _GLOBAL_STEP.search(file.read(_HEAD_BYTES))
    return int(found[1]) if found else -1
