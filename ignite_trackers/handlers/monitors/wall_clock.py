"""The wall clock of a trainer's windows, with evaluation and our own cost apart. Several monitors read it."""

import time

from ignite.engine import Engine, Events

from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order, own_cost
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.monitors.base import Monitor
from ignite_trackers.handlers.timing import add_time_handlers
from ignite_trackers.metrics.time_budget import CLOCK


class WallClock(Monitor):
    @classmethod
    def of(cls, engine: Engine, attachment: Attachment) -> "WallClock":
        """The engine's clock, which stays for as long as an `attachment` uses it."""
        context = context_of(engine)
        found = context.monitors.get(cls.__name__)
        clock = found if isinstance(found, WallClock) else cls()
        if not clock._users:
            clock._attachment = clock.attach(engine)
        clock._users += 1
        attachment.on_remove(clock._release)
        return clock

    def __init__(self) -> None:
        self._users = 0
        self._attachment: Attachment | None = None
        self._since: float | None = None
        self._evaluating_since: dict[int, float] = {}
        self._evaluation = self._evaluation_in_step = self._cost_before = 0.0

    def _release(self) -> None:
        self._users -= 1
        if not self._users and self._attachment is not None:
            self._attachment.remove()

    def _connect(self, engine: Engine, attachment: Attachment) -> None:
        self._cost, self._timers = own_cost(engine), context_of(engine).timers
        if not context_of(engine).has("time handlers"):
            attachment.on_remove(add_time_handlers(engine).remove)

        attachment.on(Events.STARTED, lambda _: self.lap(), Order.STOP_CLOCKS)

    def time_runs_of(self, evaluator: Engine) -> Attachment:
        """Asking twice for one evaluator counts it once."""
        attachment = Attachment(evaluator)
        attachment.on(Events.STARTED, self._begin_evaluation, Order.STOP_CLOCKS)
        attachment.on(RUN_ENDS, self._end_evaluation, Order.START_CLOCKS)
        return attachment

    def _begin_evaluation(self, evaluator: Engine) -> None:
        self._evaluating_since[id(evaluator)] = time.perf_counter()

    def _end_evaluation(self, evaluator: Engine) -> None:
        if (since := self._evaluating_since.pop(id(evaluator), None)) is not None:
            seconds = time.perf_counter() - since
            self._evaluation += seconds
            if any(name == "iter" and timer.running for (name, _, _), timer in self._timers.items()):
                self._evaluation_in_step += seconds

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap."""
        now = time.perf_counter()
        seconds = {
            "wall": 0.0 if self._since is None else now - self._since,
            "evaluation": self._evaluation,
            "evaluation_in_step": self._evaluation_in_step,
            "logging": self._cost[0] - self._cost_before,
        }
        self._since, self._cost_before = now, self._cost[0]
        self._evaluation = self._evaluation_in_step = 0.0
        return seconds

    def before_close(self, engine: Engine) -> None:
        context_of(engine).measured(CLOCK, self.lap())

    before_save = before_close  # Else a resumed window would have all its iterations in a part of its time.
