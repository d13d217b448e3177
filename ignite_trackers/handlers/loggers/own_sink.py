"""Where the drafts of our loggers leave the training thread."""

from collections.abc import Callable
from pathlib import Path

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.record import Progress
from ignite_trackers.writer.outlet import Outlet
from ignite_trackers.writer.pending import PendingRecord
from ignite_trackers.writer.sink import Sink


class OwnSink(Sink):
    def __init__(self, outlet: Outlet, progress: Callable[[], Progress | None], errors: ErrorReporter) -> None:
        super().__init__(errors)
        self._outlet, self._progress = outlet, progress

    @property
    def active(self) -> bool:
        return self._outlet.session() is not None

    @property
    def log_dir(self) -> Path:
        return self._outlet.log_dir

    def submit(self, draft: PendingRecord, has_step: bool = True) -> None:
        if draft and (session := self._outlet.session()):
            if draft.head.phase and session.wants_progress:
                draft.head.progress = self._progress()
            self._last_step = draft.head.step
            session.submit(draft.seal(), has_step)
        self.errors.raise_held()

    def flush(self) -> None:
        self._outlet.flush()
        self.errors.raise_held()
