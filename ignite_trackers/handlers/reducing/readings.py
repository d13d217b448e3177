"""Collects one iteration's numbers from an engine, for the reducer's window."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.flatten import DUPLICATE, Entries
from ignite_trackers.handlers.context import EngineContext
from ignite_trackers.handlers.outputs import OutputTransform, output_sections
from ignite_trackers.metrics.accumulator import Source

_TIMING = Source("timing")
_source = functools.cache(Source)


class Readings:
    """Numbers by their source, apart by where they are. The `others` are left to the handlers."""

    def __init__(self, errors: ErrorReporter) -> None:
        self.host: list[tuple[Source, Mapping[str, Any]]] = []
        self.device: list[tuple[Source, Mapping[str, Any]]] = []
        self.others: list[tuple[Source, str, Any]] = []
        self._timed: set[str] = set()
        self._errors = errors

    def add_output(self, engine: Engine, transform: OutputTransform | None, view: str = "") -> None:
        for section, values in output_sections(engine, transform, self._errors).items():
            self.add(_source(section, view), values)

    def add_measurements(self, context: EngineContext) -> None:
        """What timers and monitors have measured since this was last called."""
        if context.fresh_times:
            self.host.append((_TIMING, context.fresh_times.copy()))
            self._timed.update(context.fresh_times)
            context.fresh_times.clear()
        while context.fresh:
            self.add(*context.fresh.popitem())

    def add_users_times(self, engine: Engine, context: EngineContext) -> None:
        times = engine.state.times
        if not context.timer_keys.issuperset(times):
            self.add(_TIMING, {key: seconds for key, seconds in times.items() if key not in context.timer_keys})

    def add(self, source: Source, values: Mapping[Any, Any]) -> None:
        try:
            entries = Entries(values)
        except Exception as error:  # A mapping of the user's own can fail in any way.
            self._errors.report_value(f"{source.section}/*", describe(error))
            return
        if entries.other:
            self.others += [(source, key, value) for key, value in entries.other.items()]
        if source == _TIMING:
            self._drop_repeated_times(entries)
        for key, dtensor in entries.shares.items():
            numbers: dict[str, Any] = entries.host if key in entries.host else entries.device
            share = {key: numbers.pop(key) * self._scale(key, dtensor)}
            (self.host if numbers is entries.host else self.device).append((source._replace(share=True), share))
        self.host.append((source, entries.host))
        if entries.device:
            self.device.append((source, entries.device))

    def _drop_repeated_times(self, entries: Entries) -> None:
        for numbers in (entries.host, entries.device):
            for key in self._timed.intersection(numbers):
                del numbers[key]
                entries.shares.pop(key, None)
                self._errors.report_value(f"timing/{key}", DUPLICATE)
            self._timed.update(numbers)

    def _scale(self, key: str, dtensor: Any) -> int:
        """What makes the mean of the ranks' shares the whole, with no collective of the DTensor's own."""
        partial = {axis: placement for axis, placement in enumerate(dtensor.placements) if placement.is_partial()}
        if not all(type(p).__name__ == "Partial" and p.reduce_op in ("sum", "avg") for p in partial.values()):
            self._errors.report(
                ("share", key),
                f"{key!r} is a partial DTensor that is no sum or mean, so the mean of its shares is logged. "
                "Return its full_tensor() from the step.",
            )
            return 1
        return math.prod(dtensor.device_mesh.size(axis) for axis, p in partial.items() if p.reduce_op == "sum")
