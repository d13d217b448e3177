"""Real servers on loopback, which a test can stop and start again."""

import contextlib
import re
import socket
import subprocess
import sys
import threading

import psutil

from ignite_trackers.core.threads import wait_until
from tests.support.processes import free_port

REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextlib.contextmanager
def serving(*arguments, cwd=None):
    """Runs a module that takes --host and --port. Gives a `Gate` to it."""
    port = free_port()
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        assert wait_until(lambda: process.poll() is not None or is_listening(port), 150)
        assert process.poll() is None
        with contextlib.closing(Gate(port)) as gate:
            yield gate
    finally:
        for each in [*psutil.Process(process.pid).children(recursive=True), process] if process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


class Gate:
    """A port that passes connections on to a server's. Closing it is an outage that takes no restart.

    It lists the `requests`, as "GET /path", and answers those that `refuses` picks as S3 does without a permission.
    """

    def __init__(self, server_port):
        self.server_port, self.port = server_port, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests, self.refuses = [], lambda request: False
        self.open()

    def open(self):
        self._sockets = [socket.create_server(("127.0.0.1", self.port))]
        threading.Thread(target=self._accept, args=(self._sockets,), daemon=True).start()

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self, sockets):
        with contextlib.suppress(OSError):
            while True:
                pair = [sockets[0].accept()[0], socket.create_connection(("127.0.0.1", self.server_port))]
                sockets += pair
                for ends in (pair, pair[::-1]):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if found := re.match(rb"([A-Z]+ /\S*) HTTP/", data):
                    self.requests.append(request := found[1].decode())
                    if self.refuses(request):
                        head = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
                        source.sendall(head % len(REFUSAL) + REFUSAL)
                        return
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
