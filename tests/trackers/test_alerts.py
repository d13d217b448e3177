import http.server
import json
import math
import sys
import threading

import pytest
from ignite.engine import Engine

from ignite_trackers import AlertTracker, Monitor, TrackerLogger, setup_tracking
from ignite_trackers.core.threads import wait_until
from ignite_trackers.trackers import alerts
from tests.support.engines import echo, our_warnings


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(503 if made.refusals else 200)
            made.refusals.pop() if made.refusals else made.received.append(body)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.received, made.refusals = [], []
        made.url = f"json://127.0.0.1:{made.server_port}/T0PSECRETPATH"
        thread = threading.Thread(target=made.serve_forever, args=(0.02,))
        thread.start()
        yield made
        made.shutdown()
        thread.join()


def test_a_nan_is_sent_long_before_its_window_ends_and_the_url_is_stored_nowhere(folder, server, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--notify", server.url])
    arrived = []
    trainer = Engine(
        lambda engine, n: math.nan if n == 2 else n < 3 or arrived.append(wait_until(lambda: server.received, 10))
    )
    trackers = ["jsonl", "tensorboard", AlertTracker(server.url)]
    with our_warnings(), setup_tracking(folder, trainer, trackers=trackers, config={"notify": server.url}):
        trainer.run([1, 2, 3])
    (alert,) = server.received
    assert (arrived, alert["title"], "at iteration 2" in alert["message"]) == ([True], "run: nonfinite", True)
    assert not any(b"T0PSECRETPATH" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_outage_of_one_target_neither_repeats_nor_holds_up_another(folder, server):
    server.refusals, called = [1, 1], []
    with our_warnings() as warned, TrackerLogger(folder, [AlertTracker(server.url, called.append)]) as logger:
        logger.log({"loss": math.inf}, 1)
        assert wait_until(lambda: server.received, 30)
    assert (len(server.received), len(called), len(warned)) == (1, 1, 1)
    assert "T0PSECRETPATH" not in warned[0]


class Chatty(Monitor):
    def on_window(self, means):
        self.report("chatter", f"Window {means.iteration}.", step=means.iteration)


def test_the_rate_is_limited_and_a_failure_still_goes_at_once(folder):
    trainer, called = Engine(lambda engine, n: 1 / n), []
    with (
        pytest.raises(ZeroDivisionError),
        setup_tracking(folder, trainer, None, None, 1, trackers=[AlertTracker(called.append)], monitors=[Chatty()]),
    ):
        trainer.run([1] * 50 + [0])
    assert [finding.kind for finding in called] == ["chatter"] * 5 + ["failed", "chatter"]
    assert called[-1].message.startswith("Window 6.\nAnd 44 more:")


def test_what_was_held_back_goes_out_without_a_further_record(folder, monkeypatch):
    monkeypatch.setattr(alerts, "_SECONDS_PER_ALERT", 0.5)
    trainer, called = echo(), []
    with setup_tracking(folder, trainer, None, None, 1, trackers=[AlertTracker(called.append)], monitors=[Chatty()]):
        trainer.run([1] * 8)
        assert wait_until(lambda: "Window 8." in "".join(finding.message for finding in called), 20)


def test_kinds_choose_and_a_function_that_fails_costs_a_warning(folder):
    trainer, called = echo(), []
    trackers = [AlertTracker(lambda _: 1 / 0, called.append, kinds="nonfinite")]
    with (
        our_warnings() as warned,
        setup_tracking(folder, trainer, None, None, 1, trackers=trackers, monitors=[Chatty()]),
    ):
        trainer.run([1, math.nan])
    assert [finding.kind for finding in called] == ["nonfinite"]
    assert any("ZeroDivisionError" in text for text in warned)


@pytest.mark.parametrize(
    ("targets", "error"), [((), TypeError), ((3,), TypeError), (("nonsense://T0PSECRET",), ValueError)]
)
def test_wrong_targets_raise_at_once(targets, error):
    with pytest.raises(error) as raised:
        AlertTracker(*targets)
    assert "T0PSECRET" not in str(raised.value)
