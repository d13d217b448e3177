"""What later launches may do to a stored run."""

import math
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
from ignite.engine import Events
from ignite.handlers import FastaiLRFinder

from ignite_trackers import MetricLoggingHandler, TensorboardTracker, Text, TrackerLogger, read_run
from ignite_trackers.cli import main
from ignite_trackers.storage.folder import lock_folder
from ignite_trackers.trackers.tensorboard import replacing
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.stored import contents, curve, flat, loop, train, undo
from tests.support.tensorboard_server import dashboard
from tests.support.waiting import eventually
from tests.support.wandb_runs import offline_runs

LOSS = "loss-train/loss"


def scored_run(folder, key="val/acc", **options):
    """A plain loop of 40 steps, scored every ten. Gives its state at step 20."""
    with TrackerLogger(folder, **options) as logger:
        for step in range(1, 41):
            logger.log({"loss": 1}, step)
            if step % 10 == 0:
                logger.log({key: 1}, step)
            if step == 20:
                state = logger.state_dict()
    return state


@pytest.mark.parametrize("resumed_epoch", [0, 3])
def test_a_curve_by_epoch_comes_first_in_a_resume_without_state(folder, resumed_epoch):
    for value, first in [(1, 1), (2, 10 * resumed_epoch + 5)]:
        with TrackerLogger(folder) as logger:
            for step in range(first, 51):
                if step == first or step % 10 == 1:
                    logger.log({"lr": value}, (step - 1) // 10)
                logger.log({"loss": value}, step)
    assert curve(folder, "loss") == flat(1, 1, first - 1) + flat(2, first, 50)
    assert curve(folder, "lr") == flat(1, 0, resumed_epoch - 1) + flat(2, resumed_epoch, 4)


@pytest.mark.parametrize("key", ["val/acc", "fid"])
@pytest.mark.parametrize("steps", [[20], [10], [10, 20], [30, 10], [15], [40, 45]])
@pytest.mark.parametrize("with_state", [False, True])
def test_scoring_checkpoints_again_changes_those_points_only(folder, key, steps, with_state):
    state = scored_run(folder, key, name="first", config={"lr": 1})
    with TrackerLogger(folder, name="scorer", config={"lr": 2, "split": "b"}) as logger:
        if with_state:
            logger.load_state_dict(state)
        for step in steps:
            logger.log({key: 2}, step)
            logger.flush()
            assert (step, 1 if step % 10 == 0 else 2) in read_run(folder).scalars(key)
    assert curve(folder, key) == sorted({**dict(flat(1, 10, 40, 10)), **dict.fromkeys(steps, 2)}.items())
    assert curve(folder, "loss") == flat(1, 1, 40)
    assert (read_run(folder).name, read_run(folder).config) == ("first", {"lr": 1, "split": "b"})
    assert not list(folder.glob("*added*"))


@pytest.mark.parametrize("fast", [True, False])
def test_the_server_and_a_replay_show_a_point_that_was_scored_again(tmp_path, folder, fast):
    scored_run(folder)
    with TrackerLogger(folder) as logger:
        logger.log({"val/acc": 2}, 20)
    assert main(["replay", str(folder), "--to", "tensorboard", "--out", str(tmp_path / "again")]) == 0
    with dashboard(tmp_path, fast) as server:
        for run in ("run", "again"):
            eventually(lambda run=run: server.scalars("val/acc", run) == [(10, 1), (20, 2), (30, 1), (40, 1)])
            assert server.scalars("loss", run) == flat(1, 1, 40)


def test_a_point_too_far_back_for_tensorboard_leaves_its_curve_whole(folder, monkeypatch):
    monkeypatch.setattr(replacing, "_MOST_MOVED", 5)
    scored_run(folder)
    with our_warnings() as warned, TrackerLogger(folder) as logger:
        logger.log({"loss": 2, "other": 3}, 20)
    assert ["can't take a point of 'loss'" in text for text in warned] == [True]
    assert (EventFiles(folder).scalars("loss"), curve(folder, "other")) == (flat(1, 1, 40), [(20, 3)])
    assert read_run(folder).scalars("loss")[19] == (20, 2)


@pytest.mark.parametrize("step", [0, 20, 40])
@pytest.mark.parametrize("with_state", [False, True])
def test_a_test_script_joins_the_run_and_hides_nothing(tmp_path, folder, caplog, step, with_state):
    state = scored_run(folder)
    with TrackerLogger(folder, ["tensorboard", "jsonl", "wandb"]) as logger:
        if with_state:
            logger.load_state_dict(state)
        logger.log({"test/acc": 3}, step)
    assert (curve(folder, "loss"), curve(folder, "test/acc")) == (flat(1, 1, 40), [(step, 3)])
    assert list(tmp_path.iterdir()) == [folder]
    assert "ignite-trackers restore" not in caplog.text
    (run,) = offline_runs(folder)
    assert (run.info["run_id"], run.curve("test/acc")) == (state["run_id"], [(step, 3)])


def test_an_evaluator_that_logs_by_iteration_is_no_trainer(folder):
    train(folder, 1, 5)
    with TrackerLogger(folder) as logger:
        logger.attach(evaluator := echo(), MetricLoggingHandler("test"))
        evaluator.run([7, 7])
    assert (curve(folder, LOSS), curve(folder, "loss-test/loss")) == (flat(1, 1, 5), flat(7, 1, 2))


@pytest.mark.parametrize("while_training", [True, False])
def test_jobs_that_append_are_read_with_the_run(folder, while_training):
    with TrackerLogger(folder, name="trainer") as trainer:
        loop(trainer, 1, 1, 40)
        trainer.flush() if while_training else trainer.close()
        for step in (10, 30, 40, 20):
            with TrackerLogger(folder, on_existing="append") as scorer:
                scorer.log({"score": step, "sample": Text(str(step))}, step)
        if while_training:
            loop(trainer, 1, 41, 50)
    run = read_run(folder)
    assert (run.name, run.scalars("score")) == ("trainer", [(step, step) for step in (10, 20, 30, 40)])
    assert [entry["text"] for _, entry in run.media["sample"]] == ["10", "20", "30", "40"]
    assert curve(folder, "a") == flat(1, 1, 50 if while_training else 40)
    assert while_training or curve(folder, "score")
    assert not (folder / "job-2").exists()


@pytest.mark.parametrize("tokens_first", [True, False])
@pytest.mark.parametrize("with_state", [True, False])
def test_curves_by_step_and_by_tokens(folder, tokens_first, with_state):
    state = None
    for value, first, last in [(1, 1, 10), (2, 6, 8)]:
        with TrackerLogger(folder) as logger:
            if state and with_state:
                logger.load_state_dict(state)
            for step in range(first, last + 1):
                for key, at in [("by_step", step), ("by_tokens", 100 * step)][:: -1 if tokens_first else 1]:
                    logger.log({key: value}, at)
                state = logger.state_dict() if step == 5 else state
    assert curve(folder, "by_step") == flat(1, 1, 5) + flat(2, 6, 8)
    assert curve(folder, "by_tokens") == flat(1, 100, 500, 100) + flat(2, 600, 800, 100)


@pytest.mark.parametrize("fails", ["plain loop", "set-up", "first step", "first step, after logging", "resumed step"])
@pytest.mark.parametrize("on_existing", ["auto", "new"])
def test_launches_that_fail_before_a_step_change_nothing(tmp_path, folder, caplog, fails, on_existing):
    saved, _ = train(folder, 1, 10, save_at=5, name="first", config={"lr": 1})
    before = contents(tmp_path)
    options = {"name": "other", "config": {"lr": 2}, "on_existing": on_existing}

    def prepare(logger, trainer):
        logger.log_file(__file__)
        logger.flush()
        if fails == "first step, after logging":
            trainer.add_event_handler(Events.ITERATION_STARTED, lambda: (logger.log({"lr": 1}, 1), logger.flush()))
        if fails == "set-up":
            raise ZeroDivisionError

    def launch():
        if fails != "plain loop":
            train(folder, lambda: 1 / 0, 10, saved if fails == "resumed step" else None, before=prepare, **options)
        with TrackerLogger(folder, **options) as logger:
            logger.flush()
            raise ZeroDivisionError

    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            launch()
    assert contents(tmp_path) == before
    assert caplog.text.count("stays as it was") == 3


def write_text(logger, trainer):
    logger.writer.add_text("notes", "hello", 0)
    logger.flush()


def find_learning_rate(logger, trainer):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    optimizer.step()
    with our_warnings(), FastaiLRFinder().attach(trainer, {"optimizer": optimizer}, num_iter=4) as searching:
        searching.run([0] * 4)


def warm_up(logger, trainer):
    trainer.run([0] * 2)


@pytest.mark.parametrize("before", [write_text, find_learning_rate, warm_up])
@pytest.mark.parametrize("with_state", [True, False])
def test_what_comes_before_the_checkpoint_is_loaded_does_not_cost_the_history(folder, before, with_state):
    saved, _ = train(folder, 1, 10, save_at=5)
    train(folder, 2.0, 8, saved if with_state else {"iteration": 5}, before=before)
    assert curve(folder, LOSS) == flat(1, 1, 5) + flat(2, 6, 8)
    assert ("notes" in read_run(folder).media) == (before is write_text)


def test_files_move_only_once_a_slower_tracker_has_written_what_belongs_in_them(tmp_path, folder):
    class Slow(TensorboardTracker):
        def write(self, record):
            time.sleep(0.2 * (record.step == 2))
            super().write(record)

    def slowly(means):
        time.sleep(0.2 * (means.losses["loss"] == 3))
        return 0

    train(folder, 1, 10)
    values = iter([2, 3, 4, 4, 4])
    options = {"trackers": [Slow(), "jsonl"], "derived": {"late": slowly}}
    train(folder, lambda: next(values), 8, {"iteration": 5}, before=warm_up, **options)
    assert curve(folder, LOSS) == flat(1, 1, 5) + flat(4, 6, 8)
    assert [curve(path, LOSS) for path in tmp_path.glob("run.earlier-*")] == [[(1, 2), (2, 3)]]


def test_text_before_a_plain_loop_goes_with_that_loop(tmp_path, folder):
    for value, first, text in [(1, 1, "one"), (2, 3, "two"), (3, 1, "three")]:
        with TrackerLogger(folder) as logger:
            logger.writer.add_text("notes", text, 0)
            logger.flush()
            loop(logger, value, first, 5)
    for path, text, points in [
        ("run.earlier-1", "two", flat(1, 1, 2) + flat(2, 3, 5)),
        ("run", "three", flat(3, 1, 5)),
    ]:
        assert curve(tmp_path / path, "a") == points
        assert [entry["text"] for _, entry in read_run(tmp_path / path).media["notes"]] == [text]
        assert (EventFiles(tmp_path / path).steps("notes"), EventFiles(tmp_path / path).text("notes")) == ([0], text)


def test_a_launch_that_forgot_the_checkpoint(tmp_path, folder):
    saved, _ = train(folder, 1, 10, save_at=5)
    train(folder, 2, 2)
    with TrackerLogger(folder) as scorer:
        scorer.load_state_dict(saved["logger"])
        scorer.log({"test": 1}, 5)
    assert (curve(folder, LOSS), curve(tmp_path / "run.earlier-1", "test")) == (flat(2, 1, 2), [(5, 1)])
    train(folder, 3, 8, saved)
    assert (curve(folder, LOSS), curve(folder, "test")) == (flat(1, 1, 5) + flat(3, 6, 8), [(5, 1)])
    assert read_run(folder).run_id == saved["logger"]["run_id"]
    assert [curve(path, LOSS) for path in tmp_path.glob("run.earlier-*")] == [flat(2, 1, 2)]


def test_two_jobs_each_continue_their_own_run(folder):
    with our_warnings():
        first, _ = train(folder, 1, 10, save_at=5)
        as_the_first_job = lock_folder(folder)
        second, second_folder = train(folder, 2, 10, save_at=7)
        as_the_first_job.release()
    assert second_folder == folder / "job-2"
    assert train(folder, 3, 9, second)[1] == second_folder
    assert train(folder, 4, 8, first)[1] == folder
    assert curve(second_folder, LOSS) == flat(2, 1, 7) + flat(3, 8, 9)
    assert curve(folder, LOSS) == flat(1, 1, 5) + flat(4, 6, 8)


@pytest.mark.parametrize("trackers", [["tensorboard", "jsonl"], ["tensorboard"], ["jsonl"]])
@pytest.mark.parametrize("change", ["resume", "resume without state", "score", "start over"])
def test_every_change_is_announced_once_and_can_be_undone(tmp_path, folder, caplog, trackers, change):
    def shown(path):
        events = EventFiles(path)
        stored = read_run(path) if "jsonl" in trackers else events
        return [(stored.scalars(key), key in events.values and events.scalars(key)) for key in sorted(stored.keys())]

    state = scored_run(folder, trackers=trackers)
    before = shown(folder)
    with TrackerLogger(folder, trackers) as logger:
        if change == "resume":
            logger.load_state_dict(state)
        for step in {"score": [], "start over": [1, 2]}.get(change, [21, 22]):
            logger.log({"loss": 2}, step)
        logger.log({"val/acc": 2}, 30)
    after = shown(folder)
    assert after != before
    assert caplog.text.count("ignite-trackers restore") == 1
    undo(caplog.text)
    assert shown(folder) == before
    assert [shown(path) for path in tmp_path.glob("run.earlier-*")] == [after]


@pytest.mark.parametrize("with_trainer", [True, False])
def test_a_resume_that_hides_nothing_says_nothing(folder, caplog, with_trainer):
    if with_trainer:
        train(folder, 2, 8, train(folder, 1, 5, save_at=5)[0])
    else:
        for first in (1, 6):
            with TrackerLogger(folder) as logger:
                loop(logger, 1, first, first + 4)
    assert caplog.text == ""


def test_restore_refuses_what_it_cannot_do(tmp_path, folder, capsys):
    scored_run(folder)
    before = contents(tmp_path)
    assert main(["restore", str(folder), "--before", "2020-01-01T00:00:00Z"]) == 1
    assert main(["restore", str(folder), "--from", str(tmp_path / "typo")]) == 1
    assert ["No launch changed" in (said := capsys.readouterr().err), "holds no earlier run" in said] == [True, True]
    assert contents(tmp_path) == before


def test_a_resume_reads_only_the_tail(folder, monkeypatch):
    """Counted in bytes, of files that hold some 5 MB each."""
    values = {f"a key of some length {number}": math.pi for number in range(40)}
    with TrackerLogger(folder) as logger:
        for step in range(1, 4001):
            logger.log(values, step)
            if step == 3990:
                state = logger.state_dict()
    monkeypatch.setattr(replacing, "_MOST_LOOKED_BACK", 100)
    stored_bytes = sum(map(len, contents(folder).values()))
    for saved in (state, None):
        read_before = bytes_read()
        with TrackerLogger(folder) as logger:
            if saved:
                logger.load_state_dict(saved)
            for step in (3991, 3992):
                logger.log(values, step)
        assert bytes_read() - read_before < stored_bytes / 5
    assert EventFiles(folder).steps("a key of some length 0") == list(range(1, 3993))


def bytes_read():
    counters = psutil.Process().io_counters()
    return getattr(counters, "read_chars", counters.read_bytes)


@pytest.mark.parametrize("first", [1, 3])
def test_a_plain_loop_of_release_0_1_is_resumed_or_moved(tmp_path, folder, first):
    shutil.copytree(Path(__file__).parents[1] / "compatibility" / "release_0_1" / "plain_loop", folder)
    with TrackerLogger(folder) as logger:
        logger.log({"lr": 2}, 0)
        loop(logger, 2, first, 4)
    assert curve(folder, "a") == flat(1, 1, first - 1) + flat(2, first, 4)
    if first == 1:
        moved = read_run(tmp_path / "run.earlier-1")
        assert curve(moved.folder, "a") == flat(1, 1, 6)
        assert moved.file(moved.media["best.pt"][0][1]["path"]).read_text() == "weights"


def test_a_resume_keeps_scores_whose_steps_count_something_else(folder):
    by_samples = {"global_step_transform": lambda engine, _: 32 * engine.state.iteration}
    saved, _ = train(folder, 1, 20, save_at=20, **by_samples)
    for step, on_existing in [(160, "auto"), (320, "append")]:
        with TrackerLogger(folder, on_existing=on_existing) as scorer:
            scorer.log({"fid": 1}, step)
    train(folder, 2, 22, saved, **by_samples)
    assert curve(folder, "fid") == [(160, 1), (320, 1)]


def test_a_job_that_appends_leaves_the_folder_to_a_requeued_trainer(folder):
    saved, _ = train(folder, 1, 10, save_at=5)
    with TrackerLogger(folder, on_existing="append") as scorer:
        scorer.log({"fid": 1}, 5)
        scorer.flush()
        assert train(folder, 2, 8, saved)[1] == folder
    assert (curve(folder, LOSS), curve(folder, "fid")) == (flat(1, 1, 5) + flat(2, 6, 8), [(5, 1)])


def test_a_checkpoint_finds_the_restored_run_and_not_the_copy(folder, caplog):
    early, _ = train(folder, 1, 10, save_at=2)
    train(folder, 2, 4, early)
    undo(caplog.text)
    train(folder, 3, 2)
    train(folder, 4, 11, {"iteration": 10, "logger": early["logger"]})
    assert curve(folder, LOSS) == flat(1, 1, 10) + flat(4, 11, 11)


def test_event_files_of_release_0_1_in_a_folder_of_their_own_are_resumed(tmp_path, folder):
    shutil.copytree(Path(__file__).parents[1] / "compatibility" / "release_0_1" / "plain_loop", folder)
    (tmp_path / "board").mkdir()
    shutil.move(next(folder.glob("events*")), tmp_path / "board")
    with TrackerLogger(folder, ["jsonl", TensorboardTracker(tmp_path / "board")]) as logger:
        loop(logger, 2, 3, 4)
    assert EventFiles(tmp_path / "board").scalars("a") == flat(1, 1, 2) + flat(2, 3, 4)


def test_crashes_in_the_first_step_of_a_new_folder_do_not_pile_up(tmp_path, folder):
    for _ in range(4):
        with pytest.raises(ZeroDivisionError):
            train(folder, lambda: 1 / 0, 3)
    assert read_run(folder).status == "failed"
    train(folder, 1, 3)
    assert (curve(folder, LOSS), read_run(folder).status, read_run(folder).findings) == (flat(1, 1, 3), "finished", [])
    # One attempt is kept, for its traceback.
    assert sorted(path.parent.name for path in tmp_path.rglob("metrics*.jsonl")) == ["run", "run.earlier-1"]


def test_a_search_for_the_learning_rate_before_a_fresh_run_leaves_one_curve(tmp_path, folder):
    train(folder, 2.0, 8, before=find_learning_rate)
    assert curve(folder, LOSS) == flat(2, 1, 8)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_launch_that_only_adds_says_so_once_with_the_argument_that_settles_it(folder, caplog):
    scored_run(folder)
    with TrackerLogger(folder) as logger:
        logger.log({"test/acc": 1}, 0)
        logger.log({"test/f1": 1}, 0)
    assert caplog.text.count('pass on_existing="new"') == 1
