"""Opens, closes and restores the windows of one engine. It is the working half of a `DistributedReducer`."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.distributed.ranks import resolve_group
from ignite_trackers.distributed.schedule import TimeSchedule
from ignite_trackers.handlers.attachment import RUN_ENDS, AnyEvents, Attachment, Order, each_event, step_name
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.reducing import checks
from ignite_trackers.handlers.reducing.feed import Feed
from ignite_trackers.handlers.reducing.subscriptions import Inboxes, counts_iterations
from ignite_trackers.metrics.accumulator import MetricAccumulator
from ignite_trackers.metrics.reductions import Reductions
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.metrics.saved import SavedWindows
from ignite_trackers.metrics.stats import MetricStats

_RUNS_PER_EPOCH = 2**20  # More than any evaluator makes.


class Options(NamedTuple):
    """The arguments of `DistributedReducer`, and whether only monitors read the windows."""

    group: Any = None
    local: bool = False
    timeout: float = 60.0
    batch_size: Callable[[Any], Any] | None = None
    reductions: Mapping[str, str] | None = None
    strict: bool = False
    output_transform: OutputTransform | None = None
    name: str | None = None
    only_monitors: bool = False


class WindowKeeper:
    def __init__(self, options: Options) -> None:
        self._options, self._errors = options, ErrorReporter(options.strict)
        self.inboxes = Inboxes(False, False, False)
        self._window = MetricAccumulator(Reductions(options.reductions))
        self._exchange = Exchange("", None, options.timeout, self._errors)  # Until a run shows the group.
        self._unchecked: deque[WindowResult] = deque(maxlen=1024)
        self._pace: TimeSchedule | None = None
        self._running = False
        self._fed_until = self._first_run = 0
        self._last_window: list[MetricStats] = []
        self._restored: SavedWindows | None = None

    def attach(self, engine: Engine, event: AnyEvents, every_secs: float | None = None) -> Attachment:
        events, context, options = each_event(event), context_of(engine), self._options
        attachment = context.replace(engine, "reducer")
        context.keeper, self._monitors, self._every_secs = self, context.monitors, every_secs
        attachment.on_remove(context.forget_keeper)
        self._pairing = options.name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        by_iteration = any(map(counts_iterations, events))
        self.inboxes = Inboxes(by_iteration, options.output_transform is None, options.only_monitors)
        self._closes_each_epoch = any(e == Events.EPOCH_COMPLETED and not getattr(e, "filter", None) for e in events)
        attachment.on(Events.STARTED, self._begin, Order.REDUCE)
        attachment.on(Events.ITERATION_COMPLETED, self._take_iteration, Order.REDUCE)
        attachment.on(RUN_ENDS, self._finish, Order.REDUCE)
        # Each handler on an iteration event costs a little of every step, so the one that feeds also closes.
        self._closing_filters = [getattr(e, "filter", None) for e in events if e == Events.ITERATION_COMPLETED]
        for closing in events:
            if closing != Events.ITERATION_COMPLETED:
                attachment.on(closing, self.close_window, Order.REDUCE)
        return attachment

    def _begin(self, engine: Engine) -> None:
        options, iteration = self._options, engine.state.iteration
        group = resolve_group(options.group, options.local)
        if not self._exchange.serves(group):
            self._exchange = Exchange(self._pairing, group, options.timeout, self._errors)
        self._exchange.begin_run(self._first_run)
        if not 0 < self._fed_until <= iteration:
            self._window.close()  # What a failed run left belongs only to a run that goes on from there.
        self._running, self._last_window = True, []
        self._pace = TimeSchedule(self._every_secs, iteration) if self._every_secs else None
        self.inboxes.begin_run(engine)
        context_of(engine).inboxes, views = self.inboxes, self.inboxes.views
        self._feed = Feed(engine, self._window, options.batch_size, options.output_transform, views, self._errors)
        if not self._exchange.is_alone and self._speaks_for([]):
            checks.check_padding(engine, self.inboxes.by_iteration, self._errors)

    def _take_iteration(self, engine: Engine) -> None:
        if not self._running:  # Attached in the middle of a run.
            self._begin(engine)
        if self._restored:
            self._restore(engine, self._restored)
        self._fed_until = iteration = engine.state.iteration
        if self.inboxes.views or not self._feed.shortcut.take(engine.state):
            self._feed.add_iteration(engine)
        for passes in self._closing_filters:
            if passes is None or passes(engine, iteration):
                self.close_window(engine)

    def close_window(self, engine: Engine) -> None:
        if not self._running:
            return
        iteration = engine.state.iteration
        plan = self._pace.proposal(iteration, self._exchange.is_alone) if self._pace else None
        if self._pace and plan is None:
            return
        self._feed.add_last_readings(engine)
        result, plan = self._exchange.close(self._window, iteration, plan)
        if self._pace and plan:
            self._pace.adopt(plan, iteration, closed=result is not None)
        self._publish(result)

    def _finish(self, engine: Engine) -> None:
        if self._running:
            self._running = False
            self._feed.add_last_readings(engine)
            self._last_window = self._window.tallies()
            self._publish(self._exchange.finish(self._window, engine.state.iteration))

    def close_alone(self) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._running:
            self._feed.catch_up()
            self._running, self._last_window = False, self._window.close()
            self._publish(self._exchange.alone(self._last_window, self._fed_until))

    def realign_runs(self, trainer: Engine) -> None:
        """At a point that all ranks pass, so that one run too many on some of them doesn't offset all later ones."""
        self._first_run += _RUNS_PER_EPOCH

    def _publish(self, result: WindowResult | None) -> None:
        if result is not None:
            result.on_read = self._check
            self.inboxes.publish(result)
            self._unchecked.append(result)
        while self._unchecked and self._unchecked[0].ready():
            self._unchecked.popleft().read()
        self._errors.raise_held()

    def _check(self, result: WindowResult) -> None:
        """Runs once for each window, on whichever thread first has its numbers."""
        if result.lost_in_flight:
            self._exchange.collective_failed(f"no numbers from ranks {result.missing_ranks}")
        speaks = self._speaks_for(result.missing_ranks)
        for monitor in list(self._monitors.values()):
            self._errors.attempt(type(monitor).__name__, monitor.examine, result, speaks)
        if speaks:
            checks.check_numbers(result, self._options.name, self._errors)
        if speaks and self.inboxes.views:
            checks.check_views(result, self._errors)

    def _speaks_for(self, missing: list[int]) -> bool:
        """What all ranks know is said by the first of them. An error is raised on all."""
        first = next(rank for rank in self._exchange.ranks if rank not in missing)
        return self._errors.strict or first == self._exchange.rank

    def state_dict(self) -> dict[str, Any]:
        saved = SavedWindows(self._fed_until, [], {})
        if self._exchange.is_alone and self._running:
            self._feed.catch_up()
            saved.open.extend(self._window.tallies())
            for tag, inboxes in self.inboxes.by_tag().items():
                if inboxes and inboxes[0].unread:
                    unread = WindowResult.of_several(inboxes[0].unread)
                    saved.unread[tag] = (unread.iteration, unread.tally())
        elif self._exchange.is_alone:
            # A run that was stopped has written its last window early. If it goes on, that window is still open.
            saved.open.extend(self._last_window)
        return (self._restored or saved).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = SavedWindows.from_state(state)

    def reopens_window(self, engine: Engine) -> bool:
        """Whether the iteration that has just begun continues a window from a checkpoint."""
        saved, state = self._restored, engine.state
        if not (saved and saved.open and saved.iteration == state.iteration - 1):
            return False
        # Ignite doesn't fire EPOCH_COMPLETED again for an epoch whose last iteration was checkpointed.
        new_epoch = bool(state.epoch_length) and saved.iteration % (state.epoch_length or 1) == 0
        return not (new_epoch and self._closes_each_epoch)

    def _restore(self, engine: Engine, saved: SavedWindows) -> None:
        self._window.close()
        if self._exchange.is_alone and saved.iteration == engine.state.iteration - 1:
            self._window.include(saved.open if self.reopens_window(engine) else ())
            for tag, (iteration, tally) in saved.unread.items():
                for inbox in self.inboxes.by_tag().get(tag, ()):
                    inbox.unread = list(filter(None, [self._exchange.alone([tally], iteration)]))
        self._restored = None
