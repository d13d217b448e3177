"""Many ranks in one process, on a real `TCPStore`. Only the collective is replaced, by a barrier."""

import contextlib
import resource
import socket
import threading
import time
from collections import Counter
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed import channel, collective, exchange, store
from ignite_trackers.windows.stats import MetricKey, stats_of_rows


class Traffic:
    """Each rank's calls to the store, and the bytes of meters' names in them."""

    def __init__(self):
        self.calls, self.name_bytes, self.lock = Counter(), 0, threading.Lock()

    def counted(self, inner, rank):
        traffic = self

        class Counted:
            def __getattr__(self, method):
                def call(key, *args):
                    result = getattr(inner, method)(key, *args)
                    with traffic.lock:
                        traffic.calls[rank] += 1
                        if key.startswith("names/"):
                            traffic.name_bytes += sum(len(x) for x in (*args, result) if isinstance(x, (str, bytes)))
                    return result

                return call

        return Counted()


class Group:
    """Stands for a process group, and for its side group."""

    def __init__(self, name="", _=None, position=0, size=0, *rest):
        self.name, self.position = name, position

    def distrust(self):
        pass

    def all_gather(self, packet, nbytes, timeout):
        self.buffer[self.position, : len(packet.head)] = np.frombuffer(packet.head, np.uint8)
        self.barrier.wait()
        return torch.from_numpy(self.buffer[:, :nbytes])


@contextlib.contextmanager
def simulated_ranks(size, traffic):
    """Gives an exchange for each rank. Use it in a process of its own.

    One interpreter is slower than many, so the ranks get minutes to be in step.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.create_server(("127.0.0.1", 0), backlog=size)
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    groups = [Group() for _ in range(size)]
    Group.barrier, Group.buffer = threading.Barrier(size), np.zeros((size, 2**16), np.uint8)

    def connect(rank, prefix):
        connection = store.Connection(server, prefix)
        connection.store = traffic.counted(connection.store, rank)
        return connection

    with (
        mock.patch.object(channel, "Connection", connect),
        mock.patch.object(collective, "SideProcessGroup", Group),
        mock.patch.object(exchange, "IN_STEP_SECONDS", 300),
    ):
        for rank, group in enumerate(groups):
            channel._channels[group] = channel.Channel(rank, list(range(size)), rank)
        exchanges = [exchange.Exchange(f"simulation {port}", g, 600, ErrorReporter(True), "gloo") for g in groups]
        for each in exchanges:
            each.may_be_read = False
            each.begin_run()
        wait_until(lambda: len(traffic.calls) == size, 120)
        yield exchanges
        channel._open.clear()  # Taking leave of each in turn, at exit, would take minutes.


def close_window(exchanges, traffic, meters, in_step):
    """One window on every rank, read by the first. Gives its result, and the seconds until it had arrived."""
    keys = tuple(MetricKey("loss", f"decoder/layer_{n}/cross_entropy", "mean") for n in range(meters))
    parts = [
        stats_of_rows(keys, np.full((1, meters), rank, float), np.ones(1), np.ones(1)) for rank in range(len(exchanges))
    ]
    for each in exchanges:
        each._holds_roll_call = lambda _: in_step
    traffic.calls.clear()
    traffic.name_bytes = 0
    began = time.perf_counter()
    results = [
        each.close([part], 1, is_last=False, is_wanted=rank == 0, waits=False)
        for rank, (each, part) in enumerate(zip(exchanges, parts, strict=True))
    ]
    assert wait_until(lambda: results[0].has_arrived() and not any(each._unsent for each in exchanges), 300)
    return results[0], time.perf_counter() - began
