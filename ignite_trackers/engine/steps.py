"""The step at which a handler writes."""

import copy
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning, describe
from ignite_trackers.engine.context import context_of

StepTransform = Callable[[Engine, Any], Any]


class _OneIterationBack:
    """An engine as it was before its current iteration. Ignite counts an iteration as it begins."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.state = copy.copy(engine.state)
        self.state.iteration -= 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def step_for(engine: Any, event: Any, transform: StepTransform | None, errors: ErrorReporter) -> int:
    """If the transform gives no integer, a float is rounded down, and Ignite's counter stands in for all else."""
    if engine.state.iteration == context_of(engine).abandoned:
        engine = _OneIterationBack(engine)
    if transform is not None:
        step: Any = None
        try:
            step = transform(engine, event)
            return as_step(step, "the result of global_step_transform")
        except (TrackerError, TrackerWarning):
            raise
        except Exception as error:
            is_float = isinstance(step, float) and abs(step) < 2**63
            used = (
                "It is rounded down; use // to say so"
                if is_float
                else "Ignite's own counter is used; return an integer"
            )
            errors.report("global_step_transform", f"global_step_transform failed: {describe(error)}. {used}.", error)
            if is_float:
                return int(step // 1)
    return as_step(engine.state.get_event_attrib_value(event))
