"""Damages a stored run at random. For a long search: python -m tests.runs.damage FIRST_SEED LAST_SEED"""

import contextlib
import io
import json
import math
import random
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
from ignite.engine import Engine

from ignite_trackers import Histogram, Image, Table, TrackerLogger, read_runs, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.trackers.tensorboard.event_file import Event, framed, frames

TESTS = Path(__file__).parent.parent
# Their bytes never change, so a seed always does the same damage.
STORED = [
    TESTS / "runs/format_1",
    TESTS / "compatibility/release_0_2/plain_loop",
    TESTS / "compatibility/release_0_2/run",
]
DEEP = "nested lists"  # Stands for JSON that is too deep to be made by `json.dumps`.
WRONG = [None, True, 0, -1, 0.5, 5e-324, 2**63 - 1, -(2**63), 10**400, 1.7e308, -1.7e308, math.nan, math.inf, DEEP]
WRONG += ["", "x", "NaN", "\ud800\0\r", [], [None], [[1]], ["x"], {}, {"x": None}, {"\ud800": 1}, {"kind": "file"}]


def store(folder):
    """A run with each kind of line: a resume, settings, media, findings and a failure."""
    for resumes in (False, True):
        trainer = Engine(lambda engine, batch: {"loss": math.nan if batch == 5 else 1 / batch})
        options = {
            "trackers": ["jsonl", "tensorboard"],
            "log_every_iters": 1,
            "config": {"seed": 2, "model": {"sizes": [1]}},
        }
        with contextlib.suppress(ZeroDivisionError), setup_tracking(folder, trainer, **options) as logger:
            if resumes:
                trainer.load_state_dict({"iteration": 2, "epoch_length": 7, "max_epochs": 1})
            trainer.run([1, 2, 3, 4, 5, 6, 7])
            media = {"picture": Image(np.ones((2, 2))), "bins": Histogram([1, 2]), "table": Table({"a": [1]})}
            logger.log({"val/loss": 2, "text": "a", **media}, 7)
            logger.log_file(__file__)
            _ = 1 / (not resumes)


def changed_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 3, 20])):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.choice([0, 1, 1, 1, 30])] = draw.choice([draw.randbytes(1), b"\0", b"9", b"-", b"\n"])
    return bytes(data)


def cut(data, draw):
    at = draw.randrange(len(data) + 1)
    return draw.choice([data[:at], data[:at], data[at:], data[:at] + bytes(100), data[:at] + data, b""])


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def wrong_types(data, draw):
    """Each name of a field is as likely as any other, however often it occurs."""
    documents = list(map(json.loads, data.splitlines() if data.startswith(b'{"format":1') else [data]))
    by_name = {}
    for container, key in places_in(documents):
        by_name.setdefault(key if isinstance(key, str) else "", []).append((container, key))
    for _ in range(draw.choice([1, 1, 4])):
        container, key = draw.choice(draw.choice(list(by_name.values())))
        if isinstance(container, dict) and draw.random() < 0.15:
            container[draw.choice(["", "\ud800\0", "step", "x/y"])] = container.pop(key, None)
        else:
            container[key] = draw.choice(WRONG)
    depth = draw.choice([400, 900, 5000])
    text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in documents)
    return text.replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()


def wrong_events(data, draw):
    """Their checksums are right."""
    events = [event for _, _, event in frames(data)]
    for index in draw.choices(range(len(events)), k=3):
        events[index] = changed_bytes(events[index], draw)
    event = Event(wall_time=draw.choice([math.nan, math.inf, -1e308, 1e308]), step=draw.choice([2**63 - 1, -(2**63)]))
    odd = draw.choice([math.nan, math.inf, 1e308, -1])
    contents = [
        {"simple_value": odd},
        {"histo": {"min": 1, "bucket": [odd], "bucket_limit": [odd, 1]}},
        {"tensor": {"dtype": 19, "half_val": [-1]}},
        {"tensor": {"string_val": [b"x"] * 3}, "metadata": {"plugin_data": {"plugin_name": "images"}}},
        {"metadata": {"plugin_data": {"plugin_name": "hparams", "content": b"\xff"}}},
    ]
    event.summary.value.add(tag=draw.choice(["val/loss", "loss-train/loss", ""]), **draw.choice(contents))
    events.insert(draw.randrange(len(events) + 1), event.SerializeToString())
    return b"".join(map(framed, events))


def damage(folder, draw):
    names = ["metrics.jsonl", "*tfevents*", ".*.status", "*.json", "*.files"]
    path = draw.choice(draw.choice([paths for name in names if (paths := sorted(folder.glob(name)))]))
    in_its_format = wrong_types
    if "tfevents" in path.name:
        in_its_format = wrong_events
        (folder / "metrics.jsonl").unlink()  # Else the events aren't read.
    path.write_bytes(draw.choice([changed_bytes, cut, in_its_format, in_its_format])(path.read_bytes(), draw))


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert main(list(map(str, arguments))) == 0, err.getvalue()
    # A run that is skipped for an error of the reader's own is a fault of the reader.
    assert "can't be read: " not in err.getvalue(), err.getvalue()
    return out.getvalue()


def try_seed(originals, scratch, seed, with_page=True):
    """Every command must still show the good run, and the damaged one must take more records."""
    draw = random.Random(seed)
    shutil.rmtree(scratch, ignore_errors=True)
    bad = shutil.copytree(draw.choice(originals), scratch / "bad")
    damage(bad, draw)
    with TrackerLogger(scratch / "good", ["jsonl"], config={"seed": 1}) as logger:
        logger.log({"val/loss": 0.125}, 1)
    runs = [bad, scratch / "good"]
    for command, *options in [
        ["ls"],
        ["ls", "--json"],
        ["watch", "--once"],
        ["report", *(["--html", scratch / "page.html"] if with_page else [])],
        ["report", "--json"],
        ["compare", "--by", "val/loss"],
        ["compare", "--by", "val/loss", "--over", "seed", "--unfinished", "--json"],
        ["export"],
        ["export", "--summary"],
    ]:
        assert "good" in printed(command, *runs, *options)
    printed("export", *runs, "-o", scratch / "curves.parquet")
    printed("export", *runs, "--summary", "-o", scratch / "runs.parquet")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read = read_runs(runs)
        assert read.table()["val/loss"].tolist()[-1] == 0.125
        if len(read) == 2:
            printed("watch", bad, "--once")
            read[0].to_pandas()
        with TrackerLogger(
            bad, config={"a": 1}, on_existing=draw.choice(["auto", "append", "new"]), strict=True
        ) as logger:
            logger.log({"val/loss": 1}, 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        store(fresh := Path(temporary, "fresh"))
        for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
            try:
                try_seed([*STORED, fresh, fresh, fresh], Path(temporary, "scratch"), number)
            except Exception:
                print(f"Seed {number}: {traceback.format_exc(-3)}", flush=True)
