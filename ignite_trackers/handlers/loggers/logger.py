"""The logger: any number of destinations behind Ignite's logger interface."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ignite.handlers
import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_name, check_seconds
from ignite_trackers.core.config import as_mapping
from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning
from ignite_trackers.core.flatten import as_step
from ignite_trackers.distributed.ranks import global_rank
from ignite_trackers.handlers.attachment import AnyEvents, Attachment, Order
from ignite_trackers.handlers.loggers.attachments import Wiring
from ignite_trackers.handlers.loggers.own_sink import OwnSink
from ignite_trackers.media.files import File, read_bounded
from ignite_trackers.metrics.spans import Spans
from ignite_trackers.trackers.registry import Trackers
from ignite_trackers.trackers.tensorboard.server import Server
from ignite_trackers.writer.outlet import Outlet
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.resume import MODES
from ignite_trackers.writer.run_writer import Settings
from ignite_trackers.writer.summary_writer import Writer

STATE_FORMAT = 1


# Ignite's TensorBoard handlers accept only instances of its own logger.
class TrackerLogger(ignite.handlers.TensorboardLogger):
    """Writes to several destinations in the background. Make it on every rank; only `rank` writes.

    Args:
        log_dir: the run's folder.
        trackers: any of "tensorboard", "wandb", "jsonl", "console" and "none", or `Tracker` objects.
        name: the run's name.
        config: its settings, as for `log_config`.
        rank: the rank that writes.
        strict: raise `TrackerError` in place of each warning.
        on_existing: what to do about a run that is already in the folder. "auto" continues it if training goes on
            from a later step, and otherwise moves it aside; "append" only adds to it; "new" always moves it aside.
        tracker_timeout: a tracker that makes no progress for this many seconds counts as failed.
        max_queue_bytes: how much may wait for one tracker.

    Attributes:
        writer: takes `SummaryWriter`'s `add_*` calls.

    Example:
        >>> with TrackerLogger("runs/a", ["tensorboard", "jsonl"], config={"lr": 0.1}) as logger:
        ...     handle = logger.attach(trainer, MetricLoggingHandler("train", optimizer))
        ...     state = trainer.run(loader)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        trackers: Trackers = ("tensorboard", "jsonl"),
        *,
        name: str | None = None,
        config: Any = None,
        rank: int = 0,
        strict: bool = False,
        on_existing: str = "auto",
        tracker_timeout: float = 20.0,
        max_queue_bytes: int = 256 * 2**20,
    ) -> None:
        if name is not None:
            check_name(name, "name")
        if on_existing not in MODES:
            raise ValueError(f"on_existing must be one of {MODES}, not {on_existing!r}")
        check_seconds(tracker_timeout, "tracker_timeout")
        if as_step(rank, "rank") < 0 or as_step(max_queue_bytes, "max_queue_bytes") < 0:
            raise ValueError("rank and max_queue_bytes can't be negative")
        config = None if config is None else as_mapping(config)
        self._errors, self._spans = ErrorReporter(strict), Spans()
        settings = Settings(name, on_existing, max_queue_bytes, tracker_timeout)
        self._outlet = Outlet(log_dir, trackers, settings, self._errors, writes=rank == global_rank())
        self._wiring = Wiring(self, self._outlet, self._errors)
        self._outlet.before_close = self._wiring.write_open_windows
        self._sink = OwnSink(self._outlet, self._wiring.progress, self._errors)
        self.writer: Any = Writer(self._sink)
        if config is not None:
            self.log_config(config)

    @property
    def log_dir(self) -> Path:
        """The folder that is written to."""
        return self._outlet.log_dir

    @property
    def missed(self) -> dict[str, int]:
        """After `close`, how many records each tracker missed."""
        return self._outlet.missed

    def attach(  # type: ignore[override]
        self,
        engine: Engine,
        handler: Callable[..., object] | None = None,
        event_name: AnyEvents = Events.ITERATION_COMPLETED,
        *args: Any,
        log_handler: Callable[..., object] | None = None,
        **kwargs: Any,
    ) -> Attachment:
        """Call `handler(engine, logger, event)` at the event, until `close`. `log_handler` is Ignite's name for it."""
        return self._wiring.attach(engine, handler or log_handler, event_name, Order.AS_ATTACHED, args, kwargs)

    def log(self, values: Mapping[Any, Any], step: int) -> None:
        """Log numbers and media. A value may be a function, which is called only where it will be written."""
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a mapping of keys to values, not {type(values).__name__}")
        step, times = as_step(step), self._spans.take()
        if self._sink.active:
            draft = PendingRecord(step, self._errors)
            draft.add("", values)
            draft.add_numbers("timing/", times)
            self._sink.submit(draft)

    def timed(self, name: str) -> AbstractContextManager[None]:
        """Time a block. The seconds of all its repeats are in the next `log`, as `timing/{name}`."""
        check_name(name, "name")
        return self._spans.span(name)

    def log_config(self, config: Any) -> None:
        """Log settings from a mapping, dataclass, namespace or OmegaConf config. Later calls add to earlier ones."""
        self._sink.log_config(as_mapping(config))

    def log_file(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Attach a file as it is now. It is read at once, and stored in the background."""
        name = Path(path).name if name is None else name
        check_name(name, "name")
        self._sink.log({name: lambda: File(read_bounded(path))}, has_step=False)

    def log_graph(self, model: torch.nn.Module, inputs: Any) -> None:
        """Draw the model in TensorBoard, by tracing it on `inputs`: one argument, a tuple, or a dict of keywords."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._sink.log_graph(model, inputs)

    def serve(self, host: str = "127.0.0.1", port: int | None = None) -> Server | None:
        """Start TensorBoard on the run's folder in the background, until `close`, and print or embed its address.

        The port is by default `TENSORBOARD_PORT`, or else a free one. The result's `wait()` gives the address. It is
        None on ranks that don't write, and with `DISABLE_TENSORBOARD=1`.
        """
        return self._outlet.serve(host, port)

    def flush(self) -> None:
        """Wait until every tracker has all that was logged, or has failed."""
        self._sink.flush()

    def close(self) -> None:
        """Write what is left, close the trackers, stop the server and detach the handlers."""
        try:
            self._outlet.close()
        finally:
            self._wiring.detach()
        self._errors.raise_held()

    def state_dict(self) -> dict[str, Any]:
        """For Ignite's `Checkpoint`. It needs no other rank, and waits until the files hold all that was logged."""
        self._wiring.write_closed_windows()
        self._outlet.flush(only_stored=True)
        return {"format": STATE_FORMAT, **self._outlet.timeline_state(), "windows": self._wiring.window_states()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved run. What it logged after the checkpoint is hidden once training goes on."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(f"This release reads a logger's state of format {STATE_FORMAT}, not {state.get('format')}")
        self._wiring.load_windows(state["windows"])
        if session := self._outlet.session():
            session.timeline.load_state_dict(state)

    def __enter__(self) -> "TrackerLogger":
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        try:
            self.close()
        except (TrackerError, TrackerWarning) as error:
            if value is None:
                raise
            # The user's own error matters more, and must be the one that reaches them.
            with contextlib.suppress(TrackerWarning):
                warnings.warn(str(error), TrackerWarning, stacklevel=2)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("add_") or name == "get_logdir":  # As on Ignite's logger.
            return getattr(self.writer, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a spawned `DataLoader` worker, writes nothing."""
        return TrackerLogger, (self.log_dir, ())
