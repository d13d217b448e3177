"""Memory and load."""

import contextlib
import math
import threading
import time
import weakref
from queue import Empty, SimpleQueue

import psutil
import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.device import used_gpus
from ignite_trackers.core.system import host_memory
from ignite_trackers.core.threads import BackgroundThread
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.monitors.base import SingleMonitor

_SHORTEST_GAP = 0.05
_LONGEST_GAP = 5.0
_GAP_SHARE = 1 / 32  # Of the run so far: enough to show a trend, however short the run is.
_GIB = 2**30


class SystemMonitor(SingleMonitor):
    """Samples in a thread of its own, every five seconds and more often in a run's first minutes.

    Keys, as the highest over the ranks: `system/process_memory_gib` (without mapped files and loader workers),
    `system/host_memory_percent` (of the cgroup's limit, if that is nearer), `system/gpu_memory_gib` and
    `system/gpu_reserved_gib`. As their mean:
    `system/cpu_percent` (of the process; 100 is one core) and, if torch finds NVML, `system/gpu_load_percent`.

    Example:
        >>> handle = SystemMonitor().attach(trainer)
    """

    def __init__(self) -> None:
        self._sampler: _Sampler | None = None

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        attachment.on(Events.STARTED, self._start)
        attachment.on(RUN_ENDS, self._stop, Order.LAST_MEASURE)
        attachment.on_remove(self._stop)

    def _start(self, engine: Engine) -> None:
        self._stop()
        self._sampler = _Sampler()
        weakref.finalize(self, self._sampler.stop)

    def _stop(self, engine: Engine | None = None) -> None:
        if self._sampler:
            self._sampler.stop()

    def before_close(self, engine: Engine) -> None:
        if self._sampler:
            for reduction, values in self._sampler.take().items():
                self.measure("system", values, reduction)


class _Sampler:
    def __init__(self) -> None:
        self._latest: dict[str, dict[str, float]] = {}
        self._orders: SimpleQueue[bool] = SimpleQueue()  # True asks for a sample, and False ends the thread.
        self._sampled = threading.Event()
        self._began = time.monotonic()
        self._due = 0.0
        self._clocks = (self._began, time.process_time())
        self._cpu_percent = 0.0
        self._thread = BackgroundThread(self._work, "system monitor")
        self._thread.start()
        self._sampled.wait(_SHORTEST_GAP)  # So that even the first window of a short run has a sample.

    def take(self) -> dict[str, dict[str, float]]:
        if (now := time.monotonic()) > self._due:
            self._due = now + max(_SHORTEST_GAP, (now - self._began) * _GAP_SHARE)
            self._orders.put(True)
            # Read here and not with the sample, which is older, and the first of which covers no time.
            then, busy_then = self._clocks
            now, busy = self._clocks = (now, time.process_time())
            self._cpu_percent = 100 * (busy - busy_then) / max(now - then, 1e-9)
        latest = self._latest
        return {**latest, "each": {"cpu_percent": self._cpu_percent, **latest.get("each", {})}}

    def stop(self) -> None:
        self._orders.put(False)
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _work(self) -> None:
        probe = _Probe()
        while True:
            with contextlib.suppress(psutil.Error, OSError):  # A sandbox may hide these.
                self._latest = probe.sample()
            self._sampled.set()
            with contextlib.suppress(Empty):
                if not self._orders.get(timeout=_LONGEST_GAP):
                    return


class _Probe:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._host_percent = 0.0
        self._host_read_at = -math.inf

    def sample(self) -> dict[str, dict[str, float]]:
        now = time.monotonic()
        if now >= self._host_read_at + _LONGEST_GAP:  # It costs more than all the rest.
            self._host_percent = round(host_memory().percent, 1)
            self._host_read_at = now
        memory = self._process.memory_info()
        own = memory.rss - getattr(memory, "shared", 0)  # A mapped data set would look like a leak.
        highest = {"process_memory_gib": own / _GIB, "host_memory_percent": self._host_percent}
        mean = {}
        for gpu in used_gpus():
            highest["gpu_memory_gib"] = torch.cuda.memory_allocated(gpu) / _GIB
            highest["gpu_reserved_gib"] = torch.cuda.memory_reserved(gpu) / _GIB
            with contextlib.suppress(Exception):  # NVML is optional, and has errors of its own kinds.
                mean["gpu_load_percent"] = torch.cuda.utilization(gpu)
        return {"max": highest, "each": mean}
