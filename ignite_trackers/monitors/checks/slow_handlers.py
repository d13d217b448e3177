"""`slow_handler`: one of the trainer's handlers takes a third of the time."""

import functools
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.formatting import short_time
from ignite_trackers.core.keys import words_of
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order, counts_iterations
from ignite_trackers.engine.context import new_attachment
from ignite_trackers.monitors.checks.base import Check, guarded
from ignite_trackers.monitors.wall_clock import WallClock
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.time_budget import budget_by_rank, iterations_by_rank

_KIND = "slow_handler"
_EVENTS = (Events.EPOCH_STARTED, Events.ITERATION_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
_SECONDS = "handler seconds"
_CALLS = "handler calls"
_LONGEST = "handler longest"
_SHARE = 1 / 3
_SLOW_CALL = 0.002
_FEWEST_CALLS = 3
_LEAST_SECONDS = 1.0
# In a short run, saving and evaluating take much of the time, and nobody minds. The words are those of its code.
_EXPECTED = re.compile(r"\b(checkpoint\w*|ckpt|sav(e|er|ing)|dump|state dict|e?val\w*|test\w*|run|no grad)\b")
_LEAST_SECONDS_IF_EXPECTED = 60.0


class SlowHandlerCheck(Check):
    """A clock is read after each of the user's handlers. The runs of tracked evaluators don't count."""

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._clock = WallClock.of(engine, attachment)
        self._since = 0.0
        self._wall = self._outside_the_step = self._iterations = 0.0
        self._totals: dict[str, Counter[str]] = {_SECONDS: Counter(), _CALLS: Counter(), _LONGEST: Counter()}
        self._unmeasured: dict[str, list[float]] = {}  # The seconds, calls and longest call of each slow handler.
        self._expected: dict[str, Events] = {}  # The events of the handlers that save or evaluate.
        self._is_found = False
        attachment.on(Events.STARTED, self._begin, Order.LAST_MEASURE)
        attachment.on(RUN_ENDS, lambda _: self.finish(), Order.LAST_MEASURE)

    @guarded
    def _begin(self, engine: Engine) -> None:
        self.finish()
        self._open.append(marks := new_attachment(engine))
        for event in _EVENTS:
            marks.after_each_handler(event, self._start, functools.partial(self._mark_for, event))
        self.note_checked(_KIND)

    def _mark_for(self, event: Events, handler: Any) -> Callable[[], None]:
        while isinstance(handler, functools.partial):
            handler = handler.func
        name = _name(handler)
        words = words_of(
            " ".join([name.partition(" ")[0], *getattr(getattr(handler, "__code__", None), "co_names", ())])
        )
        if _EXPECTED.search(words):
            self._expected[name] = event
        return functools.partial(self._stop, name)

    def _start(self) -> None:
        self._since = time.perf_counter() - self._clock.all_evaluation

    def _stop(self, name: str) -> None:
        now = time.perf_counter() - self._clock.all_evaluation
        seconds = now - self._since
        self._since = now
        if seconds > _SLOW_CALL:
            total, calls, longest = self._unmeasured.get(name, (0, 0, 0))
            self._unmeasured[name] = [total + seconds, calls + 1, max(longest, seconds)]

    def before_close(self, engine: Engine) -> None:
        while self._unmeasured:
            name, (total, calls, longest) = self._unmeasured.popitem()
            self.measure(_SECONDS, {name: total}, "sum")
            self.measure(_CALLS, {name: calls}, "sum")
            self.measure(_LONGEST, {name: longest}, "max")

    @guarded
    def on_window(self, means: Means) -> None:
        """For this rank's own handlers. Those that only one rank has are mostly the writer's."""
        window = means.window
        own = window.ranks.index(window.own_rank)
        budget = budget_by_rank(window)
        self._wall += budget["wall"][own]
        self._outside_the_step += budget["handlers"][own] + budget["logging"][own]
        self._iterations += iterations_by_rank(window)[own]
        for name in () if self._is_found else means.section(_SECONDS):
            for section, totals in self._totals.items():
                value = window.by_rank(section, name).get(window.own_rank, 0)
                totals[name] = max(totals[name], value) if section == _LONGEST else totals[name] + value  # type: ignore[assignment]
            self._judge(name)

    def _judge(self, name: str) -> None:
        """Without its longest call. The budget knows if a handler that reads a number only waits for the GPU."""
        seconds, calls, longest = (totals[name] for totals in self._totals.values())
        steady = min(seconds, self._outside_the_step) - longest
        is_at_each_iteration = calls > max(self._iterations / 2, 5 * _FEWEST_CALLS)
        is_expected = name in self._expected and not (is_at_each_iteration and counts_iterations(self._expected[name]))
        least = max(_LEAST_SECONDS_IF_EXPECTED if is_expected else _LEAST_SECONDS, _SLOW_CALL * self._iterations)
        if not self._is_found and calls >= _FEWEST_CALLS and steady >= max(least, _SHARE * (self._wall - longest)):
            self._is_found = True
            message = (
                f"The handler {name} takes {min(seconds / self._wall, 1):.0%} of the time, "
                f"{short_time(seconds / calls)} for each call. Run it less often, as with "
                "Events.ITERATION_COMPLETED(every=100) or Events.EPOCH_COMPLETED(every=5), or in the background."
            )
            self.report(_KIND, message, name.partition(" ")[0])


def _name(handler: Any) -> str:
    """With the place of its code, since a lambda has no name to tell it by."""
    owner = getattr(handler, "__self__", None)
    name = getattr(handler, "__name__", type(handler).__name__)
    code = getattr(handler, "__code__", None)
    if owner is not None and code:
        return f"{type(owner).__name__}.{name}"
    return f"{name} ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})" if code else name
