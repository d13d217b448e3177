"""The table of runs, and the view that lives in the address."""

import contextlib
import re

import pytest
import torch

from ignite_trackers import Image, Table, TrackerLogger, read_run, read_runs
from tests.page.writing import write, write_long, write_sweep
from tests.support.browser import IS_FIREFOX, Chart, becomes, column_of, table_of
from tests.support.values import HOSTILE
from tests.support.waiting import eventually

SCORE = "last val/accuracy"
BY_SCORE = ["lr0.1-2", "lr0.1-1", "lr0.1-0", "lr0.01-2", "lr0.01-1", "lr0.01-0", "Didn't finish", "lr0.1-3"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("sweep"))


def heading(page, title):
    return page.locator("#table thead").get_by_role("button", name=re.compile(f"^{title}\\b")).first


def test_the_best_comes_first_and_a_crashed_run_stands_apart(sweep, shown):
    page = shown(sweep)
    becomes(lambda: column_of(page, "run"), BY_SCORE)
    assert column_of(page, SCORE) == ["0.54", "0.51", "0.5", "0.09", "0.06", "0.05", "Didn't finish", "0.99"]
    assert page.locator(".tally b").all_inner_texts() == ["1 failed", "6 finished"]
    assert "the disk caught fire" in page.inner_text("#findings")
    heading(page, "seed").click()
    assert column_of(page, "seed") == [*"001122", "Didn't finish", "3"]
    heading(page, "seed").click()
    assert column_of(page, "seed") == [*"221100", "Didn't finish", "3"]


def test_the_last_and_the_best_are_told_apart(folder, saved):
    page = saved(write(folder, [{"val/accuracy": value, "val/loss": value} for value in (0.2, 0.9, 0.7)]))
    (row,) = eventually(lambda: table_of(page))
    assert (row[SCORE], row["best (highest) val/accuracy"], row["best (lowest) val/loss"]) == ("0.7", "0.9", "0.2")


def test_scores_have_the_digits_that_tell_them_apart_and_equal_ones_no_spread(tmp_path, saved):
    for seed, accuracy in enumerate([0.99996, 0.91231, 0.91234]):
        write(tmp_path / str(seed), [{"accuracy": accuracy, "loss": 0.1}], config={"seed": seed})
    page = saved(tmp_path, "sort=name")
    assert column_of(page, "last accuracy") == ["0.99996", "0.91231", "0.91234"]
    page.get_by_label("0", exact=True).uncheck()
    page.get_by_label("mean over seed").check()
    (row,) = table_of(page)
    assert (row["group"], row["last loss"]) == ("all runs (3 runs, 2 in the charts)", "0.1 ± 0")


def test_a_better_score_that_a_restart_hides_is_told_above_the_table(tmp_path, saved):
    (tmp_path / "log.csv").write_text("epoch,loss,val_accuracy\n0,2,0.5\n1,1,0.8\n0,2,0.4\n1,1,0.6\n")
    assert "The best 'val_accuracy' is hidden: 0.8" in saved(tmp_path / "log.csv").inner_text("#findings")


def test_an_interruption_leads_to_its_place_on_the_curve(folder, saved):
    with contextlib.suppress(KeyboardInterrupt), TrackerLogger(folder, "jsonl") as logger:
        logger.log({"loss": 1}, 7)
        raise KeyboardInterrupt
    page = saved(folder)
    page.locator(".finding", has_text="interrupted at step 7").get_by_text("Show on the curve").click()
    assert [flag["x"] for flag in Chart(page, "loss", "dialog").shapes("flags")] == [7]


def test_what_matters_has_a_column_and_all_else_can_be_shown(tmp_path, saved):
    for number in range(2):
        config = {**{f"option_{each}": number for each in range(9)}, "lr": 4.835378585513e-05 * (1 + number)}
        write(tmp_path / str(number), [{**dict.fromkeys("abcdef", number), "val/accuracy": 0.5}], config=config)
    page = saved(tmp_path)
    row = eventually(lambda: len(rows := table_of(page)) == 2 and rows[0])
    assert list(row)[2:5] == [SCORE, "best (highest) val/accuracy", "lr"]
    assert row["lr"] == "4.8354e-5"
    page.get_by_text("Columns").click()
    for name in ("option_8", "f last"):
        assert name not in row
        page.locator("#menus .menu[open]").get_by_label(name).check()
    page.locator("#menus .menu[open]").get_by_label("lr", exact=True).uncheck()
    assert [(row["option_8"], row["last f"], "lr" in row) for row in table_of(page)] == [
        ("0", "0", False),
        ("1", "1", False),
    ]


def test_the_filter(sweep, saved):
    page = saved(sweep)
    for text, names in [
        ("lr < 0.05 seed!=1", ["lr0.01-2", "lr0.01-0"]),
        ("accuracy>=0.51 status=finished", ["lr0.1-2", "lr0.1-1"]),
        ("FAIL", ["Didn't finish", "lr0.1-3"]),
        ("nothing", []),
        ("adam decay<0.1 lr=1e-2 seed=0", ["lr0.01-0"]),
        ("accuracy>0 momentum>0", []),
    ]:
        page.get_by_label("Filter runs").fill(text)
        becomes(lambda: column_of(page, "run"), names)
    assert (
        page.inner_text("#about-filter") == "accuracy is taken for val/accuracy. No setting or key is called momentum."
    )


def test_groups_have_the_mean_and_spread_that_python_gives(sweep, saved):
    page = saved(sweep)
    becomes(lambda: column_of(page, "run"), BY_SCORE)
    page.get_by_label("mean over seed").check()
    summary = read_runs(f"{sweep}/*-[012]").summary("val/accuracy", over="seed")
    expected = [f"{row['mean']:.4g} ± {row['std']:.2g}" for _, row in summary.iterrows()]
    assert column_of(page, "group") == [
        "lr=0.1 (3 runs)",
        "lr=0.01 (3 runs)",
        "Didn't finish, and in no mean",
        "lr0.1-3",
    ]
    assert sorted(column_of(page, SCORE)[:2]) == sorted(expected)
    page.get_by_label("count unfinished runs").check()
    assert column_of(page, SCORE)[0] == "0.635 ± 0.24"
    page.get_by_text("Group by").click()
    page.locator(".menu[open]").get_by_label("lr").uncheck()
    page.locator(".menu[open]").get_by_label("seed").check()
    assert column_of(page, "group") == ["seed=3 (1 run)", "seed=2 (2 runs)", "seed=1 (2 runs)", "seed=0 (2 runs)"]


def test_of_runs_that_do_not_say_how_they_ended_only_a_clearly_shorter_one_is_apart(tmp_path, saved):
    for length in (1000, 995, 400):
        write_long(tmp_path / str(length), "reward", range(length))
    page = saved(tmp_path, "over=1")
    becomes(lambda: column_of(page, "last reward"), ["996.5 ± 3.5", "Didn't finish, and in no mean", "399"])
    with pytest.warns(match="400 .ends at step 400"):
        assert list(read_runs(tmp_path).summary("reward", over="seed")["mean"]) == [996.5]


def test_compare_saves_the_page_with_its_ranking(sweep, saved):
    page = saved(sweep, command=["compare", "--over", "seed", "--by", "accuracy", "--lower", "*accuracy"])
    becomes(lambda: column_of(page, "group")[:2], ["lr=0.01 (3 runs)", "lr=0.1 (3 runs)"])
    assert re.match(r"Saved on .*\d{4}", page.inner_text("#freshness"))
    page.get_by_label("mean over seed").uncheck()
    page.reload()
    becomes(lambda: column_of(page, "run")[0], "lr0.01-0")


def test_the_view_survives_a_reload_back_and_a_copied_link(sweep, shown, visit):
    def view(page):
        chart = Chart(page, "accuracy")
        ticks = page.locator("#table tbody input").evaluate_all("boxes => boxes.map(box => box.checked)")
        return ticks.count(True), len(chart.lines()), page.get_by_label("log scale").is_checked()

    page = shown(sweep)
    becomes(lambda: view(page), (7, 7, False))
    page.get_by_label("lr0.1-1").uncheck()
    page.get_by_label("log scale").check()
    becomes(lambda: view(page), (6, 6, True))
    link = page.url
    page.reload()
    becomes(lambda: view(page), (6, 6, True))
    for expected in [(6, 6, False), (7, 7, False)]:
        page.evaluate("history.back()")
        becomes(lambda: view(page), expected)
    visit(link)
    becomes(lambda: view(page), (6, 6, True))


def test_text_stays_text(tmp_path, shown):
    for name in ("a#b&c=d%41 é", HOSTILE):
        media = {HOSTILE: Image(torch.rand(20, 20), HOSTILE), "text": HOSTILE, "table": Table([[HOSTILE]], [HOSTILE])}
        record = {f"{HOSTILE} loss": 1, "__proto__": 2, **media}
        write(tmp_path / name[:12].replace("/", ""), [record], name=name, config={HOSTILE: name})
    page = shown(tmp_path, size=(1400, 3000))
    becomes(lambda: page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)"), [20, 20])
    for section in ("#table", "#charts", "#media", "#details"):
        eventually(lambda section=section: HOSTILE[:-6] in page.text_content(section))
    assert Chart(page, "__proto__").lines() == [[(1, 2)]] * 2
    assert page.title() == "2 runs"


OUTSIDE_THE_SCREEN = "all => all.filter(node => node.getBoundingClientRect().right > 390).map(node => node.textContent)"
LINES_OF_EACH_NUMBER = """cells => cells.filter(cell => cell.innerText.includes("1.234e-8")).map(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return new Set([...range.getClientRects()].map(box => box.top)).size;
})"""


def test_long_names_on_a_phone(tmp_path, saved):
    key = "val/" + "decoder_layer_" * 12 + "error"
    for letter in "ab":
        write(tmp_path / (letter * 60), [{key: -1.234e-8}] * 3)
    page = saved(tmp_path, size=(390, 700))
    chart = Chart(page, key.removeprefix("val/"))
    eventually(lambda: f"{'b' * 60} step 2 logged -1.234e-8" in chart.read_at(2, -1.234e-8))
    assert chart.node.locator(".readout span").evaluate_all(OUTSIDE_THE_SCREEN) == []
    assert set(page.locator("td").evaluate_all(LINES_OF_EACH_NUMBER)) == {1}
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.skipif(IS_FIREFOX, reason="Playwright can't set Firefox's colour scheme")
def test_in_the_dark(sweep, saved, tab, request):
    tab.emulate_media(color_scheme="dark")
    request.addfinalizer(lambda: tab.emulate_media(color_scheme="light"))
    page = saved(sweep)
    paper, text = page.evaluate("(style => [style.backgroundColor, style.color])(getComputedStyle(document.body))")
    assert max(map(int, re.findall(r"\d+", paper))) < 60 < 200 < min(map(int, re.findall(r"\d+", text)))


def test_a_notebook_shows_a_run_in_a_frame(sweep, visit, tmp_path):
    (tmp_path / "notebook.html").write_text(read_run(sweep / "lr0.1-3")._repr_html_(), encoding="utf-8")
    frame = visit((tmp_path / "notebook.html").as_uri()).frame_locator("iframe")
    assert "the disk caught fire" in frame.locator("#findings .finding").inner_text()
    frame.get_by_text("Show on the curve").click()
    frame.locator("dialog [data-drawn]").wait_for()


def test_a_folder_that_cannot_be_read_costs_a_notice(tmp_path, shown):
    write(tmp_path / "good", [{"loss": 1}])
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "metrics.jsonl").write_text("not JSON\n" * 2)
    page = shown(f"{tmp_path}/*")
    eventually(lambda: re.search("A folder was skipped.*bad", page.inner_text("#findings")))
    becomes(lambda: column_of(page, "run"), ["good"])
