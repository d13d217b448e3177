"""Where the time went."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.handlers.attachment import RUN_ENDS, Attachment, Order, check_engine
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.monitors.base import Monitor
from ignite_trackers.handlers.monitors.wall_clock import WallClock
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.metrics.time_budget import mean_budget
from ignite_trackers.writer.pending import PendingRecord


class TimeMonitor(Monitor):
    """Splits the trainer's wall clock into parts, as a mean over the ranks.

    Keys: `health-{tag}/time_share/` and `data`, `step`, `evaluation`, `handlers` (such as checkpoints) or `logging`,
    which add up to 1, and `step/{name}` for each `timed` part. The seconds are stored for the report.

    Args:
        evaluators: the engines whose runs count as evaluation. Any other counts as a handler.

    Example:
        >>> handle = TimeMonitor([evaluator]).attach(trainer)
    """

    def __init__(self, evaluators: Engine | Iterable[Engine] | Mapping[str, Engine] = ()) -> None:
        listed = [evaluators] if isinstance(evaluators, Engine) else evaluators
        self._evaluators = list(listed.values() if isinstance(listed, Mapping) else listed)
        for evaluator in self._evaluators:
            check_engine(evaluator, "an evaluator")

    def _connect(self, engine: Engine, attachment: Attachment) -> None:
        self._clock, self._spans = WallClock.of(engine, attachment), context_of(engine).spans
        for evaluator in self._evaluators:
            attachment.on_remove(self._clock.time_runs_of(evaluator).remove)
        attachment.on(RUN_ENDS, self._note_the_rest, Order.LAST_MEASURE)

    def watch_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        return self._clock.time_runs_of(evaluator)

    def _note_the_rest(self, engine: Engine) -> None:
        """The last evaluation and checkpoint often come after the last window."""
        rest, inboxes = self._clock.lap(), context_of(engine).inboxes
        del rest["evaluation_in_step"]
        rest["handlers"] = max(0.0, rest["wall"] - rest["evaluation"] - rest["logging"])
        if inboxes is not None:
            inboxes.note("seconds", rest)

    def report(self, result: WindowResult, tag: str, draft: PendingRecord, notes: dict[str, Any]) -> None:
        if seconds := mean_budget(result, self._spans.names):
            shares = {part: value / seconds["wall"] for part, value in seconds.items() if part != "wall"}
            draft.add_numbers(f"health-{tag}/time_share/", shares)
            rest = notes.get("seconds", {})
            notes["seconds"] = {part: round(value + rest.get(part, 0.0), 7) for part, value in seconds.items()}
