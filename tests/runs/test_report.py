import json
import math
import re
import shutil

import pytest
import torch
from ignite.engine import Engine, Events
from playwright.sync_api import sync_playwright

from ignite_trackers import Audio, Curve, Image, JsonlTracker, Record, Table, TrackerLogger, read_run, setup_tracking
from ignite_trackers.cli import main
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
    assert main(["report", *runs, "--each"]) == 0
    text = capsys.readouterr().out
    assert "spike: 'ce' jumped to 500 at iteration 73" in text
    assert re.search(r"metrics-val/accuracy +0.7 +at 90 +highest 0.9 +at 60", text)
    assert re.search(r"metrics-val/mse +nan +at 90 +lowest 0.5 +at 30", text)
    assert re.search(r"waiting for data .*%\n  the step .*%\n  evaluation .*%\n  other handlers .*%\n  logging", text)
    assert re.search(r"\nrun .* lr\b.*\nfirst .* 0.1\b.*\n.* 0.2\b", text)
    assert "seed" not in text
    assert "\x1b" not in text


def test_json(runs, capsys, tmp_path):
    assert main(["report", *runs, "--json", "--html", str(tmp_path / "new" / "page.html")]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    finding, second = report["findings"]
    assert second["kind"] == "nonfinite"
    assert finding == {"kind": "spike", "message": finding["message"], "step": 73, "key": "ce", "rank": 0}
    assert [len(run["findings"]) for run in report["runs"]] == [1, 1]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def open_page(browser, tmp_path):
    """Also checks that the page asks for nothing and raises no error."""
    requests, errors = [], []
    path = tmp_path / "page.html"

    def open_page(*arguments, **options):
        assert main(["report", *map(str, arguments), "--html", str(path)]) == 0
        page = browser.new_page(**options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert errors == []


def wait_for_chart(page, condition):
    """`plot` is the first chart that isn't hidden."""
    page.locator("#charts figure:not([hidden])").first.scroll_into_view_if_needed()
    plot = "document.querySelector('#charts figure:not([hidden]) .plot')"
    for _ in range(200):  # The page's policy forbids the `eval` with which Playwright would wait.
        if page.evaluate(f"(plot => plot.data && ({condition}))({plot})"):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"The chart never had {condition}")


def test_the_page_keeps_text_as_text(runs, open_page):
    page = open_page(*runs)
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    text = page.inner_text("body")
    assert page.title() == "2 runs"
    assert widths == [20, 20]
    assert text.count(HOSTILE[:-6]) >= 6
    assert text.count(f"once {HOSTILE[:-6]}") == 2
    assert all(title in text for title in ("Findings", "Where the time went", "Media", "Config differences"))


def test_the_page_can_be_explored(runs, open_page):
    page = open_page(*runs)
    for first in ("0.1", "0.2"):
        page.get_by_role("button", name=re.compile("^lr")).click()
        assert f"\t{first}\t" in page.locator("#runs tbody tr").first.inner_text()
    page.fill("#search", "train/ce")
    wait_for_chart(page, "plot.layout.annotations.some(mark => mark.text == 'spike' && mark.x == 73)")
    assert page.locator("#media figure:visible").count() == 0
    page.check("#log")
    wait_for_chart(page, "plot.layout.yaxis.type == 'log'")
    page.fill("#smoothing", "0.9")
    wait_for_chart(page, "Math.max(...plot.data[1].y) < Math.max(...plot.data[0].y) / 2")
    page.select_option("#axis", "time")
    wait_for_chart(page, "plot.layout.xaxis.title.text == 'seconds'")
    page.get_by_label("first").uncheck()
    wait_for_chart(page, "plot.data.filter(trace => trace.name).length == 1")
    page.fill("#search", "sample")
    page.locator("#media figure:visible input").first.fill("0")
    assert page.locator("#media figure:visible figcaption").first.inner_text().endswith("step 30")


def test_the_page_on_a_phone_in_the_dark(runs, open_page):
    page = open_page(*runs, viewport={"width": 375, "height": 700}, color_scheme="dark")
    wait_for_chart(page, "plot.clientWidth < 375")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 60


def test_the_page_shows_tables_curves_and_masks(folder, open_page):
    row = ["<script>x</script>", Image(torch.ones(2, 2)), Audio(torch.zeros(8), 8000), math.nan]
    masked = Image(torch.zeros(4, 4), masks=torch.ones(4, 4), class_names={1: "<i>road"})
    with TrackerLogger(folder, "jsonl", strict=True) as logger:
        logger.log({"table": Table([row]), "curve": Curve([0, 1], [0, 1]), "masked": masked}, 1)
    page = open_page(folder)
    page.locator("#media .main-svg").first.wait_for()
    assert [page.locator(f"#media {tag}").count() for tag in ("img", "audio")] == [2, 1]
    assert all(text in page.inner_text("#media") for text in ("<script>x</script>", "<i>road"))


@pytest.mark.parametrize(("options", "points"), [([], "< 3000"), (["--full"], "== 20000")])
def test_a_long_curve_keeps_its_spike(folder, open_page, options, points):
    tracker = JsonlTracker(folder)
    for step, value in enumerate(torch.rand(20_000, generator=torch.Generator().manual_seed(0)).tolist()):
        tracker.write(Record(step, {"loss": 900 if step == 11_803 else value}))
    tracker.close()
    page = open_page(folder, *options)
    wait_for_chart(page, f"plot.data[0].y.length {points} && plot.data[0].y.includes(900)")
    assert ("--full" in page.inner_text("body")) == (not options)


def test_a_notebook_shows_the_page_in_a_frame(runs, browser):
    page = browser.new_page()
    page.set_content(read_run(runs[0])._repr_html_())
    assert "jumped to 500" in page.frame_locator("iframe").locator(".finding").inner_text()


def test_a_run_with_nothing_in_it(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").touch()
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    assert "Checked: nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "extremes"),
    [
        ([], {("lowest", "1"), ("highest", "9")}),
        (["--lower", "temp*"], {("lowest", "1")}),
        (["--higher", "temp*"], {("highest", "9")}),
    ],
)
def test_a_name_that_does_not_tell_has_both_extremes_unless_the_user_says(folder, capsys, options, extremes):
    with TrackerLogger(folder, "jsonl") as logger:
        for step, value in enumerate([1, 9, 5]):
            logger.log({"metrics-val/temperature": value}, step)
    assert main(["report", str(folder), *options]) == 0
    assert set(re.findall(r"(lowest|highest) (\d)", capsys.readouterr().out)) == extremes


LINES_OF_EACH_NUMBER = """cells => cells.filter(cell => cell.innerText.includes("1.23")).map(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return new Set([...range.getClientRects()].map(box => box.top)).size;
})"""


def test_a_long_key_on_a_phone_breaks_no_number(folder, open_page):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"metrics-val/" + "decoder_layer_" * 12 + "error": -1.234e-8}, 1_000_000)
    page = open_page(folder, viewport={"width": 390, "height": 700})
    assert set(page.eval_on_selector_all("td", LINES_OF_EACH_NUMBER)) == {1}
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_columns_of_the_text_line_up_after_wide_letters(folder, capsys):
    with TrackerLogger(folder, "jsonl") as logger:
        logger.log({"损失": 123.5, "loss": 123.5}, 1)
    assert main(["report", str(folder)]) == 0
    starts = [line.partition("123.5")[0] for line in capsys.readouterr().out.splitlines() if "123.5" in line]
    assert sorted(start.replace("损失", "loss") for start in starts) == [starts[0].replace("损失", "loss")] * 2
