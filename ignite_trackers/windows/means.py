"""What users see of a closed window."""

from ignite_trackers.windows.window import Window


class Means:
    """The numbers of one window, combined over its iterations and ranks. They are the same on every rank.

    Example:
        >>> reducer = DistributedReducer()
        >>> handle = reducer.attach(evaluator, Events.COMPLETED)
        >>> state = evaluator.run(loader)
        >>> reducer.result.partial, list(reducer.result.losses), list(reducer.result.by_rank("loss", "mse"))
        (False, ['mse'], [0])
    """

    def __init__(self, window: Window, view: str = "") -> None:
        self._window = window
        self._view = view

    @property
    def window(self) -> Window:
        """The statistics behind the numbers, for the package's own monitors."""
        return self._window.read()

    def __repr__(self) -> str:
        return f"<Means at iteration {self.iteration}: losses={self.losses}, metrics={self.metrics}>"

    @property
    def iteration(self) -> int:
        """Where the window closed."""
        return self.window.iteration

    @property
    def losses(self) -> dict[str, float]:
        """By their keys in `loss_dict` or `record_loss`."""
        return {**self.window.section("loss"), **self.window.section("loss", self._view)}

    @property
    def metrics(self) -> dict[str, float]:
        """By their keys in `metrics_dict` or `record_metric`."""
        return {**self.window.section("metrics"), **self.window.section("metrics", self._view)}

    @property
    def timings(self) -> dict[str, float]:
        """Those of timers, `timed` parts and `timings_dict`."""
        return dict(self.window.section("timing"))

    @property
    def partial(self) -> bool:
        """Whether a rank's part is missing."""
        return bool(self.window.missing_ranks)

    @property
    def missing_ranks(self) -> list[int]:
        """The global ranks whose parts are missing."""
        return list(self.window.missing_ranks)

    @property
    def slowest_rank(self) -> int | None:
        """The rank that waited longest for data, if the engine has time handlers."""
        waits = self.by_rank("timing", "device_secs_per_get_batch") or self.by_rank("timing", "secs_per_get_batch")
        return max(waits, key=waits.__getitem__, default=None)

    def section(self, section: str) -> dict[str, float]:
        """What monitors have measured under that name."""
        return dict(self.window.section(section))

    def by_rank(self, section: str, key: str) -> dict[int, float]:
        """Each rank's own value, for the ranks that have one. `section` is "loss", "metrics" or "timing"."""
        if section not in ("loss", "metrics", "timing"):
            raise ValueError(f"section must be 'loss', 'metrics' or 'timing', not {section!r}")
        return self.window.by_rank(section, key)
