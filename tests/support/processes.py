"""Real processes under a deadline. They fork from a server that has imported torch, which saves seconds each."""

import contextlib
import multiprocessing.forkserver
import os
import pickle
import secrets
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist

from tests.support.engines import our_warnings

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preloaded"])


HAS_LIBUV = torch.__version__ >= "2.7"  # It is what jobs use by default. Older releases can't give it our socket.
needs_fully_shard = pytest.mark.skipif(torch.__version__ < "2.6", reason="fully_shard and DTensor are not public yet")


class Outcome(NamedTuple):
    value: Any
    warnings: list[str]


def start_fork_server():
    """It imports in the background, and the first process waits for that."""
    multiprocessing.forkserver.ensure_running()


def free_port():
    """Below those that the system hands out, so that no other connection takes it before it is used."""
    while True:
        port = 12_000 + secrets.randbelow(16_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def in_process(function, *args, deadline=60):
    """Run `function(*args)` in a process of its own, and give its exit code."""
    process = context.Process(target=function, args=args)
    process.start()
    process.join(deadline)
    code = process.exitcode
    process.kill()
    return code


def _rank_main(function, rank, world, listener, port, backend, libuv, folder, args):
    timeout = timedelta(seconds=60)
    store = dist.TCPStore(
        "127.0.0.1", port, world, rank == 0, timeout, master_listen_fd=listener and listener.detach(), use_libuv=libuv
    )
    if backend == "nccl":
        os.environ["NCCL_HOSTID"] = f"rank{rank}"  # Lets ranks share a card.
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    # Gloo fails in a rank that is still connecting if another has already ended, or destroyed the group.
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{each}" for each in range(world)])
    with our_warnings() as warned:
        value = function(rank, *args)
    Path(folder, str(rank)).write_bytes(pickle.dumps(Outcome(value, warned)))
    # Rank 0 hosts the store, and stays while others may need it.
    while rank == 0 and not Path(folder, "others have ended").exists():
        time.sleep(0.02)


def run_ranks(function, world, *args, killed=(), **options):
    """Run `function(rank, *args)` in a process group on loopback. Each rank must exit cleanly unless `killed`."""
    codes, outcomes = launch_ranks(function, world, *args, **options)
    assert codes == [-9 if rank in killed else 0 for rank in range(world)]
    return outcomes


def launch_ranks(function, world, *args, backend="gloo", deadline=60, libuv=HAS_LIBUV):
    """Gives the ranks' exit codes, and the outcomes of those that ended cleanly."""
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            ranks = [
                context.Process(
                    target=_rank_main,
                    args=(function, rank, world, None if rank else listener, port, backend, libuv, folder, args),
                )
                for rank in range(world)
            ]
            for process in ranks:
                process.start()
        end = time.monotonic() + deadline
        try:
            for process in ranks[1:]:
                process.join(max(0, end - time.monotonic()))
            Path(folder, "others have ended").touch()
            ranks[0].join(max(0, end - time.monotonic()))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        results = [Path(folder, str(rank)) for rank in range(world)]
        return codes, [
            pickle.loads(path.read_bytes()) if code == 0 else None for path, code in zip(results, codes, strict=True)
        ]
