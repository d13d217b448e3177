"""A tracker for Accelerate's `log_with=`."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from ignite_trackers.core.libraries import require_extra
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.integrations.driver import checked_options

require_extra("accelerate", "accelerate")
from accelerate.tracking import GeneralTracker  # noqa: E402


class AccelerateTracker(GeneralTracker):  # type: ignore[misc]
    """Stores what `accelerator.log` is given, under its own keys.

    Accelerate calls it on the main process alone and shows it no loss, so it has no means over ranks and no monitors.
    For those, use a `LoopEngine` in the loop.

    Args:
        output_path: the run's folder.
        options: keyword options of `TrackerLogger`.

    Attributes:
        logger: from `accelerator.init_trackers` on.
    """

    name = "ignite_trackers"
    requires_logging_directory = False

    def __init__(self, output_path: str | os.PathLike[str], **options: Any) -> None:
        inspect.signature(TrackerLogger).bind(output_path, **options)
        self.logger: TrackerLogger | None = None
        self._output_path = output_path
        self._options = checked_options(output_path, options)
        self._next_step = 0
        super().__init__()

    @property
    def tracker(self) -> TrackerLogger | None:
        """What `accelerator.get_tracker("ignite_trackers", unwrap=True)` gives."""
        return self.logger

    def start(self) -> None:
        """Called by `init_trackers`."""
        self.logger = TrackerLogger(self._output_path, **self._options)

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        """The `config` of `init_trackers`."""
        self._started().log_config(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **_: Any) -> None:
        """Without a `step`, at the one after the last."""
        step = self._next_step if step is None else step
        self._started().log(values, step)
        self._next_step = int(step) + 1

    def finish(self) -> None:
        """Called by `end_training`. After a crash, the program's exit closes the logger and stores the error."""
        if self.logger is not None:
            self.logger.close()

    def _started(self) -> TrackerLogger:
        """Older releases of Accelerate don't call `start`."""
        if self.logger is None:
            self.start()
        assert self.logger is not None
        return self.logger
