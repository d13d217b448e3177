"""Runs at a URL, as local folders for the readers and the commands."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from ignite_trackers.core.errors import show_path_as
from ignite_trackers.runs.dialects import TRAINER_STATE, TRAINERS_FILES
from ignite_trackers.runs.log_files import CHECKPOINT
from ignite_trackers.runs.settings import SETTINGS_FILES
from ignite_trackers.storage import layout
from ignite_trackers.storage.bucket import Bucket, split_location
from ignite_trackers.storage.disk import write_whole


def fetch_run(url: str) -> Bucket:
    """Its lines and small files. Media are fetched when asked for, and all is deleted with the result."""
    scratch = Path(tempfile.mkdtemp(prefix="ignite-trackers-")).resolve()
    try:
        bucket = Bucket(url, scratch / split_location(url)[1])
    except BaseException:
        scratch.rmdir()
        raise
    weakref.finalize(bucket, shutil.rmtree, scratch, ignore_errors=True)
    bucket.download(lambda name: "/" not in name and "tfevents" not in name)
    if not layout.metrics_path(bucket.folder).exists():
        bucket.download(lambda name: "tfevents" in name, only_ours=False)
        if not any(bucket.folder.rglob("*tfevents*")):
            bucket.download(_may_be_of_a_log, only_ours=False)
    show_path_as(bucket.folder, bucket.url)
    return bucket


def _may_be_of_a_log(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return name in (*TRAINERS_FILES, *SETTINGS_FILES) or (file == TRAINER_STATE and bool(CHECKPOINT.fullmatch(folder)))


@contextlib.contextmanager
def changing(location: str | os.PathLike[str]) -> Iterator[Path]:
    """A local folder for a command to change. If it stands for a URL, the changes are uploaded at the end."""
    url, path = split_location(location)
    if url is None:
        yield path.resolve()
        return
    with tempfile.TemporaryDirectory(prefix="ignite-trackers-") as scratch:
        bucket = Bucket(url, Path(scratch).resolve() / path)
        bucket.download()
        write_whole(bucket.folder / layout.LOCAL_COPY, b"")
        show_path_as(bucket.folder, bucket.url)
        yield bucket.folder
        bucket.upload(bucket.changed())
        bucket.delete_what_is_gone()
