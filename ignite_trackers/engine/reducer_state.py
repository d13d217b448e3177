"""A reducer's windows and running totals, on their way into a checkpoint and back."""

from collections.abc import Callable

from ignite_trackers.engine.context import EngineContext
from ignite_trackers.engine.subscriptions import Subscriptions
from ignite_trackers.windows.parts import RankPart
from ignite_trackers.windows.result import WindowResult
from ignite_trackers.windows.saved import SavedWindows
from ignite_trackers.windows.stats import MetricStats
from ignite_trackers.windows.totals import CARRIED, RunningTotals, counts_in


def save_windows(
    context: EngineContext, iteration: int, window: list[MetricStats], is_open: bool, is_alone: bool
) -> SavedWindows:
    """With several ranks only the counts are saved, since the others' parts of a window aren't known."""
    seen = context.totals.catch_up(wait=True)
    saved = SavedWindows(iteration, list(window) if is_alone else [], {}, seen, counts_in(window) if is_open else {})
    if is_alone and is_open and context.subscriptions:
        for tag, subscription in context.subscriptions.all():
            if subscription.unread and tag not in saved.unread:
                unread = WindowResult.of_several(subscription.unread).read()
                saved.unread[tag] = (unread.iteration, MetricStats(unread.keys, unread.stats))
    return saved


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


def restore_windows(
    subscriptions: Subscriptions,
    saved: SavedWindows,
    as_result: Callable[[RankPart, int], WindowResult | None],
) -> None:
    """Give each handler the closed windows that it had not yet written."""
    for tag, subscription in subscriptions.all():
        if tag in saved.unread:
            iteration, stats = saved.unread[tag]
            subscription.unread = list(filter(None, [as_result(RankPart([stats]), iteration)]))
