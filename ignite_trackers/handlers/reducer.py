"""The reducer as users attach it."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.checks import check_seconds
from ignite_trackers.engine.attachment import AnyEvents, Attachment, check_events
from ignite_trackers.engine.checkpoint import SavedWindows
from ignite_trackers.engine.context import context_of
from ignite_trackers.engine.reducer import BY_SETUP, BY_USER, Reducer, reducer_of
from ignite_trackers.engine.reducer_options import ReducerOptions
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.outputs import OutputTransform


class DistributedReducer:
    """Makes the handlers of an engine log the sample-weighted mean over all iterations and ranks of each window.

    Attach it on every rank. In one process it gives the window's mean.

    Args:
        group: the process group to combine over; by default all ranks.
        local: combine nothing across ranks, for an engine that runs on one rank only.
        timeout: a window is written as partial once a rank has been silent for this many seconds. Training goes on
            meanwhile.
        backend: "gloo" takes the numbers through the job's store, so that logging stays off the GPU's network and waits
            for no rank. By default they go in a collective on the group itself, where that is safe.
        batch_size: `batch -> weight`; by default the length of the batch's first tensor, checked against the loader.
        reductions: glob patterns of keys to "mean", "sum", "min", "max" or "last". The first that matches counts.
        strict: raise `TrackerError` in place of each warning, as it also does beside a strict logger.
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
        backend: str | None = None,
    ) -> None:
        self._options = ReducerOptions(
            group, local, timeout, batch_size, reductions, strict, output_transform, name, backend
        )
        self._attached: Reducer | None = None
        self._loaded: Mapping[str, Any] | None = None  # Until it is attached.
        self._means: tuple[object, Means | None] = (None, None)

    @property
    def result(self) -> Means | None:
        """The last window of the current or last run, or None before its first.

        Reading its numbers waits for the GPU and for the other ranks.
        """
        window = self._attached.last_result() if self._attached else None
        if window is not self._means[0]:
            self._means = (window, Means(window) if window else None)
        return self._means[1]

    def attach(self, engine: Engine, event: AnyEvents, *, every_secs: float | None = None) -> Attachment:
        """Close a window at `event` and when the run ends. Replaces the engine's earlier reducer.

        With `every_secs`, a window closes at `event` only once about that long has passed, as agreed by the ranks.
        """
        check_events(engine, event)
        if every_secs is not None:
            check_seconds(every_secs, "every_secs")
        if self._attached and self._attached.attachment.engine() not in (engine, None):
            raise ValueError("This reducer already serves another engine. Each engine needs one of its own.")
        context = context_of(engine)
        if (earlier := reducer_of(context)) and earlier.role == BY_SETUP:
            context.errors.report(
                "second reducer",
                "This DistributedReducer replaces the one that setup_tracking attached, so the windows and the steps "
                "of the curves now follow it. Give the window and the reducer's options to setup_tracking instead.",
            )
        self._attached = Reducer(engine, event, self._options, BY_USER, every_secs)
        if self._loaded:
            self._attached.load_state_dict(self._loaded)
            self._loaded = None
        return self._attached.attachment

    def state_dict(self) -> dict[str, Any]:
        """What no handler has written yet. With several ranks it has those that call it at the same iteration."""
        if self._attached:
            return self._attached.state_dict()
        return dict(self._loaded or SavedWindows(0, [], {}, {}).to_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved window, if the engine goes on from the iteration at which it was saved."""
        if self._attached:
            self._attached.load_state_dict(state)
        else:
            self._loaded = SavedWindows.from_state(state).to_state()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a copied engine's checkpoint handler, is attached to nothing."""
        return DistributedReducer, ()
