"""xdist's workers start only once this file is imported, so what needs torch is imported where it is used."""

import functools
import gc
import os
import socket
import sys
import zlib

import pytest

from tests.support.clock import Clock
from tests.support.manual import ROOT

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
STARTUP = ROOT / "tests/support/startup"  # Python runs its sitecustomize.py.
MOSTLY_WAITING = ("distributed/", "faults/test_delivery", "monitors/test_stalls", "trackers/test_clearml")
ORDER = (*MOSTLY_WAITING, "page", "monitors", "integrations", "faults", "test_", "trackers", "writer", "windows", "")

# Set before anything imports a client, and inherited by every process that a test starts: nothing leaves this machine.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    CLEARML_OFFLINE_MODE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    RES_OPTIONS="attempts:0",  # torch's store would ask the name server about 127.0.0.1, and wait for a lost answer.
    MPLBACKEND="agg",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME=LOOPBACK,
    NCCL_SOCKET_IFNAME=LOOPBACK,
)

# Hundreds of processes import the package and the tests. Without stored bytecode, each would compile them again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A worker of xdist inherits this from readline, and text would wrap in other places than without workers.
os.environ.pop("COLUMNS", None)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a great many lasting objects, which the garbage collector need not visit again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.collect()  # sitecustomize.py's callback leaves now, and not within a test.
        # Young objects are collected as usual again, and old ones rarely: most are modules that tests import later.
        gc.set_threshold(700, 10, 200)
        gc.enable()


def pytest_itemcollected(item):
    """One worker takes a whole file, or all of the page, so that servers and slow imports are paid for once.

    Two take the tests that wait for real deadlines in other processes, while the others use the cores.
    """
    name = item.nodeid.removeprefix("tests/")
    if name.startswith(MOSTLY_WAITING):
        group = f"waiting{zlib.crc32(name.encode()) % 2}"
    else:
        group = "page" if name.startswith("page/") else name.partition("::")[0]
    item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_modifyitems(items):
    """No core should idle. So what computes runs beside what waits, and short files are left for the end."""

    def place(item):
        return [item.nodeid.removeprefix("tests/").startswith(start) for start in ORDER].index(True)

    items.sort(key=place)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and there is none")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2 and not os.environ.get("SHARE_GPU"):
        pytest.skip("NCCL between ranks was NOT tested: it needs a second GPU. SHARE_GPU=1 tries two ranks on one")


@pytest.fixture(scope="session", autouse=True)
def fork_server(pytestconfig):
    """Started within a test, it would keep that test's environment, and might not find the module to preload."""
    from tests.support.processes import start_fork_server

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(pytestconfig.rootpath)
        start_fork_server()


@pytest.fixture(scope="session", autouse=True)
def git_is_asked_once():
    """And not by each of thousands of runs. The test of its answer has a process of its own."""
    from ignite_trackers.monitors import environment

    environment._git_state = functools.cache(environment._git_state)


@pytest.fixture(autouse=True)
def no_logger_stays_open():
    """The garbage collector would close it in some later test, which would capture what it prints."""
    from ignite_trackers.core.at_exit import open_owners

    before = open_owners()
    yield
    for logger in open_owners():
        if logger not in before:
            logger.close()


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture(params=["torch", "tensorboardX", "ours"])
def logger(request, tmp_path, monkeypatch):
    """Each logger that writes event files."""
    import ignite.handlers

    from ignite_trackers import TensorboardLogger

    if request.param == "ours":
        with TensorboardLogger(tmp_path) as logger:
            yield logger
        return
    if request.param == "torch":
        monkeypatch.setitem(sys.modules, "tensorboardX", None)  # Ignite prefers it where it can be imported.
    logger = ignite.handlers.TensorboardLogger(str(tmp_path))
    assert type(logger.writer).__module__.startswith(request.param)
    yield logger
    logger.close()


@pytest.fixture
def written(logger, tmp_path):
    from tests.support.events import EventFiles

    def close_and_read():
        logger.close()
        return EventFiles(tmp_path)

    return close_and_read


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"
