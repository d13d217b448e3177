"""A URL as the run's folder: in memory, and with s3fs against moto."""

import functools
import json
import os
import re
import shlex
import signal
import tempfile
import threading
import uuid

import fsspec
import pytest
import torch
from botocore.loaders import JSONFileLoader
from fsspec.implementations.memory import MemoryFileSystem

from ignite_trackers import Image, JsonlTracker, TrackerError, TrackerLogger, read_run, read_runs, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.core import at_exit
from ignite_trackers.core.threads import wait_until
from ignite_trackers.storage.bucket import Bucket
from ignite_trackers.writer import uploader
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.processes import in_process
from tests.support.servers import serving


@pytest.fixture(scope="module")
def moto():
    with serving("moto.server") as gate, pytest.MonkeyPatch.context() as patch:
        gate.environment = {
            "AWS_ENDPOINT_URL": gate.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
        }
        gate.environment.update(AWS_DEFAULT_REGION="us-east-1", AWS_MAX_ATTEMPTS="1")
        for name, value in gate.environment.items():
            patch.setenv(name, value)
        # Each new session would parse megabytes of JSON about AWS's services again.
        patch.setattr(JSONFileLoader, "load_file", staticmethod(functools.cache(JSONFileLoader().load_file)))
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("lab")
        yield gate


@pytest.fixture(params=["memory", "s3"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "s3":
        request.getfixturevalue("moto")
    yield f"{request.param}://lab/{uuid.uuid4().hex}/run"
    assert not [path for path in tmp_path.iterdir() if ":" in path.name]


def names(url):
    file_system, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    return [path.removeprefix(root + "/") for path in file_system.find(root)]


def events(url, folder):
    """As TensorBoard reads the bucket's files."""
    fsspec.core.url_to_fs(url, skip_instance_cache=True)[0].get(url + "/", str(folder), recursive=True)
    return EventFiles(folder)


def train(url, done, last, offset=0):
    trainer = echo()
    with setup_tracking(url, trainer, None, None, 2, trackers=["jsonl", "tensorboard"]) as logger:
        trainer.load_state_dict({"iteration": done, "epoch_length": last, "max_epochs": 1})
        trainer.run([offset] * last)
        logger.log({"picture": Image(torch.full((2, 2), offset / 10))}, last)
    return logger


def test_a_new_machine_resumes_from_the_bucket_and_the_commands_work_on_it(url, tmp_path, caplog, capsys):
    with fsspec.open(f"{url}/checkpoint.pt", "wb", skip_instance_cache=True) as file:
        file.write(b"the user's")
    assert train(url, 0, 8, offset=1).log_dir == url
    train(url, 4, 10, offset=2)
    run, expected = read_run(url), [(2, 1), (4, 1), (6, 2), (8, 2), (10, 2)]
    assert run.scalars("loss-train/loss") == events(url, tmp_path / "copy").scalars("loss-train/loss") == expected
    assert (run.status, run.file(run.media["picture"][-1][1]["path"]).read_bytes()[1:4]) == ("finished", b"PNG")
    assert main(["report", url, "--html", str(tmp_path / "page.html")]) == 0
    assert main(["replay", url, "--to", "jsonl", "--out", f"{url}-copy"]) == 0
    assert read_run(f"{url}-copy").scalars("loss-train/loss") == expected
    assert main(shlex.split(caplog.text.rpartition("To undo that: ")[2].splitlines()[0])[1:]) == 0
    assert read_run(url).scalars("loss-train/loss") == [(step, 1) for step in (2, 4, 6, 8)]
    assert "checkpoint.pt" in names(url)


def test_a_fresh_start_keeps_the_earlier_run(url):
    train(url, 0, 4, offset=1)
    train(url, 0, 2, offset=2)
    earlier = read_run(f"{url}/earlier-1")
    assert (read_run(url).scalars("loss-train/loss"), earlier.scalars("loss-train/loss")) == (
        [(2, 2)],
        [(2, 1), (4, 1)],
    )
    assert earlier.file(earlier.media["picture"][0][1]["path"]).exists()
    assert len([name for name in names(url) if name.startswith("events")]) == 1


def test_a_run_is_readable_while_it_grows_and_its_segments_stay_few(tmp_path):
    url = f"memory://lab/{uuid.uuid4().hex}"
    with TrackerLogger(url) as logger:
        for step in range(100):
            logger.log({"a": step}, step)
            logger.flush()
        assert 1 < len([name for name in names(url) if name.startswith("metrics")]) <= 33
        expected = [(step, step) for step in range(100)]
        assert (read_run(url).scalars("a"), read_run(url).status) == (expected, "running")
        assert events(url, tmp_path / "copy").scalars("a") == expected
    assert [name for name in names(url) if name.startswith("metrics")] == ["metrics.jsonl"]


def test_a_scoring_job_and_a_second_job_lose_nothing(url):
    with TrackerLogger(url, "jsonl") as logger:
        logger.log({"loss": 1}, 1)
        logger.flush()
        at_exit.forget(logger)  # As if it were in another process, which a new logger can't close.
        with TrackerLogger(url, "jsonl", on_existing="append") as scorer:
            scorer.log({"acc": 1}, 1)
        with our_warnings() as warned, TrackerLogger(url, "jsonl") as second:
            second.log({"loss": 7}, 1)
        logger.log({"loss": 2}, 2)
    run = read_run(url)
    assert (run.scalars("loss"), run.scalars("acc"), len(warned)) == ([(1, 1), (2, 2)], [(1, 1)], 1)
    assert read_run(second.log_dir).scalars("loss") == [(1, 7)]


@pytest.mark.parametrize("is_url", [False, True])
def test_a_strict_logger_that_finds_the_folder_busy_leaves_nothing_behind(folder, is_url):
    place = f"memory://lab/{uuid.uuid4().hex}" if is_url else folder
    with TrackerLogger(place, "jsonl") as logger:
        logger.log({"loss": 1}, 1)
        logger.flush()
        at_exit.forget(logger)
        uploaders = [thread for thread in threading.enumerate() if "uploader" in thread.name]
        with pytest.raises(TrackerError, match="job-2") as kept:  # A notebook keeps the traceback too.
            TrackerLogger(place, "jsonl", strict=True)
        assert {thread for thread in threading.enumerate() if "uploader" in thread.name} <= set(uploaders)
        with pytest.raises(TrackerError, match=re.escape(str(kept.value))):
            TrackerLogger(place, "jsonl", strict=True)
        logger.log({"loss": 2}, 2)
    assert (read_run(place).status, read_run(place).scalars("loss")) == ("finished", [(1, 1), (2, 2)])


def test_a_job_that_another_machine_displaces_goes_on_beside_it(monkeypatch):
    url = f"memory://lab/{uuid.uuid4().hex}"
    monkeypatch.setattr(uploader.Uploader, "_runs_on_this_machine", lambda _: False)
    with our_warnings() as warned, TrackerLogger(url, "jsonl") as logger:
        logger.log({"loss": 1}, 1)
        logger.flush()
        at_exit.forget(logger)
        with TrackerLogger(url, "jsonl", on_existing="new") as second:
            second.log({"loss": 7}, 1)
        logger.log({"loss": 2}, 2)
    assert read_run(url).scalars("loss") == [(1, 7)]
    assert read_run(re.search(r"memory://\S+/job-\w+", warned[0])[0]).scalars("loss") == [(1, 1), (2, 2)]


def killed(url, environment):
    os.environ.update(environment)
    uploader.SECONDS_BETWEEN_UPLOADS = 0.5
    logger = TrackerLogger(url)  # One that is collected would close.
    logger.log({"a": 1}, 1)
    wait_until(lambda: "metrics.jsonl" in names(url) and (run := read_run(url)).keys() and run.status == "running", 120)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_has_uploaded_without_being_asked(moto, tmp_path):
    url = f"s3://lab/{uuid.uuid4().hex}"
    assert in_process(killed, url, {**moto.environment, "TMPDIR": str(tmp_path)}, deadline=150) == -signal.SIGKILL
    assert (read_run(url).scalars("a"), read_run(url).status) == ([(1, 1)], "killed")


def test_the_upload_catches_up_after_an_outage(moto):
    url = f"s3://lab/{uuid.uuid4().hex}"
    with our_warnings() as warned, TrackerLogger(url, tracker_timeout=60) as logger:
        for step in range(3):
            logger.log({"a": step}, step)
            logger.flush()
            [moto.close, moto.open, tuple][step]()
    assert read_run(url).scalars("a") == [(0, 0), (1, 1), (2, 2)]
    assert [f"The upload to {url} failed" in text for text in warned] == [True]


def test_what_is_wrong_with_a_url_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="gcsfs"):
        TrackerLogger("gs://lab/run")
    with pytest.raises(ValueError, match="pathlib"):
        TrackerLogger(type(tmp_path)("s3://lab/run"))
    with pytest.raises(ValueError, match="local or mounted"):
        JsonlTracker("s3://lab/run")
    with pytest.raises(FileNotFoundError, match="no run at memory://nothing"):
        read_run("memory://nothing")
    assert list(tmp_path.iterdir()) == []


def test_a_url_that_cant_be_opened_leaves_the_working_logger_as_it_is(tmp_path):
    trainer = echo()
    with setup_tracking(tmp_path, trainer, log_every_iters=1, trackers="jsonl"):
        with pytest.raises(ModuleNotFoundError, match="gcsfs"):
            setup_tracking("gs://lab/run", trainer)
        trainer.run([1.0, 2.0])
    assert read_run(tmp_path).scalars("loss-train/loss") == [(1, 1), (2, 2)]


def test_the_commands_for_many_runs_take_a_url(capsys):
    def printed(*arguments):
        assert main(list(arguments)) == 0
        return capsys.readouterr().out

    url = f"memory://lab/{uuid.uuid4().hex}"
    for name, loss in (("a", 0.75), ("b", 0.25)):
        with TrackerLogger(f"{url}/{name}", "jsonl") as logger:
            logger.log({"loss": loss}, 1)
    assert read_runs(f"{url}/*").table()["loss"].tolist() == [0.75, 0.25]
    assert [row["values"]["loss"] for row in json.loads(printed("ls", url, "--json"))] == [0.75, 0.25]
    assert [row["mean"] for row in json.loads(printed("compare", url, "--by", "loss", "--json"))] == [0.25, 0.75]
    assert printed("export", url).splitlines()[1:] == ["a,finished,1,0.75", "b,finished,1,0.25"]
    assert "0.25" in printed("watch", f"{url}/b")


@pytest.fixture
def s3(moto, tmp_path, monkeypatch):
    """A URL. What the gate refuses, and a local copy that is kept, last for one test."""
    monkeypatch.setattr(moto, "refuses", moto.refuses)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return f"s3://lab/{uuid.uuid4().hex}/run"


def with_pictures(url, count):
    with TrackerLogger(url, "jsonl", tracker_timeout=90) as logger:
        for step in range(1, count + 1):
            logger.log({"loss": 1, "picture": Image(torch.full((2, 2), step / 100))}, step)
        return logger.state_dict()


def stored_pictures(url):
    run = read_run(url)
    return [step for step, entry in run.media["picture"] if run.file(entry["path"]).read_bytes()[1:4] == b"PNG"]


def test_a_resume_asks_for_no_stored_picture(moto, s3):
    state = with_pictures(s3, 20)
    moto.requests.clear()
    with TrackerLogger(s3, "jsonl", tracker_timeout=90) as logger:
        logger.load_state_dict(state)
        assert 0 < len(moto.requests) < 10
        logger.log({"loss": 2}, 21)
    assert [request for request in moto.requests if ".png" in request] == []
    assert stored_pictures(s3) == list(range(1, 21))


def test_pictures_that_were_not_fetched_follow_their_run_aside_and_back():
    url = f"memory://lab/{uuid.uuid4().hex}"
    state = with_pictures(url, 3)
    fsspec.filesystem("memory").pipe_file(f"{url}/media/users_1_0123456789ab.png", b"the user's")
    with_pictures(url, 1)  # Its picture has the name of one that moves.
    assert (stored_pictures(url), stored_pictures(f"{url}/earlier-1")) == ([1], [1, 2, 3])
    assert len([name for name in names(url) if name.startswith("media/")]) == 2
    with TrackerLogger(url, "jsonl") as logger:
        logger.load_state_dict(state)
        logger.log({"loss": 2}, 4)
        logger.log({"loss": 2}, 5)
    assert (stored_pictures(url), stored_pictures(f"{url}/earlier-2")) == ([1, 2, 3], [1])
    assert [name for name in names(url) if "earlier-1" in name or "users" in name] == ["media/users_1_0123456789ab.png"]


def test_a_run_that_comes_back_while_its_pictures_are_fetched_has_them_all(monkeypatch):
    url = f"memory://lab/{uuid.uuid4().hex}"
    state = with_pictures(url, 3)
    read, is_fetching, is_back = Bucket.read, threading.Event(), threading.Event()

    def read_when_it_is_back(bucket, name):
        if name.endswith(".png"):
            is_fetching.set()
            is_back.wait(90)
        return read(bucket, name)

    monkeypatch.setattr(Bucket, "read", read_when_it_is_back)
    monkeypatch.setattr(uploader, "SECONDS_BETWEEN_UPLOADS", 0.05)
    trainer = echo()
    with setup_tracking(url, trainer, None, None, 1, trackers="jsonl") as logger:
        trainer.run([1, 1])  # A trial, which moves the stored run aside.
        assert is_fetching.wait(90)
        with monkeypatch.context() as patch:
            patch.setattr(uploader.Uploader, "flush", lambda *_: True)
            logger.load_state_dict(state)
            trainer.load_state_dict({"iteration": 3, "epoch_length": 5, "max_epochs": 1})
            trainer.run([2] * 5)
            logger.flush()
        is_back.set()
    assert stored_pictures(url) == [1, 2, 3]


def test_a_job_that_is_displaced_takes_the_earlier_pictures_along():
    url = f"memory://lab/{uuid.uuid4().hex}"
    state = with_pictures(url, 2)
    with our_warnings() as warned, TrackerLogger(url, "jsonl") as logger:
        logger.load_state_dict(state)
        logger.log({"loss": 2}, 3)
        logger.flush()
        fsspec.filesystem("memory").pipe_file(f"{url}/.ignite_trackers.writer", b"another")
        logger.log({"loss": 2}, 4)
    assert stored_pictures(re.search(r"memory://\S+/job-\w+", warned[0])[0]) == stored_pictures(url) == [1, 2]


def log_in_segments(url, value, steps):
    """With a timeout that no test would outlast, so that `close` must end by itself."""
    with our_warnings() as warned, TrackerLogger(url, ["jsonl", "tensorboard"], tracker_timeout=3600) as logger:
        for step in steps:
            logger.log({"a": value}, step)
            logger.flush()
    return warned


def test_a_bucket_that_refuses_deletes_has_each_point_once(moto, s3, tmp_path, caplog):
    moto.refuses = lambda request: request.startswith("DELETE")
    assert log_in_segments(s3, 1, [1, 2, 3, 4]) == []
    assert caplog.text.count("refused a delete") == 1
    assert log_in_segments(s3, 2, [3, 4, 5]) == []
    resumed = [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert read_run(s3).scalars("a") == events(s3, tmp_path / "copy").scalars("a") == resumed
    assert log_in_segments(s3, 3, [1, 2]) == []
    assert (read_run(s3).scalars("a"), read_run(f"{s3}/earlier-1").scalars("a")) == ([(1, 3), (2, 3)], resumed)


def test_a_bucket_that_refuses_uploads_closes_and_the_local_copy_stays(moto, s3, tmp_path):
    moto.refuses = lambda request: request.startswith("PUT")
    failed, cut_off = log_in_segments(s3, 1, [1, 2])
    (kept,) = tmp_path.glob("ignite-trackers-*")
    assert ("Access Denied" in failed, str(kept) in cut_off) == (True, True)
    assert read_run(kept / "run").scalars("a") == [(1, 1), (2, 1)]


def test_a_bucket_that_refuses_to_overwrite_gets_every_point(moto, s3):
    moto.refuses = lambda request: (
        request.startswith("DELETE") or (request[0] == "P" and moto.requests.count(request) > 1)
    )
    assert "Access Denied" in log_in_segments(s3, 1, [1, 2, 3])[0]
    assert read_run(s3).scalars("a") == [(1, 1), (2, 1), (3, 1)]


def test_a_bucket_that_lists_only_the_runs_own_prefix_is_enough(moto, s3):
    moto.refuses = lambda request: "list-type" in request and "%2Frun%2F" not in request
    assert log_in_segments(s3, 1, [1]) == []
    assert read_run(s3).scalars("a") == [(1, 1)]


def is_a_read(request):
    return request.startswith("GET") and "list-type" not in request


def test_a_bucket_that_refuses_reads_takes_a_new_run(moto, s3):
    moto.refuses = is_a_read
    assert log_in_segments(s3, 1, [1, 2, 3]) == []
    moto.refuses = lambda request: False
    assert read_run(s3).scalars("a") == [(1, 1), (2, 1), (3, 1)]


class Unreachable(MemoryFileSystem):
    """Like those of SFTP and HDFS, it finds files by walking through folders."""

    protocol = "unreachable"
    find = fsspec.AbstractFileSystem.find

    def ls(self, path, detail=True, **options):
        raise ConnectionError("The connection was lost")


@pytest.mark.parametrize("fault", ["no answer", "no such bucket", "no listing", "no reading", "with folders"])
def test_a_bucket_that_cant_be_read_leaves_the_working_logger_as_it_is(moto, s3, folder, monkeypatch, fault):
    url = {"no such bucket": "s3://missing/run", "with folders": "unreachable://lab/run"}.get(fault, s3)
    fsspec.register_implementation("unreachable", Unreachable, clobber=True)
    if fault == "no answer":
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    elif fault == "no listing":
        moto.refuses = lambda request: "list-type" in request
    elif fault == "no reading":
        with_pictures(url, 1)
        moto.refuses = is_a_read
    trainer = echo()
    with setup_tracking(folder, trainer, log_every_iters=1, trackers="jsonl"):
        with pytest.raises(OSError, match="can't be read"):
            setup_tracking(url, trainer)
        trainer.run([1.0, 2.0])
    assert read_run(folder).scalars("loss-train/loss") == [(1, 1), (2, 2)]
