"""Feeds an engine's numbers into windows, and sends each closed one to the other ranks and down the pipeline."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ignite.engine import Engine, Events, State

from ignite_trackers.core.device import peak_gpu_bytes
from ignite_trackers.core.ranks import global_rank, resolve_group
from ignite_trackers.core.threads import Job, wait_until
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import RUN_ENDS, AnyEvents, Order, counts_iterations, each_event, step_name
from ignite_trackers.engine.checkpoint import SavedWindows, restore
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.engine.monitor_hooks import call_each
from ignite_trackers.engine.reducer_options import ReducerOptions, check_launch, check_padding
from ignite_trackers.engine.schedule import TimeSchedule
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.engine.window_jobs import check_window, is_needed_here, window_jobs
from ignite_trackers.windows.accumulator import MetricAccumulator, Weight
from ignite_trackers.windows.batches import BatchSizes, weigh
from ignite_trackers.windows.observations import EarlierBatches
from ignite_trackers.windows.outputs import TIMING, Group
from ignite_trackers.windows.parser import OutputParser, Reductions
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.windows.totals import RunningTotals
from ignite_trackers.windows.window import RUN, Window
from ignite_trackers.writer import foreground_sink

# Who attached a reducer. One for monitors alone is hidden, and the handlers go on logging current values.
BY_USER = "user"
BY_SETUP = "setup_tracking"
FOR_MONITORS = "monitors"

_PEAKS = MetricKey("system", reduction="max")
_SECONDS_FOR_MONITORS = 1.0
_SECONDS_FOR_THE_THREAD = 0.02


class Reducer:
    """The reducer of one engine. Making it attaches it, in place of an earlier one.

    Attributes:
        by_iteration: whether its windows close at an iteration event.
    """

    def __init__(
        self, engine: Engine, event: AnyEvents, options: ReducerOptions, role: str, every_secs: float | None = None
    ) -> None:
        events = each_event(event)
        self.role = role
        self.by_iteration = any(map(counts_iterations, events))
        self.attachment = new_attachment(engine, "reducer")
        self._context = context = context_of(engine)
        self._options = options
        self._errors = context.errors
        self._every_secs = every_secs
        self._schedule: TimeSchedule | None = None
        self._name = options.name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        self._closes_each_epoch = any(e == Events.EPOCH_COMPLETED and not getattr(e, "filter", None) for e in events)
        self._closes_only_at_end = events == [Events.COMPLETED] and role != FOR_MONITORS
        # Each handler on an iteration event costs a little of every step, so the one that adds also closes.
        self._closing_filters = [getattr(e, "filter", None) for e in events if e == Events.ITERATION_COMPLETED]
        self._open = MetricAccumulator()
        self._parser = context.parser = OutputParser(self._open, Reductions(options.reductions))
        self._subscriptions = Subscriptions(takes_views=options.output_transform is None)
        self._is_running = False
        self._began_at = self._last_iteration = 0
        self._left_out = 0  # The latest iteration that began but whose step never ran, until the next one is done.
        self._latest_with_values: Window | None = None
        self._cut_short: Window | None = None  # The last window of a run, which is still open if that run goes on.
        self._restored: SavedWindows | None = None
        context.totals = RunningTotals({})
        self._join_group()  # Already now, so that the others know that this rank will come.
        self._attach(events)

    def _attach(self, events: list[Any]) -> None:
        attachment = self.attachment
        attachment.owner = self
        attachment.on_remove(self._detach)
        attachment.on(Events.STARTED, self._begin_run, Order.REDUCE)
        attachment.on(Events.EPOCH_STARTED, self._note_left_out, Order.REDUCE, tiny=True)
        attachment.on(Events.ITERATION_COMPLETED, self._add_iteration, Order.REDUCE)
        attachment.on(RUN_ENDS, self._end_run, Order.REDUCE)
        attachment.on(RUN_ENDS, self._after_run, Order.START_CLOCKS)
        for event in events:
            if event != Events.ITERATION_COMPLETED:
                attachment.on(event, self.close_window, Order.REDUCE)

    def _detach(self) -> None:
        context = self._context
        if context.exchange:
            context.exchange.leave()
        context.exchange = context.subscriptions = context.observations = None
        context.abandoned = -1
        running.end_run(self.attachment.engine())
        self._after_run()

    def _join_group(self) -> None:
        context = self._context
        options = self._options
        group = resolve_group(options.group, options.local)
        if group is None:
            context.exchange = None
        elif context.exchange is None or context.exchange.group() is not group:
            context.exchange = Exchange(self._name, group, options.timeout, self._errors, options.backend)
            context.exchange.may_be_read = self.role == BY_USER
            context.exchange.by_clock = self._every_secs is not None
            context.exchange.pulse = running.pulse
            if options.name:  # Then it pairs by the order of attaching, whether or not it runs on every rank.
                context.exchange.open()

    def _begin_run(self, engine: Engine) -> None:
        context = self._context
        errors = context.errors
        errors = self._errors = errors.as_strict() if self._options.strict and not errors.strict else errors
        iteration = engine.state.iteration
        if not 0 < self._last_iteration <= iteration or self._closes_only_at_end:
            self._open.clear()  # What a failed run left belongs only to a run that goes on from there.
        self._is_running = True
        self._began_at = iteration
        self._loader: Any = self
        self._earlier_batches = EarlierBatches()
        self._latest_with_values = self._cut_short = None
        self._schedule = TimeSchedule(self._every_secs, iteration) if self._every_secs else None
        running.begin_run(engine)
        context.abandoned = -1
        if engine.last_event_name == Events.STARTED:
            context.observations = None  # Those of a step that failed.
            context.fed_early = -1
        context.subscriptions = self._subscriptions
        self._subscriptions.begin_run(engine)
        self._join_group()
        if exchange := context.exchange:
            exchange.errors = errors
            exchange.begin_run(running.place_of_enclosing_run(engine), goes_on=0 < self._last_iteration <= iteration)
            if errors.strict or global_rank() == exchange.ranks[0]:
                check_padding(engine, self.by_iteration, errors)
        elif not self._options.local:
            check_launch(errors)

    def _add_iteration(self, engine: Engine) -> None:
        state = engine.state
        context = self._context
        if not self._is_running:  # Attached in the middle of a run.
            self._begin_run(engine)
        if state.iteration != self._last_iteration + 1 or self._restored:
            if state.iteration == context.fed_early:
                return
            self._continue_after_a_jump(engine)
        weight = self._weigh(state)
        if self._earlier_batches.weights:
            weight = self._earlier_batches.add_up(weight, context.observations, context.new_times)
        tap = self._open.tap = context.tap
        groups = self._parser.find_groups(state, self._options.output_transform, self._errors)
        if context.observations and not groups and (groups := context.observations.as_output()):
            context.observations = None  # They share the row of the timers, since a second one costs as much again.
        if self._subscriptions.views or context.measurements or not context.timer_keys.issuperset(state.times):
            groups = self._other_groups(state) + groups
        weight = self._parser.feed(state, context.new_times, groups, weight, self._errors)
        if observations := context.observations:
            context.observations = None
            self._parser.feed_observations(observations, weight, state.iteration, self._errors)
        self._last_iteration = state.iteration
        if tap is not None and (tap.on_device or tap.nonfinite):
            tap.end_iteration(state.batch)
        if foreground_sink.waiting:
            foreground_sink.write_finished()
        for passes in self._closing_filters:
            if passes is None or passes(engine, state.iteration):
                self.close_window(engine)

    def _weigh(self, state: State) -> Weight:
        if state.dataloader is not self._loader:
            self._loader = state.dataloader
            self._sizes = BatchSizes(state.dataloader, self._errors)
        batch_size = self._options.batch_size
        return weigh(state.batch, batch_size, self._errors) if batch_size else self._sizes.of(state.batch)

    def end_batch(self, engine: Engine, waited: float) -> None:
        """Another batch follows in the same step."""
        if self._is_running:
            call_each(self._context.monitors, "after_batch", self._errors, engine)
            self._earlier_batches.add(self._weigh(engine.state), self._context.observations, waited)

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

    def _add_last_measurements(self, engine: Engine | None, hook: str) -> None:
        """What was measured since the last step, such as an epoch's time. Alone it would make no window."""
        if self._open and engine:
            call_each(self._context.monitors, hook, self._errors, engine)
            if self._closes_only_at_end and self._began_at:
                self._context.measure(RUN, {"began_at": self._began_at})
            if (peak := peak_gpu_bytes()) is not None:
                self._context.measure(_PEAKS, {"gpu_peak_memory_gib": peak / 2**30})
            groups = self._measured(engine.state.iteration)
            self._parser.feed(engine.state, self._context.new_times, groups, None, self._errors)

    def close_window(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        if self._is_running and (self._schedule is None or self._schedule.is_due(iteration, self._context.exchange)):
            self._close(engine, iteration, is_last=False)

    def _end_run(self, engine: Engine) -> None:
        if not self._is_running:
            return
        running.end_run(engine)
        iteration = engine.state.iteration - self._note_abandoned(engine)
        self._close(engine, iteration, is_last=True)
        foreground_sink.write_finished()
        # A moment for the monitors, so that their findings are there when `run` returns. Only `strict` waits for a GPU.
        pipeline = self._context.pipeline
        if self._options.strict and pipeline.has_all_windows():
            pipeline.drain(self._errors)
        elif self._options.strict or self._is_latest_ready():
            wait_until(self._context.have_monitors_seen_all, _SECONDS_FOR_MONITORS)
        self._errors.raise_held()

    def _after_run(self, _: object = None) -> None:
        self._context.pipeline.end_thread(_SECONDS_FOR_THE_THREAD if self._is_latest_ready() else 0)
        self._context.repeat_findings()

    def _is_latest_ready(self) -> bool:
        return self._subscriptions.latest is None or self._subscriptions.latest.ready()

    def close_aborted_run(self, engine: Engine) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._is_running:
            call_each(self._context.monitors, "on_abort", self._errors, engine)
            self._note_abandoned(engine)
            self._add_last_measurements(engine, "before_save")
            self._publish(self._own_window(self._last_iteration), is_needed=True, is_last=True)

    def _note_abandoned(self, engine: Engine) -> bool:
        """The run may end in an iteration that has begun, but whose step never came to its end."""
        if self._last_iteration == engine.state.iteration - 1:
            self._context.abandoned = engine.state.iteration
        return self._context.abandoned == engine.state.iteration

    def is_needed_here(self) -> bool:
        return self._errors.strict or is_needed_here(self._context)

    def _close(self, engine: Engine, iteration: int, is_last: bool) -> None:
        self._add_last_measurements(engine, "before_close")
        self._parser.report_mixed_types(iteration, self._errors)
        exchange = self._context.exchange
        if exchange is None:
            self._publish(self._own_window(iteration), is_needed=True, is_last=is_last)
            return
        is_needed = self.is_needed_here()
        # The user often asks for a run's result afterwards, when the store's host may be gone.
        is_asked_for = is_last and self.role == BY_USER
        if is_asked_for and self._latest_with_values and not self._open:
            self._latest_with_values.want()
        window = exchange.next_window(self._open.pieces(), iteration, is_last, is_needed or is_asked_for)
        self._publish(window, is_needed, is_last, send=functools.partial(exchange.send, window))
        # Within another run, training goes on at once. Else the program may exit next, so the window has to leave.
        if is_last and not running.place_of_enclosing_run(engine):
            exchange.channel.flush()

    def _own_window(self, iteration: int) -> Window | None:
        if not self._open:
            return None
        exchange = self._context.exchange
        rank = global_rank()
        window = Window(self._open.pieces(), iteration, exchange.ranks if exchange else [rank], rank)
        window.start_copy()
        return window

    def _publish(self, window: Window | None, is_needed: bool, is_last: bool, send: Job | None = None) -> None:
        if window is None:
            self._is_running = not is_last
            self._errors.raise_held()
            return
        context = self._context
        check = functools.partial(
            check_window, context, window, self._options.name, bool(self._subscriptions.views), self._errors
        )
        jobs: Iterator[Job] | None = None
        is_ready = False

        def move() -> None:
            nonlocal jobs, is_ready
            if jobs is None:
                # Numbers that are there are checked at once, so that `strict` stops the run at this very window.
                is_ready = is_needed and window.ready() and bool(window.read())
                jobs = iter(
                    window_jobs(context, window, None if is_ready else check, self._errors) if is_needed else ()
                )
            self._open.clear()
            self._is_running = not is_last
            self._cut_short = window if is_last else None
            self._latest_with_values = window if window.own_keys else self._latest_with_values
            if is_needed:
                context.totals.expect(window)
                context.pipeline.submit(jobs)  # An iterator, so that a second `move` adds none.
            else:
                context.totals = RunningTotals(None)
            self._subscriptions.publish(window, is_needed)

        context.hand_over(move, first=send)
        if is_ready:
            check()
        self._errors.raise_held()

    def last_result(self) -> Window | None:
        window = self._subscriptions.latest
        if window and not window.own_keys and not window.read().keys:  # The run ended with a full window.
            window = self._latest_with_values
        if window:
            window.want()
        return window

    def state_dict(self) -> dict[str, Any]:
        if self._restored:
            return self._restored.to_state()
        self._context.finish_handing_over()
        if not self._is_running:
            return SavedWindows.after_a_run(self._context, self._last_iteration, self._cut_short).to_state()
        self._add_last_measurements(self.attachment.engine(), "before_save")
        return SavedWindows.in_a_run(
            self._context, self._last_iteration, self._open.stats(), self.is_needed_here()
        ).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = SavedWindows.from_state(state)

    def reopens_window(self, engine: Engine) -> bool:
        """Whether the iteration that has just begun continues a window from a checkpoint."""
        saved = self._restored
        if not (saved and saved.own_part(self._context) and saved.iteration == engine.state.iteration - 1):
            return False
        # Ignite doesn't fire EPOCH_COMPLETED again for an epoch whose last iteration was checkpointed.
        epoch_length = engine.state.epoch_length
        return not (self._closes_each_epoch and epoch_length and saved.iteration % epoch_length == 0)

    def _note_left_out(self, engine: Engine) -> None:
        """Ending an epoch at ITERATION_STARTED leaves that iteration out, and several such epochs may follow."""
        if engine.state.iteration == max(self._last_iteration, self._left_out) + 1:
            self._left_out = engine.state.iteration

    def _continue_after_a_jump(self, engine: Engine) -> None:
        """The engine has started over, goes on from a checkpoint, or has left an iteration out."""
        saved = self._restored
        left_out = self._left_out
        self._left_out = 0
        has_seen_the_start = self._last_iteration > 0 or self._began_at == 0
        if not saved and has_seen_the_start and left_out and engine.state.iteration == left_out + 1:
            return
        restore(self._context, self._open, saved, engine.state.iteration - 1, self.reopens_window(engine))
        self._restored = None


def reducer_of(context: EngineContext) -> Reducer | None:
    attachment = context.attachments.get("reducer")
    return attachment.owner if attachment and isinstance(attachment.owner, Reducer) else None


def ensure_reducer(engine: Engine) -> None:
    """Monitors and recorded values need windows. Without a reducer, they get a hidden one that ends at each write."""
    if "reducer" not in context_of(engine).attachments:
        Reducer(engine, Events.COMPLETED, ReducerOptions(local=True), FOR_MONITORS)


def remove_hidden_reducer(context: EngineContext) -> None:
    if (reducer := reducer_of(context)) and reducer.role == FOR_MONITORS:
        context.detach("reducer")
