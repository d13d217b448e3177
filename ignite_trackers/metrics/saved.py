"""A reducer's windows in a checkpoint, as plain lists, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ignite_trackers.metrics.accumulator import on_host
from ignite_trackers.metrics.stats import FIELDS, MetricKey, MetricStats

FORMAT = 1


class SavedWindows(NamedTuple):
    """The open window at `iteration`; and by a handler's tag, closed ones that it had yet to write, and their end."""

    iteration: int
    open: list[MetricStats]
    unread: dict[str, tuple[int, MetricStats]]

    def to_state(self) -> dict[str, Any]:
        unread = {tag: {"iteration": iteration, **_plain(tally)} for tag, (iteration, tally) in self.unread.items()}
        return {"format": FORMAT, "iteration": self.iteration, "open": list(map(_plain, self.open)), "unread": unread}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "SavedWindows":
        if state.get("format") != FORMAT:
            raise ValueError(f"This release reads a reducer's state of format {FORMAT}, not {state.get('format')}")
        unread = {tag: (part["iteration"], _tally(part)) for tag, part in state["unread"].items()}
        return cls(state["iteration"], list(map(_tally, state["open"])), unread)


def _plain(tally: MetricStats) -> dict[str, Any]:
    return {"meters": list(map(list, tally.meters)), "stats": on_host(tally).stats.tolist()}


def _tally(part: Mapping[str, Any]) -> MetricStats:
    return MetricStats(
        tuple(MetricKey(*meter) for meter in part["meters"]), np.array(part["stats"], float).reshape(FIELDS, -1)
    )
