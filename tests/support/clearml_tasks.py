"""ClearML offline. A task takes over signals and hooks, so each needs a process of its own."""

import json
import os
from pathlib import Path


def go_offline(folder):
    os.environ.update(CLEARML_CACHE_DIR=str(folder), CLEARML_OFFLINE_MODE="1")
    import clearml
    import IPython  # noqa: F401  ClearML would import it in a thread, while Matplotlib looks at it.
    from clearml.backend_interface.metrics.reporter import BackgroundReportService
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # It would ask its maker for news.
    clearml.Task.set_offline(True)
    clearml.Task.set_random_seed(None)
    clearml.Task._update_repository = lambda task: None  # Listing the packages in use is slow, and not tested here.
    # Each flush would wait for the reporting process to wake, which it does every five seconds.
    make = BackgroundReportService.__init__
    BackgroundReportService.__init__ = lambda service, **options: make(service, **{**options, "flush_frequency": 0.1})
    return clearml


def start_task(folder):
    quiet = ["auto_connect_arg_parser", "auto_connect_frameworks", "auto_resource_monitoring", "auto_connect_streams"]
    return go_offline(folder).Task.init("project", "task", **dict.fromkeys(quiet, False))


class OfflineTask:
    def __init__(self, folder):
        (metrics,) = Path(folder).rglob("offline/*/metrics.jsonl")
        self.folder = metrics.parent
        self.events = [event for line in metrics.read_text().splitlines() for event in json.loads(line)]
        self.task = json.loads((self.folder / "task.json").read_text())
        self.log = (self.folder / "log.jsonl").read_text() if (self.folder / "log.jsonl").exists() else ""

    def of(self, title, series):
        return [event for event in self.events if (event["metric"], event["variant"]) == (title, series)]

    def curve(self, title, series):
        return [(event["iter"], event["value"]) for event in self.of(title, series)]

    def plot(self, key):
        return json.loads(self.of(key, key)[0]["plot_str"])["data"][0]

    def file(self, title, series):
        (path,) = self.folder.rglob(f"data/**/{title}/{series}/*")
        return path.read_bytes()
