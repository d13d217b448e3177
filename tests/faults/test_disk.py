import builtins
import errno
import io
import os
import resource
import shutil
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from ignite_trackers import (
    Image,
    JsonlTracker,
    MetricLoggingHandler,
    TensorboardTracker,
    TrackerLogger,
    read_run,
    setup_tracking,
)
from tests.support.engines import echo, our_warnings
from tests.support.events import EventFiles
from tests.support.processes import context, in_process
from tests.support.waiting import eventually


def points(*steps):
    return [(step, step) for step in steps]


def log(logger, steps):
    for step in steps:
        logger.log({"a": step}, step)
    logger.flush()


def fill_the_disk(folder, room_later):
    """A limit on file size makes the system cut one write short and refuse the rest, as a full disk does."""
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with our_warnings() as warned, TrackerLogger(folder) as logger:
        log(logger, range(1, 4))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1001, unlimited))
        log(logger, range(4, 100))
        log(logger, range(100, 200))
        if room_later:
            resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
            log(logger, range(200, 300))
    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert "File too large" in warned[0]
    assert len(warned) == (1 if room_later else 2), warned
    with our_warnings():
        stored = {"TensorboardTracker": EventFiles(folder).scalars("a"), "JsonlTracker": read_run(folder).scalars("a")}
    for name, curve in stored.items():
        assert curve == points(*range(1, (300 if room_later else 200) - logger.missed[name]))
        assert (logger.missed[name] == 0) == room_later


@pytest.mark.parametrize("room_later", [True, False])
def test_a_full_disk(tmp_path, room_later):
    assert in_process(fill_the_disk, tmp_path, room_later) == 0


def test_the_folder_is_deleted(tmp_path):
    folder = tmp_path / "run"
    with our_warnings() as warned, TrackerLogger(folder, config={"lr": 1}) as logger:
        log(logger, [1, 2])
        shutil.rmtree(folder)
        log(logger, [3, 4])
        logger.log({"picture": Image(torch.ones(2, 2))}, 4)
    assert len(warned) == 1
    assert "was deleted" in warned[0]
    run = read_run(folder)
    assert run.scalars("a") == EventFiles(folder).scalars("a") == points(3, 4)
    assert run.file(run.media["picture"][0][1]["path"])


@pytest.mark.parametrize("trackers", [["jsonl", "tensorboard"], ["tensorboard"]])
def test_the_settings_of_a_deleted_folder_are_written_again(tmp_path, trackers):
    folder = tmp_path / "run"
    trainer = echo()
    with (
        our_warnings(),
        setup_tracking(folder, trainer, trackers=trackers, config={"lr": 1}, log_every_iters=1) as logger,
    ):
        trainer.run([1, 2])
        logger.log_config({"depth": 2})
        logger.flush()
        before = read_run(folder)
        folder.rename(tmp_path / "gone")  # At once, so that no heartbeat can come between.
        logger.log({"a": 3}, 3)
        logger.flush()
    run = read_run(folder)
    assert (run.config, run.run_id, run.status) == ({"lr": 1, "depth": 2}, before.run_id, "finished")
    assert run.environment == before.environment
    assert {"config", "environment"} <= EventFiles(folder).keys()
    assert (folder / "config.run.json").exists() == ("jsonl" in trackers)


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(descriptor, operation):
        assert not (tmp_path / "job-2").exists()
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with TrackerLogger(tmp_path) as logger:
        log(logger, [1, 2])
    assert read_run(tmp_path).scalars("a") == points(1, 2)


def count_file_operations(folder):
    trainer, touched = echo(), []
    with setup_tracking(folder, trainer, log_every_iters=1, config={"a": 1}):

        def watch(event, arguments):
            if threading.current_thread() is threading.main_thread() and str(folder) in str(arguments[:1]):
                touched.append(event)

        sys.addaudithook(watch)
        trainer.run([{"loss_dict": {"a": 1}, "metrics_dict": {"b": Image(torch.ones(2, 2))}}] * 20)
        assert touched == []


def test_the_training_thread_never_touches_the_folder(tmp_path):
    for _ in ("an empty folder", "a used one"):
        assert in_process(count_file_operations, tmp_path / "run") == 0


def test_files_can_be_closed_between_writes(tmp_path):
    with TrackerLogger(tmp_path, [JsonlTracker(keep_open=False), TensorboardTracker(keep_open=False)]) as logger:
        for last in (1, 2):
            log(logger, [last])
            still_open = [file.path for file in psutil.Process().open_files() if str(tmp_path) in file.path]
            assert all(path.endswith(".lock") for path in still_open)
            assert read_run(tmp_path).scalars("a") == EventFiles(tmp_path).scalars("a") == points(1, 2)[:last]


def test_records_reach_the_files_with_no_flush(tmp_path):
    with TrackerLogger(tmp_path, [TensorboardTracker(flush_secs=0.3)]) as logger:
        for step in (1, 2):
            logger.log({"a": step}, step)
            eventually(lambda step=step: len(EventFiles(tmp_path).events) == step)


def load_with_forked_workers(folder):
    class Talkative:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with our_warnings() as warned:
                logger.log({"worker": index}, index)
                logger.flush()
                logger.close()
            return len(warned)

    with TrackerLogger(folder) as logger:
        logger.log({"a": 0}, 0)
        warnings = 0
        for step, count in enumerate(DataLoader(Talkative(), num_workers=2, multiprocessing_context="fork"), 1):
            logger.log({"a": step}, step)
            warnings += count.item()
    assert warnings == 2


def test_forked_workers(tmp_path):
    assert in_process(load_with_forked_workers, tmp_path) == 0
    run = read_run(tmp_path)
    assert run.keys() == ["a"]
    assert run.scalars("a") == EventFiles(tmp_path).scalars("a") == points(0, 1, 2, 3, 4)


def job(folder, together):
    together.wait()
    with our_warnings(), TrackerLogger(folder) as logger:
        for step in range(200):
            logger.log({"pid": os.getpid()}, step)
        together.wait()


def test_two_jobs_in_one_folder(tmp_path):
    together = context.Barrier(2)
    jobs = [context.Process(target=job, args=(tmp_path, together)) for _ in range(2)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(60)
    curves = [read_run(folder).scalars("pid") for folder in (tmp_path, tmp_path / "job-2")]
    assert sorted(curves) == sorted([(step, process.pid) for step in range(200)] for process in jobs)


def test_a_second_logger_with_other_trackers_does_not_silence_the_first(tmp_path):
    trainer = echo()
    with our_warnings() as warned, TrackerLogger(tmp_path, ["tensorboard"]) as first:
        first.attach(trainer, MetricLoggingHandler("t"))
        with TrackerLogger(tmp_path, ["jsonl"]) as second:
            second.attach(trainer, MetricLoggingHandler("t"))
            trainer.run([1])
    assert EventFiles(tmp_path).scalars("loss-t/loss") == read_run(second.log_dir).scalars("loss-t/loss") == points(1)
    assert len(warned) == 1


def test_two_open_loggers_of_one_process_lose_nothing(tmp_path):
    with our_warnings() as warned, TrackerLogger(tmp_path) as first, TrackerLogger(tmp_path) as second:
        log(first, [1, 2])
        log(second, [3])
    assert (read_run(first.log_dir).scalars("a"), read_run(tmp_path).scalars("a")) == (points(1, 2), points(3))
    assert "Another logger" in warned[0]


def test_slow_file_operations_do_not_reach_the_step(tmp_path, monkeypatch):
    main, on_main = threading.get_ident(), []

    def slow(owner, name):
        real = getattr(owner, name)

        def slowly(*args, **kwargs):
            on_main.append(name) if threading.get_ident() == main else time.sleep(0.02)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, slowly)

    trainer = echo()
    with setup_tracking(tmp_path, trainer, log_every_iters=1):
        trainer.run([1.0])
        for name in ("write", "fsync", "open", "stat", "fstat", "mkdir", "replace", "scandir", "listdir"):
            slow(os, name)
        slow(builtins, "open"), slow(io, "open")
        trainer.run([{"loss_dict": {"a": 1}, "metrics_dict": {"b": Image(torch.ones(2, 2))}}] * 20)
        monkeypatch.undo()
    assert on_main == []
