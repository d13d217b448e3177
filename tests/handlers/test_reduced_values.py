"""The rules for values hold with a reducer as without one."""

import gc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    add_time_handlers,
    setup_tracking,
)
from tests.support.engines import one_window


def test_every_kind_of_scalar_through_a_reducer(tmp_path):
    dtypes = [torch.bfloat16, torch.float16, torch.uint8, torch.uint16, torch.uint64, torch.float8_e5m2, torch.bool]
    makers = {str(dtype): lambda x, dtype=dtype: torch.tensor(x).to(dtype) for dtype in dtypes}
    makers.update(np32=np.float32, np_bool=np.bool_, long=np.longdouble, array=np.array, fraction=Fraction, int=int)
    makers.update(one=lambda x: torch.full((1, 1), x), grad=lambda x: torch.tensor(x * 1.0, requires_grad=True) * 1)
    scalars, warned = one_window(tmp_path, [{"loss_dict": {k: make(x) for k, make in makers.items()}} for x in (0, 1)])
    assert ({key: scalars[f"loss-t/{key}"] for key in makers}, warned) == (dict.fromkeys(makers, 0.5), [])


def test_bad_values_and_clashes_beside_a_reducer(tmp_path):
    scalars, warned = one_window(tmp_path, [{"loss_dict": {"a": {"b": x}, "a/b": 9, "bad": object()}} for x in (1, 3)])
    assert scalars["loss-t/a/b"] == 2
    assert sorted(text.split("'")[1] for text in warned) == ["loss-t/a/b", "loss-t/bad"]


@pytest.mark.parametrize("reduce", [False, True])
def test_a_clash_of_state_metrics_and_metrics_dict(tmp_path, reduce):
    def prepare(engine):
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: engine.state.metrics.update(a=1))

    scalars, warned = one_window(tmp_path, [{"metrics_dict": {"a": 2}}] * 2, reduce, prepare)
    assert (scalars["metrics-t/a"], len(warned)) == (1, 1)


@pytest.mark.parametrize("reduce", [False, True])
def test_a_clash_of_a_timer_and_timings_dict(tmp_path, reduce):
    scalars, warned = one_window(tmp_path, [{"timings_dict": {"secs_per_iter": 77.0}}] * 2, reduce, add_time_handlers)
    assert (scalars["timing-t/secs_per_iter"] == 77, len(warned)) == (False, 1)


def test_a_reducer_neither_reads_nor_keeps_other_entries(tmp_path):
    class Untouchable(dict):
        def items(self):
            raise AssertionError

    references = []

    def step(engine, _):
        references.append(weakref.ref(batch := Untouchable()))
        references.append(weakref.ref(loss := torch.ones((), requires_grad=True) * 2))
        return {"loss_dict": {"a": loss}, "output": batch}

    trainer = Engine(step)
    with setup_tracking(tmp_path, trainer, trackers=["jsonl"]):
        trainer.run([0] * 5).output = None
        gc.collect()
        assert not any(reference() is not None for reference in references)


def test_flags_and_exclude_beside_a_reducer(tmp_path):
    outputs = [{"loss_dict": {"a": 1}, "metrics_dict": {"b": 2}, "timings_dict": {"c": 3}}] * 2
    assert one_window(tmp_path, outputs, log_loss=False, log_timings=False) == ({"metrics-t/b": 2}, [])
    assert one_window(tmp_path, outputs, log_metrics=False, exclude=["range-*", "c"]) == ({"loss-t/a": 1}, [])


def test_a_function_is_not_called_where_it_is_not_written(tmp_path):
    calls = []
    output = {"metrics_dict": {key: lambda key=key: calls.append(key) for key in ("kept", "excluded")}}
    one_window(
        tmp_path, [{**output, "loss_dict": {"off": lambda: calls.append("off")}}] * 5, exclude="ex*", log_loss=False
    )
    assert calls == ["kept"]


def escaped():
    kept = []
    torch.vmap(lambda x: kept.append(x) or x)(torch.ones(2))
    return kept[0]


@pytest.mark.parametrize("make", [escaped, lambda: torch.empty((), dtype=torch.bits8)], ids=["vmap", "bits8"])
def test_an_unreadable_scalar_costs_only_its_own_key(tmp_path, make):
    scalars, warned = one_window(tmp_path, [{"loss_dict": {"good": 1.0, "bad": make()}}], reduce=False)
    assert (scalars, ["'loss-t/bad'" in text for text in warned]) == ({"loss-t/good": 1}, [True])


def test_a_list_of_one_number_is_reduced(tmp_path):
    scalars, warned = one_window(tmp_path, [{"loss_dict": {"a": [loss]}} for loss in (1.0, 5.0)])
    assert (scalars["loss-t/a"], warned) == (3, [])


@pytest.mark.parametrize("last", [lambda: 5, {"a": lambda: 5}, torch.tensor([5, 6])])
def test_a_loss_that_the_reducer_cannot_take_is_not_passed_off_as_a_mean(tmp_path, last):
    scalars, warned = one_window(tmp_path, [{"loss_dict": {"x": last}}] * 2, class_names=["a", "b"])
    assert 5 in scalars.values()
    assert len(warned) == len(scalars)
    assert "last value and no mean" in warned[0]


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_bad_value_anywhere_in_a_window_is_named_once(tmp_path, position):
    losses = [1.0, 3.0]
    losses.insert(position, torch.tensor(1j))
    scalars, (warning,) = one_window(tmp_path, [{"loss_dict": {"a": loss}} for loss in losses])
    assert scalars["loss-t/a"] == 2
    assert "a' was no" in warning
    assert "Tensor" in warning
