"""The handler for losses, metrics, learning rates and timings."""

from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine
from ignite.handlers.base_logger import BaseHandler

from ignite_trackers.handlers.attachment import Event
from ignite_trackers.handlers.checks import as_patterns, check_function, check_name
from ignite_trackers.handlers.observer import known_times, observe
from ignite_trackers.handlers.outputs import (
    OutputTransform,
    as_optimizers,
    learning_rates,
    output_sections,
    state_metrics,
)
from ignite_trackers.handlers.sinks import sink_of
from ignite_trackers.handlers.steps import StepTransform, step_for
from ignite_trackers.values.draft import Draft


class MetricLoggingHandler(BaseHandler):
    """Logs `loss-{tag}/…`, `metrics-{tag}/…`, `timing-{tag}/…` and `lr-{tag}/…`.

    Args:
        tag: names the engine in the keys, such as "train".
        optimizer: an optimizer, or a dict of them, whose learning rates are logged.
        log_loss: log `output["loss_dict"]`, or an output that is one number, or a plain mapping's numbers.
        log_metrics: log `state.metrics` and `output["metrics_dict"]`.
        log_timings: log `state.times`, `output["timings_dict"]` and the `timed` parts.
        global_step_transform: `(engine, event) -> step`, in place of Ignite's counter for the event.
        output_transform: turns the step's output into one of the forms above.
        exclude: glob patterns of keys to leave out, matched with and without the `loss-{tag}/` part.
        class_names: a vector of this length becomes a curve for each class, and a square matrix a heat map.
        clear_output: set `state.output` to None after writing. Later handlers then don't see it.

    Example:
        >>> handler = MetricLoggingHandler("train", optimizer, exclude=["aux_*"])
        >>> handle = logger.attach(trainer, handler, Events.ITERATION_COMPLETED(every=50))
    """

    def __init__(
        self,
        tag: str,
        optimizer: Any = None,
        log_loss: bool = True,
        log_metrics: bool = True,
        log_timings: bool = True,
        global_step_transform: StepTransform | None = None,
        *,
        output_transform: OutputTransform | None = None,
        exclude: str | Iterable[str] = (),
        class_names: Iterable[Any] | None = None,
        clear_output: bool = False,
    ) -> None:
        check_name(tag, "tag")
        check_function(global_step_transform, "global_step_transform")
        check_function(output_transform, "output_transform")
        for argument, flag in {"log_loss": log_loss, "log_metrics": log_metrics, "log_timings": log_timings}.items():
            if callable(flag):  # A global_step_transform in the wrong position would silently count as True.
                raise TypeError(f"{argument} must be True or False, not a function")
        self.tag, self.optimizer = tag, optimizer
        self.log_loss, self.log_metrics, self.log_timings = log_loss, log_metrics, log_timings
        self.global_step_transform, self.output_transform = global_step_transform, output_transform
        self.clear_output = clear_output
        self._optimizers = as_optimizers(optimizer)
        self._exclude = as_patterns(exclude, "exclude")
        self._class_names = _as_class_names(class_names)

    def __call__(self, engine: Engine, logger: Any, event_name: Event) -> None:
        sink = sink_of(logger)
        step = step_for(engine, event_name, self.global_step_transform)
        draft = Draft(step, sink.problems, self.tag, self._exclude, self._class_names)
        sections = output_sections(engine, self.output_transform, sink.problems)
        if self.log_loss:
            draft.add(f"loss-{self.tag}/", sections.get("loss", {}))
        if self.log_metrics:
            draft.add(f"metrics-{self.tag}/", state_metrics(engine))
            draft.add(f"metrics-{self.tag}/", sections.get("metrics", {}))
        if self.log_timings:
            for times in (known_times(engine), sections.get("timing", {}), observe(engine).span_times):
                draft.add(f"timing-{self.tag}/", times)
        draft.add(f"lr-{self.tag}/", learning_rates(self._optimizers))
        sink.submit(draft)
        if self.clear_output:
            engine.state.output = None


def _as_class_names(class_names: Iterable[Any] | None) -> tuple[str, ...]:
    if class_names is None:
        return ()
    if isinstance(class_names, (str, set)) or not isinstance(class_names, Iterable):
        raise TypeError(f"class_names must be a list of names, not {type(class_names).__name__}")
    names = [str(name) for name in class_names]
    # ImageNet has two classes named "crane". Each needs a curve of its own.
    seen: set[str] = set()
    for index, name in enumerate(names):
        names[index] = f"{name} ({index})" if name in seen else name
        seen.add(name)
    return tuple(names)
