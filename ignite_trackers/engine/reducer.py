"""The reducer: feeds an engine's numbers into a window, and combines the window over the ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events, State

from ignite_trackers.core.checks import check_function, check_name, check_seconds
from ignite_trackers.core.device import peak_gpu_bytes
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.engine import late_windows, running
from ignite_trackers.engine.attachment import (
    RUN_ENDS,
    AnyEvents,
    Attachment,
    Order,
    check_events,
    counts_iterations,
    each_event,
    step_name,
)
from ignite_trackers.engine.closing import RankOptions, WindowCloser
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.engine.reducer_state import restore_totals, restore_windows, save_windows
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.windows.accumulator import MetricAccumulator
from ignite_trackers.windows.batches import BatchSizes, weigh
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.outputs import TIMING, Group, OutputTransform
from ignite_trackers.windows.parser import OutputParser, Reductions
from ignite_trackers.windows.parts import RankPart
from ignite_trackers.windows.saved import SavedWindows
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.windows.totals import RunningTotals

# Who attached a reducer. One for monitors alone is hidden, and the handlers go on logging current values.
BY_USER = "user"
BY_SETUP = "setup_tracking"
FOR_MONITORS = "monitors"

_PEAKS = MetricKey("system", reduction="max")


class DistributedReducer:
    """Makes the handlers of an engine log the sample-weighted mean over all iterations and ranks of each window.

    Attach it on every rank. In one process it gives the window's mean.

    Args:
        group: the process group to combine over; by default all ranks.
        local: combine nothing across ranks, for an engine that runs on one rank only.
        timeout: a window is written as partial once a rank has been silent for this many seconds. Training goes on
            meanwhile.
        backend: "gloo" keeps logging off the GPU's network. By default it uses NCCL if the group does.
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
        backend: str | None = None,
    ) -> None:
        check_seconds(timeout, "timeout")
        check_function(batch_size, "batch_size")
        check_function(output_transform, "output_transform")
        if name is not None:
            check_name(name, "name")
        if group is not None and (local or not (hasattr(group, "rank") or group == -100)):
            raise ValueError("group must be a torch.distributed process group, and can't be combined with local=True")
        if backend not in (None, "gloo"):
            raise ValueError(f'backend must be "gloo", or None for that of the job, not {backend!r}')
        self._options = RankOptions(group, local, timeout, backend, name)
        self._batch_size = batch_size
        self._strict = strict
        self._transform = output_transform
        self._window = MetricAccumulator()
        self._parser = OutputParser(self._window, Reductions(reductions))
        self._subscriptions = Subscriptions(by_iteration=False, takes_views=False)
        self._attachment: Attachment | None = None
        self._means: tuple[object, Means | None] = (None, None)
        self._errors = ErrorReporter(strict)
        self._running = False
        self._began_at = self._last_iteration = 0
        self._left_out = 0  # The latest iteration that began but whose step never ran, until the next one is done.
        self._last_window = RankPart([])
        self._restored: SavedWindows | None = None
        self._context = EngineContext()
        self._closer = WindowCloser(
            self._context, self._window, self._subscriptions, RankOptions(local=True), "", None, False
        )

    @property
    def result(self) -> Means | None:
        """The last window of the current or last run, or None before its first.

        Reading its numbers waits for the GPU and for the other ranks.
        """
        latest = self._subscriptions.latest
        if latest and not latest.has_own_values and not latest.read().keys:  # The run ended with a full window.
            latest = self._subscriptions.latest_with_values
        if latest is not self._means[0]:
            self._means = (latest, Means(latest) if latest else None)
        if latest:
            latest.want()
        return self._means[1]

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
        pairing = self._options.name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        self._subscriptions = Subscriptions(any(map(counts_iterations, events)), takes_views=self._transform is None)
        closer = self._closer = context.closer = WindowCloser(
            context, self._window, self._subscriptions, self._options, pairing, every_secs, self.role == BY_USER
        )
        attachment.on_remove(closer.detach)
        self._closes_each_epoch = any(e == Events.EPOCH_COMPLETED and not getattr(e, "filter", None) for e in events)
        self._closes_only_at_end = events == [Events.COMPLETED]
        attachment.on(Events.STARTED, self._begin_run, Order.REDUCE)
        attachment.on(Events.EPOCH_STARTED, self._note_left_out, Order.REDUCE, tiny=True)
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
        window = self._window.stats() if self._running else [self._last_window.read()][: len(self._last_window.pieces)]
        is_alone = self._closer.exchange is None
        return save_windows(self._context, self._last_iteration, window, self._running, is_alone).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        self._restored = SavedWindows.from_state(state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a copied engine's checkpoint handler, is attached to nothing."""
        return DistributedReducer, ()

    # The rest is for the package's own parts.

    def close_window(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        if self._running and self._closer.is_due(iteration):
            self._complete_window(iteration)
            self._closer.close(iteration)

    def close_alone(self) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._running:
            if self._attachment is not None and (engine := self._attachment.engine()) is not None:
                self._context.monitors.call("on_abort", self._errors, engine)
                self._note_abandoned(engine)
            self._add_last_measurements("before_save")
            self._running = False
            self._last_window = RankPart(self._window.pieces())
            self._closer.close_alone(self._last_window, self._last_iteration)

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
        iteration = engine.state.iteration
        if not 0 < self._last_iteration <= iteration or (self._closes_only_at_end and self.role != FOR_MONITORS):
            self._window.clear()  # What a failed run left belongs only to a run that goes on from there.
        self._running = True
        self._began_at = iteration
        self._context.abandoned = -1
        self._loader: Any = self
        running.begin_run(engine)
        if engine.last_event_name == Events.STARTED:
            self._context.observations = None  # Those of a step that failed.
            self._context.fed_early = -1
        self._last_window = RankPart([])
        self._subscriptions.begin_run(engine)
        self._context.subscriptions = self._subscriptions
        self._closer.begin_run(engine, self._errors)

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
        tap = self._window.tap = context.tap
        groups = self._parser.find_groups(state, self._transform, self._errors)
        if self._subscriptions.views or context.measurements or not context.timer_keys.issuperset(state.times):
            groups = self._other_groups(state) + groups
        weight = weigh(state.batch, self._batch_size, self._errors) if self._batch_size else self._sizes.of(state.batch)
        weight = self._parser.feed(state, context.new_times, groups, weight, self._errors)
        if observations := context.observations:
            context.observations = None
            self._parser.feed_observations(observations, weight, state.iteration, self._errors)
        self._last_iteration = state.iteration
        if tap is not None and tap.on_device:
            tap.copy_if_due()
        if late_windows.waiting:
            late_windows.write_arrived()
        for passes in self._closing_filters:
            if passes is None or passes(engine, state.iteration):
                self.close_window(engine)

    def _note_left_out(self, engine: Engine) -> None:
        """Ending an epoch at ITERATION_STARTED leaves that iteration out, and several such epochs may follow."""
        if engine.state.iteration == max(self._last_iteration, self._left_out) + 1:
            self._left_out = engine.state.iteration

    def _take_up(self, engine: Engine) -> None:
        """The engine has started over, goes on from a checkpoint, or has left an iteration out."""
        saved = self._restored
        left_out = self._left_out
        self._left_out = 0
        has_seen_the_start = self._last_iteration > 0 or self._began_at == 0
        if not saved and has_seen_the_start and left_out and engine.state.iteration == left_out + 1:
            return
        is_alone = self._closer.exchange is None
        reopens = self.reopens_window(engine) and is_alone
        restore_totals(self._context, saved, engine.state.iteration - 1, reopens)
        self._context.fed_early = -1
        if saved:
            self._window.clear()
            if is_alone and saved.iteration == engine.state.iteration - 1:
                self._window.include(saved.open if reopens else [])
                restore_windows(self._subscriptions, saved, self._closer.own_result)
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
        self._note_abandoned(engine)
        iteration = engine.state.iteration
        if iteration == self._context.abandoned:
            iteration -= 1
        self._complete_window(iteration)
        self._last_window = RankPart(self._window.pieces())
        self._closer.end_run(engine, self._last_window, iteration)
        self._closer.wait_for_monitors(self._strict)
        self._errors.raise_held()

    def _note_abandoned(self, engine: Engine) -> None:
        """The run may end in an iteration that has begun, but whose step never came to its end."""
        if self._last_iteration == engine.state.iteration - 1:
            self._context.abandoned = engine.state.iteration


def ensure_reducer(engine: Engine) -> None:
    """Monitors and recorded values need windows. Without a reducer, they get a hidden one that ends at each write."""
    if context_of(engine).reducer is None:
        hidden = DistributedReducer(local=True)
        hidden.role = FOR_MONITORS
        hidden.attach(engine, Events.COMPLETED)


def _detach(context: EngineContext, engine: Engine | None) -> None:
    context.reducer = context.closer = context.subscriptions = context.observations = None
    context.abandoned = -1
    running.end_run(engine)
    context.monitors.finish(0)
    context.monitors.sum_up()
