import os
import signal
import socket

import psutil
import pytest
import torch

from ignite_trackers import Image, TrackerLogger, read_run, setup_tracking
from ignite_trackers.trackers.tensorboard.server import server_flags
from tests.support.engines import echo, our_warnings
from tests.support.processes import free_port, in_process
from tests.support.tensorboard_server import Dashboard
from tests.support.waiting import eventually


def servers_of(folder):
    return [p for p in psutil.process_iter(["cmdline"]) if f"--logdir={folder}" in (p.info["cmdline"] or ())]


def test_it_serves_the_new_run_on_loopback_until_close(tmp_path, monkeypatch, capsys):
    folder, port = tmp_path / "run", free_port()
    with TrackerLogger(folder) as earlier:
        earlier.log({"old": 1}, 1)
    monkeypatch.setenv("TENSORBOARD_PORT", str(port))
    with TrackerLogger(folder) as logger:
        server = logger.serve()
        assert server is logger.serve()
        assert server.wait() == f"http://127.0.0.1:{port}/"
        logger.log({"new": 2}, 1)
        eventually(lambda: Dashboard(server.url).tags() == {".": {"new"}})
        connections = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections  # Before 6.0.
        listening = [c for p in servers_of(folder) for c in connections(p) if c.status == psutil.CONN_LISTEN]
        assert all(connection.laddr.ip.endswith(("127.0.0.1", "::1")) for connection in listening)
    eventually(lambda: not servers_of(folder))
    assert f"TensorBoard is at http://127.0.0.1:{port}/" in capsys.readouterr().out


def serve_then_die(folder):
    assert TrackerLogger(folder).serve().wait()
    os.kill(os.getpid(), signal.SIGKILL)


def test_it_does_not_outlive_a_kill(tmp_path):
    assert in_process(serve_then_die, tmp_path) == -signal.SIGKILL
    eventually(lambda: not servers_of(tmp_path))


def test_a_port_in_use_gives_the_cause_and_logging_goes_on(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, our_warnings() as warned, TrackerLogger(tmp_path) as logger:
        assert logger.serve(port=taken.getsockname()[1]).wait() is None
        logger.log({"a": 1}, 1)
    (warning,) = warned
    assert "could not start" in warning
    assert "in use" in warning
    assert read_run(tmp_path).scalars("a") == [(1, 1)]


@pytest.mark.parametrize("value", ["1", "true"])
def test_it_can_be_turned_off(tmp_path, monkeypatch, value):
    monkeypatch.setenv("DISABLE_TENSORBOARD", value)
    with TrackerLogger(tmp_path) as logger:
        assert logger.serve() is None


@pytest.mark.parametrize("loader", ["auto", False])
def test_it_keeps_every_image_and_takes_tensorboards_options(tmp_path, loader):
    trainer = echo()
    options = {"path_prefix": "/mine", "samples_per_plugin": "scalars=3", "reload_interval": 1, "load_fast": loader}
    with setup_tracking(tmp_path, trainer, serve=options) as logger:
        for step in range(25):
            logger.log({"image": Image(torch.ones(2, 2)), "number": step}, step)
        logger.flush()
        dashboard = Dashboard(logger.serve().wait())
        assert dashboard.url.endswith("/mine/")
        eventually(lambda: len(dashboard.ask("images/images", tag="image", run=".") or ()) == 25)
        assert len(dashboard.scalars("number")) == 3


def test_the_servers_flags():
    assert server_flags("127.0.0.1", {"load_fast": False, "samples_per_plugin": {"images": 5}}) == [
        "--host=127.0.0.1",
        "--load_fast=false",
        "--samples_per_plugin=images=5,text=1000000",
    ]
    assert server_flags("127.0.0.1", {"bind_all": True}) == [
        "--bind_all",
        "--samples_per_plugin=images=1000000,text=1000000",
    ]
    assert server_flags("::1", {"samples_per_plugin": "images=2,text=0"})[1].endswith("=images=2,text=1000000")
    with pytest.raises(TypeError, match="logdir"):
        server_flags("127.0.0.1", {"logdir": "elsewhere"})
