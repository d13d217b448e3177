"""A console's first line: where the run is, and whether this launch resumes it."""

from collections.abc import Callable

from ignite_trackers.storage.run_format import NOTHING, POINTS
from ignite_trackers.trackers.base import overrides
from ignite_trackers.writer.async_writer import AsyncWriter
from ignite_trackers.writer.resume import Launch, Start


class StartMessage:
    """Gives the sentence to the trackers that have a `show_start`.

    Args:
        location: gives the folder as the user wrote it.
    """

    def __init__(self, writers: list[AsyncWriter], location: Callable[[], str]) -> None:
        self._writers = [writer for writer in writers if overrides(writer.tracker, "show_start")]
        self._location = location
        self._remark = "" if any(writer.needs_run for writer in writers) else " (no tracker stores it there)"
        self._said = ""

    def say(self, start: Start, done: float) -> None:
        """`done` is how far training had come before this launch, as far as a trainer or a loaded state shows."""
        after = f" after step {int(done)}" if done >= 1 else ""
        if start.replaces in (POINTS, NOTHING):
            self._show("Adding to the run in {}")
        elif not start.is_new:
            self._show("Resuming the run in {}" + after)
        elif after:
            self._show("New run in {}, resumed from a checkpoint" + after)
        else:
            self._show("New run in {}")

    def say_undecided(self, launch: Launch) -> None:
        if self._said:
            return
        if launch.mode == "append":
            self._show("Adding to the run in {}")
        elif launch.loaded:
            self._show(f"Resuming the run in {{}} after step {int(launch.loaded.position)}")
        else:
            self._show("Logging to {}, which holds a run. The next steps will show whether this resumes it")

    def say_no_step(self) -> None:
        if not self._said:
            self._show("No step was logged to {}")

    def _show(self, template: str) -> None:
        message = template.format(self._location()) + self._remark
        if message != self._said:
            self._said = message
            for writer in self._writers:
                writer.notify(writer.tracker.show_start, message)
