"""Keeps a launch's entry in the run's status file up to date."""

import contextlib
from collections.abc import Callable
from typing import Any

from ignite_trackers.storage.manifest import manifest_fields
from ignite_trackers.storage.run_format import NOTHING, POINTS
from ignite_trackers.storage.status import store_launch, this_launch
from ignite_trackers.trackers.base import RunInfo
from ignite_trackers.writer.async_writer import AsyncWriter


class LaunchStatus:
    """It writes in a tracker's thread, behind the finished records, and only once the launch has its place in a run.

    Args:
        writer: that tracker's, or None if no tracker uses the folder.
        position: gives how far training is.

    Attributes:
        total: the iteration at which training is to end, if that is known.
        epochs: pairs of an iteration and the epochs that were done by then.
    """

    def __init__(self, writer: AsyncWriter | None, position: Callable[[], float]) -> None:
        self.total: int | None = None
        self.epochs: list[list[int]] = []
        self._writer = writer
        self._position = position
        self._run: RunInfo | None = None
        self._entry: dict[str, Any] = {}
        self._ending: dict[str, Any] = {}

    def leave(self, next_run_id: str) -> None:
        """Call it before the files move. A launch that starts over has ended the run that it wrote so far."""
        if self._run and self._run.run_id != next_run_id:
            self._store({"status": "finished"})

    def begin(self, run: RunInfo) -> None:
        """A job that writes a part beside another's files leaves the status to that one."""
        only_adds = run.replaces in (POINTS, NOTHING)
        if self._run is None or self._run.run_id != run.run_id:
            self._entry = this_launch(run.time, run.resume_after, only_adds)
        self._entry["only_adds"] &= only_adds
        self._run = None if run.part else run
        self._store(self._ending)

    def beat(self) -> None:
        self._store(self._ending)

    def end(self, status: str, error: dict[str, Any] | None) -> None:
        self._ending = {"status": status, "error": error}
        self._store(self._ending)

    def _store(self, ending: dict[str, Any]) -> None:
        run = self._run
        if run is None or self._writer is None:
            return
        launch = {**self._entry, "step": int(self._position()), "total": self.total, "epochs": self.epochs, **ending}

        def store() -> None:
            with contextlib.suppress(OSError):  # It must not hold up the records behind it.
                if manifest_fields(run.folder).get("run_id") == run.run_id:
                    store_launch(run.folder, run.run_id, launch)

        self._writer.put_call(store, is_urgent=True)
