"""When each entry of `state.metrics` was computed, so that it is written once, at that step.

An entry stays there until it is computed again, and Ignite doesn't note when that was. So we look after each event. An
entry is fresh if it holds another object than before, or if one of Ignite's metrics computes it at every such event.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from ignite.handlers.base_logger import BaseHandler
from ignite.metrics import Metric

from ignite_trackers.engine.attachment import counts_iterations, plain_handlers

_ITERATION = Events.ITERATION_COMPLETED
_DEEPEST = 3
_MOST_ITEMS = 256


class FreshMetrics:
    """For one handler that writes by iteration.

    An entry that is computed at every iteration is sampled: it is due only when the handler writes. Any other is due
    once, as soon as it is fresh.
    """

    def __init__(self, engine: Engine) -> None:
        has_run = engine.last_event_name in (Events.COMPLETED, Events.TERMINATE)
        metrics = engine.state.metrics if has_run else {}
        self._seen = {name: _contents(value) for name, value in metrics.items()}
        self._sampled: set[Any] = set()
        # Set by hand from the start, and not changed since. The step may be setting the same constant each time.
        self._constant: set[Any] = set()
        self.begin_run(engine)

    def begin_run(self, engine: Engine) -> None:
        """What an earlier run has left is not due."""
        self._first_iteration = engine.state.iteration + 1
        self._changed_at: dict[Any, int] = {}
        self._taken_at: dict[Any, int] = {}
        self._asked_at = self._completed_at = -1
        self.find_metrics(engine)
        self._constant |= self._changed(engine.state.metrics) - self._of_ignite

    def find_metrics(self, engine: Engine) -> None:
        self._computed_at, self._of_ignite = _ignites_metrics(engine)
        self._sampled |= self._computed_at[_ITERATION]
        handlers = [handler for event, handler, _, _ in plain_handlers(engine) if event == _ITERATION]
        self._may_handlers_compute = not all(isinstance(handler, BaseHandler) for handler in handlers)

    def after_event(self, engine: Engine) -> dict[Any, Any]:
        """What is due once the user's handlers have run."""
        iteration = engine.state.iteration
        fresh = self._look(engine, self._computed_at.get(engine.last_event_name, ()))
        if engine.last_event_name is _ITERATION:
            self._completed_at = iteration
            if self._asked_at == iteration:  # The handler came before some of the metrics.
                return self._take(engine, {*fresh, *self._sampled, *self._constant})
        return self._take_unsampled(engine, fresh)

    def so_far(self, engine: Engine) -> dict[Any, Any]:
        """What is due in the middle of an event, as for a checkpoint or after an error."""
        return self._take_unsampled(engine, self._look(engine, ()))

    def for_a_write(self, engine: Engine) -> dict[Any, Any]:
        iteration = engine.state.iteration
        fresh = self._look(engine, ())
        if engine.last_event_name is _ITERATION and self._completed_at != iteration and self._may_handlers_compute:
            self._asked_at = iteration  # The others may still be the last iteration's, and come with `after_event`.
            return self._take(engine, fresh)
        return self._take(engine, {*fresh, *self._sampled, *self._constant})

    def _changed(self, metrics: Mapping[Any, Any]) -> set[Any]:
        """Ignite's metrics give a new object each time. A program may change its own entries in place."""
        changed = set()
        for name, value in metrics.items():
            now = [value] if type(value) is float or name in self._of_ignite else _contents(value)
            before = self._seen.get(name, ())
            if len(now) != len(before) or not all(map(_is_same, now, before)):
                changed.add(name)
                self._seen[name] = now
        return changed

    def _look(self, engine: Engine, computed: Any) -> set[Any]:
        """The names of the fresh entries."""
        metrics = engine.state.metrics
        if not metrics:
            return set()
        if engine.last_event_name is Events.EPOCH_STARTED:  # What a program sets then, its steps go on to fill.
            metrics = {name: value for name, value in metrics.items() if name in self._of_ignite}
        fresh = self._changed(metrics)
        for name in fresh:
            self._taken_at.pop(name, None)
        fresh |= _with_their_keys(computed, metrics)
        self._constant -= fresh
        if counts_iterations(engine.last_event_name):  # type: ignore[arg-type]
            iteration = engine.state.iteration
            for name in fresh - self._sampled:
                if self._changed_at.get(name) == iteration - 1:
                    self._sampled.add(name)
                elif iteration == self._first_iteration and name not in self._of_ignite:
                    self._constant.add(name)
                self._changed_at[name] = iteration
        return fresh

    def _take_unsampled(self, engine: Engine, fresh: set[Any]) -> dict[Any, Any]:
        is_in_an_iteration = counts_iterations(engine.last_event_name)  # type: ignore[arg-type]
        return self._take(engine, fresh - self._sampled - self._constant if is_in_an_iteration else fresh)

    def _take(self, engine: Engine, names: set[Any]) -> dict[Any, Any]:
        if not names:
            return {}
        iteration = engine.state.iteration
        due = {name: value for name, value in engine.state.metrics.items() if name in names}
        due = {name: value for name, value in due.items() if self._taken_at.get(name) != iteration}
        self._taken_at.update(dict.fromkeys(due, iteration))
        return due


def _contents(value: Any, depth: int = _DEEPEST) -> list[Any]:
    """The value, and what shows a change within it."""
    if isinstance(value, torch.Tensor):
        return [value] if value.is_inference() else [value, value._version]
    if isinstance(value, np.ndarray):
        return [value, hash(value.flat[:_MOST_ITEMS].tobytes())]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    inner = [
        each for item in itertools.islice(items, _MOST_ITEMS if depth else 0) for each in _contents(item, depth - 1)
    ]
    return [value, *inner]


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) is int and first == second)


def without_stale_scores(engine: Engine) -> Mapping[Any, Any]:
    """`state.metrics`. If the run was ended before any epoch was, the epoch-wise ones are still an earlier run's."""
    metrics = engine.state.metrics
    if not engine.should_terminate or engine.state.times.get(Events.EPOCH_COMPLETED.name):
        return metrics
    stale = _with_their_keys(_ignites_metrics(engine)[0][Events.EPOCH_COMPLETED], metrics)
    return {name: value for name, value in metrics.items() if name not in stale}


def has_ignite_metrics(engine: Engine) -> bool:
    return bool(_ignites_metrics(engine)[1])


def _ignites_metrics(engine: Engine) -> tuple[defaultdict[Any, set[Any]], set[Any]]:
    """The names of those that are computed at every event of a kind, by that event, and the names of all."""
    computed_at = defaultdict(set)
    names = set()
    for event, handler, args, is_filtered in plain_handlers(engine):
        metric = getattr(handler, "__self__", None)
        if isinstance(metric, Metric) and handler == metric.completed and args:
            names.add(args[0])
            if not is_filtered:
                computed_at[event].add(args[0])
    return computed_at, _with_their_keys(names, engine.state.metrics) | names


def _with_their_keys(names: Any, metrics: Mapping[Any, Any]) -> set[Any]:
    """Those that `metrics` has. Ignite also stores the entries of a mapping under their own keys."""
    found = {name for name in names if name in metrics}
    return found.union(*(metrics[name] for name in found if isinstance(metrics[name], Mapping)))
