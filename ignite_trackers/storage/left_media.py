"""The stored media that a logger leaves in the bucket, since it needs them only if their run moves."""

import os
from collections import defaultdict
from pathlib import Path

from ignite_trackers.storage.bucket import Bucket
from ignite_trackers.storage.layout import MEDIA
from ignite_trackers.storage.manifest import manifest_fields
from ignite_trackers.storage.ownership import digest


class LeftMedia:
    """Making it fetches the rest of the stored run."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        left = bucket.download(lambda name: Path(name).parent.name != MEDIA)
        self._runs = self._runs_by_folder()
        self._files: dict[tuple[Path, str], list[str]] = defaultdict(list)  # By their run's folder and its id.
        for path in map(Path, left):
            if run_id := self._runs.get(path.parent.parent):
                self._files[path.parent.parent, run_id].append(path.name)

    def follow_moves(self) -> None:
        """Fetch those of each run that has moved in the local copy, to its new place."""
        runs = self._runs_by_folder() if self._files else {}
        for home, run_id in list(self._files):
            places = [place for place in runs if runs[place] == run_id]
            if places and home not in places:
                # A run that was resumed while its folder was busy has a second place, which is not the one.
                place = min(places, key=lambda place: self._runs.get(place) == run_id)
                self._fetch(self._files[home, run_id], home, place)
                self._files[place, run_id] += self._files.pop((home, run_id))

    def fetch_all(self) -> None:
        self.follow_moves()
        for (home, _), files in self._files.items():
            self._fetch(files, home, home)

    def _fetch(self, files: list[str], home: Path, place: Path) -> None:
        for file in files:
            old = home / MEDIA / file
            new = place / MEDIA / file
            if not (self._bucket.folder / new).exists():
                local = self._bucket.folder / old
                data = local.read_bytes() if local.exists() else self._bucket.read(old.as_posix())
                if data and f"_{digest(data)}." in file:  # Any other is the user's, and stays.
                    self._bucket.move(old.as_posix(), new.as_posix(), data)

    def _runs_by_folder(self) -> dict[Path, str]:
        root = self._bucket.folder
        folders = [Path(folder) for folder, _, _ in os.walk(root)]  # Unlike `rglob`, it bears a folder's vanishing.
        manifests = {folder.relative_to(root): manifest_fields(folder) for folder in folders}
        return {folder: str(fields["run_id"]) for folder, fields in manifests.items() if "run_id" in fields}
