import contextlib
import io
import re
import sys
import time

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    ConsoleTracker,
    Image,
    MetricLogger,
    Record,
    TrackerLogger,
    setup_tracking,
)
from ignite_trackers.cli import main
from ignite_trackers.core.formatting import width_of
from ignite_trackers.core.record import Progress
from ignite_trackers.core.streams import watched_width
from tests.support.engines import echo
from tests.support.processes import in_process


class Terminal(io.StringIO):
    def isatty(self):
        return True


def lines_of(text):
    """Without the time, which each line of a file must have, and without the padding."""
    return [
        " ".join(re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  (.*)", line)[1].split()) for line in text.splitlines()
    ]


@pytest.fixture
def train(tmp_path, clock):
    def run(stream, resume_at=0, **options):
        trainer = Engine(lambda engine, batch: clock.spend(0.75) or {"loss_dict": {"ce": 0.5}})
        evaluator = Engine(lambda engine, batch: clock.spend(50) or {"metrics_dict": {"accuracy": 0.9}})
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        optimizer = torch.optim.SGD([torch.zeros(1)], 2.5e-8)
        if resume_at:
            trainer.load_state_dict({"iteration": resume_at, "epoch_length": 50, "max_epochs": 2})
        trackers = [ConsoleTracker(stream, **options), "jsonl"]
        with setup_tracking(tmp_path, trainer, optimizer, evaluator, 5, trackers=trackers):
            trainer.run(clock.loader(0.25, [torch.zeros(8)] * 50), max_epochs=2, epoch_length=50)
        return stream.getvalue()

    return run


def test_plain_lines_with_the_time_when_redirected(train, tmp_path):
    output = train(io.StringIO())
    first, *lines, last = lines_of(output)
    assert "\r" not in output
    assert first == f"New run in {tmp_path}"
    assert lines[0].startswith("train epoch 1/2 iter 5/100 ce 0.5 lr 2.5e-08 step time 750 ms data 250 ms ")
    assert lines[0].endswith("/s eta 0:01:35")
    assert lines[10] == "val step 50 accuracy 0.9"
    assert lines[14].endswith("eta 0:00:51")  # 70 iterations and one validation took 120 s, and 30 are left.
    assert last.startswith("Finished at step 100 after ")


def test_the_eta_after_a_resume_counts_only_what_ran_since(train):
    assert lines_of(train(io.StringIO(), resume_at=90))[1].endswith("eta 0:00:05")


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_the_first_line_says_whether_it_is_a_resume(train, tmp_path, stream):
    for resume_at, opening in [
        (90, "New run in {}, resumed from a checkpoint after step 90"),
        (0, "New run in {}"),
        (40, "Resuming the run in {} after step 40"),
    ]:
        output = train(stream(), resume_at)
        assert output.split("\n")[0].endswith(opening.format(tmp_path))
        assert output.count(str(tmp_path)) == 1


def test_the_openings_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def launch(key, steps, state=None, **options):
        with TrackerLogger("run", [ConsoleTracker(stream := io.StringIO()), "jsonl"], **options) as logger:
            if state:
                logger.load_state_dict(state)
            for step in steps:
                logger.log({key: 1}, step)
        return [line for line in lines_of(stream.getvalue())[:-1] if not line.startswith("step")], logger.state_dict()

    assert launch("loss", [])[0] == ["No step was logged to run"]
    said, state = launch("loss", [1, 2, 3])
    assert said == ["New run in run"]
    assert launch("loss", [4, 5], state)[0] == ["Resuming the run in run after step 3"]
    undecided = "Logging to run, which holds a run. The next steps will show whether this resumes it"
    assert launch("loss", [6, 7])[0] == [undecided, "Resuming the run in run"]
    assert launch("test/acc", [7], on_existing="append")[0] == ["Adding to the run in run"]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (
            ValueError("no --api_key abcdef0123456789 here"),
            r"Failed after \S+: ValueError at step 3: no --api_key \*\*\* here",
        ),
        (KeyboardInterrupt(), r"Interrupted at step 2 after \S+"),
    ],
)
@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_the_last_line_is_the_outcome(tmp_path, stream, error, outcome):
    def step(engine, batch):
        if batch == 3:
            raise error
        return batch

    trainer, stream = Engine(step), stream()
    with contextlib.suppress(type(error)), setup_tracking(tmp_path, trainer, trackers=[ConsoleTracker(stream)]):
        trainer.run([1, 2, 3])
    assert re.search(f"{outcome}$", stream.getvalue().splitlines()[-1])


def test_columns_line_up_whatever_the_values_and_if_one_is_missing(tmp_path):
    trainer, stream = echo(), io.StringIO()
    rows = [{"损失": value, "b": 1 / value, "last": 1} for value in (1, 1234.5, 0.00012345, 3e-6, 0.5)] * 3
    del rows[1]["b"]
    with setup_tracking(tmp_path, trainer, log_every_iters=1, trackers=[ConsoleTracker(stream)]):
        trainer.run([{"metrics_dict": row} for row in rows])
    lines = stream.getvalue().splitlines()[1:-1]
    assert len(lines) == 15
    for label in ("损失", "last", "step time"):
        assert len({width_of(line.partition(label)[0]) for line in lines}) == 1


@pytest.mark.parametrize("bar", [True, False])
@pytest.mark.parametrize("columns", [40, 80])
def test_lines_fit_the_terminal_and_cut_no_number(train, monkeypatch, columns, bar):
    monkeypatch.setenv("COLUMNS", str(columns))
    _, *lines = re.split("[\r\n]", train(Terminal(), bar=bar))
    assert max(map(width_of, lines)) <= columns
    assert {value for line in lines for value in re.findall(r"lr ?(\S*)", line)} <= {"2.5e-08"}
    assert bar or sum("eta " in line for line in lines) == 20
    assert lines[-2].startswith("Finished")


def test_a_bar_on_a_terminal(train):
    output = train(Terminal())
    assert "100/100" in output.split("\r")[-1]
    assert "iter 5/100" not in output
    assert output.count("accuracy 0.9\n") == 2


def test_no_label_stands_twice(tmp_path):
    trainer, stream = echo(), io.StringIO()
    with setup_tracking(tmp_path, trainer, torch.optim.SGD([torch.zeros(1)], 0.5), trackers=[ConsoleTracker(stream)]):
        trainer.run([{"loss_dict": {"loss": 1}, "metrics_dict": {"loss": 2, "lr": 3, "eta": 4}}])
    assert " loss 1 metrics/loss 2 metrics/lr 3 metrics/eta 4 lr 0.5 " in lines_of(stream.getvalue())[1]


def test_users_text_cannot_steer_the_terminal_and_media_pass_in_silence(tmp_path):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with TrackerLogger(tmp_path / "run", [ConsoleTracker(stream)]) as logger:
        logger.log({"\x1b[2J损": 1, "note": "a\nb", "image": Image(torch.ones(2, 2))}, 1)
        logger.log({"image": Image(torch.ones(2, 2))}, 2)
    assert lines_of(stream.buffer.getvalue().decode())[:-1] == [
        f"New run in {tmp_path / 'run'} (no tracker stores it there)",
        r"step 1 \x1b[2J\u635f 1 note 'a\nb'",
    ]
    assert not list(tmp_path.iterdir())


def test_a_log_file_that_lacks_a_script_gets_it_spelled_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True))
    metrics, trainer = MetricLogger(), echo()
    with setup_tracking(tmp_path, trainer, trackers=["jsonl", ConsoleTracker(bar=True)]):
        trainer.run([{"损": 1}])
    for _ in metrics.log_every([1], 1):
        metrics.update(损=2)
    assert main(["report", str(tmp_path)]) == 0
    output = sys.stdout.buffer.getvalue().decode("cp1252")
    assert all(shown in output for shown in (r"\u635f 1", r"\u635f: 2.0", r"loss-train/\u635f"))


def test_peak_memory_and_a_reminder_of_the_server_every_ten_minutes(monkeypatch):
    stream, progress = io.StringIO(), Progress("train", 1, None, 1, None, None, None, "http://127.0.0.1:1/")
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    console = ConsoleTracker(stream)
    for now in (1, 601, 602):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        console.write(Record(1, {"system/gpu_peak_memory_gib": 1.5}, phase="train", progress=progress))
    line = "train epoch 1 iter 1 peak 1.5 GiB"
    assert lines_of(stream.getvalue()) == [line, line, "TensorBoard is at http://127.0.0.1:1/", line]


def test_a_line_has_the_step_too_where_that_is_not_the_iteration(tmp_path):
    trainer, stream = echo(), io.StringIO()
    options = {"trackers": [ConsoleTracker(stream)], "global_step_transform": lambda e, _: e.state.iteration // 4}
    with setup_tracking(tmp_path, trainer, log_every_iters=8, **options):
        trainer.run([1] * 8)
    assert lines_of(stream.getvalue())[1].startswith("train epoch 1/1 iter 8/8 step 2 loss 1")


def test_a_run_of_unknown_length(tmp_path):
    trainer, stream = echo(), Terminal()
    with setup_tracking(tmp_path, trainer, log_every_iters=1, trackers=[ConsoleTracker(stream)]):
        trainer.run(iter([1, 2]))
    assert "loss 2" in stream.getvalue()


def test_odd_keys_on_the_console(tmp_path):
    with TrackerLogger(tmp_path, [ConsoleTracker(stream := io.StringIO())]) as logger:
        logger.log({"acc@1(%)": 1, "val/a b": 2, "损失": 3}, 1)
    assert lines_of(stream.getvalue())[1] == "step 1 acc@1(%) 1 val/a b 2 损失 3"


class Tee:
    """As scripts write it to copy their output to a file."""

    def __init__(self):
        self.text = ""

    def write(self, text):
        self.text += text

    def flush(self):
        pass


def test_a_stream_with_only_write_and_flush_is_a_file(folder):
    with TrackerLogger(folder, [ConsoleTracker(tee := Tee())]) as logger:
        logger.log({"loss": 0.5}, 200)
        logger.log({"val/by epoch": 1}, 2)
    assert lines_of(tee.text)[1:3] == ["step 200 loss 0.5", "step 2 val/by epoch 1"]
    assert lines_of(tee.text)[3].startswith("Finished at step 200 ")


def test_an_iteration_that_never_ended_is_not_counted(folder):
    trainer, stream = echo(), io.StringIO()
    trainer.add_event_handler(Events.ITERATION_STARTED(once=7), trainer.terminate)
    with setup_tracking(folder, trainer, trackers=[ConsoleTracker(stream)]):
        trainer.run([1.0] * 20)
    assert lines_of(stream.getvalue())[1].startswith("train epoch 1/1 iter 6/20 loss 1 ")


def twice_into_one_log(folder):
    with (folder.parent / "log").open("w") as sys.stdout:
        sys.stderr = sys.stdout
        for _ in range(2):
            with TrackerLogger(folder, ["tensorboard", "jsonl", "console"]) as logger:
                logger.log({"loss": 1}, 1)
                logger.log({"loss": 1}, 2)
        sys.stdout = sys.stderr = sys.__stderr__


def test_a_notice_in_a_log_file_has_the_time_and_comes_before_the_outcome(folder):
    assert in_process(twice_into_one_log, folder) == 0
    *lines, last = lines_of((folder.parent / "log").read_text())
    assert sum("The earlier run" in line for line in lines) == 1
    assert last.startswith("Finished")


def test_a_narrow_bar_shows_the_loss(train, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    assert re.search(r"100/100 .* ce 0.5", train(Terminal()))


def test_a_closed_stream_is_no_terminal():
    stream = io.StringIO()
    stream.close()
    assert watched_width(stream) is None
