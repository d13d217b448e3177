import gc
import math
import random
import weakref
from decimal import Decimal

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import TerminateOnNan, global_step_from_engine
from ignite.handlers.base_logger import BaseLogger
from ignite.metrics import Metric

from ignite_trackers import (
    DistributedReducer,
    Image,
    MetricLoggingHandler,
    VisualizationHandler,
)
from tests.support.engines import echo, our_warnings

ITERATION = Events.ITERATION_COMPLETED


@pytest.fixture
def log(logger, written):
    def run_and_read(*outputs, event=ITERATION, **options):
        engine = echo()
        logger.attach(engine, MetricLoggingHandler("train", **options), event)
        engine.run(list(outputs))
        return written()

    return run_and_read


def sgd(*groups):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], **group} for group in groups], lr=0.5)


def test_each_source_has_its_key_and_all_share_one_event(log):
    output = {"loss_dict": {"a": 1.0}, "metrics_dict": {"b": 2.0}, "timings_dict": {"c": 3.0}}
    run = log(output, optimizer=sgd({}, {"name": "head", "lr": 0.25}))
    expected = {"loss-train/a": 1, "metrics-train/b": 2, "timing-train/c": 3, "lr-train/0": 0.5, "lr-train/head": 0.25}
    assert run.last_scalars() == expected
    assert [event.step for event in run.events] == [1]


def test_positional_flags_switch_sections_off(logger, written):
    engine = echo()
    logger.attach(engine, MetricLoggingHandler("t", None, False, True, False, lambda e, event: 7), ITERATION)
    engine.run([{"loss_dict": {"a": 1}, "metrics_dict": {"b": 2}, "timings_dict": {"c": 3}}])
    run = written()
    assert run.keys() == {"metrics-t/b"}
    assert run.scalars("metrics-t/b") == [(7, 2)]


def test_learning_rates_of_several_optimizers(log):
    twins = sgd({"name": "x"}, {"name": "x", "lr": 2})
    run = log(None, optimizer={"g": sgd({"lr": 2.5e-8}), "d": sgd({"lr": torch.tensor(0.125)}), "t": twins})
    assert run.last_scalars("lr-train/") == {"g/0": np.float32(2.5e-8), "d/0": 0.125, "t/x": 0.5, "t/x-1": 2}


def test_every_kind_of_scalar(log):
    ones = {
        "float": 1.0,
        "bool": True,
        "grad": torch.ones((), requires_grad=True) * 1,
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "bf16": torch.ones((), dtype=torch.bfloat16),
        "fp16": torch.ones((), dtype=torch.float16),
        "fp8": torch.ones(()).to(torch.float8_e4m3fn),
        "torch_bool": torch.tensor(True),
        "np32": np.float32(1),
        "np_bool": np.bool_(True),
        "array": np.array(1),
        "(1,)": torch.ones(1),
        "(1, 1)": np.ones((1, 1)),
        "list": [1],
        "decimal": Decimal(1),
    }
    run = log({"loss_dict": {**ones, "zero": 0, "skipped": None}})
    assert run.last_scalars("loss-train/") == {**dict.fromkeys(ones, 1), "zero": 0}


def test_nan_and_infinity_are_written(log):
    scalars = log({"loss_dict": {"a": math.nan, "b": -math.inf, "c": 1e300}}).last_scalars("loss-train/")
    assert math.isnan(scalars.pop("a"))
    assert scalars == {"b": -math.inf, "c": math.inf}


@pytest.mark.parametrize(
    ("output", "losses"),
    [
        (torch.tensor(2.0), {"loss": 2}),
        ({"a": 2, "y_pred": torch.ones(4), "name": "x"}, {"a": 2}),
        ({"metrics_dict": {}, "a": 2}, {}),
        ((torch.ones(4, 2), torch.ones(4)), {}),
        ("text", {}),
    ],
)
def test_shapes_of_output(log, output, losses):
    assert log(output).last_scalars() == {f"loss-train/{key}": value for key, value in losses.items()}


def test_output_transform(log):
    assert log((1, 2), output_transform=lambda pair: {"second": pair[1]}).last_scalars() == {"loss-train/second": 2}


def test_a_failing_output_transform_costs_only_the_output(log):
    with our_warnings() as warned:
        run = log(1, 2, output_transform=lambda output: output["x"], optimizer=sgd({}))
    assert len(warned) == 1
    assert "output_transform failed: TypeError" in warned[0]
    assert run.steps("lr-train/0") == [1, 2]


def test_other_entries_of_the_output_are_neither_read_nor_kept(logger):
    class Untouchable(dict):
        def items(self):
            raise AssertionError

    engine, batch = echo(), Untouchable()
    logger.attach(engine, MetricLoggingHandler("train"), ITERATION)
    engine.run([{"loss_dict": {"a": 1}, "output": batch}])
    engine.state.output = engine.state.batch = engine.state.dataloader = None
    reference = weakref.ref(batch)
    del batch
    gc.collect()
    assert reference() is None


def test_keys_flatten_and_stay_as_typed(log):
    odd = {"acc@1(%)": 1, "val/a b": 2, "损失": 3}
    run = log({"loss_dict": {**odd, 7: {8: 4}, "bad\udcff": 5}})
    assert run.last_scalars("loss-train/") == {**odd, "7/8": 4, "bad\\udcff": 5}


def test_the_first_of_two_values_for_a_key_stays(log):
    output = {"loss_dict": {"a": {"b": 1}, "a/b": 2}}
    with our_warnings() as warned:
        run = log(output, output)
    assert run.scalars("loss-train/a/b") == [(1, 1), (2, 1)]
    assert len(warned) == 1
    assert "'loss-train/a/b'" in warned[0]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (torch.tensor(1j), "complex"),
        (1j, "complex"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.tensor(1.0).to_sparse(), "sparse"),
        (torch.ones((), device="meta"), "meta"),
        (object(), "object"),
        (b"bytes", "bytes"),
        (torch.nn.ReLU(), "ReLU"),
    ],
)
def test_a_bad_value_warns_once_and_the_rest_is_written(log, value, named):
    output = {"loss_dict": {"before": 1.0, "bad": value, "after": 2.0}}
    with our_warnings() as warned:
        run = log(output, output)
    assert run.last_scalars("loss-train/") == {"before": 1, "after": 2}
    assert len(warned) == 1
    assert "'loss-train/bad'" in warned[0]
    assert named in warned[0]


def test_arrays_text_and_media(log):
    run = log({"metrics_dict": {"h": torch.arange(10), "t": "hello", "i": Image(torch.ones(4, 5))}})
    assert run.histogram("metrics-train/h").num == 10
    assert run.text("metrics-train/t") == "hello"
    assert run.image("metrics-train/i").tolist() == [[255] * 5] * 4


def test_class_names(log):
    metrics = {"recall": torch.tensor([0.25, 0.5, 1]), "confusion": torch.eye(3), "other": torch.ones(4)}
    run = log({"metrics_dict": metrics}, class_names=["cat", "crane", "crane"])
    assert run.last_scalars("metrics-train/recall/") == {"cat": 0.25, "crane": 0.5, "crane (2)": 1}
    assert run.image("metrics-train/confusion").ndim == 3
    assert run.histogram("metrics-train/other").num == 4


def test_exclude_matches_with_or_without_the_prefix_and_silences_bad_values(log):
    output = {"loss_dict": {"a": 1, "aux_1": 2, "aux_2": object()}, "metrics_dict": {"a": 3, "b": 4}}
    assert log(output, exclude=["aux_*", "metrics-*/a"]).keys() == {"loss-train/a", "metrics-train/b"}


def test_a_mapping_metric_is_logged_once(logger, written):
    class Scores(Metric):
        def reset(self):
            pass

        def update(self, output):
            pass

        def compute(self):
            return {"precision": 0.5, "recall": 0.25}

    engine = echo()
    Scores().attach(engine, "scores")
    engine.state.metrics["own"] = {"a": 1}
    logger.attach(engine, MetricLoggingHandler("val"), Events.COMPLETED)
    engine.run([(torch.ones(2), torch.ones(2))])
    assert written().last_scalars("metrics-val/") == {"precision": 0.5, "recall": 0.25, "own/a": 1}


def test_every_later_handler_sees_the_output(logger, written):
    engine, seen = Engine(lambda engine, batch: {"loss_dict": {"a": torch.tensor(batch)}}), []
    logger.attach(engine, MetricLoggingHandler("one"), ITERATION)
    logger.attach(engine, MetricLoggingHandler("two"), ITERATION)
    logger.attach(engine, VisualizationHandler("v", lambda engine, *_: seen.append(engine.state.output)), ITERATION)
    engine.add_event_handler(ITERATION, TerminateOnNan())
    assert engine.run([1.0, math.nan, 3.0]).iteration == 2
    assert seen[0] == {"loss_dict": {"a": 1}}
    assert written().steps("loss-two/a") == [1, 2]


def test_clear_output(logger, written):
    engine = echo()
    logger.attach(engine, MetricLoggingHandler("train", clear_output=True), ITERATION)
    assert engine.run([1.0]).output is None
    assert written().scalars("loss-train/loss") == [(1, 1)]


def test_an_engine_that_fires_only_epoch_completed(logger, written):
    class Evaluation(Engine):
        def run(self):
            self.state.epoch += 1
            self.state.output = self.state.metrics = {"AP": 0.5}
            self.fire_event(Events.EPOCH_COMPLETED)

    engine = Evaluation(lambda engine, batch: None)
    logger.attach(engine, MetricLoggingHandler("val"), Events.EPOCH_COMPLETED)
    engine.run()
    assert written().last_scalars() == {"metrics-val/AP": 0.5}


def test_the_epoch_time_appears_once_there_is_one(logger, written):
    engine = echo()
    logger.attach(engine, MetricLoggingHandler("train"), ITERATION)
    engine.run([None], max_epochs=2)
    run = written()
    assert run.keys() == {"timing-train/EPOCH_COMPLETED"}
    assert run.steps("timing-train/EPOCH_COMPLETED") == [2]


def test_steps_follow_the_event_or_the_transform(logger, written):
    trainer, evaluator = echo(), echo()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1.0]))
    at_iteration = global_step_from_engine(trainer, ITERATION)
    logger.attach(trainer, MetricLoggingHandler("iteration"), ITERATION(every=2))
    logger.attach(trainer, MetricLoggingHandler("epoch"), Events.EPOCH_COMPLETED)
    logger.attach(evaluator, MetricLoggingHandler("val", global_step_transform=at_iteration), Events.COMPLETED)
    trainer.run([1.0] * 3, max_epochs=2)
    run = written()
    assert [run.steps(f"loss-{tag}/loss") for tag in ("iteration", "epoch", "val")] == [[2, 4, 6], [1, 2], [3, 6]]


@pytest.mark.parametrize("step", [np.int64(5), torch.tensor(5), np.array(5)])
def test_any_integer_is_a_step(log, step):
    assert log(1.0, global_step_transform=lambda engine, event: step).steps("loss-train/loss") == [5]


@pytest.mark.parametrize("step", [5.7, 5.0, torch.tensor(5.0), None, "5", True])
def test_anything_else_as_a_step_warns_and_the_run_goes_on(log, step):
    with our_warnings() as warned:
        run = log(1.0, 2.0, global_step_transform=lambda engine, event: step)
    assert ["global_step_transform must be an integer" in text for text in warned] == [True]
    assert run.steps("loss-train/loss") == ([5, 5] if isinstance(step, float) else [1, 2])


@pytest.mark.parametrize(
    "arguments",
    [
        {"tag": None},
        {"optimizer": "adam"},
        {"optimizer": {"a": 1}},
        {"log_timings": lambda engine, event: 0},
        {"global_step_transform": 3},
        {"output_transform": "loss"},
        {"exclude": [1]},
        {"class_names": "abc"},
    ],
)
def test_wrong_arguments_raise_at_once(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        MetricLoggingHandler(**{"tag": "train", **arguments})


@pytest.mark.parametrize("handler", [MetricLoggingHandler("a"), VisualizationHandler("a", lambda *_: None)])
def test_another_logger_gives_one_warning_and_training_goes_on(handler):
    class Other(BaseLogger):
        _create_output_handler = _create_opt_params_handler = None

    engine = echo()
    DistributedReducer().attach(engine, ITERATION)
    Other().attach(engine, handler, ITERATION)
    with our_warnings() as warned:
        assert engine.run([1, 2]).iteration == 2
    assert ["can't write to Other" in text and "W&B, MLflow" in text for text in warned] == [True]


def test_logging_draws_no_random_numbers(log):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    log({"metrics_dict": {"h": torch.arange(10), "i": Image(torch.ones(4, 5))}})
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()
