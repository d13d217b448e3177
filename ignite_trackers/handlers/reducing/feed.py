"""Puts the numbers of each iteration into a reducer's window."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.core.gpu import peak_gpu_bytes
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.reducing.readings import Readings
from ignite_trackers.handlers.reducing.shortcut import Shortcut
from ignite_trackers.metrics.accumulator import MetricAccumulator, Source, Weight
from ignite_trackers.metrics.batches import count_samples
from ignite_trackers.metrics.time_budget import COUNTS

_PEAKS = Source("system", how="max")


class Feed:
    """Reads one engine, for one run.

    Args:
        views: further output transforms, by the tag of their handler. The mapping may grow during the run.
    """

    def __init__(
        self,
        engine: Engine,
        window: MetricAccumulator,
        batch_size: Callable[[Any], Any] | None,
        transform: OutputTransform | None,
        views: Mapping[str, OutputTransform],
        errors: ErrorReporter,
    ) -> None:
        self._context, self._window, self._errors = context_of(engine), window, errors
        self._engine = weakref.ref(engine)
        self._batch_size, self._transform, self._views = batch_size, transform, views
        self.shortcut = Shortcut(self._context, window, self._weigh if batch_size else None)
        self._strays: dict[tuple[str, str, str], tuple[int, str]] = {}

    def add_iteration(self, engine: Engine) -> None:
        """Read one that the shortcut has not taken, and show the shortcut what to expect next."""
        state, context = engine.state, self._context
        weight = self._weigh(state.batch) if self._batch_size else count_samples(state.batch)
        usual = not (self._transform or self._views or context.fresh) and context.timer_keys.issuperset(state.times)
        readings, iteration, times = Readings(self._errors), state.iteration, [*context.fresh_times]
        readings.add_measurements(self._context)
        readings.add_users_times(engine, self._context)
        readings.add_output(engine, self._transform)
        for view, transform in self._views.items():
            readings.add_output(engine, transform, view)
        (readings.device if isinstance(weight, torch.Tensor) else readings.host).append((COUNTS, {"samples": weight}))
        for source, key, value in readings.others:
            self._strays.setdefault((source.section, key, source.view), (iteration, type(value).__name__))
        layout = self._window.add(readings.host, readings.device, weight, iteration)
        if usual and layout and not readings.device:
            self.shortcut.learn(state.output, times, layout)

    def add_last_readings(self, engine: Engine) -> None:
        """What was measured since the last step, such as an epoch's time. Alone it would make no window."""
        if self._window:
            for monitor in self._context.monitors.values():
                self._errors.attempt(type(monitor).__name__, monitor.before_close, engine)
            if (peak := peak_gpu_bytes()) is not None:
                self._context.measured(_PEAKS, {"gpu_peak_memory_gib": peak / 2**30})
            self._add_measurements(engine)
        if self._strays:
            self._report_strays(engine.state.iteration)

    def catch_up(self) -> None:
        """Before the open window is saved."""
        if self._window and (engine := self._engine()):
            for monitor in self._context.monitors.values():
                monitor.before_save(engine)
            self._add_measurements(engine)

    def _add_measurements(self, engine: Engine) -> None:
        readings = Readings(self._errors)
        readings.add_measurements(self._context)
        self._window.add(readings.host, readings.device, 1, engine.state.iteration)

    def _report_strays(self, now: int) -> None:
        """Keys that were numbers at some iterations and not at others. A handler sees only the last iteration."""
        strays, self._strays = self._strays, {}
        for meter in (meter for tally in self._window.tallies() for meter in tally.meters):
            iteration, kind = strays.get((meter.section, meter.key, meter.view), (now, ""))
            if iteration != now:
                message = f"{meter.key!r} was no real number at iteration {iteration}, but of type {kind}."
                self._errors.report(("stray", meter.key), f"{message} Its mean covers the other iterations.")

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
        self._errors.report("batch_size", f"The reducer's batch_size {flaw}. It uses the default weight.")
        return count_samples(batch)
