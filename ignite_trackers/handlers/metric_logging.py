"""The handler for losses, metrics, learning rates and timings."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.keys import Patterns, as_class_names, as_patterns
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import Event, counts_iterations
from ignite_trackers.engine.context import EngineContext, context_of
from ignite_trackers.engine.fresh_metrics import without_stale_scores
from ignite_trackers.engine.monitor_hooks import call_each
from ignite_trackers.engine.optimizers import LearningRates, as_optimizers
from ignite_trackers.engine.reducer import FOR_MONITORS, Reducer, reducer_of
from ignite_trackers.engine.subscriptions import RisingSteps, Subscriber, Subscription
from ignite_trackers.handlers.metrics_watch import MetricsWatch
from ignite_trackers.handlers.record_jobs import CurrentValues, Derived, add_monitor_values, record_jobs
from ignite_trackers.handlers.state import (
    StepTransform,
    as_metric_names,
    check_for_loss,
    check_metric_names,
    state_metrics,
    state_times,
    step_for,
)
from ignite_trackers.handlers.stock_sinks import sink_of
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.outputs import LOSS, METRICS, TIMING, OutputTransform
from ignite_trackers.windows.window import Window
from ignite_trackers.writer.pending import PendingRecord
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

    Attributes:
        expects_loss: whether it warns if the first output has no number. By default it does if it has an optimizer.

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
        self.derived = derived if derived is None or isinstance(derived, Derived) else Derived(derived)
        self._rates = LearningRates(as_optimizers(optimizer))
        self.expects_loss = optimizer is not None and log_loss
        self._exclude = as_patterns(exclude, "exclude")
        self._class_names = as_class_names(class_names)
        self._metric_names = as_metric_names(metric_names)

    def __call__(self, engine: Engine, logger: Any, event_name: Event) -> None:
        context = context_of(engine)
        sink = sink_of(logger, context)
        if sink is None:
            return
        reducer = reducer_of(context)
        self.watch_metrics(engine, sink, event_name)
        if reducer is None and engine.last_event_name is not Events.COMPLETED:
            running.ensure_run(engine)  # A stock logger doesn't tell its handlers when a run begins.
        subscription = context.subscriptions.of(self, sink, event_name) if context.subscriptions else None
        if not sink.is_active():
            if subscription:
                subscription.take(subscription.windows, {}, None)
        elif reducer and subscription and reducer.role != FOR_MONITORS:
            self._write_windows(engine, reducer, subscription, event_name)
        else:
            self._write_current(engine, sink, event_name, reducer, subscription)
        if self.clear_output:
            engine.state.output = None

    def subscribe(self, engine: Engine, logger: Any, event: Event) -> Subscription | None:
        """None if the engine has no reducer that has seen a run, or if the logger is none that we can write to."""
        context = context_of(engine)
        sink = sink_of(logger, context)
        if sink:
            self.watch_metrics(engine, sink, event)
        return context.subscriptions.of(self, sink, event) if sink and context.subscriptions else None

    def watch_metrics(self, engine: Engine, sink: Sink, event: Event) -> "MetricsWatch | None":
        """If it writes by iteration, have what Ignite computes between its writes written at its own step."""
        if not self.log_metrics or not counts_iterations(event):
            return None
        return MetricsWatch.of(engine, self, sink) or MetricsWatch(engine, self, sink, self._write_metrics)

    def _write_metrics(self, engine: Engine, sink: Sink, metrics: Mapping[Any, Any]) -> None:
        step = step_for(engine, Events.ITERATION_COMPLETED, self.global_step_transform, sink.errors)
        pending = self._new_record(sink, step)
        pending.add(f"metrics-{self.tag}/", state_metrics(engine, metrics, self._metric_names))
        if pending:
            sink.submit(pending)

    def write_rest(self, engine: Engine, logger: Any, event: Event) -> None:
        """For our loggers: write the windows and notes since the last `event`, without waiting for the next."""
        context = context_of(engine)
        reducer = reducer_of(context)
        subscription = self.subscribe(engine, logger, event)
        if not (
            reducer and subscription and (subscription.windows or subscription.notes) and subscription.sink.is_active()
        ):
            return
        if subscription.windows and reducer.role != FOR_MONITORS:
            self._write_windows(engine, reducer, subscription, event, subscription.on_iterations)
        if subscription.notes:
            sink = subscription.sink
            pending = self._new_record(sink, step_for(engine, event, self.global_step_transform, sink.errors))
            self._submit(context, subscription, pending, None, has_step=False)

    def write_adopted(self, context: EngineContext, sink: Sink, window: Window, step: int, metrics: Any) -> None:
        """Write a run that only other ranks have made, with the `metrics` that one of them had in its state."""
        pending = self._new_record(sink, step)
        pending.add("", metrics)
        pending.leave_to(context.pipeline)
        subscription = Subscription(weakref.ref(self), self.tag, sink)
        subscription.add(window)
        add_window = functools.partial(self._add_means, pending, "", set(), None)
        context.pipeline.submit(record_jobs(context, subscription, {}, pending, add_window, self.derived))
        sink.submit(pending)

    def record_of_state(self, engine: Engine, step: int, errors: ErrorReporter) -> PendingRecord:
        """With only what it would log of `state.metrics`."""
        pending = PendingRecord(step, errors, self.tag, self._exclude, self._class_names)
        pending.add(f"metrics-{self.tag}/", state_metrics(engine, without_stale_scores(engine), self._metric_names))
        pending.seal()
        return pending

    def _write_current(
        self, engine: Engine, sink: Sink, event: Event, reducer: Reducer | None, subscription: Subscription | None
    ) -> None:
        """Without a reducer, or with the hidden one, whose window for monitors and recorded values ends here."""
        context = context_of(engine)
        pending = self._new_record(sink, self._step(engine, event, sink, subscription))
        self._add_current(pending, engine, sink, is_reduced=False)
        if reducer and subscription:
            reducer.close_window(engine)
            if subscription.windows:
                add_window = functools.partial(self._add_to_current, pending, set(context.recorded))
                self._submit(context, subscription, pending, add_window)
                return
        if self.derived:
            pipeline = context.pipeline
            pending.leave_to(pipeline)
            jobs = self.derived.jobs(pipeline, pending, lambda: CurrentValues.of(pending))
            waiting = functools.partial(pipeline.waiting_for_device, errors=sink.errors)
            pipeline.submit([waiting(pending.read_device), *jobs, waiting(pending.finish)])
        sink.submit(pending)

    def _write_windows(
        self, engine: Engine, reducer: Reducer, subscription: Subscription, event: Event, with_current: bool = True
    ) -> None:
        state = engine.state
        context = context_of(engine)
        sink = subscription.sink
        windows = subscription.windows
        has_values = any(window.own_keys for window in windows)
        is_on_iteration = counts_iterations(event)
        if subscription.on_iterations and not is_on_iteration:
            event = Events.ITERATION_COMPLETED  # `every | Events.COMPLETED` stays on one axis.
        if not windows and is_on_iteration:
            return
        step = self._step(engine, event, sink, subscription)
        has_own_step = reducer.by_iteration and not self.global_step_transform
        pending = self._new_record(sink, windows[-1].iteration if windows and has_own_step else step)
        # The current values stand at the current step. If the window doesn't, or may be empty, it has its own record.
        current = pending if has_values and pending.record.step == step else self._new_record(sink, step)
        if has_values or not is_on_iteration:
            if subscription.on_iterations and (not has_values or state.iteration == subscription.last_iteration):
                self._add_state_metrics(current, engine, sink)  # All else would be a repeat.
            elif with_current:
                self._add_current(current, engine, sink, is_reduced=True)
            subscription.last_iteration = state.iteration
        if windows:
            if state.iteration < subscription.steps.last_iteration:  # Training has gone back.
                subscription.steps = RisingSteps()
            subscription.steps.last_iteration = state.iteration
            steps = subscription.steps if has_own_step and context.exchange else None
            view = context.subscriptions.view_of(self) if context.subscriptions else ""
            recorded = set(context.recorded) if view else set()
            self._submit(
                context,
                subscription,
                pending,
                functools.partial(self._add_means, pending, view, recorded, steps),
            )
        if current is not pending and current:
            self._submit(context, subscription, current, None)

    def _submit(
        self,
        context: EngineContext,
        subscription: Subscription,
        pending: PendingRecord,
        add_window: Callable[[Window], Any] | None,
        has_step: bool = True,
    ) -> None:
        """Give the record its place at the trackers now, and have the pipeline fill it in."""
        windows = subscription.windows
        own_keys = max((window.own_keys for window in windows), default=0) if add_window else 0
        if own_keys:
            for values in call_each(context.monitors, "current_values", pending.errors, self.tag):
                add_monitor_values(pending, values)
        pending.leave_to(context.pipeline, 3 * own_keys)  # A loss comes with its lowest and its highest value.
        notes = subscription.notes.copy()
        jobs = iter(record_jobs(context, subscription, notes, pending, add_window, self.derived))

        def move() -> None:
            if subscription.take(windows, notes, pending):
                context.pipeline.submit(jobs)
                subscription.sink.submit(pending, has_step)

        context.hand_over(move)

    def _step(self, engine: Engine, event: Event, sink: Sink, subscription: Subscription | None) -> int:
        step = step_for(engine, event, self.global_step_transform, sink.errors)
        if subscription and self.global_step_transform and counts_iterations(event):
            iteration = engine.state.iteration
            subscription.curve_steps.add(iteration - (iteration == context_of(engine).abandoned), step)
        return step

    def _new_record(self, sink: Sink, step: int) -> PendingRecord:
        return PendingRecord(step, sink.errors, self.tag, self._exclude, self._class_names)

    def _add_current(self, pending: PendingRecord, engine: Engine, sink: Sink, is_reduced: bool) -> None:
        """What this process has right now. If the step's scalars are reduced, they come with the window instead."""
        tag = self.tag
        context = context_of(engine)
        groups = dict(context.parser.find_groups(engine.state, self.output_transform, pending.errors))
        if self.expects_loss and engine.state.output is not None:
            self.expects_loss = False
            if not self.output_transform and not any(groups.values()):
                check_for_loss(engine, tag, pending.errors)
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
        self._add_state_metrics(pending, engine, sink)
        if self.log_metrics and METRICS in groups:
            pending.add(f"metrics-{tag}/", groups[METRICS], skip_scalars=is_reduced)
        if self.log_timings:
            if own_times := state_times(engine, only_epoch=is_reduced):
                pending.add(f"timing-{tag}/", own_times)
            for times in filter(None, (groups.get(TIMING), context.span_times)):
                pending.add(f"timing-{tag}/", times, skip_scalars=is_reduced)
        if self.optimizer is not None:
            pending.add(f"lr-{tag}/", self._rates.values())

    def _add_state_metrics(self, pending: PendingRecord, engine: Engine, sink: Sink) -> None:
        names = self._metric_names
        if not self.log_metrics:
            return
        # A metric of the whole epoch is absent until the first has ended.
        if names and (engine.state.epoch > 1 or engine.last_event_name in (Events.EPOCH_COMPLETED, Events.COMPLETED)):
            check_metric_names(names, engine, self.tag, pending.errors)
        watch = MetricsWatch.of(engine, self, sink)
        if due := watch.fresh.for_a_write(engine) if watch else without_stale_scores(engine):
            pending.add(f"metrics-{self.tag}/", state_metrics(engine, due, names))

    # These run in the pipeline.

    def _add_to_current(self, pending: PendingRecord, recorded: set[tuple[str, str]], window: Window) -> CurrentValues:
        self._add_recorded(pending, recorded, window)
        return CurrentValues.of(pending)

    def _add_recorded(self, pending: PendingRecord, recorded: set[tuple[str, str]], window: Window) -> None:
        """For a handler that doesn't log the window's own sections, in which the recorded values are."""
        for section, is_logged in (("loss", self.log_loss), ("metrics", self.log_metrics)):
            means = window.section(section) if is_logged and recorded else {}
            pending.add(f"{section}-{self.tag}/", {key: means[key] for key in means if (section, key) in recorded})

    def _add_means(
        self,
        pending: PendingRecord,
        view: str,
        recorded: set[tuple[str, str]],
        steps: RisingSteps | None,
        window: Window,
    ) -> Means:
        tag = self.tag
        if steps:  # The window has moved on if another rank turned out to have more batches.
            pending.record.step = steps.after_the_last(window.iteration)
        if self.log_loss:
            pending.add(f"loss-{tag}/", window.section("loss", view))
            ranges = {}
            for key, (low, high) in window.ranges(view).items():
                if not pending.excludes(f"loss-{tag}/", key):
                    ranges[f"{key}/min"] = low
                    ranges[f"{key}/max"] = high
            pending.add(f"range-{tag}/", ranges)
        if self.log_metrics:
            pending.add(f"metrics-{tag}/", window.section("metrics", view))
        if self.log_timings:
            pending.add(f"timing-{tag}/", {**window.section("timing"), **window.section("timing", view)})
        pending.add("system/", window.section("system"))
        if window.missing_ranks:
            pending.record.partial = True
            pending.add(f"health-{tag}/", {"missing_ranks": len(window.missing_ranks)})
        self._add_recorded(pending, recorded, window)
        return Means(window, view)
