"""A URL as the run's folder: in memory, and with s3fs against moto."""

import json
import os
import re
import shlex
import signal
import time
import uuid

import fsspec
import pytest
import torch

from ignite_trackers import Image, JsonlTracker, TrackerLogger, read_run, read_runs, setup_tracking
from ignite_trackers.cli import main
from ignite_trackers.core import at_exit
from ignite_trackers.core.threads import wait_until
from ignite_trackers.writer import uploader
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.processes import in_process
from tests.support.servers import serving

pytestmark = pytest.mark.xdist_group("buckets")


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
    TrackerLogger(url).log({"a": 1}, 1)
    time.sleep(uploader.SECONDS_BETWEEN_UPLOADS)
    wait_until(lambda: any("metrics" in name for name in names(url)), 20)
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_has_uploaded_without_being_asked(moto, tmp_path):
    url = f"s3://lab/{uuid.uuid4().hex}"
    assert in_process(killed, url, {**moto.environment, "TMPDIR": str(tmp_path)}) == -signal.SIGKILL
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
