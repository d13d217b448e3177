"""Where the time went."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order, check_engine
from ignite_trackers.engine.context import context_of
from ignite_trackers.monitors.base import SingleMonitor
from ignite_trackers.monitors.wall_clock import WallClock
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.time_budget import mean_budget


class TimeMonitor(SingleMonitor):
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

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._clock = WallClock.of(engine, attachment)
        self._spans = context_of(engine).spans
        for evaluator in self._evaluators:
            attachment.on_remove(self._clock.time_runs_of(evaluator).remove)
        attachment.on(RUN_ENDS, self._note_the_rest, Order.LAST_MEASURE)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        return self._clock.time_runs_of(evaluator)

    def _note_the_rest(self, engine: Engine) -> None:
        """The last evaluation and checkpoint often come after the last window."""
        rest = self._clock.lap()
        del rest["evaluation_in_step"]
        rest["handlers"] = max(0.0, rest["wall"] - rest["evaluation"] - rest["logging"])
        self.note("seconds", rest)

    def on_abort(self, engine: Engine) -> None:
        """The step or the fetch that never ended has given its timer nothing, and would count as a handler."""
        context = context_of(engine)
        is_fetching = engine.last_event_name == Events.GET_BATCH_STARTED
        part, timer = ("data", context.data_timer()) if is_fetching else ("step", context.step_timer())
        if timer and timer.running:
            seconds = self._clock.leave_out(timer.seconds_so_far())
            self.note("seconds", {"wall": seconds, part: seconds})

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        seconds = mean_budget(means.window, self._spans.names)
        if not seconds:
            return None
        rest = notes.get("seconds", {})
        notes["seconds"] = {part: round(value + rest.get(part, 0.0), 7) for part, value in seconds.items()}
        if "step" in rest or "data" in rest:
            seconds = notes["seconds"]
        shares = {part: value / seconds["wall"] for part, value in seconds.items() if part != "wall"}
        return {f"health-{tag}/time_share": shares}
