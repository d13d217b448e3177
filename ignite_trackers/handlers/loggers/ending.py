"""How a logger's run ends, on whichever rank that is decided."""

from collections.abc import Callable
from typing import Any

from ignite_trackers.core.failures import describe_failure, failure_message
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.ranks import global_rank, resolve_group
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.distributed.board import Board
from ignite_trackers.writer.run_writer import RunWriter

_TOPIC = "error"


def status_after(error: BaseException | None, trainer_status: str | None) -> str:
    """The program may have caught the trainer's error, or may exit in the middle of its run."""
    if error is None:
        return trainer_status or "finished"
    if isinstance(error, SystemExit) and not error.code:
        return "finished" if trainer_status in (None, "finished") else "interrupted"
    # A handler of SIGTERM or SIGINT usually exits with the shell's code for the signal.
    is_signal = isinstance(error, SystemExit) and error.code in (130, 143)
    return "interrupted" if is_signal or isinstance(error, (KeyboardInterrupt, GeneratorExit)) else "failed"


class Ending:
    """Keeps the run's sign of life fresh, and brings the first error of any rank to the one that writes.

    Args:
        step: gives the trainer's iteration, if there is a trainer.
    """

    def __init__(self, writer: RunWriter, step: Callable[[], int | None]) -> None:
        self._writer = writer
        self._step = step
        self._board: Board | None = None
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
                self._listen()
                if self._board:
                    self._board.leave(self._store_failure)
                self._store(status, error)
            elif not self._writer.has_trackers and error and status == "failed" and (group := resolve_group(None)):
                Board.of(group).post(_TOPIC, self._describe(error), waits=True)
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
        step = self._step()
        return describe_failure(
            error, global_rank(), self._writer.last_step if step is None else step, self._writer.masker
        )

    def _tick(self) -> None:
        self._listen()
        self._writer.show_life()

    def _listen(self) -> None:
        """Tried at each tick, since the process group may be made after the logger."""
        if self._board is None and (group := resolve_group(None)):
            self._board = Board.of(group)
            self._board.listen(_TOPIC, self._store_failure, self._writer.errors)

    def _store_failure(self, failure: dict[str, Any], at_once: bool = True) -> None:
        """The first counts. Those of the other ranks mostly say that it has gone."""
        if self._failure is None and self._writer.is_open():
            self._failure = failure
            self._tell_trackers(failure)
            if at_once:  # The launcher is about to kill this process too.
                self._writer.store_status("failed", failure)
                self._writer.flush()

    def _tell_trackers(self, failure: dict[str, Any] | None) -> None:
        step, rank = (failure["step"], failure["rank"]) if failure else (self._step(), None)
        finding = Finding("failed", failure_message(failure), step, None, rank)
        self._writer.log_finding(finding, {})
