"""A reducer's windows and running totals, on their way into a checkpoint and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.core.callers import in_background
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.engine.context import EngineContext
from ignite_trackers.windows.accumulator import MetricAccumulator
from ignite_trackers.windows.stats import FIELDS, MetricKey, MetricStats, combine
from ignite_trackers.windows.totals import CARRIED, RESTORED, RunningTotals, counts_in
from ignite_trackers.windows.window import Window

FORMAT = 1


class SavedWindows(NamedTuple):
    """What a reducer had not yet written at `iteration`.

    Attributes:
        open, by_member: the open window of a process that is on its own, or else of each rank that is known.
        unread: by a handler's tag, the closed windows that it had yet to write, and where they ended.
        seen, unseen: the running totals of the closed windows if they are known, and this rank's counts since.
    """

    iteration: int
    open: list[MetricStats]
    unread: dict[str, tuple[int, MetricStats]]
    seen: dict[str, float] | None = None
    unseen: dict[str, float] = {}  # noqa: RUF012
    by_member: dict[int, MetricStats] = {}  # noqa: RUF012

    @classmethod
    def in_a_run(
        cls, context: EngineContext, iteration: int, window: list[MetricStats], is_needed: bool
    ) -> "SavedWindows":
        """A rank that reads the windows also gets those of the ranks that save at the same iteration."""
        saved = cls(
            iteration, [] if context.exchange else list(window), {}, context.totals.so_far(), counts_in(window), {}
        )
        if context.exchange and window:
            own = _plain(combine([part.on_host() for part in window]))
            shared = context.exchange.share(iteration, own, gathers=is_needed and not in_background())
            saved.by_member.update({member: _stats(part) for member, part in shared.items()})
        for subscription in context.subscriptions.all() if context.subscriptions else ():
            if subscription.windows and not any(window.turns_out_late() for window in subscription.windows):
                unread = Window.of_several(subscription.windows)
                saved.unread.setdefault(subscription.tag, (unread.iteration, MetricStats(unread.keys, unread.stats)))
        return saved

    @classmethod
    def after_a_run(cls, context: EngineContext, iteration: int, last: Window | None) -> "SavedWindows":
        """A run that was stopped has written its `last` window early. If it goes on, that window is open again."""
        saved = cls(iteration, [], {}, context.totals.so_far(), {}, {})
        if last is None or not last.own_keys:
            return saved
        if len(last.ranks) == 1:
            saved.open.append(last.own_stats())
            return saved
        saved.by_member[last.ranks.index(last.own_rank)] = last.own_stats()
        for member, rank in enumerate(last.ranks if last.totals is not None else ()):
            if rank not in last.missing_ranks:
                saved.by_member[member] = MetricStats(last.keys, last.rank_stats[:, member])
        return saved

    def to_state(self) -> dict[str, Any]:
        """As plain lists, which `torch.load(weights_only=True)` accepts."""
        unread = {tag: {"iteration": iteration, **_plain(stats)} for tag, (iteration, stats) in self.unread.items()}
        windows = {"iteration": self.iteration, "open": list(map(_plain, self.open)), "unread": unread}
        by_member = {str(member): _plain(stats) for member, stats in self.by_member.items()}
        return {"format": FORMAT, **windows, "seen": self.seen, "unseen": self.unseen, "by_member": by_member}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "SavedWindows":
        if state.get("format") != FORMAT:
            raise ValueError(f"This release reads a reducer's state of format {FORMAT}, not {state.get('format')}")
        unread = {tag: (part["iteration"], _stats(part)) for tag, part in state["unread"].items()}
        by_member = {int(member): _stats(part) for member, part in state.get("by_member", {}).items()}
        open_stats = list(map(_stats, state["open"]))
        return cls(state["iteration"], open_stats, unread, state.get("seen"), state.get("unseen", {}), by_member)

    def own_part(self, context: EngineContext) -> list[MetricStats]:
        """This rank's numbers of the open window. If there are fewer ranks now, it also takes those of another."""
        member, size = (context.exchange.channel.member, len(context.exchange.ranks)) if context.exchange else (0, 1)
        return [stats for saved, stats in self.by_member.items() if saved % size == member] + self.open * (member == 0)

    def restore_unread(self, context: EngineContext) -> None:
        """Give each handler the closed windows that it had not yet written."""
        for subscription in context.subscriptions.all() if context.subscriptions else ():
            if subscription.tag in self.unread:
                iteration, stats = self.unread[subscription.tag]
                ranks = context.exchange.ranks if context.exchange else [global_rank()]
                window = Window([stats], iteration, ranks, global_rank()).read()
                window.missing_ranks = []  # Their numbers are in it.
                window.totals = self.seen
                subscription.windows = [window]


def restore(
    context: EngineContext, open_window: MetricAccumulator, saved: SavedWindows | None, done: int, reopens_window: bool
) -> None:
    """For an engine that has jumped to having `done` that many iterations, with or without a checkpoint."""
    _restore_totals(context, saved, done, reopens_window)
    context.fed_early = -1
    if saved:
        open_window.clear()
        if saved.iteration == done:
            open_window.include(saved.own_part(context) if reopens_window else [])
            saved.restore_unread(context)


def _restore_totals(context: EngineContext, saved: SavedWindows | None, done: int, reopens_window: bool) -> None:
    # A checkpoint from a signal handler counts the step that it interrupted as done.
    if not done or saved is None or done - saved.iteration not in (0, 1):
        context.totals = RunningTotals(None if done else {})
        return
    seen = saved.seen
    if reopens_window and seen and not saved.unseen:  # The window had been counted, and will be again when it closes.
        again = counts_in([*saved.open, *saved.by_member.values()])
        seen = {unit: count - again.get(unit, 0) for unit, count in seen.items()}
    context.totals = RunningTotals(seen)
    if saved.unseen and not (saved.open and (reopens_window or context.exchange)):
        context.measure(RESTORED if reopens_window else CARRIED, saved.unseen)


def _plain(stats: MetricStats) -> dict[str, Any]:
    return {"meters": list(map(list, stats.keys)), "stats": stats.on_host().array.tolist()}


def _stats(part: Mapping[str, Any]) -> MetricStats:
    keys = tuple(MetricKey(*key) for key in part["meters"])
    return MetricStats(keys, np.array(part["stats"], float).reshape(FIELDS, -1))
