"""The logger: any number of destinations behind Ignite's logger interface."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ignite.handlers
import torch
from ignite.engine import Engine, Events

from ignite_trackers.core import at_exit
from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.checks import as_step, check_name
from ignite_trackers.core.config import as_mapping
from ignite_trackers.core.errors import ErrorReporter, TrackerError, TrackerWarning, warn
from ignite_trackers.core.keys import Patterns
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.engine import left_loops
from ignite_trackers.engine.attachment import AnyEvents, Attachment, Order
from ignite_trackers.engine.reducer_options import check_writer
from ignite_trackers.handlers.loggers.attachments import LoggerAttachments
from ignite_trackers.handlers.loggers.ending import Ending, status_after
from ignite_trackers.media.files import File, read_bounded
from ignite_trackers.trackers.registry import Trackers, make_trackers
from ignite_trackers.trackers.tensorboard.server import Server, is_disabled, server_flags
from ignite_trackers.windows.stopwatch import Spans
from ignite_trackers.writer.output import OutputCapture
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.run_writer import RunWriter, WriterOptions
from ignite_trackers.writer.summary_writer import SummaryWriterAdapter

STATE_FORMAT = 1
_SECONDS_FOR_A_THREAD = 0.1
_SECONDS_BEFORE_BAD_NEWS = 1.0
_OF_THE_WRITER = ("get_logdir", "logdir", "file_writer", "_get_file_writer", "all_writers")


# Ignite's TensorBoard handlers accept only instances of its own logger.
class TrackerLogger(ignite.handlers.TensorboardLogger):
    """Writes to several destinations in the background. Make it on every rank; only `rank` writes.

    Args:
        log_dir: the run's folder, or any fsspec URL.
        trackers: `Tracker` objects, and names: "tensorboard", "jsonl", "console", "wandb", "mlflow", "clearml", "none"
            or a plug-in's.
        name: the run's name.
        config: its settings, as for `log_config`.
        rank: the rank that writes.
        strict: raise `TrackerError` in place of each warning, also of the reducers and monitors of its engines.
        on_existing: what to do about a run that is already in the folder. "auto" continues it if training goes on,
            moves it aside if training starts over, and otherwise adds to it. "append" only adds to it, also while
            another job writes there. "new" always moves it aside.
        tracker_timeout: a tracker that makes no progress for this many seconds counts as failed.
        max_queue_bytes: how much may wait for one tracker.
        mask, unmask: tokens, passwords and keys in the config and the command are logged as `***`. These glob
            patterns name further settings to mask, and ones to leave. `unmask="*"` masks nothing.
        capture_output: keep what the writing process prints with the run, as `run.output`.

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
        mask: Patterns = (),
        unmask: Patterns = (),
        capture_output: bool = False,
    ) -> None:
        options = WriterOptions(
            log_dir, name, rank, on_existing, tracker_timeout, max_queue_bytes, SecretMasker(mask, unmask)
        )
        config = None if config is None else as_mapping(config)
        made = make_trackers(trackers)
        self._errors = ErrorReporter(strict)
        self._spans = Spans()
        self._closing = threading.RLock()
        self._sink = RunWriter(made if rank == global_rank() else [], options, self._errors)
        check_writer(rank, self._errors)
        self._attachments = LoggerAttachments(self, self._sink)
        self._follower = self._attachments.follower
        self._sink.progress = self._follower.progress
        self._sink.on_resume = self._restart_server
        self._ending = Ending(self._sink, self._follower)
        self._output = OutputCapture(self._sink) if capture_output else None
        options.masker.remember([secret for tracker in made for secret in tracker.secrets])
        self.writer: Any = SummaryWriterAdapter(self._sink)
        if self._sink.has_trackers:
            self._displace_earlier_loggers()
            self._open()
        elif made:  # On another rank it has only to pass on an error.
            at_exit.close_at_exit(self, TrackerLogger._close_at_exit)
        if config is not None:
            with contextlib.ExitStack() as on_error:
                on_error.push(self)  # The caller gets no logger that it could close.
                self.log_config(config)
                on_error.pop_all()

    @property
    def log_dir(self) -> Any:
        """The folder that is written to, as a `Path`, or as a string if it is a URL."""
        return self._sink.location()

    @property
    def missed(self) -> dict[str, int]:
        """After `close`, how many records each tracker missed."""
        return self._sink.missed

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
        return self._attachments.attach(engine, handler or log_handler, event_name, Order.AS_ATTACHED, args, kwargs)

    def log(self, values: Mapping[Any, Any], step: int) -> None:
        """Log numbers and media. A value may be a function, which is called only where it will be written."""
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a mapping of keys to values, not {type(values).__name__}")
        step = as_step(step)
        left_loops.finish()
        times = self._spans.take()
        if self._sink.is_active():
            pending = PendingRecord(step, self._errors)
            pending.add("", values)
            pending.add("timing/", times)
            self._sink.note_keys(pending)
            self._sink.submit(pending)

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

    def serve(self, host: str = "127.0.0.1", port: int | None = None, **options: Any) -> Server | None:
        """Start TensorBoard on the run's folder in the background, until `close`, and print or embed its address.

        The port is by default `TENSORBOARD_PORT`, or else a free one. The result's `wait()` gives the address. It is
        None on ranks that don't write, and with `DISABLE_TENSORBOARD=1`.

        Other keywords are TensorBoard's flags, such as `reload_interval=1`. It keeps every image and text, unless
        `samples_per_plugin`, a string or a dict, gives a number for `images` or `text`.
        """
        flags = server_flags(host, options)
        if self._follower.server is None and not is_disabled() and self._sink.is_active():
            self._follower.server = Server(self._sink.log_dir, port, flags, self._errors)
        return self._follower.server

    def flush(self) -> None:
        """Wait until every tracker has all that was logged, or has failed."""
        left_loops.finish()
        if self._output:
            self._output.write()
        self._sink.flush()

    def close(self) -> None:
        """Write what is left, close the trackers, stop the server and detach the handlers."""
        self._close(sys.exc_info()[1])  # There is one if it is called from `finally` or `except`.

    def state_dict(self) -> dict[str, Any]:
        """For Ignite's `Checkpoint`. It waits until the files are up to date, and a second at most for other ranks."""
        left_loops.finish()
        with self._attachments.pausing_handlers(), self._attachments.counting_the_running_step():
            self._attachments.write_closed_windows()
            self._attachments.drain()
            windows = self._attachments.window_states()
            monitors = self._attachments.monitor_states()
            return {"format": STATE_FORMAT, **self._sink.state_dict(), "windows": windows, "monitors": monitors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved run. What it logged after the checkpoint is hidden once training goes on."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(f"This release reads a logger's state of format {STATE_FORMAT}, not {state.get('format')}")
        self._attachments.load(state["windows"], state.get("monitors", {}))
        self._sink.load_state_dict(state)

    def _open(self) -> None:
        self._sink.reopen = None
        self._sink.open()
        self._ending.begin()
        if self._output:
            self._output.start()
        at_exit.close_at_exit(self, TrackerLogger._close_at_exit)

    def _displace_earlier_loggers(self) -> None:
        """Take the folder from a logger that was never closed, as when a notebook's cell is run again."""
        for other in at_exit.open_owners():
            if (self._sink.on_existing == "append") != (other._sink.on_existing == "append"):
                continue  # One is there to add to the other's run.
            if other.log_dir == self.log_dir and other._sink.folder_users & self._sink.folder_users:
                other._close_writer("unknown", None)
                other._sink.reopen = other._open

    def _restart_server(self) -> None:
        if server := self._follower.server:

            def restart_on_the_new_files() -> None:
                self._sink.flush_stored()
                server.restart()

            BackgroundThread(restart_on_the_new_files, "server restart").start()

    def _close(self, error: BaseException | None) -> None:
        try:
            self._attachments.finish_loops(error)
        except BaseException as raised:  # By a handler of the user's.
            error = raised
            raise
        finally:
            self._close_after_the_loops(error)

    def _close_after_the_loops(self, error: BaseException | None) -> None:
        self._sink.reopen = None
        self._close_writer(status_after(error, self._follower.status()), error, detach=True)
        for derived in self._attachments.derived:
            derived.report_unused(self._errors)
        self._errors.raise_held()

    def _close_at_exit(self) -> None:
        error = at_exit.scripts_error()
        try:
            self._attachments.finish_loops(error)
        finally:
            trainer_status = self._follower.status()
            self._close_writer(
                status_after(error or SystemExit(), trainer_status) if error or trainer_status else "unknown", error
            )
        self._errors.raise_held()

    def _close_writer(self, status: str, error: BaseException | None, detach: bool = False) -> None:
        """Every step may be made twice, since a signal handler may call it again in the middle."""
        if self._sink.is_forked():  # The locks may have been held at the fork.
            return
        attachments = self._attachments
        contexts = attachments.contexts()
        with self._closing, self._errors.holding():
            is_drained = False
            try:
                with attachments.pausing_handlers():
                    if self._sink.is_open():
                        self._errors.attempt("Writing the last window", attachments.write_open_windows)
                    # A run that has finished says so behind its records. Bad news doesn't wait long for them.
                    has_finished = status in ("finished", "unknown")
                    for exchange in filter(None, [context.exchange for context in contexts]):
                        exchange.is_after_error = not has_finished
                    seconds = math.inf if has_finished else _SECONDS_BEFORE_BAD_NEWS
                    attachments.drain(seconds, settles=has_finished)
                    # With the trainer's last window, all that the other ranks did during its run has come.
                    self._errors.attempt("Writing other ranks' runs", attachments.write_runs_of_other_ranks)
                    attachments.drain(seconds if has_finished else 0, settles=has_finished)
                    concluded = self._errors.attempt("Storing the status", self._ending.conclude, status, error)
                    status, error = concluded or (status, error)
                    is_drained = attachments.drain(settles=True)
                    for context in contexts:
                        context.pipeline.wait_for_slow_monitors()
                    self._errors.attempt("Writing the last notes", attachments.write_rest)
                    if detach:  # Before the trackers close, so that a run which goes on logs nothing more.
                        attachments.detach()
            finally:
                server = self._follower.server
                self._follower.server = None
                if server:
                    server.stop()
                if self._output:
                    self._errors.attempt("Storing the output", self._output.stop)
                self._sink.close(status, error)
                if is_drained:  # Else the device hangs, and can't be read.
                    attachments.keep_last_state()
                at_exit.forget(self)
        for context in contexts:
            context.pipeline.end_thread(_SECONDS_FOR_A_THREAD)
            context.repeat_findings()

    def __del__(self) -> None:
        """Nothing can use it any more, as after a sweep's trial has failed. So its threads and files must go too."""
        if not at_exit.is_open(self):
            return
        at_exit.keep(self)
        status = self._follower.status() or "unknown"
        # A server, or a run that W&B has open, may still be in use, and so lasts until the program's exit.
        if not self._follower.server and (status in ("failed", "interrupted") or self._sink.writes_only_files()):
            # This may run in any thread and under any lock. None can start at the exit, which closes it anyway.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._close_writer, args=(status, None), daemon=True).start()

    def __enter__(self) -> "TrackerLogger":
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        try:
            self._close(value)
        except (TrackerError, TrackerWarning) as error:
            if value is None:
                raise
            # The user's own error matters more, and must be the one that reaches them.
            with contextlib.suppress(TrackerWarning):
                warn(str(error))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("add_") or name in _OF_THE_WRITER:  # As on Ignite's logger.
            return getattr(self.writer, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a spawned process, writes nothing, and says so if something is logged to it."""
        return TrackerLogger, (self.log_dir, ()), {"is_copy": self._sink.has_trackers or self._sink.is_copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sink.is_copy = state["is_copy"]


def attachments_of(logger: TrackerLogger) -> LoggerAttachments:
    """For the package's own ways to set a logger up."""
    return logger._attachments
