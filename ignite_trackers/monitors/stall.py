"""Training that has stopped without an error."""

import threading
import time
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_seconds
from ignite_trackers.core.formatting import short_time
from ignite_trackers.core.ranks import collectives_so_far, global_rank
from ignite_trackers.diagnosis.stalls import Whereabouts, describe_stall, holding_up, locate
from ignite_trackers.engine import running
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.monitors.base import SingleMonitor

_LEAST_SECONDS = 30.0
_TIMES_THE_LONGEST_PAUSE = 5
_ITERATIONS_TO_LEARN_THE_PACE = 3
_TIMES_AS_LONG_IF_EXCUSED = 30
_SECONDS_FOR_ANSWERS = 1.5
_MOST_STACKS = 64
_MOST_STALLS = 10


class StallMonitor(SingleMonitor):
    """Notices when training stops, stores where each rank is, and names the one that the others wait for.

    It writes no keys. Its finding has that rank's line of code, and `read_run(...).stacks` has the stacks. If training
    goes on after all, it says so. An evaluator's progress counts as progress. Compiling, saving, the first iteration
    and handlers between the steps get thirty times as long.

    Args:
        stall_secs: how long training may stand still. By default five times its longest pause so far, and 30 at least.

    Example:
        >>> logger = setup_tracking("runs/a", trainer, monitors=[StallMonitor(stall_secs=600)])
    """

    def __init__(self, stall_secs: float | None = None) -> None:
        if stall_secs is not None:
            check_seconds(stall_secs, "stall_secs")
        self._stall_secs = stall_secs
        self._longest_pause = 0.0
        self._stalls = self._thread = 0
        self._others: dict[int, Whereabouts] = {}

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._engine = attachment.engine
        attachment.on(Events.STARTED, self._begin, Order.LAST_MEASURE)
        attachment.on(RUN_ENDS, self._end, Order.MEASURE)
        self._stalled_at: int | None = None

    def _begin(self, engine: Engine) -> None:
        self._thread = threading.get_ident()
        self._position: object = None
        self._moved_at = time.monotonic()
        self._first_iteration = engine.state.iteration
        self._is_pause_ordinary = False
        self._told_at: float | None = None
        self._told_phase = ""
        self._others = {}

    def _end(self, engine: Engine) -> None:
        if self._thread:
            self._thread = 0  # The ticks that are still to come do nothing.
            self._on_progress()

    def _limit(self) -> float:
        return self._stall_secs or max(_LEAST_SECONDS, _TIMES_THE_LONGEST_PAUSE * self._longest_pause)

    def on_clock_tick(self) -> None:
        trainer = self._engine()
        engines = running.engines_in(self._thread)
        now = time.monotonic()
        position = [(id(engine), engine.state.iteration, engine.last_event_name) for engine in engines]
        if not self._thread:
            return
        if trainer not in engines:  # An error has ended the run, or the user has interrupted it.
            self._moved_at = now
        elif position != self._position:
            self._on_progress()
            self._position = position
        else:
            self._on_pause(trainer, engines[0], now - self._moved_at)

    def _on_progress(self) -> None:
        seconds = time.monotonic() - self._moved_at
        self._moved_at = time.monotonic()
        if self._stalled_at is not None:
            self.report("stall", f"Training went on after {short_time(seconds)}.", step=self._stalled_at, repeats=True)
        elif self._is_pause_ordinary:
            self._longest_pause = max(self._longest_pause, seconds)
        if self._told_at is not None:
            self.send_to_readers([global_rank()])
        self._stalled_at = self._told_at = None
        self._is_pause_ordinary = False

    def _on_pause(self, trainer: Any, innermost: Engine, seconds: float) -> None:
        phase, may_be_long = running.phase_of(innermost)
        done = trainer.state.iteration - self._first_iteration
        self._is_pause_ordinary = not may_be_long and (done > 1 or phase == running.LOADING)
        limit = self._limit()
        if seconds < limit / 2 or self._stalled_at is not None or self._stalls >= _MOST_STALLS:
            return
        if self._told_at is not None and time.monotonic() < self._told_at + limit / 2:
            return
        is_starting = done <= (1 if self._stall_secs else _ITERATIONS_TO_LEARN_THE_PACE)
        if innermost is not trainer:
            is_starting = innermost.state.iteration <= 1
            phase = f"{phase} of an evaluation"
        exchange = context_of(trainer).exchange
        collectives = collectives_so_far(exchange.group()) if exchange else 0
        own = locate(
            self._thread, global_rank(), phase, trainer.state.iteration, may_be_long or is_starting, collectives
        )
        self._is_pause_ordinary &= own.phase == phase
        if self._told_at is None or own.phase != self._told_phase:
            self.send_to_readers(own)
        self._told_at = time.monotonic() - max(limit / 2 - 1, 0)  # From here on it looks again each second.
        self._told_phase = own.phase
        if self.reads_windows():
            self._judge(own, exchange.ranks if exchange else [own.rank], seconds, limit)

    def _judge(self, own: Whereabouts, ranks: list[int], seconds: float, limit: float) -> None:
        places = [own, *(place for place in list(self._others.values()) if place.rank != own.rank)]
        silent = sorted(set(ranks) - {place.rank for place in places})
        culprits = holding_up(places)
        # A rank that says nothing may be at work, in an evaluation of its own.
        is_excused = all(place.may_be_long for place in culprits) if culprits else bool(silent) and own.may_be_long
        limit *= _TIMES_AS_LONG_IF_EXCUSED if is_excused else 1
        if seconds >= limit + (_SECONDS_FOR_ANSWERS if silent else 0):
            self._stalled_at = own.iteration
            self._stalls += 1
            finding = describe_stall(places, silent, seconds)
            shown = list(dict.fromkeys([*culprits, *places]))[:_MOST_STACKS]
            fields = ("rank", "phase", "iteration", "line", "stack")
            stacks = [{name: getattr(place, name) for name in fields} for place in sorted(shown)]
            self.report(
                "stall", finding.message, step=finding.step, rank=finding.rank, repeats=True, notes={"stacks": stacks}
            )

    def on_rank_message(self, content: list[Any]) -> None:
        if len(content) == 1:  # That rank has moved on.
            self._others.pop(content[0], None)
        else:
            self._others[content[0]] = Whereabouts(*content)
