"""The reducer: feeds an engine's numbers into a window, and combines the window over the ranks."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import (
    RUN_ENDS,
    AnyEvents,
    Attachment,
    Order,
    check_events,
    each_event,
    step_name,
)
from ignite_trackers.handlers.checks import check_function, check_name, check_seconds
from ignite_trackers.handlers.observer import observe
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.reducing.batches import padding_sampler
from ignite_trackers.handlers.reducing.feed import Feed
from ignite_trackers.handlers.reducing.inbox import Inboxes, counts_iterations
from ignite_trackers.meters.exchange import Exchange, resolve_group
from ignite_trackers.meters.pace import Pace
from ignite_trackers.meters.reductions import Reductions
from ignite_trackers.meters.result import WindowResult
from ignite_trackers.meters.saved import SavedWindows
from ignite_trackers.meters.tally import Tally
from ignite_trackers.meters.window import Window
from ignite_trackers.values.problems import Problems


class DistributedReducer:
    """Makes the handlers of an engine log the sample-weighted mean over all iterations and ranks of each window.

    Attach it on every rank. In one process it gives the window's mean.

    Args:
        group: the process group to combine over; by default all ranks.
        local: combine nothing across ranks, for an engine that runs on one rank only.
        timeout: the most seconds to wait for another rank. The window is then written as partial.
        batch_size: `batch -> weight`; by default the length of the first tensor in the batch, else 1.
        reductions: glob patterns of keys to "mean", "sum", "min", "max" or "last". The first that matches counts.
        strict: raise `TrackerError` in place of each warning.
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
        self._group, self._local, self._timeout, self._name = group, local, timeout, name
        self._batch_size, self._output_transform = batch_size, output_transform
        self._problems = Problems(strict)
        self._window = Window(Reductions(reductions))
        self._attachment: Attachment | None = None
        self._exchange: Exchange | None = None
        self._inboxes = Inboxes(False, False)
        self._unchecked: deque[WindowResult] = deque(maxlen=1024)
        self._pace: Pace | None = None
        self._running = False
        self._fed_until = 0
        self._last_window: list[Tally] = []
        self._restored: SavedWindows | None = None
        self._first_run = 0

    @property
    def result(self) -> WindowResult | None:
        """The last window of the current or last run, the same on every rank."""
        return self._inboxes.latest and self._inboxes.latest.read()

    def attach(self, engine: Engine, event: AnyEvents, *, every_secs: float | None = None) -> Attachment:
        """Close a window at `event` and when the run ends. Replaces the engine's earlier reducer.

        With `every_secs`, a window closes at `event` only once about that long has passed, as agreed by the ranks.
        """
        check_events(engine, event)
        if every_secs is not None:
            check_seconds(every_secs, "every_secs")
        if self._attachment is not None and self._attachment.engine() not in (engine, None):
            raise ValueError("This reducer already serves another engine. Each engine needs one of its own.")
        events, observer = each_event(event), observe(engine)
        attachment = observer.replace(engine, "reducer")
        self._attachment, self._every_secs = attachment, every_secs
        self._pairing = self._name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        self._inboxes = Inboxes(any(map(counts_iterations, events)), self._output_transform is None)
        self._closes_each_epoch = any(e == Events.EPOCH_COMPLETED and not getattr(e, "filter", None) for e in events)
        observer.reducer = self
        attachment.on(Events.STARTED, self._begin, Order.REDUCE)
        attachment.on(Events.ITERATION_COMPLETED, self._take_iteration, Order.REDUCE)
        attachment.on(RUN_ENDS, self._finish, Order.REDUCE)
        # Each handler on an iteration event costs a little of every step, so the one that feeds also closes.
        self._closing_filters = [getattr(e, "filter", None) for e in events if e == Events.ITERATION_COMPLETED]
        for closing in events:
            if closing != Events.ITERATION_COMPLETED:
                attachment.on(closing, self.close_window, Order.REDUCE)
        attachment.on_remove(observer.forget_reducer)
        return attachment

    def state_dict(self) -> dict[str, Any]:
        """What no handler has written yet. It needs no other rank, and so is empty if there are several."""
        saved = SavedWindows(self._fed_until, [], {})
        if self._exchange and len(self._exchange.ranks) == 1:
            # A run that was stopped has written its last window early. If it goes on, that window is still open.
            saved.open.extend(self._window.tallies() if self._running else self._last_window)
            for tag, inboxes in self._inboxes.by_tag().items() if self._running else ():
                if inboxes and inboxes[0].unread:
                    unread = WindowResult.of_several(inboxes[0].unread)
                    saved.unread[tag] = (unread.iteration, unread.tally())
        return (self._restored or saved).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        self._restored = SavedWindows.from_state(state)

    def reopens_window(self, engine: Engine) -> bool:
        """Whether the iteration that has just begun continues a window from a checkpoint."""
        saved, state = self._restored, engine.state
        if not (saved and saved.open and saved.iteration == state.iteration - 1):
            return False
        # Ignite doesn't fire EPOCH_COMPLETED again for an epoch whose last iteration was checkpointed.
        new_epoch = bool(state.epoch_length) and saved.iteration % (state.epoch_length or 1) == 0
        return not (new_epoch and self._closes_each_epoch)

    def realign_runs(self, trainer: Engine) -> None:
        """At a point that all ranks pass, so that one run too many on some of them doesn't offset all later ones."""
        self._first_run += 2**20

    def close_alone(self) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._running and self._exchange:
            self._running, self._last_window = False, self._window.close()
            self._publish(self._exchange.alone(self._last_window, self._fed_until))

    def _begin(self, engine: Engine) -> None:
        group = resolve_group(self._group, self._local)
        if self._exchange is None or not self._exchange.serves(group):
            self._exchange = Exchange(self._pairing, group, self._timeout, self._problems)
        self._exchange.begin_run(self._first_run)
        if not 0 < self._fed_until <= engine.state.iteration:
            self._window.close()  # What a failed run left belongs only to a run that goes on from there.
        self._running, self._last_window = True, []
        self._pace = Pace(self._every_secs, engine.state.iteration) if self._every_secs else None
        self._inboxes.begin_run(engine)
        observer = observe(engine)
        observer.inboxes, self._monitors = self._inboxes, observer.monitors
        views = self._inboxes.views
        self._feed = Feed(engine, self._window, self._batch_size, self._output_transform, views, self._problems)
        self._check_padding(engine)

    def _take_iteration(self, engine: Engine) -> None:
        if not self._running:  # Attached in the middle of a run.
            self._begin(engine)
        if self._restored:
            self._restore(engine, self._restored)
        self._fed_until = iteration = engine.state.iteration
        self._feed.add_iteration(engine)
        for passes in self._closing_filters:
            if passes is None or passes(engine, iteration):
                self.close_window(engine)

    def _restore(self, engine: Engine, saved: SavedWindows) -> None:
        assert self._exchange
        self._window.close()
        if len(self._exchange.ranks) == 1 and saved.iteration == engine.state.iteration - 1:
            self._window.include(saved.open if self.reopens_window(engine) else ())
            for tag, (iteration, tally) in saved.unread.items():
                for inbox in self._inboxes.by_tag().get(tag, ()):
                    inbox.unread = list(filter(None, [self._exchange.alone([tally], iteration)]))
        self._restored = None

    def close_window(self, engine: Engine) -> None:
        """What the reducer does at its event."""
        if not self._running or self._exchange is None:
            return
        iteration = engine.state.iteration
        plan = self._pace.proposal(iteration, alone=len(self._exchange.ranks) == 1) if self._pace else None
        if self._pace and plan is None:
            return
        self._feed.add_last_readings(engine)
        result, plan = self._exchange.close(self._window, iteration, plan)
        if self._pace and plan:
            self._pace.adopt(plan, iteration, closed=result is not None)
        self._publish(result)

    def _finish(self, engine: Engine) -> None:
        if self._running and self._exchange:
            self._running = False
            self._feed.add_last_readings(engine)
            self._last_window = self._window.tallies()
            self._publish(self._exchange.finish(self._window, engine.state.iteration))

    def _publish(self, result: WindowResult | None) -> None:
        if result is not None:
            result.on_read = self._check
            self._inboxes.publish(result)
            self._unchecked.append(result)
        while self._unchecked and self._unchecked[0].ready():
            self._unchecked.popleft().read()
        self._problems.raise_held()

    def _check(self, result: WindowResult) -> None:
        """Runs once for each window, on whichever thread first has its numbers."""
        assert self._exchange
        if result.lost_in_flight:
            self._exchange.collective_failed(f"no numbers from ranks {result.missing_ranks}")
        speaks = self._speaks_for(result.missing_ranks)
        for monitor in list(self._monitors.values()):
            self._problems.attempt(type(monitor).__name__, monitor.examine, result, speaks)
        if not speaks:
            return
        for key, iteration, rank in result.nonfinite():
            of = "" if self._name in (None, "train") else f" of {self._name!r}"
            message = f"{key!r} was NaN or infinite at iteration {iteration}{of} on rank {rank}."
            self._problems.report(("nonfinite", key), message)
        if self._inboxes.views and result.has_view_of_only_some_ranks():
            self._problems.report(
                "views",
                "A handler's output_transform is known only on some ranks, so its means cover only those. "
                "Give the output_transform to the DistributedReducer on every rank.",
            )

    def _speaks_for(self, missing: list[int]) -> bool:
        """What all ranks know is said by the first of them. An error is raised on all."""
        assert self._exchange
        first = next(rank for rank in self._exchange.ranks if rank not in missing)
        return self._problems.strict or first == self._exchange.rank

    def _check_padding(self, engine: Engine) -> None:
        assert self._exchange
        sampler = padding_sampler(engine.state.dataloader)
        if sampler is None or len(self._exchange.ranks) == 1 or not self._speaks_for([]):
            return
        # In training, a few repeats do no harm. This is what an evaluation looks like.
        if engine.state.max_epochs == 1 and not (self._inboxes.by_iteration and sampler.shuffle):
            size = len(sampler.dataset)  # type: ignore[arg-type]
            self._problems.report(
                "padding",
                f"DistributedSampler pads {size:,} samples to {sampler.total_size:,}, so {sampler.total_size - size} "
                "of them are counted twice in this evaluation. For exact results use "
                "sampler=range(rank, len(dataset), world_size): the reducer takes uneven shards.",
            )
