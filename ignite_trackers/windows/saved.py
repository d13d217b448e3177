"""A reducer's windows in a checkpoint, as plain lists, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.windows.stats import FIELDS, MetricKey, MetricStats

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

    def to_state(self) -> dict[str, Any]:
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


def _plain(stats: MetricStats) -> dict[str, Any]:
    return {"meters": list(map(list, stats.keys)), "stats": stats.on_host().array.tolist()}


def _stats(part: Mapping[str, Any]) -> MetricStats:
    keys = tuple(MetricKey(*key) for key in part["meters"])
    return MetricStats(keys, np.array(part["stats"], float).reshape(FIELDS, -1))
