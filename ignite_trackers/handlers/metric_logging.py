"""The handler for losses, metrics, learning rates and timings."""

import functools
from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.patterns import Patterns, as_patterns
from ignite_trackers.handlers.attachment import Event
from ignite_trackers.handlers.context import context_of, known_times
from ignite_trackers.handlers.loggers.stock_sinks import sink_of
from ignite_trackers.handlers.monitors.base import report_monitors
from ignite_trackers.handlers.outputs import (
    OutputTransform,
    as_optimizers,
    learning_rates,
    output_sections,
    state_metrics,
)
from ignite_trackers.handlers.reducing.subscriptions import Inbox, Inboxes, WindowReader, counts_iterations
from ignite_trackers.handlers.steps import StepTransform, step_for
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.sink import Sink


class MetricLoggingHandler(WindowReader):
    """Logs `loss-{tag}/…`, `metrics-{tag}/…`, `timing-{tag}/…` and `lr-{tag}/…`.

    If the engine has a `DistributedReducer`, it logs the means since its last write, with `range-{tag}/…`, and
    nothing at an iteration where no window has closed. Otherwise it logs this process's current values.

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
        exclude: Patterns = (),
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
        sink, context = sink_of(logger), context_of(engine)
        inboxes = context.inboxes
        if inboxes is not None and not inboxes.only_monitors:
            self._write_reduced(engine, sink, inboxes, inboxes.of(self, logger, event_name), event_name)
        elif sink.active:
            draft = self._draft(sink, step_for(engine, event_name, self.global_step_transform))
            self._add_current(draft, engine, sink, reduced=False)
            if inboxes is not None and context.keeper is not None:  # The monitors' window ends at each write.
                inbox = inboxes.of(self, logger, event_name)
                context.keeper.close_window(engine)
                self._add_monitors(draft, engine, inbox, inbox.take())
            sink.submit(draft)
        if self.clear_output:
            engine.state.output = None

    def _write_reduced(
        self, engine: Engine, sink: Sink, inboxes: Inboxes, inbox: Inbox, event: Event, with_current: bool = True
    ) -> None:
        result, state = inbox.take(), engine.state
        if not sink.active or (result is None and counts_iterations(event)):
            return
        if inbox.on_iterations and not counts_iterations(event):
            event = Events.ITERATION_COMPLETED  # `every | Events.COMPLETED` stays on one axis.
        draft = self._draft(sink, step_for(engine, event, self.global_step_transform))
        if result is not None:
            # A window that closed at another iteration than this one is a record of its own, at that iteration.
            elsewhere = inboxes.by_iteration and not self.global_step_transform and result.iteration != draft.head.step
            window = self._draft(sink, result.iteration) if elsewhere else draft
            window.add_later(functools.partial(self._add_window, result, inboxes.view_of(self)), result.nbytes)
            self._add_monitors(window, engine, inbox, result)
            if elsewhere:
                sink.submit(window)
        if inbox.on_iterations and (result is None or state.iteration == inbox.last_iteration):
            # At the end of an epoch or a run, all but the metrics that Ignite has just computed would be repeats.
            new = {key: value for key, value in state.metrics.items() if inbox.metrics_written.get(key) is not value}
            draft.add(f"metrics-{self.tag}/", state_metrics(engine, new) if self.log_metrics else {})
        elif with_current:
            self._add_current(draft, engine, sink, reduced=True)
        inbox.metrics_written, inbox.last_iteration = dict(state.metrics), state.iteration
        sink.submit(draft)

    def _draft(self, sink: Sink, step: int) -> PendingRecord:
        return PendingRecord(step, sink.errors, self.tag, self._exclude, self._class_names)

    def _add_current(self, draft: PendingRecord, engine: Engine, sink: Sink, reduced: bool) -> None:
        """What this process has right now, but for the numbers that come in a window if they are `reduced`."""
        tag, context = self.tag, context_of(engine)
        sections = output_sections(engine, self.output_transform, sink.errors)
        if self.log_loss and "loss" in sections:
            before = len(draft.head.scalars)
            draft.add(f"loss-{tag}/", sections["loss"], not reduced)
            for key in list(draft.head.scalars)[before:] if reduced else ():
                sink.errors.report(
                    ("unreduced", key),
                    f"{key!r} is this rank's last value and no mean: the reducer takes only single numbers, "
                    "and calls no function.",
                )
        if self.log_metrics and engine.state.metrics:
            draft.add(f"metrics-{tag}/", state_metrics(engine, engine.state.metrics))
        if self.log_metrics and "metrics" in sections:
            draft.add(f"metrics-{tag}/", sections["metrics"], not reduced)
        if self.log_timings and (times := known_times(engine, reduced)):
            draft.add(f"timing-{tag}/", times)
        if self.log_timings and "timing" in sections:
            draft.add(f"timing-{tag}/", sections["timing"], not reduced)
        if self.log_timings and context.span_times:
            draft.add(f"timing-{tag}/", context.span_times, not reduced)
        if self._optimizers:
            draft.add(f"lr-{tag}/", learning_rates(self._optimizers))

    def _add_monitors(self, draft: PendingRecord, engine: Engine, inbox: Inbox, result: WindowResult | None) -> None:
        monitors = list(context_of(engine).monitors.values())
        notes, inbox.notes = inbox.notes, {}
        for monitor in monitors if result else ():
            draft.add("", monitor.current(self.tag))
        if notes or (monitors and result):
            draft.add_later(functools.partial(report_monitors, monitors, self.tag, notes, result), 0)

    def _add_window(self, result: WindowResult, view: str, draft: PendingRecord) -> None:
        """With our loggers this runs in the background, where it may wait for the GPU."""
        tag = self.tag
        result.read()
        if self.log_loss:
            draft.add_numbers(f"loss-{tag}/", result.section("loss", view))
            ranges = {}
            for key, (low, high) in result.ranges(view).items():
                if not draft.excludes(f"loss-{tag}/", key):
                    ranges[f"{key}/min"], ranges[f"{key}/max"] = low, high
            draft.add_numbers(f"range-{tag}/", ranges)
        if self.log_metrics:
            draft.add_numbers(f"metrics-{tag}/", result.section("metrics", view))
        if self.log_timings:
            draft.add_numbers(f"timing-{tag}/", {**result.section("timing"), **result.section("timing", view)})
        draft.add_numbers("system/", result.section("system"))
        if result.partial:
            draft.head.partial = True
            draft.add_numbers(f"health-{tag}/", {"missing_ranks": float(len(result.missing_ranks))})


def write_unread(handler: MetricLoggingHandler, engine: Engine, logger: Any, event: Event) -> None:
    """Write the windows that have closed since the handler's last `event`, if any, without waiting for the next."""
    inboxes = context_of(engine).inboxes
    if inboxes is None:
        return
    sink, inbox = sink_of(logger), inboxes.of(handler, logger, event)
    if inbox.unread and not inboxes.only_monitors:
        handler._write_reduced(engine, sink, inboxes, inbox, event, with_current=inbox.on_iterations)
    elif inbox.notes and sink.active:
        draft = handler._draft(sink, step_for(engine, event, handler.global_step_transform))
        handler._add_monitors(draft, engine, inbox, None)
        sink.submit(draft)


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
