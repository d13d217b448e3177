"""The reducer: feeds an engine's numbers into a window, and combines the window over the ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events, State

from ignite_trackers.core.checks import check_function, check_name, check_seconds
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.gpu import peak_gpu_bytes
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.distributed.ranks import global_rank, resolve_group
from ignite_trackers.distributed.schedule import TimeSchedule
from ignite_trackers.handlers import running
from ignite_trackers.handlers.attachment import (
    RUN_ENDS,
    AnyEvents,
    Attachment,
    Order,
    check_events,
    counts_iterations,
    each_event,
    step_name,
)
from ignite_trackers.handlers.context import EngineContext, context_of, new_attachment
from ignite_trackers.handlers.monitor_runner import PATIENCE_SECONDS
from ignite_trackers.handlers.reducer_checks import check_numbers, check_padding, check_views
from ignite_trackers.handlers.reducer_state import restore_totals, restore_windows, save_windows
from ignite_trackers.handlers.subscriptions import Subscriptions
from ignite_trackers.metrics.accumulator import MetricAccumulator
from ignite_trackers.metrics.batches import BatchSizes, weigh
from ignite_trackers.metrics.means import Means
from ignite_trackers.metrics.outputs import TIMING, Group, OutputTransform
from ignite_trackers.metrics.parser import OutputParser
from ignite_trackers.metrics.reductions import Reductions
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.metrics.saved import SavedWindows
from ignite_trackers.metrics.stats import MetricKey, MetricStats
from ignite_trackers.metrics.totals import RunningTotals

# Who attached a reducer. One for monitors alone is hidden, and the handlers go on logging current values.
BY_USER = "user"
BY_SETUP = "setup_tracking"
FOR_MONITORS = "monitors"

_PEAKS = MetricKey("system", reduction="max")
_RUNS_PER_EPOCH = 2**20  # More than any evaluator makes.
_SECONDS_FOR_MONITORS = 1.0


class DistributedReducer:
    """Makes the handlers of an engine log the sample-weighted mean over all iterations and ranks of each window.

    Attach it on every rank. In one process it gives the window's mean.

    Args:
        group: the process group to combine over; by default all ranks.
        local: combine nothing across ranks, for an engine that runs on one rank only.
        timeout: the most seconds to wait for another rank. The window is then written as partial.
        batch_size: `batch -> weight`; by default the length of the batch's first tensor, checked against the loader.
        reductions: glob patterns of keys to "mean", "sum", "min", "max" or "last". The first that matches counts.
        strict: raise `TrackerError` in place of each warning, as it also does beside a strict logger.
        output_transform: as for `MetricLoggingHandler`. Give it here if the handler is on one rank only.
        name: pairs this reducer with those of the same name on the other ranks. By default they pair by the name
            of the step function and the event, and then by the order of their first runs.

    Example:
        >>> reducer = DistributedReducer(reductions={"num_*": "sum"})
        >>> handle = reducer.attach(trainer, Events.ITERATION_COMPLETED(every=50))
        >>> state = trainer.run(loader)
        >>> list(reducer.result.losses)
        ['mse']
    """

    role = BY_USER

    def __init__(
        self,
        *,
        group: Any = None,
        local: bool = False,
        timeout: float = 60.0,
        batch_size: Callable[[Any], Any] | None = None,
        reductions: Mapping[str, str] | None = None,
        strict: bool = False,
        output_transform: OutputTransform | None = None,
        name: str | None = None,
    ) -> None:
        check_seconds(timeout, "timeout")
        check_function(batch_size, "batch_size")
        check_function(output_transform, "output_transform")
        if name is not None:
            check_name(name, "name")
        if group is not None and (local or not (hasattr(group, "rank") or group == -100)):
            raise ValueError("group must be a torch.distributed process group, and can't be combined with local=True")
        self._group = group
        self._local = local
        self._timeout = timeout
        self._batch_size = batch_size
        self._strict = strict
        self._transform = output_transform
        self._name = name
        self._window = MetricAccumulator()
        self._parser = OutputParser(self._window, Reductions(reductions))
        self._subscriptions = Subscriptions(by_iteration=False, takes_views=False)
        self._attachment: Attachment | None = None
        self._exchange: Exchange | None = None  # None in a process that is on its own.
        self._schedule: TimeSchedule | None = None
        self._means: Means | None = None
        self._errors = ErrorReporter(strict)
        self._running = False
        self._last_iteration = 0
        self._first_run = 0
        self._last_window: list[MetricStats] = []
        self._restored: SavedWindows | None = None
        self._context = EngineContext()

    @property
    def result(self) -> Means | None:
        """The last window of the current or last run, or None before its first. Reading it waits for the GPU."""
        latest = self._subscriptions.latest
        if latest and not (self._means and self._means.window is latest):
            self._means = Means(latest)
        return self._means if latest else None

    def attach(self, engine: Engine, event: AnyEvents, *, every_secs: float | None = None) -> Attachment:
        """Close a window at `event` and when the run ends. Replaces the engine's earlier reducer.

        With `every_secs`, a window closes at `event` only once about that long has passed, as agreed by the ranks.
        """
        check_events(engine, event)
        if every_secs is not None:
            check_seconds(every_secs, "every_secs")
        if self._attachment is not None and self._attachment.engine() not in (engine, None):
            raise ValueError("This reducer already serves another engine. Each engine needs one of its own.")
        context = context_of(engine)
        if self.role == BY_USER and context.reducer and context.reducer.role == BY_SETUP:
            context.errors.report(
                "second reducer",
                "This DistributedReducer replaces the one that setup_tracking attached, so the windows and the steps "
                "of the curves now follow it. Give the window and the reducer's options to setup_tracking instead.",
            )
        attachment = self._attachment = new_attachment(engine, "reducer")
        attachment.on_remove(lambda: _detach(context, attachment.engine()))
        self._context = context
        context.reducer = self
        context.totals = RunningTotals({})
        context.parser = self._parser
        events = each_event(event)
        self._every_secs = every_secs
        self._pairing = self._name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        self._subscriptions = Subscriptions(any(map(counts_iterations, events)), takes_views=self._transform is None)
        self._closes_each_epoch = any(e == Events.EPOCH_COMPLETED and not getattr(e, "filter", None) for e in events)
        self._closes_only_at_end = events == [Events.COMPLETED]
        attachment.on(Events.STARTED, self._begin_run, Order.REDUCE)
        attachment.on(Events.ITERATION_COMPLETED, self._add_iteration, Order.REDUCE)
        attachment.on(RUN_ENDS, self._end_run, Order.REDUCE)
        attachment.on(RUN_ENDS, context.monitors.sum_up, Order.START_CLOCKS)
        # Each handler on an iteration event costs a little of every step, so the one that adds also closes.
        self._closing_filters = [getattr(e, "filter", None) for e in events if e == Events.ITERATION_COMPLETED]
        for closing in events:
            if closing != Events.ITERATION_COMPLETED:
                attachment.on(closing, self.close_window, Order.REDUCE)
        return attachment

    def state_dict(self) -> dict[str, Any]:
        """What no handler has written yet. It needs no other rank, and so is empty if there are several."""
        if self._restored:
            return self._restored.to_state()
        if self._running:
            self._add_last_measurements("before_save")
        # A run that was stopped has written its last window early. If it goes on, that window is still open.
        window = self._window.stats() if self._running else self._last_window
        is_alone = self._exchange is None
        return save_windows(self._context, self._last_iteration, window, self._running, is_alone).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        self._restored = SavedWindows.from_state(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a copied engine's checkpoint handler, is attached to nothing."""
        return DistributedReducer, ()

    # The rest is for the package's own parts.

    def close_window(self, engine: Engine) -> None:
        if not self._running:
            return
        iteration = engine.state.iteration
        plan = self._schedule.propose(iteration, self._exchange is None) if self._schedule else None
        if self._schedule and plan is None:
            return
        self._complete_window(iteration)
        if self._exchange:
            result, plan = self._exchange.close(self._window, iteration, plan)
        else:
            result = self._own_result(self._window.stats(), iteration)
        if self._schedule and plan:
            self._schedule.adopt(plan, iteration, closed=result is not None)
        self._publish(result)

    def close_alone(self) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._running:
            self._add_last_measurements("before_save")
            self._running = False
            self._last_window = self._window.take()
            self._publish(self._own_result(self._last_window, self._last_iteration))

    def realign_runs(self, trainer: Engine) -> None:
        """Called where all ranks pass, so that one evaluation too many on some of them doesn't offset later ones."""
        self._first_run += _RUNS_PER_EPOCH

    def reopens_window(self, engine: Engine) -> bool:
        """Whether the iteration that has just begun continues a window from a checkpoint."""
        saved = self._restored
        if not (saved and saved.open and saved.iteration == engine.state.iteration - 1):
            return False
        # Ignite doesn't fire EPOCH_COMPLETED again for an epoch whose last iteration was checkpointed.
        epoch_length = engine.state.epoch_length
        return not (self._closes_each_epoch and epoch_length and saved.iteration % epoch_length == 0)

    def _begin_run(self, engine: Engine) -> None:
        errors = self._context.errors
        self._errors = errors.as_strict() if self._strict and not errors.strict else errors
        group = resolve_group(self._group, self._local)
        if group is None:
            self._exchange = None
        elif self._exchange is None or self._exchange.group() is not group:
            self._exchange = Exchange(self._pairing, group, self._timeout, self._errors)
        iteration = engine.state.iteration
        if not 0 < self._last_iteration <= iteration or (self._closes_only_at_end and self.role != FOR_MONITORS):
            self._window.take()  # What a failed run left belongs only to a run that goes on from there.
        self._running = True
        self._loader: Any = self
        running.begin_run(engine)
        if engine.last_event_name == Events.STARTED:
            self._context.observations = None  # Those of a step that failed.
            self._context.fed_early = -1
        self._last_window = []
        self._schedule = TimeSchedule(self._every_secs, iteration) if self._every_secs else None
        self._subscriptions.begin_run(engine)
        self._context.subscriptions = self._subscriptions
        if self._exchange:
            self._exchange.errors = self._errors
            self._exchange.begin_run(self._first_run)
            if self._errors.strict or global_rank() == self._exchange.ranks[0]:
                check_padding(engine, self._subscriptions.by_iteration, self._errors)

    def _add_iteration(self, engine: Engine) -> None:
        state = engine.state
        context = self._context
        if not self._running:  # Attached in the middle of a run.
            self._begin_run(engine)
        if state.iteration != self._last_iteration + 1 or self._restored:
            if state.iteration == context.fed_early:
                return
            self._take_up(engine)
        if state.dataloader is not self._loader:
            self._loader = state.dataloader
            self._sizes = BatchSizes(state.dataloader, self._errors)
        groups = self._parser.find_groups(state, self._transform, self._errors)
        if self._subscriptions.views or context.measurements or not context.timer_keys.issuperset(state.times):
            groups = self._other_groups(state) + groups
        weight = weigh(state.batch, self._batch_size, self._errors) if self._batch_size else self._sizes.of(state.batch)
        self._parser.feed(state, context.new_times, groups, weight, self._errors)
        if observations := context.observations:
            context.observations = None
            self._parser.feed_observations(observations, weight, state.iteration, self._errors)
        self._last_iteration = state.iteration
        for passes in self._closing_filters:
            if passes is None or passes(engine, state.iteration):
                self.close_window(engine)

    def _take_up(self, engine: Engine) -> None:
        """The engine has started over, or goes on from a checkpoint."""
        saved = self._restored
        reopens = self.reopens_window(engine) and self._exchange is None
        restore_totals(self._context, saved, engine.state.iteration - 1, reopens)
        self._context.fed_early = -1
        if saved:
            self._window.take()
            if self._exchange is None and saved.iteration == engine.state.iteration - 1:
                self._window.include(saved.open if reopens else [])
                restore_windows(self._subscriptions, saved, self._own_result)
            self._restored = None

    def _other_groups(self, state: State) -> list[Group]:
        """What monitors have measured, times that the user has put into the state, and the handlers' own views."""
        groups = self._measured(state.iteration)
        groups.append(
            (TIMING, {key: value for key, value in state.times.items() if key not in self._context.timer_keys})
        )
        for view, transform in self._subscriptions.views.items():
            found = self._parser.find_groups(state, transform, self._errors)
            groups += [(group._replace(view=view), values) for group, values in found]
        return groups

    def _measured(self, iteration: int) -> list[Group]:
        """The last of the monitors' rows, to go with the step's own. Any earlier ones are fed here."""
        *earlier, last = self._context.take_measurements() or [[]]
        for groups in earlier:
            self._parser.feed_row(groups, 1, iteration, self._errors)
        return last

    def _add_last_measurements(self, hook: str) -> None:
        """What was measured since the last step, such as an epoch's time. Alone it would make no window."""
        engine = self._attachment.engine() if self._attachment is not None else None
        if self._window and engine:
            self._context.monitors.call(hook, self._errors, engine)
            if (peak := peak_gpu_bytes()) is not None:
                self._context.measure(_PEAKS, {"gpu_peak_memory_gib": peak / 2**30})
            groups = self._measured(engine.state.iteration)
            self._parser.feed(engine.state, self._context.new_times, groups, None, self._errors)

    def _complete_window(self, iteration: int) -> None:
        self._add_last_measurements("before_close")
        self._parser.report_mixed_types(iteration, self._errors)

    def _end_run(self, engine: Engine) -> None:
        if not self._running:
            return
        self._running = False
        running.end_run(engine)
        iteration = engine.state.iteration
        self._complete_window(iteration)
        self._last_window = self._window.stats()
        if self._exchange:
            self._publish(self._exchange.finish(self._window, iteration))
        else:
            self._publish(self._own_result(self._last_window, iteration))
        # A moment for the monitors, so that their findings are there when `run` returns. Only `strict` waits for a GPU.
        latest = self._subscriptions.latest
        seconds = _SECONDS_FOR_MONITORS if latest is None or latest.ready() else 0
        self._context.monitors.finish(PATIENCE_SECONDS if self._strict else seconds)
        self._errors.raise_held()

    def _own_result(self, stats: list[MetricStats], iteration: int) -> WindowResult | None:
        rank = global_rank()
        return WindowResult.of_one_rank(stats, self._exchange.ranks if self._exchange else [rank], rank, iteration)

    def _publish(self, result: WindowResult | None) -> None:
        if result is not None:
            is_ready = result.ready()
            if is_ready:
                result.read()
            # A window that is still on the GPU is checked in the monitors' thread.
            report = self._context.monitors.submit(result, self._errors, None if is_ready else self._check)
            if self._exchange is None:  # As late as can be, so that a signal which closes the logger still finds it.
                self._window.take()
            self._context.totals.add(result)
            self._subscriptions.publish(result, report)
            if is_ready:
                self._check(result)
        self._errors.raise_held()

    def _check(self, result: WindowResult) -> None:
        if result.lost_in_flight and self._exchange:
            self._exchange.collective_failed(f"no numbers from ranks {result.missing_ranks}")
        if self._errors.strict or result.is_reporting_rank:  # One rank warns for all, but an error is raised on each.
            check_numbers(result, self._name, self._errors)
            if self._subscriptions.views:
                check_views(result, self._errors)


def ensure_reducer(engine: Engine) -> None:
    """Monitors and recorded values need windows. Without a reducer, they get a hidden one that ends at each write."""
    if context_of(engine).reducer is None:
        hidden = DistributedReducer(local=True)
        hidden.role = FOR_MONITORS
        hidden.attach(engine, Events.COMPLETED)


def _detach(context: EngineContext, engine: Engine | None) -> None:
    context.reducer = context.subscriptions = context.observations = None
    running.end_run(engine)
    context.monitors.finish(0)
    context.monitors.sum_up()
