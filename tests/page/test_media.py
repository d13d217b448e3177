import math
import re

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from ignite_trackers import Audio, Curve, Histogram, Image, Table, Video, read_run
from ignite_trackers.cli import main
from ignite_trackers.report.page import saved as saved_page
from tests.page.writing import write
from tests.support.browser import becomes, shapes
from tests.support.values import FRAMES
from tests.support.waiting import eventually

TALL = (1400, 3000)
WIDTHS = "all => all.map(image => image.naturalWidth)"


def gallery(page, key):
    node = page.locator(".gallery").filter(has=page.get_by_role("heading", name=key, exact=True))
    node.scroll_into_view_if_needed()
    return node


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Two runs with a picture in each of 60 epochs. Its width tells the run and the step."""
    root = tmp_path_factory.mktemp("pictures")
    for name, width in (("a", 100), ("b", 200)):
        write(root / name, [{"sample": Image(torch.rand(3, 20, width + step))} for step in range(1, 61)])
    return root


def test_one_slider_moves_all_runs_and_a_picture_loads_when_it_is_looked_at(pictures, served):
    page = served(pictures)
    node = gallery(page, "sample")
    becomes(lambda: node.locator("img").evaluate_all(WIDTHS), [160, 260])
    node.get_by_role("slider").press("Home")
    node.get_by_role("slider").press("ArrowRight")
    becomes(lambda: node.locator("img").evaluate_all(WIDTHS), [102, 202])
    assert node.locator("figcaption").all_inner_texts() == ["a: step 2", "b: step 2"]
    assert node.get_by_role("slider").get_attribute("max") == "59"
    assert (
        page.evaluate("performance.getEntriesByType('resource').filter(({name}) => /part=file/.test(name)).length") <= 6
    )
    page.reload()
    becomes(lambda: gallery(page, "sample").locator("img").evaluate_all(WIDTHS), [102, 202])


def test_a_saved_page_keeps_the_same_steps_of_each_run(pictures, saved, monkeypatch):
    monkeypatch.setattr(saved_page, "_MEDIA_BYTES_IN_ALL", 200_000)
    page = saved(pictures)
    node = gallery(page, "sample")
    becomes(lambda: node.locator("img").evaluate_all(WIDTHS), [160, 260])
    for _ in range(3):
        before = node.locator("output").inner_text()
        node.get_by_role("slider").press("ArrowLeft")
        step = int(eventually(lambda before=before: node.locator("output").inner_text().replace(before, ""))[5:])
        becomes(lambda: node.locator("img").evaluate_all(WIDTHS), [100 + step, 200 + step])
    assert "only some steps are here" in page.inner_text("#findings")


def test_a_page_that_is_too_large_is_refused_with_what_to_leave_out(pictures, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saved_page, "MOST_BYTES", 10**6)
    command = ["report", str(pictures), "--full", "--html", str(tmp_path / "page.html")]
    assert main(command) == 1
    assert "Leave out --full, name fewer runs, or choose keys with --key" in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()
    assert main([*command, "--key", "loss"]) == 0


def test_every_media_key_can_be_reached(folder, served):
    page = served(write(folder, [{f"image/{number}": Image(torch.rand(4, 5 + number)) for number in range(30)}]))
    becomes(page.locator(".gallery").count, 30)
    becomes(lambda: gallery(page, "image/29").locator("img").evaluate_all(WIDTHS), [34])


def test_histograms_over_time_are_one_picture_and_count_their_nan(folder, shown):
    values = torch.linspace(0, 1, 100)
    records = [{"weights": Histogram(values + step, bins=4)} for step in range(3)]
    records.append({"weights": Histogram(torch.cat([values + 3, torch.full([25], math.nan)]), bins=4)})
    node = gallery(shown(write(folder, records)), "weights")
    becomes(node.locator("[data-drawn]").count, 2)
    over_time, last = node.locator("[data-drawn]").all()
    for step in range(1, 5):
        column = [box for box in shapes(over_time, "boxes") if box["left"] < step < box["right"]]
        assert [column[0]["bottom"], column[-1]["top"]] == pytest.approx([step - 1, step])
    assert [mark["x"] for mark in shapes(over_time, "marks")] == [4]
    assert [box["top"] for box in shapes(last, "boxes")] == [25] * 4
    assert "25 of 125 values are NaN or infinite" in node.inner_text()


def test_tensorboards_uneven_bins_keep_the_shape_of_the_values(folder, saved):
    with SummaryWriter(folder) as writer:
        writer.add_histogram("weights", torch.linspace(-1, 1, 48_000), 0)
    bars = shapes(gallery(saved(folder), "weights").locator("[data-drawn]"), "boxes")
    assert [bar["top"] for bar in bars] == pytest.approx([1000] * 48, rel=0.02)


def test_a_saved_page_says_which_pictures_it_scales_down_and_which_keys_it_has(folder, saved):
    write(folder, [{"wide": Image(torch.rand(10, 1440)), "loss": 1}])
    page = saved(folder, command=["report", "--key", "wide"])
    eventually(lambda: "Scaled down from 1,440 by 10 pixels" in gallery(page, "wide").inner_text())
    assert "Only keys that match wide" in page.inner_text("#findings")


def test_sound_video_curves_and_tables_can_be_used(folder, shown):
    sound = Audio(torch.zeros(4000), 8000)
    record = {
        "sound": sound,
        "gif": Video(FRAMES),
        "mp4": Video(FRAMES, format="mp4"),
        "curve": Curve([0, 1], [2, 3]),
        "table": Table([["<i>x</i>", Image(torch.ones(2, 2)), sound, math.nan]]),
    }
    page = shown(write(folder, [record]), size=TALL)
    becomes(lambda: page.locator("audio").evaluate_all("all => all.map(each => each.duration)"), [0.5, 0.5])
    eventually(lambda: gallery(page, "gif").locator("img").evaluate("image => image.naturalWidth"))
    assert gallery(page, "mp4").locator("video[controls]").count() == 1
    (line,) = shapes(gallery(page, "curve").locator("[data-drawn]"), "lines")
    assert (line["x"], line["y"]) == ([0, 1], [2, 3])
    assert page.locator("#media td").all_inner_texts() == ["<i>x</i>", "", "", "nan"]
    assert min(page.locator(f"#media td {tag}").bounding_box()["width"] for tag in ("img", "audio")) >= 160


def test_an_ogg_video_gets_a_player(folder, tmp_path, shown):
    (tmp_path / "clip.ogg").write_bytes(b"OggS" + bytes(100))
    node = gallery(shown(write(folder, [{"clip": Video(tmp_path / "clip.ogg")}])), "clip")
    node.locator("video[controls]").wait_for()
    assert "can't be read" not in node.inner_text()


def test_a_colour_stays_beside_its_class_on_a_phone(folder, saved):
    names = {number: f"{number}" * 56 for number in range(1, 4)}
    masked = Image(torch.zeros(4, 4), masks=torch.arange(16).reshape(4, 4) % 4, class_names=names)
    page = saved(write(folder, [{"masked": masked}]), size=(390, 700))
    for name in names.values():
        item = gallery(page, "masked").locator("li", has_text=name)
        swatch, whole = item.locator(".swatch").bounding_box(), item.bounding_box()
        assert whole["y"] <= swatch["y"] < whole["y"] + 12
        assert swatch["x"] == whole["x"] < whole["x"] + whole["width"] <= 390


def test_a_missing_or_damaged_file_costs_only_itself(folder, shown):
    media = {"gone": Image(torch.rand(4, 4)), "cut": Image(torch.rand(4, 4)), "sound": Audio(torch.zeros(80), 8000)}
    run = read_run(write(folder, [{**media, "text": "still here"}]))
    paths = {key: run.file(run.media[key][0][1]["path"]) for key in media}
    paths["gone"].unlink()
    for key in ("cut", "sound"):
        paths[key].write_bytes(paths[key].read_bytes()[:12])
    page = shown(folder, size=TALL)
    for key in ("cut", "sound"):
        gallery(page, key).get_by_text(re.compile("is damaged|can't be read")).wait_for()
    eventually(lambda: "still here" in gallery(page, "text").inner_text())
    eventually(lambda: "can't be read" in gallery(page, "gone").inner_text())
