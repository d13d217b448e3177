"""Time lost waiting for data, or for one rank."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import short_time
from ignite_trackers.windows.stopwatch import Spans
from ignite_trackers.windows.time_budget import budget_by_rank, iterations_by_rank, timer_by_rank
from ignite_trackers.windows.window import Window

_DATA = "secs_per_get_batch"
# Windows are added up until they hold this much, so that a hiccup or a toy run gives no finding.
_FEWEST_ITERATIONS = 15
_LEAST_LOST_SECONDS = 0.4
_LEAST_LOST_EACH = 0.002
_LONGEST_SECONDS = 60
_DATA_SHARE = 1 / 3
_STRAGGLER_SHARE = 0.15
_STRAGGLER_FACTOR = 1.5
# In these parts ranks wait for each other, so there the quick ranks are the ones that take long.
_COLLECTIVE = re.compile("backward|reduce|gather|sync|barrier|comm|optim|step|update", re.IGNORECASE)


class Waiting:
    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._found: set[str] = set()
        self._forget()

    def _forget(self) -> None:
        self._iterations = 0
        self._wall: Any = 0.0
        self._handlers: Any = 0.0
        self._totals: dict[str, Any] = {}
        self._longest: dict[str, Any] = {}

    def see(self, window: Window) -> Iterator[Finding]:
        iterations = iterations_by_rank(window)
        budget = budget_by_rank(window)
        if not iterations.all():  # A rank is missing or has finished.
            return
        self._iterations += int(iterations.max())
        self._wall = self._wall + budget["wall"] - budget["evaluation"]
        self._handlers = self._handlers + budget["handlers"]
        parts = [name for name in self._spans.names if not _COLLECTIVE.search(name)] if len(iterations) > 1 else []
        for part in (_DATA, *parts):
            total, longest = timer_by_rank(window, part)
            self._totals[part] = self._totals.get(part, 0) + total
            self._longest[part] = np.maximum(self._longest.get(part, 0), longest)
        if self._iterations < _FEWEST_ITERATIONS:
            return
        if max(max(total.tolist()) for total in self._totals.values()) >= _LEAST_LOST_EACH * self._iterations:
            for finding in (self._data_bound(window), self._straggler(window)):
                if finding and finding.kind not in self._found:
                    self._found.add(finding.kind)
                    yield finding
        if self._wall.max() > _LONGEST_SECONDS:
            self._forget()

    def _steady(self, part: str) -> Any:
        """Without each rank's longest time, which is often a loader starting its workers."""
        return self._totals[part] - self._longest[part]

    def _is_much(self, seconds: float, share: float) -> bool:
        wall = float(self._wall.mean())
        return seconds >= max(_LEAST_LOST_SECONDS, _LEAST_LOST_EACH * self._iterations, share * wall)

    def _data_bound(self, window: Window) -> Finding | None:
        typical = np.argsort(self._steady(_DATA))[(len(window.ranks) - 1) // 2]  # One slow rank is a straggler.
        if not self._is_much(self._steady(_DATA)[typical], _DATA_SHARE):
            return None
        waited = self._totals[_DATA][typical]
        wall = self._wall[typical]
        message = (
            f"Training spent {min(waited / max(wall, 1e-9), 1):.0%} of its time waiting for batches, "
            f"{short_time(waited / self._iterations)} for each. Try more DataLoader workers, persistent_workers=True, "
            "or decoding the data ahead of time."
        )
        return Finding("data_bound", message, window.iteration)

    def _straggler(self, window: Window) -> Finding | None:
        """The earliest part of the iteration comes first, since later ones show its effect."""
        if len(window.ranks) == 1:
            return None
        for part in self._totals:
            steady = self._steady(part)
            slowest = int(steady.argmax())
            others = float(np.median(np.delete(steady, slowest)))
            excess = steady[slowest] - others
            # If the others were busy in handlers for that long, this rank was the one that waited.
            waited = part != _DATA and self._handlers.max() - self._handlers[slowest] > excess / 2
            if self._is_much(excess, _STRAGGLER_SHARE) and steady[slowest] > _STRAGGLER_FACTOR * others and not waited:
                rank = window.ranks[slowest]
                each = max(self._iterations - 1, 1)
                doing = "waiting for data" if part == _DATA else f"in {part!r}"
                message = (
                    f"The other ranks wait for rank {rank}: it spends {short_time(steady[slowest] / each)} of each "
                    f"iteration {doing}, and they {short_time(others / each)}. Check its share of the data, its disk, "
                    "and what else runs on its machine."
                )
                return Finding("straggler", message, window.iteration, None if part == _DATA else part, rank)
        return None
