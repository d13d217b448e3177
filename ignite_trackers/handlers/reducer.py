"""The reducer: feeds an engine's numbers into a window, and combines the window over the ranks."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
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
from ignite_trackers.handlers.batches import count_samples, padding_sampler
from ignite_trackers.handlers.checks import check_function, check_name, check_seconds
from ignite_trackers.handlers.inbox import Inboxes, counts_iterations
from ignite_trackers.handlers.observer import observe
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.readings import Readings
from ignite_trackers.meters.exchange import Exchange, resolve_group
from ignite_trackers.meters.memory import peak_gpu_bytes
from ignite_trackers.meters.pace import Pace
from ignite_trackers.meters.reductions import Reductions
from ignite_trackers.meters.result import WindowResult
from ignite_trackers.meters.tally import FIELDS, Meter, Tally
from ignite_trackers.meters.window import Source, Weight, Window, on_host
from ignite_trackers.values.entries import as_scalar
from ignite_trackers.values.problems import Problems, describe

STATE_FORMAT = 1
COUNTS = Source("counts", how="sum")
_PEAKS = Source("system", how="max")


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
        self._restored: tuple[int, list[Tally]] | None = None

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
        if self._attachment and self._attachment.engine() not in (engine, None):
            raise ValueError("This reducer already serves another engine. Each engine needs one of its own.")
        events, observer = each_event(event), observe(engine)
        attachment = observer.replace(engine, "reducer")
        self._attachment, self._every_secs = attachment, every_secs
        self._pairing = self._name or ",".join([step_name(engine), *(getattr(e, "name", e) for e in events)])
        self._inboxes = Inboxes(any(map(counts_iterations, events)), self._output_transform is None)
        observer.reducer = self
        attachment.on(Events.STARTED, self._begin, Order.REDUCE)
        attachment.on(Events.ITERATION_COMPLETED, self._feed, Order.REDUCE)
        attachment.on(RUN_ENDS, self._finish, Order.REDUCE)
        for closing in events:
            attachment.on(closing, self._close, Order.REDUCE)
        attachment.on_remove(observer.forget_reducer)
        return attachment

    def state_dict(self) -> dict[str, Any]:
        """The open window, as plain lists. It needs no other rank, and so is empty if there are several."""
        alone = self._exchange is None or len(self._exchange.ranks) == 1
        # A run that was stopped has written its last window early. If it goes on, that window is still open.
        open_window = self._window.tallies() if self._running else self._last_window
        iteration, tallies = self._restored or (self._fed_until, open_window if alone else [])
        window = [{"meters": list(map(list, t.meters)), "stats": on_host(t).stats.tolist()} for t in tallies]
        return {"format": STATE_FORMAT, "iteration": iteration, "window": window}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"This release reads a reducer's state of format {STATE_FORMAT}, not {state.get('format')}"
            )
        tallies = [
            Tally(tuple(Meter(*meter) for meter in part["meters"]), np.array(part["stats"], float).reshape(FIELDS, -1))
            for part in state["window"]
        ]
        self._restored = (state["iteration"], tallies)

    def close_alone(self) -> None:
        """End a run that an error has cut short. Other ranks may be anywhere, so its window is this rank's only."""
        if self._running and self._exchange:
            self._running, self._last_window = False, self._window.close()
            self._publish(self._exchange.alone(self._last_window, self._fed_until))

    def _begin(self, engine: Engine) -> None:
        group = resolve_group(self._group, self._local)
        if self._exchange is None or not self._exchange.serves(group):
            self._exchange = Exchange(self._pairing, group, self._timeout, self._problems)
        self._exchange.begin_run()
        if not 0 < self._fed_until <= engine.state.iteration:
            self._window.close()  # What a failed run left belongs only to a run that goes on from there.
        self._running, self._last_window = True, []
        self._pace = Pace(self._every_secs, engine.state.iteration) if self._every_secs else None
        self._inboxes.begin_run(engine)
        observe(engine).inboxes = self._inboxes
        self._check_padding(engine)

    def _feed(self, engine: Engine) -> None:
        if not self._running:  # Attached in the middle of a run.
            self._begin(engine)
        observer, iteration = observe(engine), engine.state.iteration
        if self._restored:
            self._restore(iteration)
        weight = self._weigh(engine.state.batch)
        readings = Readings(self._problems)
        readings.add_output(engine, self._output_transform)
        for view, transform in self._inboxes.views.items():
            readings.add_output(engine, transform, view)
        readings.add_measurements(observer)
        readings.add_users_times(engine, observer)
        (readings.host if isinstance(weight, (int, float)) else readings.device).append((COUNTS, {"samples": weight}))
        self._window.add(readings.host, readings.device, weight, iteration)
        self._fed_until = iteration

    def _restore(self, iteration: int) -> None:
        assert self._restored
        assert self._exchange
        (saved_at, tallies), self._restored = self._restored, None
        self._window.close()
        if saved_at == iteration - 1 and len(self._exchange.ranks) == 1:
            self._window.include(tallies)

    def _weigh(self, batch: Any) -> Weight:
        if self._batch_size is not None:
            try:
                size = self._batch_size(batch)
                weight = as_scalar(size)
                if weight is not None and not (isinstance(weight, float) and not 0 <= weight < math.inf):
                    return weight
                flaw = f"returned {size!r:.80}, which is no number of samples"
            except Exception as error:
                flaw = f"failed: {describe(error)}"
            self._problems.report("batch_size", f"The reducer's batch_size {flaw}. It uses the default weight.")
        return count_samples(batch)

    def _close(self, engine: Engine) -> None:
        if not self._running or self._exchange is None:
            return
        iteration = engine.state.iteration
        plan = self._pace.proposal(iteration, alone=len(self._exchange.ranks) == 1) if self._pace else None
        if self._pace and plan is None:
            return
        self._add_last_readings(engine)
        result, plan = self._exchange.close(self._window, iteration, plan)
        if self._pace and plan:
            self._pace.adopt(plan, iteration, closed=result is not None)
        self._publish(result)

    def _finish(self, engine: Engine) -> None:
        if self._running and self._exchange:
            self._running = False
            self._add_last_readings(engine)
            self._last_window = self._window.tallies()
            self._publish(self._exchange.finish(self._window, engine.state.iteration))

    def _add_last_readings(self, engine: Engine) -> None:
        """What was measured since the last step, such as an epoch's time. Alone it would make no window."""
        if self._window:
            readings = Readings(self._problems)
            readings.add_measurements(observe(engine))
            if (peak := peak_gpu_bytes()) is not None:
                readings.add(_PEAKS, {"gpu_peak_memory_gib": peak / 2**30})
            self._window.add(readings.host, readings.device, 1, engine.state.iteration)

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
        if not self._speaks_for(result.missing_ranks):
            return
        for key, iteration, rank in result.nonfinite():
            message = f"{key!r} was NaN or infinite at iteration {iteration} on rank {rank}."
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
