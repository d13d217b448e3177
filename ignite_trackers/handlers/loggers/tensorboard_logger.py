"""The logger for TensorBoard alone, as a replacement for Ignite's."""

import os
import socket
import time
from typing import Any

from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.trackers.tensorboard.tracker import TensorboardTracker
from ignite_trackers.writer.resume import position_before


class TensorboardLogger(TrackerLogger):
    """A `TrackerLogger` that writes event files only, and takes the arguments of Ignite's `TensorboardLogger`.

    Args:
        log_dir, logdir: the run's folder; by default `runs/`, the time, the host and `comment`.
        purge_step: hide what the folder's run logged from this step on.
        max_queue: ignored, since the queue is bounded in bytes.
        flush_secs, filename_suffix: as for `TensorboardTracker`.
        write_to_disk: False writes nothing.
        options: as for `TrackerLogger`.

    Example:
        >>> with TensorboardLogger("runs/a") as tb_logger:
        ...     handle = tb_logger.attach(trainer, MetricLoggingHandler("train", optimizer))
        ...     state = trainer.run(loader)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 0,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *,
        logdir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        folder = log_dir or logdir or f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        tracker = TensorboardTracker(flush_secs=flush_secs, filename_suffix=filename_suffix)
        purge_after = position_before(purge_step)
        super().__init__(folder, [tracker] if write_to_disk else [], **options)
        self._attachments.hide_after(purge_after)
