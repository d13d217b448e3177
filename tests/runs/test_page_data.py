"""What the page's script is given to draw."""

import base64
import json
import math
import re

import numpy as np
import pytest
import torch

from ignite_trackers import Audio, Histogram, Image, TrackerLogger, TrackerWarning, Video, read_runs
from ignite_trackers.report.page import render
from ignite_trackers.report.plots import thin
from tests.support.engines import our_warnings
from tests.support.values import FRAMES


def page_of(location):
    runs = read_runs(location)
    page = render(runs, runs.skipped)
    data = re.search(r'<script id="data" type="application/json">(.*?)</script>', page, re.DOTALL)[1]
    return page, json.loads(data, parse_constant=pytest.fail)


def write(folder, *records):
    with our_warnings(), TrackerLogger(folder, "jsonl", strict=True) as logger:
        for step, record in enumerate(records, 1):
            logger.log(record, step)


def test_every_key_can_be_reached(folder):
    media = {f"image/{number}": Image(torch.rand(4, 4)) for number in range(30)}
    media.update(weights=Histogram(torch.rand(50)), sound=Audio(torch.zeros(8), 8000))
    write(folder, {**media, **{f"metric/{number}": number for number in range(200)}})
    _, data = page_of(folder)
    assert len(data["charts"]) == 200
    assert {each["key"] for each in data["media"]} == set(media)


def test_each_of_many_runs_has_its_own_colour(tmp_path):
    for number in range(36):
        write(tmp_path / str(number), {"loss": 1, **({"acc": 1} if number else {})})
    _, data = page_of(tmp_path)
    assert len({run["colour"] for run in data["runs"]}) == 36
    (chart,) = [chart for chart in data["charts"] if chart["title"] == "acc"]
    assert [curve["run"] for curve in chart["curves"]] == list(range(1, 36))


def test_a_huge_value_and_a_bad_folder_cost_a_notice_each(tmp_path):
    write(tmp_path / "good", {"size": 1}, {"size": 1.7e308})
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "metrics.jsonl").write_text("not JSON\n" * 2)
    with pytest.warns(TrackerWarning, match="skipped"):
        page, data = page_of(f"{tmp_path}/*")
    assert "A folder was skipped" in page
    assert "beyond 1e300" in page
    assert np.frombuffer(base64.b64decode(data["charts"][0]["curves"][0]["y"])).tolist() == [1, math.inf]


def test_nan_hides_no_number_when_a_curve_is_thinned():
    values = np.ones(100_000)
    values[::150] = math.nan
    values[59_999] = 500
    kept = values[thin(values)]
    assert 500 in kept
    assert np.isfinite(kept).sum() > np.isnan(kept).sum() / 2 > 0


def test_sound_video_and_histograms_are_in_the_page_itself(folder):
    media = {"audio/wav": Audio(torch.zeros(8), 8000), "image/gif": Video(FRAMES)}
    media["video/mp4"] = Video(FRAMES, format="mp4")
    write(folder, {**media, "weights": Histogram(torch.arange(100), bins=4)})
    items = {each["key"]: each["items"][0] for each in page_of(folder)[1]["media"]}
    assert items["weights"]["counts"] == [25] * 4
    for kind, value in media.items():
        assert items[kind]["url"] == f"data:{kind};base64,{base64.b64encode(value.data).decode()}"
