"""The reducer: feeds an engine's numbers into a window, and combines the window over the ranks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.checks import check_function, check_name, check_seconds
from ignite_trackers.handlers.attachment import AnyEvents, Attachment, check_events
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.reducing.keeper import Options, WindowKeeper
from ignite_trackers.metrics.means import Means


class DistributedReducer:
    """Makes the handlers of an engine log the sample-weighted mean over all iterations and ranks of each window.

    Attach it on every rank. In one process it gives the window's mean.

    Args:
        group: the process group to combine over; by default all ranks.
        local: combine nothing across ranks, for an engine that runs on one rank only.
        timeout: the most seconds to wait for another rank. The window is then written as partial.
        batch_size: `batch -> weight`; by default the length of the first tensor in the batch, else 1.
        reductions: glob patterns of keys to "mean", "sum", "min", "max" or "last". The first that matches counts.
        strict: raise `TrackerError` in place of each warning.
        output_transform: as for `MetricLoggingHandler`. Give it here if the handler is on one rank only.
        name: pairs this reducer with those of the same name on the other ranks. By default they pair by the name
            of the step function and the event, and then by the order of their first runs.

    Example:
        >>> reducer = DistributedReducer(reductions={"num_*": "sum"})
        >>> handle = reducer.attach(trainer, Events.ITERATION_COMPLETED(every=50))
        >>> state = trainer.run(loader)
        >>> list(reducer.result.losses)
        ['mse']
    """

    def __init__(
        self,
        *,
        group: Any = None,
        local: bool = False,
        timeout: float = 60.0,
        batch_size: Callable[[Any], Any] | None = None,
        reductions: Mapping[str, str] | None = None,
        strict: bool = False,
        output_transform: OutputTransform | None = None,
        name: str | None = None,
    ) -> None:
        check_seconds(timeout, "timeout")
        check_function(batch_size, "batch_size")
        check_function(output_transform, "output_transform")
        if name is not None:
            check_name(name, "name")
        if group is not None and (local or not (hasattr(group, "rank") or group == -100)):
            raise ValueError("group must be a torch.distributed process group, and can't be combined with local=True")
        options = Options(group, local, timeout, batch_size, reductions, strict, output_transform, name)
        self._keeper = WindowKeeper(options)
        self._means_of = functools.lru_cache(maxsize=1)(Means)  # The same object for as long as it is the last window.
        self._attachment: Attachment | None = None

    @property
    def result(self) -> Means | None:
        """The last window of the current or last run, or None before its first. Reading it waits for the GPU."""
        latest = self._keeper.inboxes.latest
        return self._means_of(latest) if latest else None

    def attach(self, engine: Engine, event: AnyEvents, *, every_secs: float | None = None) -> Attachment:
        """Close a window at `event` and when the run ends. Replaces the engine's earlier reducer.

        With `every_secs`, a window closes at `event` only once about that long has passed, as agreed by the ranks.
        """
        check_events(engine, event)
        if every_secs is not None:
            check_seconds(every_secs, "every_secs")
        if self._attachment is not None and self._attachment.engine() not in (engine, None):
            raise ValueError("This reducer already serves another engine. Each engine needs one of its own.")
        self._attachment = self._keeper.attach(engine, event, every_secs)
        return self._attachment

    def state_dict(self) -> dict[str, Any]:
        """What no handler has written yet. It needs no other rank, and so is empty if there are several."""
        return self._keeper.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        self._keeper.load_state_dict(state)
