"""From the command to the first chart in Chromium, beside TensorBoard on the same event files."""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.harness import medians, seconds_of
from ignite_trackers import TrackerLogger
from tests.support.browser import Chart, launch
from tests.support.tensorboard_server import dashboard
from tests.support.waiting import eventually

COMMAND = Path(sys.executable).with_name("ignite-trackers")
SIZES = {"one small run": (1, 5, 1000), "200 keys of 100,000 steps": (1, 200, 100_000), "200 runs": (200, 5, 1000)}


def write_runs(root, runs, keys, steps):
    names = ["loss", *(f"value/{number}" for number in range(1, keys))]
    generator = np.random.default_rng(0)
    for run in range(runs):
        with TrackerLogger(root / str(run), "tensorboard", strict=True) as logger:
            for step in range(steps):
                logger.log(dict(zip(names, (1 + generator.random(keys)).tolist(), strict=True)), step)
                if step % 500 == 0:
                    logger.flush()


@contextlib.contextmanager
def showing(root):
    with subprocess.Popen([COMMAND, "show", root, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def ours(browser, root, whole_too, _):
    """The first chart may show a part of what is stored, in both. `whole_too` gains the time until ours has all."""
    with browser.new_page() as page:
        began = time.perf_counter()
        with showing(root) as url:
            page.goto(url)
            page.locator("#charts .chart").first.scroll_into_view_if_needed()
            page.locator("[data-drawn]").first.wait_for()
            seconds = time.perf_counter() - began
            page.locator("#findings").get_by_text("Still reading").wait_for(state="hidden", timeout=120_000)
            whole_too.append(time.perf_counter() - began)
            return seconds


def tensorboard(browser, root, _):
    """Its page looks for data only every 30 seconds, so it is opened once the server has some."""
    with browser.new_page() as page:
        began = time.perf_counter()
        with dashboard(root) as server:
            eventually(server.tags, 300)
            page.goto(server.url)
            page.locator("scalar-card line-chart").first.wait_for(timeout=300_000)
            return time.perf_counter() - began


def delay_of_new_points(browser, root):
    with TrackerLogger(root) as logger, showing(root) as url, browser.new_page() as page:
        logger.log({"loss": 1}, 1)
        page.goto(url)
        chart = Chart(page, "loss")
        delays = []
        for step in range(2, 22):
            time.sleep(step * 0.37 % 0.5)  # At any moment between two polls.
            logger.log({"loss": 1 / step}, step)
            delays.append(seconds_of(partial(eventually, lambda step=step: len(chart.lines()[0]) == step)))
    print(f"  A logged point is drawn after {statistics.median(delays):.2f} s, and {max(delays):.2f} s at most.")


def main():
    print(f"\n{__doc__}")
    with sync_playwright() as playwright:
        browser = launch(playwright) or sys.exit("This needs Chromium on the PATH.")
        for title, size in SIZES.items():
            with tempfile.TemporaryDirectory() as folder:
                write_runs(root := Path(folder, "runs"), *size)
                whole = []
                contenders = {
                    "ours": partial(ours, browser, root, whole),
                    "theirs": partial(tensorboard, browser, root),
                }
                first, theirs = medians(contenders, 3).values()
                saved = Path(folder, "page.html")
                save = [COMMAND, "report", root, "--html", saved]
                saving = seconds_of(partial(subprocess.run, save, check=True, stdout=subprocess.DEVNULL))
                print(f"  {title:<28}{first:.2f} s against {theirs:.2f} s: {first / theirs:.2f}x")
                print(f"    All is read after {statistics.median(whole):.1f} s.")
                print(f"    Saving the page takes {saving:.1f} s, for {saved.stat().st_size / 1e6:.1f} MB.")
        with tempfile.TemporaryDirectory() as folder:
            delay_of_new_points(browser, Path(folder))
