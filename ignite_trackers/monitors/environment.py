"""What is needed to repeat a run."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.device import training_gpu
from ignite_trackers.core.ranks import global_rank, is_distributed
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.monitors.base import SingleMonitor

_PACKAGES = ("torch", "pytorch-ignite", "ignite-trackers", "numpy")
_GIT_SECONDS = 4


class EnvironmentMonitor(SingleMonitor):
    """Stores the command, git commit and whether the tree was dirty, library versions, hardware and world size.

    It writes no keys: read `read_run(folder).environment`, the report, or TensorBoard's text `environment`. It stores
    no environment variables, since they hold secrets, and secrets in the command are masked.

    Example:
        >>> handle = EnvironmentMonitor().attach(trainer)
    """

    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._thread: BackgroundThread | None = None

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        attachment.on(Events.STARTED, self._start)
        attachment.on(RUN_ENDS, self._note, Order.LAST_MEASURE)

    def _start(self, engine: Engine) -> None:
        if not self._facts:
            self._facts = _cheap_facts()
            gpu = training_gpu()
            # Git on a network mount can take seconds, which neither training nor its records should wait for.
            self._thread = BackgroundThread(lambda: self._facts.update(_slow_facts(gpu)), "environment")
            self._thread.start()

    def before_close(self, engine: Engine) -> None:
        if self._thread and not self._thread.is_alive():
            self._note(engine)

    def _note(self, engine: Engine) -> None:
        thread = self._thread
        self._thread = None
        if thread:
            self.note("environment", lambda: thread.join(2 * _GIT_SECONDS) or dict(self._facts))  # type: ignore[func-returns-value]


def _cheap_facts() -> dict[str, Any]:
    return {
        "command": [Path(sys.executable).name, *sys.orig_argv[1:]],
        "world_size": dist.get_world_size() if is_distributed() else 1,
    }


def _slow_facts(gpu: int | None) -> dict[str, Any]:
    versions = dict(_versions())
    hardware = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }
    if gpu is not None:
        hardware["gpu"] = torch.cuda.get_device_name(gpu)
        versions["cuda"] = str(torch.version.cuda)
    return {"git": _git_state() if _may_ask_git() else None, "versions": versions, "hardware": hardware}


@functools.cache  # Each look-up parses a package's whole description, and holds training up meanwhile.
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _may_ask_git() -> bool:
    """One rank of each machine is enough to load a shared file system."""
    return global_rank() == 0 or os.environ.get("LOCAL_RANK", "0") == "0"


def _git_state() -> dict[str, Any] | None:
    """Of the script's repository, or else the working directory's. Untracked files, such as runs, don't count."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "script").absolute()
    for folder in (script.parent, "."):
        command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            options: dict[str, Any] = {"capture_output": True, "errors": "replace", "timeout": _GIT_SECONDS}
            lines = subprocess.run(command, cwd=folder, check=True, **options).stdout.splitlines()
            commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
            return {"commit": commit, "dirty": not all(line.startswith("#") for line in lines)}
    return None
