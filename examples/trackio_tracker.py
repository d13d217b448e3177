"""A destination of your own: Trackio, which keeps runs in a local SQLite file and needs no account.

pip install trackio
TrackerLogger("runs/a", ["jsonl", TrackioTracker("digits")])
"""

import tempfile
from pathlib import Path

import trackio

from ignite_trackers import BaseTracker, Record, RunInfo


class TrackioTracker(BaseTracker):
    def __init__(self, project: str) -> None:
        self.project = project
        self.run = None

    def open_run(self, run: RunInfo) -> None:
        self.errors = run.errors
        if self.run is None:
            # Trackio finds a run by its name. Our id is in it, so a resume continues the run and a fresh start doesn't.
            name = f"{run.name or run.folder.name}-{run.run_id}"
            self.run = trackio.init(project=self.project, name=name, resume="allow", embed=False)

    def write(self, record: Record) -> None:
        if record.config is not None:
            # Trackio refuses a setting that starts with an underscore, such as Hydra's `_target_`.
            self.run.config.update({f"config{key}" if key[:1] == "_" else key: v for key, v in record.config.items()})
        row = dict(record.scalars)
        with tempfile.TemporaryDirectory() as scratch:
            for index, (key, media) in enumerate(record.media.items()):
                if media.kind == "text":
                    row[key] = media.text
                elif media.kind == "image":
                    path = Path(scratch, f"{index}.png")
                    path.write_bytes(media.data)
                    row[key] = trackio.Image(path, caption=media.caption)
                else:
                    self.errors.report(("Trackio", media.kind), f"This tracker leaves out {key!r} and its like.")
            if row:
                self.run.log(row, step=record.step)  # `trackio.log` works only in the thread that called `init`.

    def close(self) -> None:
        if self.run is not None:
            self.run.finish()
            self.run = None
