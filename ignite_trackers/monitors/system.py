"""Memory and load."""

import contextlib
import math
import time

import psutil
import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.device import gpu_bytes, used_gpus
from ignite_trackers.core.system import host_memory
from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.monitors.base import SingleMonitor

_SHORTEST_GAP = 0.05  # Over less time than this, the clock of the CPU is too coarse.
_LONGEST_GAP = 5.0
_GAP_SHARE = 1 / 32  # Of the run so far: enough to show a trend, however short the run is.
_GIB = 2**30


class SystemMonitor(SingleMonitor):
    """Samples in the background, every five seconds and more often in a run's first minutes.

    Keys, as the highest over the ranks: `system/process_memory_gib` (without mapped files and loader workers),
    `system/host_memory_percent` (of the cgroup's limit, if that is nearer), `system/gpu_memory_gib` and
    `system/gpu_reserved_gib`. As their mean:
    `system/cpu_percent` (of the process; 100 is one core) and, if torch finds NVML, `system/gpu_load_percent`.

    Example:
        >>> handle = SystemMonitor().attach(trainer)
    """

    def __init__(self) -> None:
        self._highest: dict[str, float] = {}
        self._gpu_load: dict[str, float] = {}
        self._cpu_percent = 0.0
        self._host_due = -math.inf
        self._restart_clocks()

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._sample()  # So that even the first window of a short run has one.
        attachment.on(Events.STARTED, self._restart_clocks)

    def _restart_clocks(self, _: object = None) -> None:
        self._began = self._due = time.monotonic()
        self._clocks = (-math.inf, self._began, time.process_time())

    def on_clock_tick(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + min((now - self._began) * _GAP_SHARE, _LONGEST_GAP)
            self._sample()

    def _sample(self) -> None:
        highest = dict(self._highest)
        with contextlib.suppress(psutil.Error, OSError):  # A sandbox may hide these.
            memory = psutil.Process().memory_info()
            own = memory.rss - getattr(memory, "shared", 0)  # A mapped data set would look like a leak.
            highest["process_memory_gib"] = own / _GIB
            if time.monotonic() >= self._host_due:  # It costs more than all the rest.
                self._host_due = time.monotonic() + _LONGEST_GAP
                highest["host_memory_percent"] = round(host_memory().percent, 1)
        for gpu in used_gpus():
            for key, figure in {"gpu_memory_gib": "memory_allocated", "gpu_reserved_gib": "memory_reserved"}.items():
                if (size := gpu_bytes(figure, gpu)) is not None:
                    highest[key] = size / _GIB
            with contextlib.suppress(Exception):  # NVML is optional, and has errors of its own kinds.
                self._gpu_load = {"gpu_load_percent": torch.cuda.utilization(gpu)}
        self._highest = highest

    def before_close(self, engine: Engine) -> None:
        due, then, busy_then = self._clocks
        if (now := time.monotonic()) >= due:
            busy = time.process_time()
            self._clocks = (now + _SHORTEST_GAP, now, busy)
            self._cpu_percent = 100 * (busy - busy_then) / max(now - then, 1e-9)
        self.measure("system", self._highest, "max")
        self.measure("system", {"cpu_percent": self._cpu_percent, **self._gpu_load}, "each")
