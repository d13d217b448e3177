"""The console destination: a progress bar where someone is watching, and plain lines in a log file."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from typing import Any, TextIO

from ignite_trackers.core.formatting import clock_time, encodable, number, printable, short_time
from ignite_trackers.core.record import Progress, Record
from ignite_trackers.trackers.base import BaseTracker

_MOST_VALUES = 24
_LONGEST_TEXT = 200
_REMINDER_SECONDS = 600
_BAR = "{desc} {percentage:3.0f}%|{bar:16}| {n_fmt}/{total_fmt}{postfix}"
_COUNTER = "{desc} {n_fmt}{postfix}"


class ConsoleTracker(BaseTracker):
    """Shows the trainer's position, means, times, throughput and ETA, and a line for each evaluation.

    Args:
        stream: by default standard output.
        bar: whether the trainer gets a bar in place of lines; by default on a terminal and in a notebook.

    Example:
        >>> with TrackerLogger("runs/a", [ConsoleTracker(bar=False)]) as logger:
        ...     logger.log({"loss": 0.5, "lr": 2.5e-8}, step=1)
        step 1  loss 0.5  lr 2.5e-08
    """

    flush_secs = 0

    def __init__(self, stream: TextIO | None = None, *, bar: bool | None = None) -> None:
        self._own_stream = stream
        self._use_bar = bar
        self._bar: Any = None
        self._latest: list[str] = []
        self._unshown: set[str] = set()
        self._reminded_at = time.monotonic()

    @property
    def _stream(self) -> TextIO:
        return self._own_stream or sys.stdout

    def wants_progress(self) -> bool:
        if self._use_bar is None:
            self._use_bar = _is_terminal(self._stream) or type(self._stream).__module__.startswith("ipykernel")
        return self._use_bar

    def write(self, record: Record) -> None:
        progress = record.progress
        parts = _describe(record)
        training = progress is not None and progress.phase == record.phase and record.scalars
        if progress and training and self.wants_progress():
            # The end of the line is cut off in a narrow terminal, so the times go last.
            self._latest = sorted(parts, key=lambda part: part.startswith(("step time ", "data ")))
            self.show_progress(progress)
        elif progress and training:
            position = f"iter {progress.iteration}" + (f"/{progress.total}" if progress.total else "")
            step = "" if record.step == progress.iteration else f"step {record.step}"
            self._print(progress.phase, _epoch(progress), position, step, *parts, *_pace(progress, parts))
        elif parts:
            self._print(record.phase or "", f"step {record.step}", *parts)
        for key, media in record.media.items():
            if media.kind != "text" and media.kind not in self._unshown:
                self._unshown.add(media.kind)
                self._print(f"({key}: the console can't show this or any other {media.kind})")
        if progress and progress.dashboard and time.monotonic() - self._reminded_at > _REMINDER_SECONDS:
            self._reminded_at = time.monotonic()
            self._print(f"TensorBoard is at {progress.dashboard}")

    def show_progress(self, progress: Progress) -> None:
        if self._bar is None:
            self._bar = _new_bar(self._stream)
        bar = self._bar
        bar.total = progress.total
        bar.n = progress.iteration
        bar.bar_format = _BAR if progress.total else _COUNTER
        bar.set_description_str(self._shown([f"{progress.phase} {_epoch(progress)}"]), refresh=False)
        bar.set_postfix_str(self._shown([*_pace(progress, self._latest), *self._latest]))

    def _shown(self, parts: Iterable[str]) -> str:
        return encodable(printable("  ".join(filter(None, parts))), self._stream)

    def _print(self, *parts: str) -> None:
        line = self._shown(parts)
        if self._bar is None:
            self._stream.write(line + "\n")
        else:
            self._bar.write(line, file=self._stream)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        bar = self._bar
        self._bar = None
        if bar is not None:
            bar.close()


def _is_terminal(stream: TextIO) -> bool:
    """A pseudo-terminal without a size, as some schedulers give, has no room for a bar."""
    with contextlib.suppress(OSError):
        return stream.isatty() and os.get_terminal_size(stream.fileno()).columns > 0
    return stream.isatty()


def _new_bar(stream: TextIO) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # No thread that would outlive the logger.

    return Bar(file=stream, dynamic_ncols=stream.isatty(), bar_format=_COUNTER)


def _epoch(progress: Progress) -> str:
    return f"epoch {progress.epoch}" + (f"/{progress.max_epochs}" if progress.max_epochs else "")


def _pace(progress: Progress, shown: list[str]) -> list[str]:
    parts = [f"{number(progress.rate)} it/s"] if progress.rate and not any("/s" in part for part in shown) else []
    return parts + ([] if progress.eta is None else [f"eta {clock_time(progress.eta)}"])


def _describe(record: Record) -> list[str]:
    """The record's values, shortened for one line. A handler's record shows only those that people watch."""
    scalars = record.scalars
    phase = record.phase
    media: dict[str, Any] = record.media
    texts = [f"{key} {value.text[:_LONGEST_TEXT]!r}" for key, value in media.items() if value.kind == "text"]
    if phase is None:
        return _limit([f"{key} {number(value)}" for key, value in scalars.items()] + texts)

    def section(prefix: str) -> dict[str, float]:
        return {key.removeprefix(prefix): value for key, value in scalars.items() if key.startswith(prefix)}

    watched = [
        item for prefix in (f"loss-{phase}/", f"metrics-{phase}/", f"{phase}/") for item in section(prefix).items()
    ]
    parts = _limit([f"{key} {number(value)}" for key, value in watched] + texts)
    if rates := list(dict.fromkeys(map(number, section(f"lr-{phase}/").values()))):
        parts.append("lr " + "/".join(rates[:3]) + ("/..." if len(rates) > 3 else ""))
    if record.progress is None or record.progress.phase == phase:
        timing = section(f"timing-{phase}/")
        throughput = section(f"throughput-{phase}/")
        for label, key in (("step time", "secs_per_iter"), ("data", "secs_per_get_batch")):
            # On a GPU the host's times say only how long it took to queue the work.
            if (seconds := timing.get(f"device_{key}", timing.get(key))) is not None:
                parts.append(f"{label} {short_time(seconds)}")
        for unit in ("samples", "tokens"):
            if f"{unit}_per_sec" in throughput:
                parts.append(f"{number(throughput[f'{unit}_per_sec'])} {unit}/s")
        if "system/gpu_peak_memory_gib" in scalars:
            parts.append(f"peak {scalars['system/gpu_peak_memory_gib']:.1f} GiB")
    return parts + (["(partial: a rank is missing)"] if record.partial else [])


def _limit(parts: list[str]) -> list[str]:
    return parts[:_MOST_VALUES] + ([f"and {len(parts) - _MOST_VALUES} more"] if len(parts) > _MOST_VALUES else [])
