"""TensorBoard's real server, asked over HTTP as its page would."""

import http.client
import json
import re
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import psutil

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Dashboard:
    def __init__(self, url):
        self.url = url

    def fetch(self, path):
        with _DIRECT.open(f"{self.url}data/{path}", timeout=20) as response:
            return response.read(), response.headers.get_content_type()

    def ask(self, path, **query):
        """None for what the server has not loaded yet."""
        try:
            return json.loads(self.fetch(f"plugin/{path}?{urllib.parse.urlencode(query)}")[0])
        except (OSError, http.client.HTTPException):
            return None

    def scalars(self, tag, run="."):
        return [(step, float(value)) for _, step, value in self.ask("scalars/scalars", tag=tag, run=run) or ()]

    def tags(self):
        return {run: set(tags) for run, tags in (self.ask("scalars/tags") or {}).items()}


@contextmanager
def dashboard(folder, fast=True):
    options = [f"--logdir={folder}", "--host=127.0.0.1", "--port=0", f"--load_fast={str(fast).lower()}"]
    command = [sys.executable, "-m", "tensorboard.main", *options, "--reload_interval=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield Dashboard(next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line))))
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
