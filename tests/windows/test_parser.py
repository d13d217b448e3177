"""The quick reading of plain numbers and the cached layout must give what the full reading gives."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from ignite_trackers import (
    add_time_handlers,
)
from ignite_trackers.windows import parser
from tests.support.engines import echo, our_warnings, reduced

MANY = [f"k{index}" for index in range(12)]
ODD_VALUES = [None, True, 7, 10**400, "text", np.float32(2), torch.ones(2), torch.ones(1), torch.tensor(1j), {"x": 3.0}]


def outputs(rng):
    """Runs of one form of output, in which now and then something is different."""

    def values(keys, make):
        made = {key: make(float(rng.randrange(100))) for key in keys}
        if rng.random() < 0.15:
            made[rng.choice([*keys, "new"])] = rng.choice(ODD_VALUES)
        return dict(reversed(made.items())) if rng.random() < 0.05 else made

    forms = [
        lambda make: make(float(rng.randrange(100))),
        lambda make: values(["loss"], make),
        lambda make: values(["a", "b"], make),
        lambda make: {"loss_dict": values(MANY, make)},
        lambda make: {"loss_dict": values(["a"], make), rng.choice(["other"] * 5 + ["metrics_dict"]): {"b": 1.0}},
        lambda make: {"loss_dict": values(["a"], make), "timings_dict": rng.choice([{}, None, OrderedDict(t=2.0)])},
    ]
    for form in rng.choices(forms, k=12):
        make = rng.choice([float, torch.tensor])
        yield from (form(make) for _ in range(rng.randrange(1, 12)))


def windows_of(seed, clock):
    engine, rng = echo(), random.Random(seed)
    add_time_handlers(engine)
    windows = reduced(engine, Events.ITERATION_COMPLETED(every=7), batch_size=lambda _: rng.randrange(1, 9))
    engine.add_event_handler(Events.ITERATION_STARTED(once=30), lambda: engine.state.times.update(own=clock.now))
    with our_warnings():
        engine.run(list(outputs(rng)))
    return [section for window in windows for section in (window.losses, window.metrics, window.timings)]


@pytest.mark.parametrize("seed", range(25))
def test_it_changes_no_result(seed, clock, monkeypatch):
    read_plain, taken = parser.read_plain, []
    monkeypatch.setattr(parser, "read_plain", lambda *args: taken.append(read_plain(*args)) or taken[-1])
    quick = windows_of(seed, clock)
    assert any(taken)
    monkeypatch.setattr(parser, "read_plain", lambda *_: False)
    assert quick == [pytest.approx(section, rel=1e-12) for section in windows_of(seed, clock)]


def test_the_cache_sees_a_users_time_that_takes_the_place_of_another():
    def step(engine, batch):
        if engine.state.iteration == 3:
            engine.state.times = {"own": 5.0, "other": 7.0}
        return 1.0

    engine = Engine(step)
    windows = reduced(engine, Events.COMPLETED)
    engine.run([0] * 4)
    assert windows[0].timings == {"own": 5, "other": 7}
