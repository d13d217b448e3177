"""What the logs of other trainers differ in: their names, the column that counts, and what a row means."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]

TRAINER_STATE = "trainer_state.json"
# A folder's log is the first of these that reads as one. Other names count only where none does.
TRAINERS_FILES = (
    TRAINER_STATE,
    "metrics.csv",
    "results.csv",
    "progress.csv",
    "progress.json",
    "metrics.json",
    "scalars.json",
    "vis_data/scalars.json",
    "log.txt",
)
# The finest count comes first.
_STEPS = (
    *("time/total_timesteps", "total_timesteps", "trainer/global_step", "global_step", "step", "steps", "_step"),
    *("iteration", "iterations", "iter", "epoch", "epochs"),
)
_COCO = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_IN_BOTH_PHASES = re.compile(r"(data_)?time|(?!val|test).*loss.*")
_PHASES = ("phase", "split", "mode", "stage")
_NAMES = ("metric", "tag", "key", "name")


def column_among(names: Collection[str], wanted: Collection[str] = _STEPS) -> str | None:
    """The first of the wanted ones, in any case and with spaces for underscores. By default, the one that counts."""
    spelled = {name.strip().lower().replace(" ", "_"): name for name in names}
    return next((spelled[name] for name in wanted if name in spelled), None)


def _without_summary(row: Row) -> Row:
    """`Trainer` ends with the mean loss and the speed of the whole training, which belong to no step."""
    return {} if "train_runtime" in row and ("train_loss" in row or "total_flos" in row) else row


def _are_of_training(names: Collection[str]) -> bool:
    return any(name in ("epoch", "iter") or name.endswith("lr") for name in names)


def _with_validation_apart(row: Row) -> Row:
    """MMEngine counts validation rows in epochs, so their times and losses can't join the training's curves."""
    if _are_of_training(row):
        return row
    return {f"val/{name}" if _IN_BOTH_PHASES.fullmatch(name) else name: cell for name, cell in row.items()}


def _by_phase_and_name(row: Row) -> Row:
    """Some tables have a row for each phase, or one for each number with its name beside it."""
    texts = [name for name, cell in row.items() if isinstance(cell, str)]
    if not texts:
        return row
    row = dict(row)
    if (name := column_among(texts, _NAMES)) and (value := column_among(row, ["value"])):
        row[row.pop(name)] = row.pop(value)
    if phase := column_among(texts, _PHASES):
        prefix = row.pop(phase)
        return {name if column_among([name]) else f"{prefix}/{name}": cell for name, cell in row.items()}
    return row


class Dialect(NamedTuple):
    """How to take a trainer's rows.

    Attributes:
        clean: gives the cells of a row that are points, and none for a summary.
        has_one_axis: whether all curves count the same, so that a restart cuts them all at its step.
    """

    clean: Callable[[Row], Row]
    has_one_axis: bool = True


_MMENGINE = Dialect(_with_validation_apart, has_one_axis=False)
# The others differ only in the name of their step.
_USUAL = Dialect(lambda row: _by_phase_and_name(_without_summary(row)))


def dialect_of(step: str, names: Collection[str]) -> Dialect:
    """By the names in the file's first rows, since it may have been renamed."""
    is_mmengine = step == "step" and {"data_time", "time"} <= set(names) and _are_of_training(names)
    return _MMENGINE if is_mmengine else _USUAL


def flat_cells(name: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """The items of a list or an object, under names joined with `/`. COCO gives -1 for a figure that it lacks."""
    if isinstance(cell, list) and "coco_eval" in name and len(cell) == len(_COCO):
        figures = zip(_COCO, cell, strict=True)
        yield from ((f"{name}/{figure}", item) for figure, item in figures if str(item) not in ("-1", "-1.0"))
    elif isinstance(cell, (list, dict)):
        for inner, item in cell.items() if isinstance(cell, dict) else enumerate(cell):
            yield from flat_cells(f"{name}/{inner}", item)
    else:
        yield name, cell
