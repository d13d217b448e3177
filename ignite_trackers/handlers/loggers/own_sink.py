"""Where the drafts of our loggers leave the training thread."""

from collections.abc import Callable
from pathlib import Path

from ignite_trackers.handlers.loggers.sink import Sink
from ignite_trackers.trackers.outlet import Outlet
from ignite_trackers.values.draft import Draft
from ignite_trackers.values.problems import Problems
from ignite_trackers.values.record import Progress


class OwnSink(Sink):
    def __init__(self, outlet: Outlet, progress: Callable[[], Progress | None], problems: Problems) -> None:
        super().__init__(problems)
        self._outlet, self._progress = outlet, progress

    @property
    def active(self) -> bool:
        return self._outlet.session() is not None

    @property
    def log_dir(self) -> Path:
        return self._outlet.log_dir

    def submit(self, draft: Draft, has_step: bool = True) -> None:
        if draft and (session := self._outlet.session()):
            if draft.head.phase and session.wants_progress:
                draft.head.progress = self._progress()
            self._last_step = draft.head.step
            session.submit(draft.seal(), has_step)
        self.problems.raise_held()

    def flush(self) -> None:
        self._outlet.flush()
        self.problems.raise_held()
