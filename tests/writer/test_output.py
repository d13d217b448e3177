"""`capture_output`: what the process prints is kept with the run, and stays off the bar."""

import io
import logging
import random
import re
import subprocess
import sys
import threading

import pytest
from ignite.engine import Engine, Events
from tqdm import tqdm

from ignite_trackers import ConsoleTracker, TrackerLogger, read_run, setup_tracking
from tests.support.engines import echo, our_warnings
from tests.support.tensorboard_server import dashboard
from tests.support.terminal import screen
from tests.support.waiting import eventually


@pytest.mark.parametrize("trackers", ["jsonl", "tensorboard"])
def test_prints_and_logs_are_kept_in_order_and_masked(folder, capsys, trackers):
    log = logging.Logger("made before")
    log.addHandler(logging.StreamHandler())
    trainer = Engine(lambda engine, batch: print("batch", batch) or 1.0)
    print("before")
    with setup_tracking(folder, trainer, trackers=trackers, capture_output=True, config={"api_key": "hunter2hunter2"}):
        trainer.run([1, 2])
        log.error("    \x1b[31mred\x1b[0m <b>`€")
        print("logging in with hunter2hunter2", file=sys.stderr)
        print("10%\r50%\r100%")
        print("no end", end="")
    print("after")
    kept = "batch 1\nbatch 2\n    red <b>`€\nlogging in with ***\n100%\nno end\n"
    assert read_run(folder).output == kept
    printed = capsys.readouterr()
    assert printed.out == "before\nbatch 1\nbatch 2\n10%\r50%\r100%\nno endafter\n"
    assert "hunter2hunter2" in printed.err
    assert not any(b"hunter2" in path.read_bytes() for path in folder.iterdir() if path.is_file())
    assert "ignite_trackers" not in repr(vars(sys.stdout).get("write"))


def test_it_is_off_by_default(folder):
    trainer = Engine(lambda engine, batch: print(batch) or 1.0)
    with setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([1])
    assert read_run(folder).output == ""


def test_it_is_written_while_the_run_goes_on(folder):
    with TrackerLogger(folder, "jsonl", capture_output=True) as logger:
        logger.log({"loss": 1}, 1)
        logger.flush()
        print("alive")
        eventually(lambda: read_run(folder).output == "alive\n")


def test_bars_are_left_out_but_not_what_is_written_above_them(folder):
    with TrackerLogger(folder, "jsonl", capture_output=True):
        for outer in tqdm(range(2), mininterval=0):
            for _ in tqdm(range(3), mininterval=0, leave=False):
                pass
            tqdm.write(f"done {outer}")
    assert read_run(folder).output == "done 0\ndone 1\n"


def test_a_flood_keeps_its_beginning_and_its_end(folder):
    with TrackerLogger(folder, "jsonl", capture_output=True):
        print("x" * 10**6)
        for number in range(10_000):
            print(number, "." * 500)
    output = read_run(folder).output
    lines = output.splitlines()
    assert len(output) < 1.4e6
    assert (lines[0], lines[1].split()[0], lines[-1].split()[0]) == ("x" * 10_000 + "...", "0", "9999")
    left_out = int(re.search(r"\[([\d,]+) lines are left out", output)[1].replace(",", ""))
    assert left_out + sum(line.endswith("." * 500) for line in lines) == 10_000


def test_the_last_words_before_a_crash_stay_after_a_resume(folder):
    for done in (0, 2):
        trainer = Engine(lambda engine, _, done=done: print(done, engine.state.iteration) or 1.0)
        trainer.load_state_dict({"iteration": done, "epoch_length": 4, "max_epochs": 1})
        with setup_tracking(folder, trainer, None, None, 1, trackers="jsonl", capture_output=True):
            trainer.run(range(4))
    # The resume's notice is printed too if some library has given the root logger a handler.
    printed = [line for line in read_run(folder).output.splitlines() if "samples_seen" not in line]
    assert printed == ["0 1", "0 2", "0 3", "0 4", "2 3", "2 4"]


def test_two_loggers_may_close_in_either_order(tmp_path):
    first, second = (TrackerLogger(tmp_path / name, "jsonl", capture_output=True) for name in "ab")
    print("both")
    first.close()
    print("second")
    second.close()
    assert [read_run(tmp_path / name).output for name in "ab"] == ["both\n", "both\nsecond\n"]
    assert "ignite_trackers" not in repr(vars(sys.stdout).get("write"))


def test_a_stream_that_cannot_be_wrapped_costs_one_warning(folder, monkeypatch):
    class Slotted:
        __slots__ = ()
        write = flush = staticmethod(lambda *_: None)

    monkeypatch.setattr(sys, "stdout", Slotted())
    with our_warnings() as warned, TrackerLogger(folder, "jsonl", capture_output=True) as logger:
        logger.log({"loss": 1}, 1)
    assert ["Capturing the output failed" in message for message in warned] == [True]


@pytest.mark.parametrize("seed", range(3))
def test_a_printed_line_never_lands_on_the_bar(folder, monkeypatch, seed):
    terminal, rng, expected = io.StringIO(), random.Random(seed), []
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    log = logging.Logger("of a library")
    log.addHandler(logging.StreamHandler())
    trainer = echo()

    @trainer.on(Events.ITERATION_COMPLETED)
    def say():
        line = f"line {trainer.state.iteration}"
        expected.append(line)
        logger.flush()  # So that the bar has been drawn.
        way = rng.choice(["print", "log", "in parts", "thread"])
        if way == "in parts":
            print(line[:3], end="")
            with tqdm.external_write_mode():  # It clears the bar and draws it again.
                pass
            print(line[3:])
        elif way == "thread":
            thread = threading.Thread(target=print, args=[line])
            thread.start()
            thread.join()
        else:
            (print if way == "print" else log.error)(line)

    trackers = [ConsoleTracker(bar=True), "jsonl"]
    with setup_tracking(folder, trainer, None, None, 1, trackers=trackers, capture_output=True) as logger:
        trainer.run([1] * 30)
    shown = screen(terminal.getvalue())
    assert [line for line in shown if line.startswith("lin")] == expected
    assert sum("epoch" in line for line in shown) == 1
    output = read_run(folder).output
    assert (re.findall(r"(?m)^line \d+$", output), "epoch" in output) == (expected, False)


def test_tensorboard_shows_each_part_as_plain_text(folder):
    with TrackerLogger(folder, "tensorboard", capture_output=True) as logger:
        for line in ("# first <b>", "![second](x.png)"):
            print(line)
            logger.flush()
    with dashboard(folder) as server:

        def texts():
            return [each["text"] for each in server.ask("text/text", run=".", tag="captured output") or ()]

        eventually(lambda: len(texts()) == 2, 60)
        assert [re.sub(r"\s*</?(pre|code)>\s*", "", text) for text in texts()] == [
            "# first &lt;b&gt;",
            "![second](x.png)",
        ]


SCRIPT = """
import logging, sys, threading
import ignite
from ignite_trackers import TrackerLogger

class ToLogging:
    flush = staticmethod(lambda: None)
    write = lambda self, text: text.strip() and logging.warning(text)

logging.basicConfig(format="%(message)s")
sys.stdout = ToLogging()
logger = TrackerLogger(sys.argv[1], "jsonl", capture_output=True)
thread = threading.Thread(target=lambda: [logging.warning("logged") for _ in range(2000)])
thread.start()
for _ in range(2000):
    print("printed")
thread.join()
raise ValueError("the end")
"""


def test_output_that_goes_through_logging_is_kept_once_and_a_crash_keeps_its_traceback(folder):
    ended = subprocess.run([sys.executable, "-c", SCRIPT, folder], capture_output=True, text=True, timeout=120)
    output = read_run(folder).output
    assert (output.count("printed"), output.count("logged")) == (2000, 2000)
    assert ended.stderr.endswith("ValueError: the end\n")
    assert output.endswith("ValueError: the end\n")
