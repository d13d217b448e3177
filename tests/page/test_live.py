"""The served page while its runs change."""

import json
import math
import shutil

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from ignite_trackers import Image, TrackerLogger, read_run, show_runs
from tests.page.writing import write
from tests.support.browser import Chart, becomes, column_of
from tests.support.engines import our_warnings
from tests.support.processes import free_port
from tests.support.stored import flat, train
from tests.support.waiting import eventually


def log(logger, steps, **values):
    for step in steps:
        logger.log({"loss": 1 / step, **values}, step)
    logger.flush()


def test_points_findings_status_and_new_runs_appear_and_the_view_stays(tmp_path, served):
    with our_warnings(), TrackerLogger(tmp_path / "first", "jsonl") as logger:
        log(logger, range(1, 11))
        page = served(tmp_path, "from=5&to=30")
        chart = Chart(page, "loss")
        assert page.inner_text(".tally b") == "running, at step 10"
        page.get_by_text("Columns").click()
        page.get_by_label("Search keys").evaluate("box => box.focus()")
        page.keyboard.type("lo")
        address = page.url
        log(logger, range(11, 21))
        becomes(lambda: chart.lines()[0][-1], (20, 0.05))
        log(logger, [21], loss=math.nan)
        page.locator(".finding", has_text="nonfinite").wait_for()
    write(tmp_path / "second", [{"loss": 3}] * 10)
    becomes(lambda: sorted(column_of(page, "status")), ["finished", "finished, nonfinite"])
    becomes(lambda: len(chart.lines()), 2)
    assert (page.url, chart.ranges()[0], page.locator(".menu[open]").count()) == (address, [5, 30], 1)
    assert page.evaluate("document.activeElement.value") == "lo"


def test_a_thinned_curve_that_grows_is_the_same_as_one_that_is_read_anew(folder, served):
    with TrackerLogger(folder, "jsonl") as logger:
        log(logger, range(1, 1990))
        chart = Chart(served(folder), "loss")
        for first, last in [(1990, 2020), (2021, 2023), (2024, 2100)]:
            log(logger, range(first, last + 1))
            becomes(lambda: chart.lines()[0][-1][0], last)
    assert chart.lines() == Chart(served(folder), "loss").lines()


def test_a_resume_replaces_the_curves_end_and_a_deleted_run_goes(tmp_path, served):
    checkpoint, _ = train(tmp_path / "run", 1, 40, save_at=5)
    write(tmp_path / "other", [{"accuracy": 1}])
    page = served(tmp_path)
    chart = Chart(page, "loss")
    train(tmp_path / "run", 2, 30, checkpoint)
    becomes(chart.lines, [flat(1, 1, 5) + flat(2, 6, 30)])
    shutil.rmtree(tmp_path / "other")
    becomes(lambda: column_of(page, "run"), ["run"])


def test_other_writers_event_files_and_logs_are_followed_from_an_empty_folder(tmp_path, served):
    page = served(tmp_path)
    eventually(lambda: "There is no run yet" in page.inner_text("#findings"))
    (tmp_path / "detr").mkdir()
    with SummaryWriter(tmp_path / "events") as writer, (tmp_path / "detr" / "log.txt").open("w") as text:
        for last in range(3):
            writer.add_scalar("reward", last, last)
            writer.flush()
            print(
                json.dumps({"train_loss": last, "test_loss": 1, "epoch": last, "n_parameters": 5}),
                file=text,
                flush=True,
            )
            becomes(lambda: [len(Chart(page, key).lines()[0]) for key in ("reward", "loss")], [last + 1] * 2)
    assert Chart(page, "loss").lines()[0] == read_run(tmp_path / "detr").scalars("train_loss")
    assert "no run yet" not in page.inner_text("#findings")


@pytest.mark.parametrize(("view", "caption"), [("", "step 3"), ("step:sample=1", "step 1")])
def test_the_slider_follows_new_pictures_only_from_its_end(folder, served, view, caption):
    with TrackerLogger(folder, "jsonl") as logger:
        log(logger, [1, 2], sample=Image(torch.rand(4, 4)))
        page = served(folder, view)
        page.locator(".cell img").wait_for()
        log(logger, [3], sample=Image(torch.rand(4, 4)))
        becomes(lambda: page.get_by_label("Step of sample").get_attribute("max"), "2")
        becomes(page.locator(".cell figcaption").inner_text, caption)


def test_the_page_says_when_the_server_is_gone_and_goes_on_with_the_next(folder, visit):
    port = free_port()
    with TrackerLogger(folder, "jsonl") as logger:
        log(logger, [1])
        with show_runs(folder, port=port) as server:
            chart = Chart(visit(server.url), "loss")
        eventually(lambda: "hasn't answered since" in chart.page.inner_text("#freshness"))
        log(logger, [2])
    with show_runs(folder, port=port):
        becomes(chart.lines, [[(1, 1), (2, 0.5)]])
        becomes(lambda: chart.page.inner_text("#freshness"), "Live")
