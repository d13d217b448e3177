"""Puts the numbers of each iteration into a reducer's window."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine

from ignite_trackers.handlers.batches import count_samples
from ignite_trackers.handlers.observer import observe
from ignite_trackers.handlers.outputs import SECTIONS, OutputTransform
from ignite_trackers.handlers.readings import Readings
from ignite_trackers.meters.budget import COUNTS
from ignite_trackers.meters.gpu import peak_gpu_bytes
from ignite_trackers.meters.window import Rows, Source, Weight, Window
from ignite_trackers.values.entries import PLAIN_NUMBERS, PLAIN_TENSORS, as_scalar
from ignite_trackers.values.problems import Problems, describe

_PEAKS = Source("system", how="max")
_MOST_SHAPES = 64
_item = torch.Tensor.item


class Feed:
    """Reads one engine, for one run.

    A step's output nearly always has the keys that it had before. Once the full reading has found nothing but plain
    numbers on the host under some keys, later iterations with those keys only append their numbers to the same rows.

    Args:
        views: further output transforms, by the tag of their handler. The mapping may grow during the run.
    """

    def __init__(
        self,
        engine: Engine,
        window: Window,
        batch_size: Callable[[Any], Any] | None,
        transform: OutputTransform | None,
        views: Mapping[str, OutputTransform],
        problems: Problems,
    ) -> None:
        self._observer, self._window, self._problems = observe(engine), window, problems
        self._batch_size, self._transform, self._views = batch_size, transform, views
        self._known: dict[tuple[Any, ...], Rows] = {}

    def add_iteration(self, engine: Engine) -> None:
        """One function, because right after a step each further call misses the processor's caches."""
        state, observer = engine.state, self._observer
        output: Any = state.output
        weight = self._weigh(state.batch) if self._batch_size else count_samples(state.batch)
        if self._transform or self._views or observer.fresh or not observer.timer_keys.issuperset(state.times):
            self._read_in_full(engine, weight)
            return
        keys: list[Any] = [*observer.fresh_times, None]
        values: list[Any] = []
        if type(output) is dict:
            keys += output
            for name in SECTIONS:
                if type(section := output.get(name)) is dict:
                    keys += None, name, *section
                    values += section.values()
                elif section is not None:
                    values.append(None)
            values = values or [*output.values()]
        else:
            values.append(output)
        shape = tuple(keys)
        if rows := self._known.get(shape):
            try:
                row = [
                    _item(v) if type(v) in PLAIN_TENSORS and v.is_cpu else v if type(v) in PLAIN_NUMBERS else None
                    for v in values
                ]
                row += *observer.fresh_times.values(), weight if type(weight) in PLAIN_NUMBERS else None
                self._window.add_row(rows, row, weight, state.iteration)
                observer.fresh_times.clear()
                return
            except (TypeError, RuntimeError, OverflowError):  # One of them is no plain number any more.
                del self._known[shape]
        width = len(values) + len(observer.fresh_times) + 1
        rows = self._read_in_full(engine, weight)
        if rows and len(rows.meters) == width and len(self._known) < _MOST_SHAPES and _are_plain(values):
            self._known[shape] = rows

    def _read_in_full(self, engine: Engine, weight: Weight) -> Rows | None:
        """Gives the rows that took the numbers, if those were all on the host."""
        readings = Readings(self._problems)
        readings.add_output(engine, self._transform)
        for view, transform in self._views.items():
            readings.add_output(engine, transform, view)
        readings.add_measurements(self._observer)
        readings.add_users_times(engine, self._observer)
        (readings.device if isinstance(weight, torch.Tensor) else readings.host).append((COUNTS, {"samples": weight}))
        rows = self._window.add(readings.host, readings.device, weight, engine.state.iteration)
        return None if readings.device else rows

    def add_last_readings(self, engine: Engine) -> None:
        """What was measured since the last step, such as an epoch's time. Alone it would make no window."""
        if self._window:
            for monitor in self._observer.monitors.values():
                self._problems.attempt(type(monitor).__name__, monitor.before_close, engine)
            readings = Readings(self._problems)
            readings.add_measurements(self._observer)
            if (peak := peak_gpu_bytes()) is not None:
                readings.add(_PEAKS, {"gpu_peak_memory_gib": peak / 2**30})
            self._window.add(readings.host, readings.device, 1, engine.state.iteration)

    def _weigh(self, batch: Any) -> Weight:
        assert self._batch_size
        try:
            size = self._batch_size(batch)
            weight = as_scalar(size)
            if weight is not None and not (isinstance(weight, float) and not 0 <= weight < math.inf):
                return weight
            flaw = f"returned {size!r:.80}, which is no number of samples"
        except Exception as error:
            flaw = f"failed: {describe(error)}"
        self._problems.report("batch_size", f"The reducer's batch_size {flaw}. It uses the default weight.")
        return count_samples(batch)


def _are_plain(values: list[Any]) -> bool:
    return (PLAIN_NUMBERS | PLAIN_TENSORS).issuperset(map(type, values))
