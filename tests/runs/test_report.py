import base64
import json
import math
import re
import shutil

import pytest
import torch
from ignite.engine import Engine, Events
from playwright.sync_api import sync_playwright

from ignite_trackers import Image, JsonlTracker, Record, read_run, setup_tracking
from ignite_trackers.runs.cli import main
from tests.support.engines import our_warnings

HOSTILE = '</td><script>document.title = "ran"</script><img src="missing.png"> $x_$ {{ 7 * 7 }} \x1b[31m'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, rate in (("first", 0.1), (HOSTILE, 0.2)):
        trainer = Engine(lambda engine, n, rate=rate: {"ce": 500 if (n, rate) == (73, 0.1) else 1 + 1 / n, HOSTILE: 1})
        evaluator = Engine(lambda engine, n: {"metrics_dict": {"accuracy": n, "mse": n}})
        scores = iter([0.5, 0.9, math.nan if rate == 0.2 else 0.7])
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(every=30), lambda _, e=evaluator, s=scores: e.run([next(s)])
        )
        options = {
            "name": name,
            "config": {"lr": rate, "seed": 0, HOSTILE: name},
            "visualizers": {
                "val": lambda *_: {HOSTILE: Image(torch.rand(20, 20), HOSTILE), "sample": f"once {HOSTILE}"}
            },
        }
        with (
            our_warnings(),
            setup_tracking(root / str(rate), trainer, None, evaluator, 10, trackers=["jsonl"], **options),
        ):
            trainer.run(range(1, 91))
    return [str(root / "0.1"), str(root / "0.2")]


def test_text(runs, capsys):
    assert main(["report", *runs]) == 0
    text = capsys.readouterr().out
    assert "spike: 'ce' jumped to 500 at iteration 73" in text
    assert re.search(r"metrics-val/accuracy +0.7 +at 90 +highest 0.9 +at 60", text)
    assert re.search(r"metrics-val/mse +nan +at 90 +lowest 0.5 +at 30", text)
    assert re.search(r"waiting for data .*%\n  the step .*%\n  evaluation .*%\n  other handlers .*%\n  logging", text)
    assert re.search(r"\n  lr +0.1 +0.2", text)
    assert "seed" not in text
    assert "\x1b" not in text


def test_json(runs, capsys, tmp_path):
    assert main(["report", *runs, "--json", "--html", str(tmp_path / "new" / "page.html")]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    finding, second = report["findings"]
    assert second["kind"] == "nonfinite"
    assert finding == {"kind": "spike", "message": finding["message"], "step": 73, "key": "ce", "rank": 0}
    assert [len(run["findings"]) for run in report["runs"]] == [1, 1]


def test_the_page_in_a_browser(runs, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    main(["report", *runs, "--html", str(tmp_path / "page.html")])
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page, requests, errors = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        text, scripts = page.inner_text("body"), page.locator("script").count()
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "page.html").as_uri()]
    assert (errors, scripts) == ([], 0)
    assert len(widths) >= 6
    assert all(widths)
    assert text.count(HOSTILE[:-6]) >= 6
    assert text.count(f"once {HOSTILE[:-6]}") == 2
    assert all(title in text for title in ("Findings", "Where the time went", "Latest images", "Config differences"))


def test_a_long_run_gives_a_small_page_that_shows_its_spike(tmp_path):
    tracker, noise = JsonlTracker(tmp_path), torch.rand(100_000, generator=torch.Generator().manual_seed(0)).tolist()
    for step, value in enumerate(noise):
        tracker.write(Record(step, {"loss": 900 if step == 61_803 else value}))
    tracker.close()
    page = read_run(tmp_path)._repr_html_()
    assert len(page) < 100_000
    assert "<html" not in page
    chart = base64.b64decode(re.search(r"svg\+xml;base64,([^\"]+)", page)[1]).decode()
    assert ">800<" in chart  # A tick that only the spike can account for.


def test_a_run_with_nothing_in_it(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert "Checked: nothing" in capsys.readouterr().out
