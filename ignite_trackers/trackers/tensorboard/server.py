"""A TensorBoard server for the run's folder, which never delays training and never outlives it."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from ignite_trackers.core.callers import BackgroundThread
from ignite_trackers.core.errors import ErrorReporter, describe

# TensorBoard doesn't end with its parent. This ends it when our end of its input closes, which a kill does too.
_MAIN = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
runpy.run_module("tensorboard.main", run_name="__main__")
"""
_ADDRESS = re.compile(r"TensorBoard \S+ at (http://\S+:(\d+)\S*)")
_STOP_SECONDS = 5
# TensorBoard's help says that 0 samples means all, but its dashboards then show none.
_ALL_SAMPLES = 1_000_000


def is_disabled() -> bool:
    return os.environ.get("DISABLE_TENSORBOARD", "").lower() not in ("", "0", "false", "no")


def server_flags(host: str, options: Mapping[str, Any]) -> list[str]:
    """By default TensorBoard keeps only ten images and texts of each key."""
    if taken := options.keys() & {"logdir", "logdir_spec"}:
        raise TypeError(f"The server shows the run's folder, so it takes no {taken.pop()}")
    samples = options.get("samples_per_plugin") or {}
    if isinstance(samples, str):
        samples = dict(pair.strip().partition("=")[::2] for pair in samples.split(","))
    samples = {"images": 0, "text": 0, **samples}
    listed = ",".join(f"{plugin}={int(count) or _ALL_SAMPLES}" for plugin, count in samples.items())
    flags = {**options, "samples_per_plugin": listed}
    # The one flag that takes no value stands in place of the host.
    address = "--bind_all" if flags.pop("bind_all", False) else f"--host={host}"
    return [address, *(f"--{name}={_flag_text(value)}" for name, value in flags.items() if value is not None)]


def _flag_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Server:
    """`url` is its address once it is up. `wait` waits for that, and gives None if it could not start."""

    def __init__(self, folder: Path, port: int | None, flags: list[str], errors: ErrorReporter) -> None:
        self.url: str | None = None
        self._folder = folder
        self._flags = flags
        self._errors = errors
        self._port = os.environ.get("TENSORBOARD_PORT") or "0" if port is None else str(port)
        self._cell = _reserve_notebook_output()
        self._process: subprocess.Popen[str] | None = None
        self._settled = threading.Event()
        self._lock = threading.Lock()
        self._stopping = self._restarting = False
        self._thread = BackgroundThread(self._serve, "TensorBoard server")
        self._thread.start()

    def wait(self, timeout: float | None = 60) -> str | None:
        self._settled.wait(timeout)
        return self.url

    def restart(self) -> None:
        """At the same address. A server keeps showing what it has read, even once the files are gone."""
        with self._lock:
            self._restarting = True
            self._kill()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._kill()
        self._thread.join(_STOP_SECONDS)

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                server = psutil.Process(self._process.pid)
                for process in [server, *server.children(recursive=True)]:  # Its data server is a child.
                    process.kill()

    def _serve(self) -> None:
        try:
            while True:
                last_words = self._run_once()
                if self._stopping:
                    return
                if not self._restarting:
                    raise RuntimeError(last_words or "it printed nothing")
        except (OSError, RuntimeError) as error:
            what = "stopped" if self.url else "could not start"
            advice = f"Check the options of serve(), or run: tensorboard --logdir {shlex.quote(str(self._folder))}"
            self._errors.report(
                "server", f"TensorBoard's server {what}, and training goes on. {describe(error)}\n{advice}"
            )
        finally:
            self.url = None
            self._settled.set()

    def _run_once(self) -> str:
        command = [sys.executable, "-c", _MAIN, f"--logdir={self._folder}", *self._flags]
        with self._lock:
            if self._stopping:
                return ""
            self._restarting = False
            # A session of its own, so that Ctrl-C reaches only the training, whose exit then ends the server.
            process = self._process = subprocess.Popen(
                [*command, f"--port={self._port}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        lines: deque[str] = deque(maxlen=2)
        with process:
            for line in process.stdout or ():
                lines.append(line.strip())
                if not self.url and (found := _ADDRESS.search(line)):
                    self.url = found[1]
                    self._port = found[2]
                    print(f"TensorBoard is at {self.url}", flush=True)
                    _embed(self._cell, int(self._port))
                    self._settled.set()
        return " ".join(lines)


def _reserve_notebook_output() -> Any:
    ipython = sys.modules.get("IPython")
    if not (ipython and getattr(ipython.get_ipython(), "kernel", None)):
        return None
    return ipython.display.display(ipython.display.Pretty("Starting TensorBoard..."), display_id=True)


def _embed(cell: Any, port: int) -> None:
    """The public `notebook.display` handles Colab's proxy too, but can't fill a place that was reserved earlier."""
    if cell is not None:
        from tensorboard import notebook

        notebook._display(port=port, display_handle=cell)
