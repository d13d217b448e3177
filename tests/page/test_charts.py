import json
import math
import re
import statistics

import numpy as np
import pytest
from ignite.engine import Engine, Events

from ignite_trackers import read_run, setup_tracking
from ignite_trackers.report.charts import charts_of
from ignite_trackers.report.thinning import thin
from tests.monitors.programs import OF_TIME
from tests.page.writing import score, write, write_long, write_sweep
from tests.support.browser import Chart, becomes
from tests.support.engines import our_warnings
from tests.support.waiting import eventually


def moving_average(values, weight):
    weights = weight ** np.arange(len(values))[::-1]
    return float(np.dot(weights, values) / weights.sum())


def figure(text, name):
    return float(re.search(rf"{name} (?:about )?([-\d.,e]+)", text)[1].replace(",", ""))


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Its steps end beyond a million, and its loss has one spike."""
    values = 1 + np.random.default_rng(0).random(20_000)
    values[11_803] = 900
    return write_long(tmp_path_factory.mktemp("long"), "loss", values, first=1_220_000)


def test_smoothing_keeps_the_level_of_a_thinned_curve(folder, shown):
    successes = np.random.default_rng(0).random(20_000) < 0.9
    chart = Chart(shown(write_long(folder, "success", successes), "smooth=0.99"), "success")
    logged, smoothed = chart.lines()
    assert len(logged) < 3000
    assert statistics.mean(y for _, y in smoothed) == pytest.approx(successes.mean(), abs=0.003)
    for step, y in smoothed[20::50]:
        assert y == pytest.approx(moving_average(successes[:step], 0.99), abs=0.03)


def test_thinning_and_smoothing_keep_a_spike(long_run, shown):
    chart = Chart(shown(long_run, "smooth=0.99"), "loss")
    assert (1_231_803, 900) in chart.lines()[0]
    assert chart.ranges()[1][1] > 900
    eventually(lambda: "step 1,231,803 logged 900 smoothed about" in chart.read_at(1_231_803, 890))


def test_zooming_brings_the_real_points_and_names_both_values(long_run, served):
    points = read_run(long_run).scalars("loss")
    chart = Chart(served(long_run, "smooth=0.9"), "loss")
    chart.drag(1_234_000, 1_235_000)
    eventually(lambda: set(points[14_200:14_800]) <= set(chart.lines()[0]))
    chart.page.get_by_label("from").fill("1234560")
    chart.page.get_by_label("to", exact=True).fill("1234575")
    becomes(lambda: chart.ranges()[0], [1_234_560, 1_234_575])
    values = [value for step, value in points if step <= 1_234_567]
    text = eventually(lambda: (text := chart.read_at(1_234_567, values[-1])).count("step 1,234,567 ") and text)
    assert figure(text, "logged") == pytest.approx(values[-1], rel=1e-6)
    assert figure(text, "smoothed") == pytest.approx(moving_average(values, 0.9), rel=1e-5)
    chart.double_click()
    eventually(lambda: chart.ranges()[0][0] < 1_220_000)


def test_a_saved_page_says_that_it_is_thinned_unless_it_is_full(long_run, saved):
    chart = Chart(saved(long_run, "from=1230000&to=1230100"), "loss")
    assert "only some of the points" in chart.text(".notes")
    chart = Chart(saved(long_run, command=["report", "--full"]), "loss")
    assert chart.lines() == [read_run(long_run).scalars("loss")]
    assert "--full" not in chart.page.inner_text("main")


def test_nan_hides_no_number_when_a_curve_is_thinned():
    values = np.ones(100_000)
    values[::150] = math.nan
    values[59_999] = 500
    kept = values[thin(values)]
    assert 500 in kept
    assert np.isfinite(kept).sum() > np.isnan(kept).sum() / 2 > 0


@pytest.mark.parametrize(
    "keys",
    [
        ["loss-train/loss", "metrics-val/loss"],
        ["loss-train/ce", "loss-val/ce"],
        ["train/loss", "val/loss", "test/loss"],
        ["loss", "val_loss"],
        ["loss", "eval_loss"],
        ["Loss/train", "Loss/valid"],
        ["train/box_loss", "val/box_loss"],
        ["train_loss_epoch", "train_loss_step", "val_loss", "val_loss/dataloader_idx_1"],
    ],
)
def test_training_and_validation_share_a_chart(keys):
    charts = charts_of([*reversed(keys), "interval", "train/other"])
    assert [next(iter(each)) for each in charts.values()] == [keys[0], "interval", "train/other"]


def test_hugging_faces_evaluation_sets_share_the_trainings_chart():
    charts = charts_of(["loss", "eval_wiki_loss", "eval_wiki_runtime", "eval_code_loss", "eval_code_runtime"])
    assert charts["loss"] == {"loss": "", "eval_code_loss": "eval_code", "eval_wiki_loss": "eval_wiki"}
    assert list(charts_of(["loss", "eval_box_loss", "eval_runtime"])) == ["loss", "box_loss", "runtime"]


def test_a_validation_whose_steps_are_epochs_stands_at_those_epochs(tmp_path, saved):
    """As MMEngine writes them."""
    rows = []
    for epoch in range(1, 9):
        rows.append({"lr": 0.1, "data_time": 1, "loss": 1 / epoch, "time": 2, "epoch": epoch, "step": 2 * epoch})
        rows += [{"mAP": epoch / 10, "data_time": 1, "time": 2, "step": epoch}] * (epoch % 4 == 0)
    (tmp_path / "scalars.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    page = saved(tmp_path, "x=epoch")
    assert Chart(page, "mAP").lines() == [[(4, 0.4), (8, 0.8)]]
    assert Chart(page, "loss").lines()[0][-1] == (8, 1 / 8)
    assert "the validation's steps are epochs" in page.inner_text("#findings")


def test_a_shared_chart_has_both_curves_a_legend_and_the_others_zoom(folder, saved):
    records = [{"loss": 1 / step, "val_loss": 2 / step, "accuracy": step / 100} for step in range(1, 101)]
    page = saved(write(folder, records))
    chart = Chart(page, "loss")
    assert chart.lines() == [read_run(folder).scalars(key) for key in ("loss", "val_loss")]
    assert chart.node.locator(".legend li").all_inner_texts() == ["loss", "val_loss"]
    other = Chart(page, "accuracy")
    chart.drag(20, 60)
    becomes(lambda: other.ranges()[0], pytest.approx([20, 60], abs=2))


def test_what_a_chart_cannot_draw_is_said(tmp_path, saved):
    write(
        tmp_path / "counts",
        [{"error": value, "samples_seen": 32 * (1 + index)} for index, value in enumerate([1, 0, 4])],
    )
    write(tmp_path / "other", [{"error": value} for value in [2, math.nan, 1.7e308]])
    chart = Chart(saved(tmp_path), "error")
    assert [mark["x"] for mark in chart.shapes("marks")] == [2, 3]
    assert "beyond 1e300" in chart.text(".notes")
    chart.page.get_by_label("x axis").select_option("samples")
    becomes(chart.lines, [[(32, 1), (64, 0), (96, 4)]])
    assert chart.text(".notes") == "Not drawn, since no count of samples is stored for: other."
    chart.page.get_by_label("log scale").check()
    becomes(chart.lines, [[(32, 1), (96, 4)]])
    assert re.search("A log scale has no place for 0.*: counts", chart.text(".notes"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Three epochs of 30 iterations, with a spike at 73."""
    folder = tmp_path_factory.mktemp("trained")
    trainer = Engine(lambda engine, _: 500 if engine.state.iteration == 73 else 1 + 1 / engine.state.iteration)
    with our_warnings(), setup_tracking(folder, trainer, log_every_iters=10, trackers="jsonl") as logger:

        @trainer.on(Events.ITERATION_COMPLETED(every=10))
        def count_tokens():
            logger.log({"train/num_input_tokens_seen": 512 * trainer.state.iteration}, trainer.state.iteration)

        trainer.run(range(30), max_epochs=3)
    return folder


def test_epochs_tokens_and_time_on_the_x_axis(trained, shown):
    chart = Chart(shown(trained), "loss")
    steps = np.arange(10, 91, 10)
    seconds = read_run(trained).x_values("loss-train/loss", "time")
    for axis, expected in [("epoch", steps / 30), ("tokens", 512 * steps), ("time", seconds)]:
        chart.page.get_by_label("x axis").select_option(axis)
        becomes(lambda: chart.shapes("lines")[0]["x"], pytest.approx(list(expected)))


def test_a_finding_leads_to_its_place_on_the_curve(trained, shown):
    page = shown(trained)
    page.locator("#findings .finding", has_text="jumped to 500").get_by_text("Show on the curve").click()
    chart = Chart(page, "loss", "dialog")
    assert [(flag["x"], flag["text"].strip()) for flag in chart.shapes("flags")] == [(73, "spike")]
    eventually(lambda: re.search(r"step 80 logged 50\.9\d* batches 1.01\d to 500", chart.text(".readout")))
    page.keyboard.press("Escape")
    page.locator("dialog").wait_for(state="hidden")


def test_the_mean_and_spread_over_seeds_leave_a_crashed_run_apart(tmp_path, saved):
    chart = Chart(saved(write_sweep(tmp_path), "over=1&filter=lr%3D0.1"), "accuracy")
    scores = [[score(0.1, seed, step) for seed in range(3)] for step in range(1, 6)]
    means = np.mean(scores, axis=1)
    spreads = np.std(scores, axis=1, ddof=1)
    *seeds, mean, crashed = chart.shapes("lines")
    assert [line["y"] for line in seeds] == np.transpose(scores).tolist()
    assert (mean["y"], crashed["y"]) == (pytest.approx(means), [0.99, 0.99])
    assert chart.shapes("bands")[0]["y"] == pytest.approx([*(means - spreads), *(means + spreads)[::-1]])
    eventually(lambda: "lr=0.1 step 4 mean 0.4166667 ± 0.02082 3 runs" in chart.read_at(4, 0.4))


def test_a_mean_counts_every_point_of_an_epoch_and_says_which_run_ends_it(tmp_path, saved):
    for name, values in [("short", [1, 3, 1, 1]), ("long", [3, 5, 99, 99, 7, 7, 7, 7])]:
        write(tmp_path / name, [{"error": value, "epoch": index // 2} for index, value in enumerate(values)])
    chart = Chart(saved(tmp_path, "over=1&x=epoch&log=1"), "error")
    assert chart.lines()[-1] == [(0, 3), (1, 50)]
    assert chart.text(".notes") == "A mean goes only as far as its shortest run: short."
    # The band reaches below 0, and so runs off the lower edge.
    assert chart.shapes("bands")[0]["y"][1] < 0.5 < chart.ranges()[1][0] < 1


def test_only_what_is_in_view_is_drawn_and_every_key_can_be_reached(folder, served):
    page = served(write(folder, [{f"metric/{number}": number for number in range(200)}]))
    Chart(page, "metric/0")
    assert page.locator("#charts .chart").count() == 200
    assert page.locator("[data-drawn]").count() < 20
    assert Chart(page, "metric/199").lines() == [[(1, 199)]]
    page.locator("[aria-label='Chart of metric/0']:not([data-drawn])").wait_for(state="attached")
    page.get_by_label("Search keys").fill("c/150")
    assert page.locator("#charts h3").all_inner_texts() == ["metric/150"]


def test_each_of_many_runs_has_its_own_colour(tmp_path, saved):
    for number in range(36):
        write_long(tmp_path / str(number), "loss", [number])
    lines = Chart(saved(tmp_path), "loss").shapes("lines")
    assert [line["y"] for line in lines] == [[number] for number in range(36)]
    assert len({line["colour"] for line in lines}) == 36


def test_by_keyboard(folder, saved):
    page = saved(write(folder, [{"loss": 1 / step} for step in range(1, 101)]))
    chart = Chart(page, "loss")
    chart.node.get_by_text("Enlarge").focus()
    for key in ["Tab", "ArrowRight", "ArrowRight", "Shift+ArrowRight", "ArrowLeft", "ArrowLeft"]:
        page.keyboard.press(key)
    assert chart.text(".readout") == "loss step 20 logged 0.05"
    page.keyboard.press("+")
    becomes(lambda: chart.ranges()[0], pytest.approx([10, 60], abs=1))
    page.keyboard.press("Enter")
    assert Chart(page, "loss", "dialog").ranges()[0] == chart.ranges()[0]


def test_one_nan_is_marked_on_a_curve_that_is_thinned_and_smoothed(folder, saved):
    losses = np.ones(20_000)
    losses[12_344] = math.nan
    chart = Chart(saved(write_long(folder, "loss", losses), "smooth=0.99"), "loss")
    becomes(lambda: [mark["x"] for mark in chart.shapes("marks")], [12_345])


def test_a_mean_over_seeds_does_not_average_a_nan_away(tmp_path, saved):
    for seed, loss in enumerate([0.1, math.nan]):
        write(tmp_path / str(seed), [{"loss": 1}, {"loss": loss}], config={"seed": seed})
    chart = Chart(saved(tmp_path, "over=1"), "loss")
    becomes(chart.lines, [[(1, 1), (2, 0.1)], [(1, 1)], [(1, 1)]])
    assert [mark["x"] for mark in chart.shapes("marks")] == [2]


def test_a_finding_is_flagged_at_the_curves_step_where_that_is_not_the_iteration(folder, saved):
    trainer = Engine(lambda engine, iteration: 500 if iteration == 72 else 1 + 1 / iteration)
    options = {"trackers": "jsonl", "global_step_transform": lambda engine, _: 32 * engine.state.iteration}
    with setup_tracking(folder, trainer, log_every_iters=20, ignore_findings=OF_TIME, **options):
        trainer.run(range(1, 101))
    chart = Chart(saved(folder), "loss")
    becomes(lambda: [(flag["x"], flag["text"].strip()) for flag in chart.shapes("flags")], [(72 * 32, "spike")])
