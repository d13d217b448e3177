import os
import socket

import pytest
import torch

from tests.support.clock import Clock

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

# Set before anything imports W&B, and inherited by every process that a test starts: nothing leaves this machine.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_SILENT="true",
    MPLBACKEND="agg",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME=LOOPBACK,
    NCCL_SOCKET_IFNAME=LOOPBACK,
)
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
