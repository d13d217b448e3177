"""A logger's session and server through their life: other ranks, forks, a newer logger on the folder, and the end."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import BackgroundThread, ErrorReporter
from ignite_trackers.trackers.registry import Trackers, make_trackers
from ignite_trackers.trackers.tensorboard.server import Server, is_disabled
from ignite_trackers.writer import at_exit
from ignite_trackers.writer.run_writer import Session, Settings, uses_folder


class Outlet:
    """Opens a session where this process is to write, and closes it at exit if nobody else has.

    Attributes:
        before_close: the last chance to log.
        displaced: whether a newer logger of this process has taken over the folder.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        trackers: Trackers,
        settings: Settings,
        errors: ErrorReporter,
        writes: bool,
    ) -> None:
        if "://" in os.fspath(log_dir):
            raise ValueError(f"log_dir must be a folder on a local or mounted disk, not {log_dir!r}")
        # Absolute, because a run may change its working directory.
        self.log_dir = self._requested = Path(log_dir).expanduser().resolve()
        self.before_close: Callable[[], object] = lambda: None
        self.displaced = False
        self.missed: dict[str, int] = {}
        self.server: Server | None = None
        self._trackers = make_trackers(trackers)
        self._settings, self._errors = settings, errors
        self._writes = writes and bool(self._trackers)
        self._session: Session | None = None
        self._last_state: dict[str, Any] = {"run_id": None, "position": 0}
        if self._writes:
            # As when a notebook cell is run again after it was interrupted.
            for other in at_exit.open_owners():
                if isinstance(other, Outlet) and other.log_dir == self._requested and self._kinds() & other._kinds():
                    other.close()
                    other.displaced = True
            self._open()

    def _kinds(self) -> set[type]:
        return {type(tracker) for tracker in self._trackers if uses_folder([tracker])}

    def _open(self) -> None:
        self._session = Session(self._requested, self._trackers, self._settings, self._errors)
        self._session.on_resume = self._refresh_server
        self.log_dir = self._session.folder.path
        at_exit.close_at_exit(self, self.close)

    def session(self, quietly: bool = False) -> Session | None:
        """The session, if this process may write now. Otherwise a warning says why not, where that is a surprise."""
        session = self._session
        if session is not None and session.pid == os.getpid():
            return session
        if not self._writes or quietly:
            return None
        if session is not None:
            self._errors.report(
                "fork", "A forked process, such as a DataLoader worker, can't log; its values are dropped."
            )
        elif self.displaced:
            self.displaced = False
            self._open()
            return self._session
        else:
            self._errors.report("closed", "This logger has been closed, so what is logged to it is dropped.")
        return None

    def timeline_state(self) -> dict[str, Any]:
        return self._session.timeline.state_dict() if self._session else self._last_state

    def serve(self, host: str, port: int | None) -> Server | None:
        if self.server is None and not is_disabled() and self.session():
            self.server = Server(self.log_dir, host, port, self._errors)
        return self.server

    def _refresh_server(self) -> None:
        if (server := self.server) and (session := self._session):

            def restart_on_the_new_files() -> None:
                session.flush(only_stored=True)
                server.restart()

            BackgroundThread(restart_on_the_new_files, "server restart").start()

    def flush(self, only_stored: bool = False) -> None:
        if session := self.session(quietly=True):
            session.flush(only_stored)

    def close(self) -> None:
        self.displaced = False
        if (session := self.session(quietly=True)) is None:
            return
        with self._errors.holding():
            try:
                self._errors.attempt("Writing the last window", self.before_close)  # As after a CUDA error.
            finally:
                self._session = None
                at_exit.forget(self)
                if self.server:
                    self.server.stop()
                self._report_losses(session.close())
                self._last_state, self.server = session.timeline.state_dict(), None

    def _report_losses(self, outcomes: list[tuple[str, int, int]]) -> None:
        seen: Counter[str] = Counter()
        losses = []
        for kind, missed, trimmed in outcomes:
            seen[kind] += 1
            name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
            self.missed[name] = missed
            if missed or trimmed:
                media = f", and the media of {trimmed} more" if trimmed else ""
                losses.append(f"{name} missed {missed} record{'s' * (missed != 1)}{media}.")
        if losses:
            self._errors.report(("missed", *losses), " ".join(losses))
