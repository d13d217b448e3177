"""How a logger's run ends, on whichever rank that is decided."""

import functools
import itertools
import traceback
from typing import Any

from ignite_trackers.core.failures import describe_failure, failure_message
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.ranks import global_rank, resolve_group
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.distributed.messages import leave_error, take_error
from ignite_trackers.distributed.store import Channel, Connection
from ignite_trackers.handlers.loggers.follower import TrainerFollower
from ignite_trackers.writer.run_writer import RunWriter

_loggers_made = itertools.count(1)


def status_after(error: BaseException | None, trainer_status: str | None) -> str:
    """The program may have caught the trainer's error, or may exit in the middle of its run."""
    if error is None:
        return trainer_status or "finished"
    if _is_pruning(error):
        return "pruned"
    if isinstance(error, SystemExit) and not error.code:
        return "finished" if trainer_status in (None, "finished") else "interrupted"
    # A handler of SIGTERM or SIGINT usually exits with the shell's code for the signal.
    is_signal = isinstance(error, SystemExit) and error.code in (130, 143)
    return "interrupted" if is_signal or isinstance(error, (KeyboardInterrupt, GeneratorExit)) else "failed"


def _is_pruning(error: BaseException) -> bool:
    """Optuna ends a trial with an exception of its own, and Ray Tune with `sys.exit(0)` inside its `report`."""
    if isinstance(error, SystemExit) and not error.code:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return any(module.startswith(("ray.train.", "ray.tune.")) for module in modules[-1:])
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


class Ending:
    """Keeps the run's sign of life fresh, and brings the first error of any rank to the one that writes.

    Args:
        follower: knows the trainer, if there is one.
    """

    def __init__(self, writer: RunWriter, follower: TrainerFollower) -> None:
        self._writer = writer
        self._follower = follower
        self._number = next(_loggers_made)
        self._is_looking = False
        self._failure: dict[str, Any] | None = None
        self._is_told = False

    def begin(self) -> None:
        self._failure = None
        self._is_told = False
        start_ticking(self._tick, self._writer.errors)

    def conclude(self, status: str, error: BaseException | None) -> tuple[str, BaseException | None]:
        """Store the ending, or send it to the writer. Gives what the trackers are told, which may be another rank's."""
        stop_ticking(self._tick)
        if not self._is_told:
            self._is_told = True
            if self._writer.is_open():
                if channel := _channel():
                    channel.ask_and_wait(self._take_error)
                self._store(status, error)
            elif not self._writer.has_trackers and error and status == "failed" and (channel := _channel()):
                leave_error(channel, self._run_name(), self._describe(error))
        if self._failure and not (status == "failed" and self._failure["rank"] == global_rank()):
            return "failed", RuntimeError(failure_message(self._failure))
        return status, error

    def _store(self, status: str, error: BaseException | None) -> None:
        if status == "failed" and error:
            self._store_failure(self._describe(error), at_once=False)
        elif status == "failed" and not self._failure:
            self._tell_trackers(None)
        self._writer.store_status("failed" if self._failure else status, self._failure)

    def _describe(self, error: BaseException) -> dict[str, Any]:
        step = self._follower.iteration()
        return describe_failure(
            error, global_rank(), self._writer.last_step if step is None else step, self._writer.masker
        )

    def _run_name(self) -> str:
        """The same on all ranks, and another for each run of a sweep. Without a reducer, loggers pair by order."""
        return self._follower.exchange_name() or f"logger {self._number}"

    def _tick(self) -> None:
        if not self._is_looking and (channel := _channel()):
            self._is_looking = True
            channel.ask(self._take_error)
        self._writer.write_heartbeat()

    def _take_error(self, connection: Connection) -> None:
        self._is_looking = False
        store = functools.partial(self._writer.errors.attempt, "Storing another rank's error", self._store_failure)
        take_error(connection, self._run_name(), store)

    def _store_failure(self, failure: dict[str, Any], at_once: bool = True) -> None:
        """The first counts. Those of the other ranks mostly say that it has gone."""
        if self._failure is None and self._writer.is_open():
            self._failure = failure
            self._tell_trackers(failure)
            if at_once:  # The launcher is about to kill this process too.
                self._writer.store_status("failed", failure)
                self._writer.flush()

    def _tell_trackers(self, failure: dict[str, Any] | None) -> None:
        step, rank = (failure["step"], failure["rank"]) if failure else (self._follower.iteration(), None)
        finding = Finding("failed", failure_message(failure), step, None, rank)
        self._writer.log_finding(finding, {})


def _channel() -> Channel | None:
    """Looked up each time, since the process group may be made after the logger."""
    group = resolve_group(None)
    return group and Channel.of(group)
