"""Runs scripts in forked processes, which have torch and Ignite imported already.

Such a process skips the interpreter's start and most of its exit. A test of those needs `subprocess`.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import free_port, in_process


def run_script(*arguments, cwd=".", variables=None, deadline=170):
    """Like `python *arguments`, for a file or for `-m` and a module. The `variables` add to the environment."""
    arguments, environment = list(map(str, arguments)), {**os.environ, **(variables or {})}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        code = in_process(_script_main, arguments, Path(cwd).absolute(), environment, outputs, deadline=deadline)
        return subprocess.CompletedProcess(arguments, code, *(path.read_text() for path in outputs))


def torchrun(*arguments, forks_ranks=False, variables=None, **options):
    """Two ranks on loopback. The launcher is always forked."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    if forks_ranks:
        launcher += ["--start-method=fork", "--run-path"]
        variables = {"USE_LIBUV": "0", **(variables or {})}
    return run_script(*launcher, f"--master-port={free_port()}", *arguments, variables=variables, **options)


def _script_main(arguments, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")  # Processes that it spawns need that path.
