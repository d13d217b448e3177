import io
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
from ignite_trackers.core.record import Progress
from ignite_trackers.runs.cli import main
from tests.support.engines import echo


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def train(tmp_path, clock):
    def run(stream, resume_at=0):
        trainer = Engine(lambda engine, batch: clock.spend(0.75) or {"loss_dict": {"ce": 0.5}})
        evaluator = Engine(lambda engine, batch: clock.spend(50) or {"metrics_dict": {"accuracy": 0.9}})
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        optimizer = torch.optim.SGD([torch.zeros(1)], 2.5e-8)
        if resume_at:
            trainer.load_state_dict({"iteration": resume_at, "epoch_length": 50, "max_epochs": 2})
        with setup_tracking(tmp_path, trainer, optimizer, evaluator, 5, trackers=[ConsoleTracker(stream)]):
            trainer.run(clock.loader(0.25, [torch.zeros(8)] * 50), max_epochs=2, epoch_length=50)
        return stream.getvalue()

    return run


def test_plain_lines_when_redirected(train):
    output = train(io.StringIO())
    lines = output.splitlines()
    assert "\r" not in output
    assert lines[0].startswith("train  epoch 1/2  iter 5/100  ce 0.5  lr 2.5e-08  step time 750 ms  data 250 ms  ")
    assert lines[0].endswith("/s  eta 0:01:35")
    assert lines[10] == "val  step 50  accuracy 0.9"
    assert lines[14].endswith("eta 0:00:51")  # 70 iterations and one validation took 120 s, and 30 are left.


def test_the_eta_after_a_resume_counts_only_what_ran_since(train):
    assert train(io.StringIO(), resume_at=90).splitlines()[0].endswith("eta 0:00:05")


def test_a_bar_on_a_terminal(train):
    output = train(Terminal())
    assert "100/100" in output.split("\r")[-1]
    assert "iter 5/100" not in output
    assert output.count("accuracy 0.9\n") == 2


def test_users_text_cannot_steer_the_terminal_and_media_are_mentioned_once(tmp_path):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with TrackerLogger(tmp_path / "run", [ConsoleTracker(stream)]) as logger:
        logger.log({"\x1b[2J损": 1, "note": "a\nb", "image": Image(torch.ones(2, 2))}, 1)
        logger.log({"image": Image(torch.ones(2, 2))}, 2)
    assert stream.buffer.getvalue().decode().splitlines() == [
        r"step 1  \x1b[2J\u635f 1  note 'a\nb'",
        "(image: the console can't show this or any other image)",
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
    line = "train  epoch 1  iter 1  peak 1.5 GiB"
    assert stream.getvalue().splitlines() == [line, line, "TensorBoard is at http://127.0.0.1:1/", line]


def test_a_line_has_the_step_too_where_that_is_not_the_iteration(tmp_path):
    trainer, stream = echo(), io.StringIO()
    options = {"trackers": [ConsoleTracker(stream)], "global_step_transform": lambda e, _: e.state.iteration // 4}
    with setup_tracking(tmp_path, trainer, log_every_iters=8, **options):
        trainer.run([1] * 8)
    assert stream.getvalue().startswith("train  epoch 1/1  iter 8/8  step 2  loss 1")


def test_a_run_of_unknown_length(tmp_path):
    trainer, stream = echo(), Terminal()
    with setup_tracking(tmp_path, trainer, log_every_iters=1, trackers=[ConsoleTracker(stream)]):
        trainer.run(iter([1, 2]))
    assert "loss 2" in stream.getvalue()


def test_odd_keys_on_the_console(tmp_path):
    with TrackerLogger(tmp_path, [ConsoleTracker(stream := io.StringIO())]) as logger:
        logger.log({"acc@1(%)": 1, "val/a b": 2, "损失": 3}, 1)
    assert stream.getvalue() == "step 1  acc@1(%) 1  val/a b 2  损失 3\n"
