"""Many ranks in one process, on a real `TCPStore`. Only the collective is replaced, by a barrier."""

import contextlib
import resource
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import wait_until
from ignite_trackers.distributed import collective, exchange, store
from ignite_trackers.windows.stats import MetricKey, stats_of_rows

TRAINING = threading.local()  # Each training thread's own group.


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
                        if "/names/" in key:
                            traffic.name_bytes += sum(len(x) for x in (*args, result) if isinstance(x, (str, bytes)))
                    return result

                return call

        return Counted()


class Group:
    """Stands for one rank's process group."""

    group_name = "0"

    def __init__(self, rank, barrier, rows):
        self.rank, self.barrier, self.rows = rank, barrier, rows

    def size(self):
        return 1 if self.rank else self.barrier.parties  # Only the reader gets a buffer for all, to save gigabytes.


def all_gather(everyone, mine, group):
    group.rows[group.rank] = mine
    group.barrier.wait()
    if group.rank == 0:
        torch.cat(group.rows, out=everyone)


@contextlib.contextmanager
def simulated_ranks(size, traffic, backend=None):
    """Gives an exchange for each rank, and the store. Use it in a process of its own.

    One interpreter is slower than many, so the ranks get minutes to be in step.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.create_server(("127.0.0.1", 0), backlog=size)
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    barrier, rows, real_connection = threading.Barrier(size), [None] * size, store.Connection
    groups = [Group(rank, barrier, rows) for rank in range(size)]

    def connect(rank, prefix):
        connection = real_connection(server, prefix)
        connection.store = traffic.counted(connection.store, rank)
        return connection

    with (
        mock.patch.multiple(store, Connection=connect, SECONDS_FOR_THE_STORE=300),
        mock.patch.object(store.Channel, "patience", lambda channel: channel.rank_waits),
        mock.patch.multiple(
            collective, device_of=lambda _: torch.device("cpu"), count_collectives=lambda: {TRAINING.group: {}}
        ),
        mock.patch.object(collective, "find_obstacle", return_value=""),
        mock.patch.object(dist, "all_gather_single", all_gather, create=True),
    ):
        for rank, group in enumerate(groups):
            store._channels[group] = store.Channel(rank, list(range(size)), rank)
        exchanges = [exchange.Exchange(f"simulation {port}", g, 600, ErrorReporter(True), backend) for g in groups]
        for each in exchanges:
            each.may_be_read = False
            each.begin_run()
        wait_until(lambda: len(traffic.calls) == size, 120)
        yield exchanges, server
        exchange._open.clear()


def close_window(exchanges, traffic, meters, late_rank=False):
    """One window on every rank, which the first reads. A `late_rank` comes only after the others have gone on."""
    keys = tuple(MetricKey("loss", f"decoder/layer_{n}/cross_entropy", "mean") for n in range(meters))
    is_asked = threading.Event()

    def close(rank):
        each = exchanges[rank]
        TRAINING.group, each.channel.rank_waits = each.group(), 300
        if late_rank and rank == 1:  # The first whose patience ends calls the roll call off for all.
            is_asked.wait()
            each.channel.rank_waits = 0
        part = stats_of_rows(keys, np.full((1, meters), rank, float), np.ones(1), np.ones(1))
        window = each.next_window([part], 1, is_last=False, is_wanted=rank == 0)
        each.send(window)
        return window

    traffic.calls.clear()
    traffic.name_bytes = 0
    on_time = range(len(exchanges) - late_rank)
    with ThreadPoolExecutor(len(exchanges)) as training_threads:
        windows = training_threads.map(close, on_time)
        wait_until(lambda: not late_rank or len(traffic.calls) >= len(on_time) - 1, 300)
        is_asked.set()
        first, *_ = windows
    if late_rank:
        close(len(exchanges) - 1)
    for each in exchanges:
        assert wait_until(lambda each=each: not each.channel._sender.jobs, 300)
    assert first.wait_up_to(300)
    assert wait_until(lambda: not exchanges[0].channel._collector.jobs, 300)
    return first
