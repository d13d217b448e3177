"""A reducer's windows and running totals, on their way into a checkpoint and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.ranks import global_rank
from ignite_trackers.engine.context import EngineContext
from ignite_trackers.windows.stats import FIELDS, MetricKey, MetricStats
from ignite_trackers.windows.totals import CARRIED, RunningTotals, counts_in
from ignite_trackers.windows.window import Window

FORMAT = 1


class SavedWindows(NamedTuple):
    """The window that is `open` at `iteration`. `unread` has, by a handler's tag, closed ones and where they ended.

    `seen` has the running totals of the closed windows, if they are known, and `unseen` this rank's counts since.
    """

    iteration: int
    open: list[MetricStats]
    unread: dict[str, tuple[int, MetricStats]]
    seen: dict[str, float] | None = None
    unseen: dict[str, float] = {}  # noqa: RUF012

    @classmethod
    def of(cls, context: EngineContext, iteration: int, window: list[MetricStats], is_open: bool) -> "SavedWindows":
        """With several ranks only the counts are saved, since the others' parts of a window aren't known."""
        is_alone = context.exchange is None
        unseen = counts_in(window) if is_open else {}
        saved = cls(iteration, list(window) if is_alone else [], {}, context.totals.so_far(), unseen)
        for subscription in context.subscriptions.all() if is_alone and is_open and context.subscriptions else ():
            if subscription.windows and subscription.tag not in saved.unread:
                unread = Window.of_several(subscription.windows)
                saved.unread[subscription.tag] = (unread.iteration, MetricStats(unread.keys, unread.stats))
        return saved

    def to_state(self) -> dict[str, Any]:
        """As plain lists, which `torch.load(weights_only=True)` accepts."""
        unread = {tag: {"iteration": iteration, **_plain(stats)} for tag, (iteration, stats) in self.unread.items()}
        windows = {"iteration": self.iteration, "open": list(map(_plain, self.open)), "unread": unread}
        return {"format": FORMAT, **windows, "seen": self.seen, "unseen": self.unseen}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "SavedWindows":
        if state.get("format") != FORMAT:
            raise ValueError(f"This release reads a reducer's state of format {FORMAT}, not {state.get('format')}")
        unread = {tag: (part["iteration"], _stats(part)) for tag, part in state["unread"].items()}
        open_stats = list(map(_stats, state["open"]))
        return cls(state["iteration"], open_stats, unread, state.get("seen"), state.get("unseen", {}))

    def restore_unread(self, context: EngineContext) -> None:
        """Give each handler the closed windows that it had not yet written."""
        for subscription in context.subscriptions.all() if context.subscriptions else ():
            if subscription.tag in self.unread:
                iteration, stats = self.unread[subscription.tag]
                window = Window([stats], iteration, [global_rank()], global_rank())
                window.totals = self.seen
                subscription.windows = [window]


def restore_totals(context: EngineContext, saved: SavedWindows | None, done: int, reopens_window: bool) -> None:
    """Set the totals for an engine that has `done` that many iterations."""
    # A checkpoint from a signal handler counts the step that it interrupted as done.
    if not done or saved is None or done - saved.iteration not in (0, 1):
        context.totals = RunningTotals(None if done else {})
    elif reopens_window and saved.seen is not None:  # Its counts come again when it closes.
        again = counts_in(saved.open)
        units = {*saved.seen, *saved.unseen}
        seen = {unit: saved.seen.get(unit, 0) + saved.unseen.get(unit, 0) - again.get(unit, 0) for unit in units}
        context.totals = RunningTotals(seen)
    else:
        context.totals = RunningTotals(saved.seen)
        if saved.unseen:
            context.measure(CARRIED, saved.unseen)


def _plain(stats: MetricStats) -> dict[str, Any]:
    return {"meters": list(map(list, stats.keys)), "stats": stats.on_host().array.tolist()}


def _stats(part: Mapping[str, Any]) -> MetricStats:
    keys = tuple(MetricKey(*key) for key in part["meters"])
    return MetricStats(keys, np.array(part["stats"], float).reshape(FIELDS, -1))
