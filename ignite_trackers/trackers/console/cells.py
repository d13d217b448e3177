"""Which of a record's values the console shows, and under which labels."""

from typing import Any

from ignite_trackers.core.formatting import clock_time, number, short_time, width_of
from ignite_trackers.core.keys import under
from ignite_trackers.core.record import Progress, Record
from ignite_trackers.trackers.console.columns import Cell

TIMES = {"step time": "secs_per_iter", "data": "secs_per_get_batch"}
_MOST_VALUES = 24
_LONGEST_TEXT = 200
_NUMBER_WIDTH = len("1.234e-05")
_TIME_WIDTH = len("0.00123 ms")
_STEP_WIDTH = 7  # Where the last step isn't known.
_OWN_LABELS = ("epoch", "iter", "step", "eta", "peak", *TIMES)


def _labelled(label: str, value: str, width: int = _NUMBER_WIDTH) -> Cell:
    return Cell(label, f"{label} {value}", width_of(label) + 1 + width)


def _rate(value: float, unit: str) -> Cell:
    return Cell(f"{unit}/s", f"{number(value)} {unit}/s", _NUMBER_WIDTH + len(f" {unit}/s"))


def _count(label: str, done: int, total: int | None, width: int) -> Cell:
    if total:
        return _labelled(label, f"{done}/{total}", len(f"{total}/{total}"))
    return _labelled(label, str(done), width)


def epoch(progress: Progress) -> Cell:
    return _count("epoch", progress.epoch, progress.max_epochs, 3)


def position(record: Record, is_training: bool) -> list[Cell]:
    progress = record.progress
    cells = [Cell("phase ", record.phase)] if record.phase else []
    if progress and is_training:
        cells += [epoch(progress), _count("iter", progress.iteration, progress.total, _STEP_WIDTH)]
    if not (progress and is_training and record.step == progress.iteration):
        width = len(str(progress.total)) if progress and progress.total else _STEP_WIDTH
        cells.append(_labelled("step", str(record.step), width))
    return cells


def pace(progress: Progress, shown: list[Cell]) -> list[Cell]:
    has_rate = any(cell.name in ("samples/s", "tokens/s") for cell in shown)
    cells = [_rate(progress.rate, "it")] if progress.rate and not has_rate else []
    return cells if progress.eta is None else [*cells, _labelled("eta", clock_time(progress.eta), 0)]


def values(record: Record) -> list[Cell]:
    """A handler's record shows only those that people watch."""
    media: dict[str, Any] = record.media
    texts = [Cell("", f"{key} {value.text[:_LONGEST_TEXT]!r}") for key, value in media.items() if value.kind == "text"]
    phase = record.phase
    if phase is None:
        return _limited([_scalar(key, key, value) for key, value in record.scalars.items()] + texts)
    rates = list(dict.fromkeys(map(number, under(f"lr-{phase}/", record.scalars).values())))
    cells = _limited(_watched(record, {*_OWN_LABELS, *(["lr"] if rates else [])}) + texts)
    if rates:
        cells.append(_labelled("lr", "/".join(rates[:3]) + ("/..." if len(rates) > 3 else "")))
    if record.progress is None or record.progress.phase == phase:
        cells += _costs(record)
    return [*cells, Cell("", "(partial: a rank is missing)")] if record.partial else cells


def on_the_bar(earlier: list[Cell], new: list[Cell]) -> list[Cell]:
    """An epoch's metrics come in a record of their own. They stay on the bar, and take nothing else off it."""

    def is_a_metric(cell: Cell) -> bool:
        return cell.name.startswith("scalar metrics-")

    others = [cell for cell in (earlier if all(map(is_a_metric, new)) else new) if not is_a_metric(cell)]
    metrics = {cell.name: cell for cell in filter(is_a_metric, (*earlier, *new))}
    # A narrow terminal has no room for the end of the line, so the times go last.
    return sorted(
        [*others, *metrics.values()], key=lambda cell: (cell.name in TIMES, not cell.name.startswith("scalar "))
    )


def _scalar(key: str, label: str, value: float) -> Cell:
    return _labelled(label, number(value))._replace(name=f"scalar {key}")


def _watched(record: Record, taken: set[str]) -> list[Cell]:
    """Losses, metrics and a visualizer's numbers. One whose label is taken gets its section before it."""
    cells = []
    for section in (f"loss-{record.phase}", f"metrics-{record.phase}", str(record.phase)):
        for name, value in under(f"{section}/", record.scalars).items():
            label = f"{section.removesuffix(f'-{record.phase}')}/{name}" if name in taken else name
            taken.add(label)
            cells.append(_scalar(f"{section}/{name}", label, value))
    return cells


def _costs(record: Record) -> list[Cell]:
    timing = under(f"timing-{record.phase}/", record.scalars)
    throughput = under(f"throughput-{record.phase}/", record.scalars)
    cells = []
    for label, key in TIMES.items():
        # On a GPU the host's times say only how long it took to queue the work.
        if (seconds := timing.get(f"device_{key}", timing.get(key))) is not None:
            cells.append(_labelled(label, short_time(seconds), _TIME_WIDTH))
    for unit in ("samples", "tokens"):
        if f"{unit}_per_sec" in throughput:
            cells.append(_rate(throughput[f"{unit}_per_sec"], unit))
    if "system/gpu_peak_memory_gib" in record.scalars:
        cells.append(_labelled("peak", f"{record.scalars['system/gpu_peak_memory_gib']:.1f} GiB", _TIME_WIDTH))
    return cells


def _limited(cells: list[Cell]) -> list[Cell]:
    left_out = len(cells) - _MOST_VALUES
    return [*cells[:_MOST_VALUES], Cell("", f"and {left_out} more")] if left_out > 0 else cells
