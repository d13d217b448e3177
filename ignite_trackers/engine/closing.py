"""What happens to a reducer's window once it is full: the ranks combine it, and its readers get it."""

from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.ranks import global_rank, resolve_group
from ignite_trackers.distributed.exchange import Exchange
from ignite_trackers.distributed.schedule import TimeSchedule
from ignite_trackers.engine import late_windows, running
from ignite_trackers.engine.context import EngineContext, context_of
from ignite_trackers.engine.monitor_runner import PATIENCE_SECONDS
from ignite_trackers.engine.reducer_checks import check_launch, check_numbers, check_padding, check_views
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.windows.accumulator import MetricAccumulator
from ignite_trackers.windows.parts import RankPart
from ignite_trackers.windows.result import WindowResult

_SECONDS_FOR_MONITORS = 1.0
_BETWEEN_EPOCHS = (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)


class RankOptions(NamedTuple):
    """The arguments of `DistributedReducer` of the same names."""

    group: Any = None
    local: bool = False
    timeout: float = 60.0
    backend: str | None = None
    name: str | None = None


class WindowCloser:
    """Closes the windows of one attached reducer.

    Args:
        pairing: the name by which it pairs with those of the other ranks.
        may_be_asked: whether the user holds the reducer, and so may read its result on any rank.

    Attributes:
        exchange: None in a process that is on its own.
    """

    def __init__(
        self,
        context: EngineContext,
        window: MetricAccumulator,
        subscriptions: Subscriptions,
        options: RankOptions,
        pairing: str,
        every_secs: float | None,
        may_be_asked: bool,
    ) -> None:
        self.exchange: Exchange | None = None
        self._context = context
        self._window = window
        self._subscriptions = subscriptions
        self._options = options
        self._pairing = pairing
        self._every_secs = every_secs
        self._may_be_asked = may_be_asked
        self._schedule: TimeSchedule | None = None
        self._errors = context.errors
        self._join_group()  # Already now, so that the others know that this rank will come.

    def begin_run(self, engine: Engine, errors: ErrorReporter) -> None:
        self._errors = errors
        self._schedule = TimeSchedule(self._every_secs, engine.state.iteration) if self._every_secs else None
        self._join_group()
        if self.exchange:
            self.exchange.errors = errors
            self.exchange.begin_run(within=_place_of_enclosing_run(engine))
            if errors.strict or global_rank() == self.exchange.ranks[0]:
                check_padding(engine, self._subscriptions.by_iteration, errors)
        elif not self._options.local:
            check_launch(errors)

    def is_due(self, iteration: int) -> bool:
        return self._schedule is None or self._schedule.is_due(iteration, self.exchange)

    def is_read(self) -> bool:
        """Whether anything on this rank needs the windows' numbers. If not, it merges nothing."""
        if self.exchange is None or self._errors.strict or global_rank() == self.exchange.ranks[0]:
            return True
        is_written = any(_is_writing(logger) for logger, _ in self._subscriptions.by_logger())
        return is_written or self._context.monitors.has_reader()

    def close(self, iteration: int) -> None:
        # Ranks that follow one clock have to know at once whether they are still in step.
        self._close(RankPart(self._window.pieces()), iteration, is_last=False, waits=self._schedule is not None)

    def end_run(self, engine: Engine, last: RankPart, iteration: int) -> None:
        # Within another run, training goes on at once. Else the program may exit next, so the window has to leave.
        is_outermost = not _place_of_enclosing_run(engine)
        self._close(last, iteration, is_last=True, waits=is_outermost)
        if self.exchange and is_outermost:
            self.exchange.rest()
        late_windows.write_arrived()

    def wait_for_monitors(self, is_strict: bool) -> None:
        """A moment, so that their findings are there when `run` returns. Only `strict` waits for a GPU."""
        latest = self._subscriptions.latest
        if is_strict:
            seconds = PATIENCE_SECONDS if latest is None or latest.has_arrived() else _SECONDS_FOR_MONITORS
        else:
            seconds = _SECONDS_FOR_MONITORS if latest is None or latest.ready() else 0
        self._context.monitors.finish(seconds)

    def close_alone(self, part: RankPart, iteration: int) -> None:
        self._publish(self.own_result(part, iteration), is_read=True)

    def own_result(self, part: RankPart, iteration: int) -> WindowResult | None:
        rank = global_rank()
        return WindowResult.of_one_rank(part, self.exchange.ranks if self.exchange else [rank], rank, iteration)

    def detach(self) -> None:
        if self.exchange:
            self.exchange.leave()

    def _join_group(self) -> None:
        options = self._options
        group = resolve_group(options.group, options.local)
        if group is None:
            self.exchange = None
        elif self.exchange is None or self.exchange.group() is not group:
            self.exchange = Exchange(self._pairing, group, options.timeout, self._errors, options.backend)
            self.exchange.may_be_read = self._may_be_asked
            self.exchange.pulse = running.pulse

    def _close(self, part: RankPart, iteration: int, is_last: bool, waits: bool) -> None:
        if self.exchange is None:
            self._publish(self.own_result(part, iteration), is_read=True)
            return
        self._window.clear()
        is_read = self.is_read()
        previous = self._subscriptions.latest
        if is_last and self._may_be_asked and previous and not part.pieces:  # That one may be the run's result.
            previous.want()
        # A run's result is often asked for afterwards, when the store's host may be gone.
        is_wanted = is_read or (is_last and self._may_be_asked)
        self._publish(self.exchange.close(part, iteration, is_last=is_last, is_wanted=is_wanted, waits=waits), is_read)

    def _publish(self, result: WindowResult | None, is_read: bool) -> None:
        if result is not None:
            is_ready = is_read and result.ready()
            if is_ready:
                result.read()
            # A window that is still on its way is checked in the monitors' thread.
            check = None if is_ready else self._check
            report = self._context.monitors.submit(result, self._errors, check) if is_read else None
            self._window.clear()  # As late as can be, so that a signal which closes the logger still finds it.
            self._context.totals.add(result if is_read else None)
            self._subscriptions.publish(result, report)
            if is_ready:
                self._check(result)
        self._errors.raise_held()

    def _check(self, result: WindowResult) -> None:
        if self._errors.strict or result.is_reporting_rank:  # One rank warns for all, but an error is raised on each.
            check_numbers(result, self._options.name, self._errors)
            if self._subscriptions.views:
                check_views(result, self._errors)


def _place_of_enclosing_run(engine: Engine) -> str:
    """Where the trainer stands that runs this engine, in terms that hold on all ranks, however uneven the shards."""
    for outer in running.enclosing_engines(engine):
        if exchange := context_of(outer).exchange():
            event = outer.last_event_name
            if event == Events.ITERATION_COMPLETED and getattr(
                outer, "_epoch_is_open", True
            ):  # The same iteration may lie in another epoch there.
                return f"{exchange.run}/iteration {outer.state.iteration}"
            return f"{exchange.run}/{outer.state.epoch}/{event.name if event in _BETWEEN_EPOCHS else 'within'}"
    return ""


def _is_writing(logger: Any) -> bool:
    """False for our logger on a rank that doesn't write."""
    return bool(getattr(getattr(logger, "__dict__", {}).get("_sink"), "has_trackers", True))
