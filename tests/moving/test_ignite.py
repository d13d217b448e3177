"""Programs that were written for Ignite's own loggers."""

import io

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import OutputHandler

from ignite_trackers import (
    ConsoleTracker,
    DistributedReducer,
    LoopEngine,
    MetricLoggingHandler,
    TensorboardTracker,
    TrackerLogger,
    TrackerWarning,
    read_run,
    record_loss,
    setup_tracking,
)
from tests.support.engines import echo


def with_metrics(**metrics):
    engine = echo()
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.state.metrics.update(metrics))
    return engine


def test_the_keywords_of_setup_tb_logging(tmp_path, caplog):
    trainer = with_metrics(kept=1, dropped=2)
    evaluators = {"train": with_metrics(kept=3, chosen=4), "test": with_metrics(kept=5, chosen={"inner": 6})}
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: [each.run([9.0]) for each in evaluators.values()])
    names = {"trainer_metric_names": ["kept"], "evaluator_metric_names": ["chosen"]}
    options = {"flush_secs": 1, "max_queue": 5, "comment": "", "filename_suffix": ".mine", "purge_step": None}
    with setup_tracking(tmp_path, trainer, None, evaluators, 2, local_evaluators=["train"], **names, **options):
        trainer.run([1.0, 2.0])
    run = read_run(tmp_path)
    assert {key: run.scalars(key) for key in run.keys() if key.startswith(("loss", "metrics"))} == {  # noqa: SIM118
        "loss-train/loss": [(2, 1.5)],
        "metrics-train/kept": [(2, 1)],
        "loss-train_eval/loss": [(2, 9)],
        "metrics-train_eval/chosen": [(2, 4)],
        "loss-test/loss": [(2, 9)],
        "metrics-test/chosen/inner": [(2, 6)],
    }
    assert list(tmp_path.glob("events.*.mine"))
    assert caplog.text.count("is logged as 'train_eval'") == 1


def test_a_metric_name_that_the_engine_lacks_is_said_once(tmp_path):
    trainer = with_metrics(accuracy=1)
    with (
        pytest.warns(TrackerWarning, match=r"no metric 'acuracy'.*\['accuracy'\]") as warned,
        setup_tracking(tmp_path, trainer, log_every_iters=1, trainer_metric_names=["acuracy"]),
    ):
        trainer.run([1.0], max_epochs=3)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"flush_sec": 1},
        {"trainer_metric_names": "loss"},
        {"purge_step": 1.5},
        {"serve": {"logdir": "x"}},
        {"trackers": [TensorboardTracker()], "filename_suffix": "x"},
    ],
)
def test_a_wrong_keyword_raises_and_makes_no_folder(folder, wrong):
    with pytest.raises(TypeError):
        setup_tracking(folder, echo(), **wrong)
    assert not folder.exists()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["ours", "ignite's", "a method"])
@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED(every=2)])
def test_the_engine_finds_and_removes_an_attached_handler(folder, kind, event, rank):
    engine, theirs = echo(), OutputHandler("train", output_transform=lambda loss: loss)
    ours = MetricLoggingHandler("train", log_timings=False)
    handler = {"ours": lambda: ours, "ignite's": lambda: theirs, "a method": lambda: theirs.__call__}[kind]
    DistributedReducer().attach(engine, event)
    with TrackerLogger(folder, rank=rank) as logger:
        logger.attach(engine, handler(), event)
        assert engine.has_event_handler(handler(), event)
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: engine.remove_event_handler(handler(), event))
        engine.run([1.0, 2.0], max_epochs=2)
        assert not engine.has_event_handler(handler())
    assert rank or read_run(folder).last_step == 2


@pytest.mark.parametrize("first_off", ["ours", "theirs"])
@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED(every=1)])
def test_a_handler_that_is_also_on_the_engine_by_itself_is_removed_alone(folder, event, first_off):
    engine, calls = echo(), []

    def handler(engine, logger, event):
        calls.append("ours" if logger else "theirs")

    with TrackerLogger(folder, "jsonl") as logger:
        handles = {"theirs": engine.add_event_handler(event, handler, None, None)}
        handles["ours"] = logger.attach(engine, handler, event)
        handles.pop(first_off).remove()
        engine.run([1])
    assert calls == list(handles)


def test_none_for_metric_names_logs_no_metric(folder):
    trainer = with_metrics(dropped=1)
    with setup_tracking(folder, trainer, trainer_metric_names=None):
        trainer.run([1.0])
    assert [key for key in read_run(folder).keys() if key.startswith(("loss", "metrics"))] == ["loss-train/loss"]  # noqa: SIM118


def steps_in(folder):
    run = read_run(folder)
    return {step for key in run.keys() for step, _ in run.scalars(key)}  # noqa: SIM118


@pytest.mark.parametrize(("every", "transform", "steps"), [(4, None, {4, 6}), (3, None, {3, 6}), (4, 10, {40, 60})])
@pytest.mark.parametrize("ending", ["terminate", "error", "loop"])
def test_an_iteration_whose_step_never_ended_gets_no_point(folder, ending, every, transform, steps):
    trainer = LoopEngine() if ending == "loop" else Engine(lambda engine, batch: 1 / (7 - engine.state.iteration))
    evaluator = echo()
    if ending != "error":
        trainer.add_event_handler(Events.ITERATION_STARTED(once=7), trainer.terminate)
    trainer.add_event_handler(Events.COMPLETED, lambda: evaluator.run([1.0]))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    options = {"global_step_transform": transform and (lambda engine, _: engine.state.iteration * transform)}
    try:
        with setup_tracking(folder, trainer, optimizer, evaluator, every, **options):
            if ending == "loop":
                for _ in trainer.batches(range(9)):
                    record_loss("loss", 1.0)
            else:
                trainer.run(range(9))
    except ZeroDivisionError:
        assert ending == "error"
    assert (trainer.state.iteration, steps_in(folder)) == (7, steps)


@pytest.mark.parametrize(("left_out", "last"), [([3], (7, 12)), ([3, 4, 5], (9, 12)), ([1, 2], (6, 8))])
def test_epochs_that_end_as_an_iteration_begins_keep_the_count_of_samples(folder, left_out, last):
    trainer = Engine(lambda engine, batch: 1.0)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=left_out), trainer.terminate_epoch)
    with setup_tracking(folder, trainer):
        trainer.run([torch.zeros(2)] * 4, max_epochs=len(left_out) + 1)
    assert read_run(folder).scalars("throughput-train/samples_seen") == [last]


def test_a_run_that_goes_on_after_terminate_keeps_the_count_of_samples(folder):
    trainer = Engine(lambda engine, batch: 1.0)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), trainer.terminate)
    with setup_tracking(folder, trainer):
        for _ in range(2):
            trainer.run([torch.zeros(2)] * 4, max_epochs=2)
    step, seen = read_run(folder).scalars("throughput-train/samples_seen")[-1]
    assert (step, seen) == (trainer.state.iteration, 2 * (step - 1))


@pytest.mark.parametrize("is_loop", [False, True])
def test_the_eta_follows_epochs_that_are_cut_short(folder, clock, is_loop):
    trainer = LoopEngine() if is_loop else Engine(lambda engine, batch: clock.spend(1) or 1.0)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=10), trainer.terminate_epoch)
    with setup_tracking(folder, trainer, log_every_iters=5, trackers=[ConsoleTracker(stream := io.StringIO())]):
        if is_loop:
            for _ in trainer.epochs(3):
                for _ in trainer.batches(range(1000)):
                    record_loss("loss", clock.spend(1) or 1.0)
        else:
            trainer.run(range(1000), max_epochs=3)
    etas = ["0:49:55", "0:00:20", "0:00:15", "0:00:10", "0:00:05", "0:00:00"]
    assert [line.split("eta ")[1] for line in stream.getvalue().splitlines() if " eta " in line] == etas
    assert "iter 30/30" in stream.getvalue()
