"""The wall clock of a trainer's windows, with evaluation and our own cost apart. Several monitors read it."""

import time

from ignite.engine import Engine, Events

from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.timing import add_time_handlers
from ignite_trackers.monitors.base import SingleMonitor
from ignite_trackers.windows.time_budget import CLOCK


class WallClock(SingleMonitor):
    @classmethod
    def of(cls, engine: Engine, attachment: Attachment) -> "WallClock":
        """The engine's clock, which stays for as long as an `attachment` uses it."""
        clocks = [monitor for monitor in context_of(engine).monitors if isinstance(monitor, WallClock)]
        clock = clocks[0] if clocks else cls()
        if not clock._users:
            clock._attachment = clock.attach(engine)
        clock._users += 1
        attachment.on_remove(clock._release)
        return clock

    def __init__(self) -> None:
        self.all_evaluation = 0.0  # Its seconds since this clock was made.
        self._users = 0
        self._attachment: Attachment | None = None
        self._since: float | None = None
        self._evaluating_since: dict[int, float] = {}
        self._evaluation = self._evaluation_in_step = self._cost_before = 0.0

    def _release(self) -> None:
        self._users -= 1
        if not self._users and self._attachment is not None:
            self._attachment.remove()

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._cost = context_of(engine).cost
        self._timers = context_of(engine).timers
        if "time handlers" not in context_of(engine).attachments:
            attachment.on_remove(add_time_handlers(engine).remove)
        attachment.on(Events.STARTED, lambda _: self.lap(), Order.STOP_CLOCKS)

    def time_runs_of(self, evaluator: Engine) -> Attachment:
        """Asking twice for one evaluator counts it once."""
        attachment = new_attachment(evaluator)
        attachment.on(Events.STARTED, self._begin_evaluation, Order.STOP_CLOCKS)
        attachment.on(RUN_ENDS, self._end_evaluation, Order.START_CLOCKS)
        return attachment

    def _begin_evaluation(self, evaluator: Engine) -> None:
        self._evaluating_since[id(evaluator)] = time.perf_counter()

    def _end_evaluation(self, evaluator: Engine) -> None:
        if (since := self._evaluating_since.pop(id(evaluator), None)) is not None:
            seconds = time.perf_counter() - since
            self._evaluation += seconds
            self.all_evaluation += seconds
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
        self._since = now
        self._cost_before = self._cost[0]
        self._evaluation = self._evaluation_in_step = 0.0
        return seconds

    def leave_out(self, seconds: float) -> float:
        """Take the latest seconds off the current lap, and give how many it had."""
        seconds = min(seconds, time.perf_counter() - self._since) if self._since else 0.0
        self._since = self._since and self._since + seconds
        return seconds

    def before_close(self, engine: Engine) -> None:
        self.measure(CLOCK.section, self.lap(), CLOCK.reduction)

    before_save = before_close  # Else a resumed window would have all its iterations in a part of its time.
