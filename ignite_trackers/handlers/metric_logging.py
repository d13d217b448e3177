"""The handler for losses, metrics, learning rates and timings."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.keys import Patterns, as_patterns, under
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import Event, counts_iterations
from ignite_trackers.engine.context import EngineContext, context_of
from ignite_trackers.engine.late_windows import WindowWrite
from ignite_trackers.engine.monitor_runner import WindowReport
from ignite_trackers.engine.optimizers import LearningRates, as_optimizers
from ignite_trackers.engine.reducer import FOR_MONITORS
from ignite_trackers.engine.state import state_metrics, state_times
from ignite_trackers.engine.steps import StepTransform, step_for
from ignite_trackers.engine.subscriptions import Subscriber, Subscription, Subscriptions
from ignite_trackers.handlers.derived import CurrentValues, Derived
from ignite_trackers.handlers.stock_sinks import sink_of
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.outputs import LOSS, METRICS, SECTIONS, TIMING, OutputTransform
from ignite_trackers.windows.result import WindowResult
from ignite_trackers.writer.pending import Fill, PendingRecord
from ignite_trackers.writer.sink import Sink


class MetricLoggingHandler(Subscriber):
    """Logs `loss-{tag}/…`, `metrics-{tag}/…`, `timing-{tag}/…` and `lr-{tag}/…`.

    If the engine has a `DistributedReducer`, it logs the means since its last write, with `range-{tag}/…`, and
    nothing at an iteration where no window has closed. Otherwise it logs this process's current values.

    Args:
        tag: names the engine in the keys, such as "train".
        optimizer: an optimizer, or a dict of them, whose last step's learning rates are logged.
        log_loss: log the step's losses: `output["loss_dict"]`, one number, named numbers, and those of `record_loss`.
        log_metrics: log `state.metrics`, `output["metrics_dict"]` and those of `record_metric`.
        log_timings: log `state.times`, `output["timings_dict"]` and the `timed` parts.
        global_step_transform: `(engine, event) -> step`, in place of Ignite's counter for the event.
        output_transform: turns the step's output into one of the forms above.
        exclude: glob patterns of keys to leave out, matched with and without the `loss-{tag}/` part.
        class_names: a vector of this length becomes a curve for each class, and a square matrix a heat map.
        derived: functions of a window's `Means` by name, logged as `metrics-{tag}/{name}`. They run in the background.
        metric_names: the entries of `state.metrics` to log, as for Ignite's `OutputHandler`.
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
        derived: Mapping[str, Callable[[Any], Any]] | None = None,
        metric_names: str | Iterable[str] | None = "all",
    ) -> None:
        check_name(tag, "tag")
        check_function(global_step_transform, "global_step_transform")
        check_function(output_transform, "output_transform")
        for argument, flag in {"log_loss": log_loss, "log_metrics": log_metrics, "log_timings": log_timings}.items():
            if callable(flag):  # A global_step_transform in the wrong position would silently count as True.
                raise TypeError(f"{argument} must be True or False, not a function")
        self.tag = tag
        self.optimizer = optimizer
        self.log_loss = log_loss
        self.log_metrics = log_metrics
        self.log_timings = log_timings
        self.global_step_transform = global_step_transform
        self.output_transform = output_transform
        self.clear_output = clear_output
        self._derived = None if derived is None else Derived(derived)
        self._rates = LearningRates(as_optimizers(optimizer))
        self._awaits_loss = optimizer is not None and log_loss
        self._exclude = as_patterns(exclude, "exclude")
        self._class_names = _as_class_names(class_names)
        self._metric_names = _as_metric_names(metric_names)

    def __call__(self, engine: Engine, logger: Any, event_name: Event) -> None:
        context = context_of(engine)
        sink = sink_of(logger, context)
        if sink is None:
            return
        if context.reducer is None and engine.last_event_name is not Events.COMPLETED:
            running.ensure_run(engine)  # A stock logger doesn't tell its handlers when a run begins.
        if subscriptions := _windows_of(context):
            self._write_windows(engine, sink, subscriptions, subscriptions.of(self, logger, event_name), event_name)
        elif sink.is_active():
            pending = self._new_record(sink, step_for(engine, event_name, self.global_step_transform, sink.errors))
            self._add_current(pending, engine, is_reduced=False)
            # The monitors' window ends at each write.
            if (hidden := context.subscriptions) and (reducer := context.reducer):
                subscription = hidden.of(self, logger, event_name)
                reducer.close_window(engine)
                result, reports = subscription.take()
                if result and context.recorded:
                    pending.defer(functools.partial(self._add_recorded, result, set(context.recorded)))
                if result:
                    context.monitors.add_current(pending)
                if result or subscription.notes:
                    pending.defer(context.monitors.filler(result, reports, _masked(subscription.take_notes(), sink)))
                subscription.in_flight = []
            if self._derived:
                pending.defer(self._derive_from_record)
            sink.submit(pending)
        if self.clear_output:
            engine.state.output = None

    def write_unread(self, engine: Engine, logger: Any, sink: Sink, event: Event) -> None:
        """For our loggers: write the windows that have closed since the last `event`, without waiting for the next."""
        context = context_of(engine)
        subscriptions = context.subscriptions
        if subscriptions is None:
            return
        subscription = subscriptions.of(self, logger, event)
        if subscription.unread and _windows_of(context):
            self._write_windows(engine, sink, subscriptions, subscription, event, subscription.on_iterations)
        if subscription.notes and sink.is_active():
            pending = self._new_record(sink, step_for(engine, event, self.global_step_transform, sink.errors))
            pending.defer(context.monitors.filler(None, [], _masked(subscription.take_notes(), sink)))
            sink.submit(pending, has_step=False)

    def _write_windows(
        self,
        engine: Engine,
        sink: Sink,
        subscriptions: Subscriptions,
        subscription: Subscription,
        event: Event,
        with_current: bool = True,
    ) -> None:
        state = engine.state
        result, reports = subscription.take()
        if not sink.is_active() or (result is None and counts_iterations(event)):
            subscription.in_flight = []
            return
        is_on_iteration = counts_iterations(event)
        if subscription.on_iterations and not is_on_iteration:
            event = Events.ITERATION_COMPLETED  # `every | Events.COMPLETED` stays on one axis.
        step = step_for(engine, event, self.global_step_transform, sink.errors)
        pending = self._new_record(sink, step)
        if result is not None:
            fill = self._filler(context_of(engine), sink, subscriptions, subscription, result, reports)
            # A window that closed at another iteration than this one is a record of its own, at that iteration.
            fixed_step = None if subscriptions.by_iteration and not self.global_step_transform else step
            window = WindowWrite(result, fill, fixed_step, functools.partial(self._new_record, sink))
            if not result.has_own_values:
                subscription.late.add(window, sink)
                result = None
            else:
                record = pending if window.first_step == step else self._new_record(sink, window.first_step)
                context_of(engine).monitors.add_current(record)
                subscription.late.fill_or_add(record, window, sink)
                if record is not pending:
                    subscription.in_flight = []
                    sink.submit(record)
        if result is None and is_on_iteration:
            subscription.in_flight = []
            return
        if subscription.on_iterations and (result is None or state.iteration == subscription.last_iteration):
            # At the end of an epoch or a run, all but the metrics that Ignite has just computed would be repeats.
            written = subscription.metrics_written
            new = {key: value for key, value in state.metrics.items() if written.get(key) is not value}
            if self.log_metrics:
                self._add_state_metrics(pending, engine, new)
        elif with_current:
            self._add_current(pending, engine, is_reduced=True)
        subscription.metrics_written = dict(state.metrics)
        subscription.last_iteration = state.iteration
        subscription.in_flight = []
        sink.submit(pending)

    def _filler(
        self,
        context: EngineContext,
        sink: Sink,
        subscriptions: Subscriptions,
        subscription: Subscription,
        result: WindowResult,
        reports: list[WindowReport],
    ) -> Fill:
        """What puts the window into a record. With our loggers it runs in the background."""
        view = subscriptions.view_of(self)
        recorded = set(context.recorded) if view else None
        notes = _masked(subscription.take_notes(), sink) if result.has_own_values else {}
        add_monitors = context.monitors.filler(result, reports, notes)

        def fill(pending: PendingRecord) -> None:
            if result.read().keys:
                self._add_means(result, view, pending)
                if recorded:
                    self._add_recorded(result, recorded, pending)
                add_monitors(pending)

        return fill

    def _new_record(self, sink: Sink, step: int) -> PendingRecord:
        return PendingRecord(step, sink.errors, self.tag, self._exclude, self._class_names)

    def _add_current(self, pending: PendingRecord, engine: Engine, is_reduced: bool) -> None:
        """What this process has right now. If the step's scalars are reduced, they come with the window instead."""
        tag = self.tag
        context = context_of(engine)
        groups = dict(context.parser.find_groups(engine.state, self.output_transform, pending.errors))
        if self._awaits_loss and engine.state.output is not None:
            self._check_for_loss(engine, groups, pending.errors)
        if self.log_loss and LOSS in groups:
            before = len(pending.record.scalars)
            pending.add(f"loss-{tag}/", groups[LOSS], skip_scalars=is_reduced)
            if is_reduced:
                for key in list(pending.record.scalars)[before:]:
                    pending.errors.report(
                        ("unreduced", key),
                        f"{key!r} is this rank's last value and no mean: the reducer takes only single numbers, "
                        "and calls no function. Return the number itself.",
                    )
        if self.log_metrics:
            if engine.state.metrics or self._metric_names:
                self._add_state_metrics(pending, engine, engine.state.metrics)
            if METRICS in groups:
                pending.add(f"metrics-{tag}/", groups[METRICS], skip_scalars=is_reduced)
        if self.log_timings:
            if own_times := state_times(engine, only_epoch=is_reduced):
                pending.add(f"timing-{tag}/", own_times)
            for times in filter(None, (groups.get(TIMING), context.span_times)):
                pending.add(f"timing-{tag}/", times, skip_scalars=is_reduced)
        if self.optimizer is not None:
            pending.add(f"lr-{tag}/", self._rates.values())

    def _add_state_metrics(self, pending: PendingRecord, engine: Engine, metrics: Mapping[Any, Any]) -> None:
        names = self._metric_names
        # A metric of the whole epoch is absent until the first has ended.
        if names and (engine.state.epoch > 1 or engine.last_event_name in (Events.EPOCH_COMPLETED, Events.COMPLETED)):
            _check_metric_names(names, engine, self.tag, pending.errors)
        pending.add(f"metrics-{self.tag}/", state_metrics(engine, metrics, names))

    def _check_for_loss(self, engine: Engine, groups: Mapping[Any, Any], errors: ErrorReporter) -> None:
        """A trainer from which no number can be had is most likely a mistake."""
        self._awaits_loss = False
        has_section = isinstance(engine.state.output, Mapping) and not SECTIONS.keys().isdisjoint(engine.state.output)
        is_known = has_section or self.output_transform or engine.state.metrics or context_of(engine).recorded
        if not is_known and not any(groups.values()):
            errors.report(
                ("no loss", self.tag),
                f"No loss was found in the output of {self.tag!r}, a {type(engine.state.output).__name__}. Pass "
                "output_transform=lambda output: ... to pick it out, or call record_loss in the step.",
            )

    def _add_recorded(self, result: WindowResult, recorded: set[tuple[str, str]], pending: PendingRecord) -> None:
        """For a handler that doesn't log the window's own sections, in which the recorded values are."""
        for section, is_logged in (("loss", self.log_loss), ("metrics", self.log_metrics)):
            means = result.read().section(section) if is_logged else {}
            pending.add(f"{section}-{self.tag}/", {key: means[key] for key in means if (section, key) in recorded})

    def _derive_from_record(self, pending: PendingRecord) -> None:
        sections = (under(f"{name}-{self.tag}/", pending.record.scalars) for name in ("loss", "metrics", "timing"))
        self._add_derived(CurrentValues(pending.record.step, *sections), pending)

    def _add_derived(self, means: Any, pending: PendingRecord) -> None:
        if self._derived:
            pending.add(f"metrics-{self.tag}/", self._derived.compute(means, pending.errors))

    def _add_means(self, result: WindowResult, view: str, pending: PendingRecord) -> None:
        tag = self.tag
        if self.log_loss:
            pending.add(f"loss-{tag}/", result.section("loss", view))
            ranges = {}
            for key, (low, high) in result.ranges(view).items():
                if not pending.excludes(f"loss-{tag}/", key):
                    ranges[f"{key}/min"] = low
                    ranges[f"{key}/max"] = high
            pending.add(f"range-{tag}/", ranges)
        if self.log_metrics:
            pending.add(f"metrics-{tag}/", result.section("metrics", view))
        if self.log_timings:
            pending.add(f"timing-{tag}/", {**result.section("timing"), **result.section("timing", view)})
        if self._derived:
            self._add_derived(Means(result, view), pending)
        pending.add("system/", result.section("system"))
        if result.missing_ranks:
            pending.record.partial = True
            pending.add(f"health-{tag}/", {"missing_ranks": len(result.missing_ranks)})


def _masked(notes: dict[str, Any], sink: Sink) -> dict[str, Any]:
    """Each logger masks the command by its own options."""
    if environment := notes.get("environment"):
        notes["environment"] = lambda: sink.masker.environment(environment() if callable(environment) else environment)
    return notes


def _windows_of(context: EngineContext) -> Subscriptions | None:
    """The windows of the engine's reducer, unless there is none or it only serves monitors."""
    reducer = context.reducer
    return context.subscriptions if reducer and reducer.role != FOR_MONITORS else None


def _as_metric_names(metric_names: str | Iterable[str] | None) -> list[str] | None:
    """None stands for all."""
    if metric_names == "all":
        return None
    if metric_names is None:
        return []
    if isinstance(metric_names, str) or not isinstance(metric_names, Iterable):
        raise TypeError(f'metric_names must be a list of names or "all", not {metric_names!r}')
    return list(metric_names)


def _check_metric_names(names: list[str], engine: Engine, tag: str, errors: ErrorReporter) -> None:
    known = list(engine.state.metrics)
    for name in names:
        if name not in known:
            message = f"The engine {tag!r} has no metric {name!r}. Attach it, or choose metric_names among {known}."
            errors.report(("metric_names", tag, name), message)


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
