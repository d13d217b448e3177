"""Which step a handler writes at."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.flatten import as_step
from ignite_trackers.handlers.attachment import Event

StepTransform = Callable[[Engine, Any], Any]


def step_for(engine: Engine, event: Event, transform: StepTransform | None) -> int:
    if transform is None:
        return as_step(engine.state.get_event_attrib_value(event))
    return as_step(transform(engine, event), "the result of global_step_transform")
