"""Reads an offline W&B run back with W&B's own program."""

import importlib.metadata
import json
import subprocess
from pathlib import Path

CORE = importlib.metadata.distribution("wandb").locate_file("wandb/bin/wandb-core")


class OfflineRun:
    def __init__(self, folder):
        self.files = Path(folder, "files")
        (log,) = Path(folder).glob("*.wandb")
        # What `wandb leet inspect` runs, without starting a Python for it.
        command = [CORE, "leet", "inspect", "--no-observability", "--json", "--run-file", log, Path(folder).parent]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        self.records = [json.loads(line) for line in lines]
        self.rows = [history["item"] for history in self.of("history")]
        self.axes = {metric["name"]: metric["step_metric"] for metric in self.of("metric") if "step_metric" in metric}
        self.info = self.of("run")[0]

    def of(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]

    def curve(self, key):
        return [(row[self.axes[key]], float(row[key])) for row in self.rows if key in row]

    def last(self, key):
        return [row[key] for row in self.rows if key in row][-1]

    def file(self, key):
        return (self.files / self.last(f"{key}.path")).read_bytes()

    @property
    def summary(self):
        return {key: value for part in self.of("summary") for key, value in part.get("update", {}).items()}

    @property
    def config(self):
        parts = [self.info.get("config", {}), *self.of("config")]
        return {key: value for part in parts for key, value in part.get("update", {}).items() if key[0] != "_"}


def offline_runs(folder):
    return [OfflineRun(path) for path in sorted(Path(folder).glob("wandb/offline-run-*"))]
