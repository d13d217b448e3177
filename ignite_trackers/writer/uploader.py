"""Keeps a bucket up to date with the local copy that a logger writes."""

import shutil
import tempfile
import uuid
from pathlib import Path

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.errors import ErrorReporter, describe, show_path_as
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.core.threads import Wakeup, wait_until
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import Bucket, split_location
from ignite_trackers.storage.disk import write_whole
from ignite_trackers.storage.folder import lock_folder
from ignite_trackers.storage.left_media import LeftMedia
from ignite_trackers.storage.status import read_launches, status_of

SECONDS_BETWEEN_UPLOADS = 10.0
_SECONDS_BETWEEN_TRIES = 2.0


class Uploader:
    """Making it fetches the stored run without its media, and raises if the bucket can't be read.

    Args:
        only_adds: whether the logger is to leave the run's main files to another job, and write a part.
    """

    def __init__(self, url: str, only_adds: bool, errors: ErrorReporter) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="ignite-trackers-")).resolve()
        self.folder = self._scratch / split_location(url)[1]
        self._errors = errors
        self._token = uuid.uuid4().hex[:8]
        self._has_claimed = self._is_failing = self._is_closing = self._is_over = False
        self._asked = self._answered = self._refused = 0
        self._wakeup = Wakeup()
        try:
            self._bucket = Bucket(url, self.folder)
            self._left_media = LeftMedia(self._bucket)
        except BaseException:
            shutil.rmtree(self._scratch)
            raise
        write_whole(self.folder / layout.LOCAL_COPY, b"")
        show_path_as(self.folder, self._bucket.url)
        is_guest = only_adds and (self.folder / layout.MANIFEST).exists()
        # Holding the local lock makes the logger behave as it does beside another job on a disk.
        self._lock = lock_folder(self.folder) if is_guest or self._runs_on_this_machine() else None
        self._thread = BackgroundThread(self._work, "uploader")
        self._thread.start()

    def flush(self, seconds: float) -> bool:
        """Whether the bucket has it all. It waits out an outage only when closing, and a refusal never."""
        self._asked = asked = self._asked + 1
        self._wakeup.set()
        wait_until(
            lambda: max(self._answered, self._refused) >= asked or (self._is_failing and not self._is_closing), seconds
        )
        return self._answered >= asked

    def close(self, seconds: float) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        is_complete = self.flush(seconds)
        self._is_over = True
        self._wakeup.set()
        if self._lock is not None:
            self._lock.release()
        if is_complete:
            wait_until(lambda: not self._thread.is_alive(), 1)
            if not (self.folder / "wandb").exists():  # An offline run of W&B's has yet to be synced from there.
                shutil.rmtree(self._scratch, ignore_errors=True)
        else:
            kept = f"{self._scratch}, in the folder {self.folder.name},"
            self._errors.report(
                "upload",
                f"The upload to {self._bucket.url} was cut off. All that it lacks is in {kept} until you delete it.",
            )

    def _runs_on_this_machine(self) -> bool:
        """Elsewhere a job that seems to run may just have been killed, so that case is left to `_is_taken`."""
        launches = read_launches(self.folder, None)
        return any(status_of({**launch, "seen": None}) == "running" for launch in launches)

    def _work(self) -> None:
        while not self._is_over:
            self._wakeup.wait(_SECONDS_BETWEEN_TRIES if self._is_failing else SECONDS_BETWEEN_UPLOADS)
            asked = self._asked
            if self._is_over:
                return
            try:
                self._upload()
            except Exception as error:  # Each driver has errors of its own.
                self._is_failing = True
                reason = SecretMasker().text(describe(error), "the error")
                message = (
                    f"The upload to {self._bucket.url} failed: {reason}\nTraining goes on, and it catches up if it can."
                )
                self._errors.report("bucket", message)
                if isinstance(error, PermissionError):
                    self._refused = asked
            else:
                self._is_failing = False
                self._answered = max(self._answered, asked)

    def _upload(self) -> None:
        marker = self.folder / layout.LOCAL_COPY
        if not marker.exists():  # What is written there now is no longer the whole run.
            write_whole(marker, b"")
            self._divert("The local copy of the run was deleted")
        marker.touch()  # So that no cleaner of old files takes it.
        self._left_media.follow_moves()
        names = self._bucket.changed()
        if names and self._lock is None and self._is_taken():
            self._divert("Another job has begun to write to the same URL")
            names = self._bucket.changed()
        self._bucket.upload(names, joins_segments=self._is_closing and self._has_claimed)
        if self._bucket.has_emptied:
            self._errors.announce_once(
                "emptied", f"{self._bucket.url} refused a delete, so files that were joined or moved leave empty ones."
            )

    def _is_taken(self) -> bool:
        """A bucket has no locks. The job that came last keeps the folder."""
        if not self._has_claimed:
            self._bucket.write(layout.WRITER, self._token.encode())
            self._has_claimed = True
            return False
        try:
            return self._bucket.read(layout.WRITER) not in (None, self._token.encode())
        except PermissionError:  # It takes uploads only. A second job would fail at its start, on reading the run.
            return False

    def _divert(self, why: str) -> None:
        self._left_media.fetch_all()
        self._bucket.divert(f"job-{uuid.uuid4().hex[:8]}")
        self._has_claimed = False
        self._errors.report("diverted", f"{why}, so this one's run goes on in {self._bucket.url}. Read it there.")
