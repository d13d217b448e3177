import base64
import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import webbrowser
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest
import torch
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from ignite_trackers import Image, TrackerLogger, show_runs
from ignite_trackers.cli import commands, main
from ignite_trackers.report.page import server as server_module
from tests.page.writing import write
from tests.support.browser import Chart, becomes
from tests.support.stored import contents
from tests.support.waiting import eventually


def fetch(port, path="/", method="GET", host=None, **query):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, f"{path}?{urlencode(query)}", headers={"Host": host} if host else {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def ask(server, part, **query):
    status, body = fetch(server.port, part=part, **query)
    assert status == 200, body
    return json.loads(body, parse_constant=pytest.fail)


@pytest.fixture
def server(folder):
    write(folder, [{"loss": 1, "sample": Image(torch.rand(4, 4))}])
    with show_runs(folder, port=0) as server:
        eventually(lambda: ask(server, "state")["runs"])
        yield server


@pytest.mark.parametrize("host", ["localhost:9000", "127.0.0.1", "[::1]:6116"])
def test_a_tunnel_may_have_any_port(server, host):
    assert fetch(server.port, host=host)[0] == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "["])
def test_another_name_needs_the_token(server, host):
    assert [fetch(server.port, host=host, part="state", token=token)[0] for token in ("", "é", server.token)] == [
        403,
        403,
        200,
    ]


def test_a_server_that_is_open_to_others_needs_the_token_under_every_name(folder, monkeypatch):
    monkeypatch.setattr(server_module, "_is_loopback", lambda address: False)  # So that no test listens elsewhere.
    with show_runs(folder, port=0) as server:
        assert server.url == f"http://127.0.0.1:{server.port}/?token={server.token}"
        assert [fetch(server.port, host="localhost", token=token)[0] for token in ("", server.token)] == [403, 200]


def test_it_only_reads_and_serves_no_file_outside_the_runs(server, folder, tmp_path):
    picture = {"part": "file", "run": str(folder), "key": "sample", "index": 0}
    assert fetch(server.port, **picture)[1].startswith(b"\x89PNG")
    (tmp_path / "private.png").write_text("private")
    write(tmp_path / "other", [{"sample": Image(torch.rand(4, 4))}])
    (stored,) = folder.glob("media/**/*.png")
    stored.unlink()
    stored.symlink_to(tmp_path / "private.png")
    before = contents(tmp_path)
    answers = [
        fetch(server.port, **picture),
        fetch(server.port, **{**picture, "run": str(tmp_path / "other")}),
        fetch(server.port, **{**picture, "index": "x"}),
        fetch(server.port, "/../private.png"),
        fetch(server.port, "/metrics.jsonl"),
        fetch(server.port, part="curves"),
        *(fetch(server.port, method=method) for method in ("POST", "PUT", "DELETE")),
    ]
    assert all(400 <= status < 500 and body != b"private" for status, body in answers)
    assert contents(tmp_path) == before


def test_a_poll_costs_only_what_is_new(tmp_path):
    write(tmp_path / "ended", [{"loss": 1}])
    with TrackerLogger(tmp_path / "going", "jsonl") as logger, show_runs(tmp_path, port=0) as server:

        def go_on(steps):
            for step in steps:
                logger.log({"loss": 1 / step}, step)
            logger.flush()
            summary = lambda: ask(server, "state")["runs"].get(str(tmp_path / "going"), {})  # noqa: E731
            eventually(lambda: summary().get("values", {}).get("loss", {}).get("last") == [1 / steps[-1], steps[-1]])

        go_on(range(1, 5001))
        cursor = eventually(lambda: (state := ask(server, "state"))["reading"] == 0 and state["cursor"])
        curve = {"run": tmp_path / "going", "key": "loss", "most": 2000}
        (first,) = ask(server, "curves", **curve, have="")
        go_on(range(5001, 5011))
        news = ask(server, "state", cursor=cursor)
        assert (news["sweep"], list(news["runs"])) == (None, [str(tmp_path / "going")])
        (rest,) = ask(server, "curves", **curve, have=first["have"])
        assert 0 < len(base64.b64decode(rest["rows"])) < len(base64.b64decode(first["rows"])) / 50


@pytest.mark.parametrize("keeps_prefix", [False, True])
def test_under_a_proxys_prefix(server, visit, keeps_prefix):
    target = {"target": f"http://127.0.0.1:{server.port}/", "remove_prefix": not keeps_prefix, "host": "hub.example"}
    proxy = make_server("127.0.0.1", 0, ProxyMiddleware(Response(status=404), {"/user/a/proxy/1/": target}), True)
    threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
    try:
        page = visit(f"http://127.0.0.1:{proxy.port}/user/a/proxy/1/?token={server.token}")
        assert Chart(page, "loss").lines() == [[(1, 1)]]
        becomes(lambda: page.locator("img").evaluate("image => image.naturalWidth"), 4)
    finally:
        proxy.shutdown()


def test_in_a_notebook_it_is_a_frame_that_goes_through_the_hubs_proxy(server, monkeypatch):
    assert f'src="{server.url}"' in server._repr_html_()
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/a/")
    assert f'src="/user/a/proxy/{server.port}/?token={server.token}"' in server._repr_html_()


def test_a_busy_port_gets_a_message(server, capsys):
    assert main(["show", "--port", str(server.port), "--no-browser"]) == 1
    assert f"Port {server.port} is in use" in capsys.readouterr().err


def test_the_command_prints_its_address_says_that_a_folder_is_empty_and_ends_at_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "ignite_trackers", "show", tmp_path, "--port", "0", "--no-browser"]
    # A shell's background job inherits an ignored SIGINT.
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as show:
        try:
            address = urlsplit(re.search(r"http://\S+", show.stdout.readline())[0])
            assert address.hostname == "127.0.0.1"
            assert "There is no run yet" in show.stderr.readline()
            assert fetch(address.port)[0] == 200
            show.send_signal(signal.SIGINT)
            assert (show.wait(30), show.stderr.read()) == (0, "")
        finally:
            show.kill()


@pytest.mark.parametrize("options", [[], ["--no-browser"], ["--host", "127.0.0.1"]], ids=str)
def test_the_command_opens_the_address_that_it_prints_unless_told_not_to(folder, capsys, monkeypatch, options):
    opened = []
    is_opened = "--no-browser" not in options

    def look_and_interrupt(seconds):
        url = re.search(r"http://\S+", capsys.readouterr().out)[0]
        assert fetch(urlsplit(url).port)[0] == 200
        eventually(lambda: opened == [url] * is_opened)
        raise KeyboardInterrupt

    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(webbrowser, "open", opened.append)
    monkeypatch.setattr(commands, "time", SimpleNamespace(sleep=look_and_interrupt))
    assert main(["show", str(write(folder, [{"loss": 1}])), "--port", "0", *options]) == 0
    assert len(opened) == is_opened
