import pytest
from ignite.engine import Engine, Events
from pytest import approx  # noqa: PT013

from ignite_trackers import MetricLoggingHandler, TimeHandler, TrackerWarning, add_time_handlers, timed
from ignite_trackers.engine.attachment import attached_handlers
from tests.support.engines import echo


@pytest.mark.parametrize("timers_first", [True, False])
def test_step_and_data_time_leave_out_other_handlers(logger, written, clock, timers_first):
    engine = Engine(lambda engine, batch: clock.spend(0.01))
    if timers_first:
        add_time_handlers(engine)
    engine.add_event_handler(Events.ITERATION_STARTED | Events.ITERATION_COMPLETED, lambda: clock.spend(5))
    logger.attach(engine, MetricLoggingHandler("train"), Events.ITERATION_COMPLETED)
    if not timers_first:
        add_time_handlers(engine)
    engine.run(clock.loader(0.04, [0]))
    expected = {"secs_per_iter": 0.01, "num_iter_per_sec": 100, "secs_per_get_batch": 0.04}
    assert written().last_scalars("timing-train/") == approx(expected)


def test_a_fetch_that_finds_no_batch_is_not_counted(clock):
    engine, waits = echo(), []
    add_time_handlers(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: clock.spend(100))
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: waits.append(engine.state.times["secs_per_get_batch"]))
    engine.run(clock.loader(1, [0, 0]), max_epochs=2)
    assert waits == [1, 1, 1, 1]


def test_a_run_without_data_has_no_data_time():
    engine = echo()
    add_time_handlers(engine)
    times = engine.run(None, epoch_length=2).times
    assert type(times["secs_per_iter"]) is float
    assert "secs_per_get_batch" not in times


def test_start_and_end_as_plain_handlers(clock):
    engine, timer = Engine(lambda engine, batch: clock.spend(2)), TimeHandler("epoch", True)
    timer.end_timing(engine)
    engine.add_event_handler(Events.EPOCH_STARTED, timer.start_timing)
    engine.add_event_handler(Events.EPOCH_COMPLETED, timer.end_timing)
    times = engine.run([0, 0]).times
    assert times["num_epoch_per_sec"] == 0.25
    assert "secs_per_epoch" not in times


def test_the_time_between_two_firings_of_one_event(clock):
    engine = Engine(lambda engine, batch: clock.spend(2))
    TimeHandler("loop", period=True).attach(engine, Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED)
    assert engine.run(clock.loader(1, [0, 0])).times["secs_per_loop"] == 3


def test_a_second_call_replaces_the_first_and_both_can_be_removed():
    engine = echo()
    add_time_handlers(engine)
    count = len(list(attached_handlers(engine)))
    handle = add_time_handlers(engine)
    assert len(list(attached_handlers(engine))) == count
    handle.remove()
    assert "secs_per_iter" not in engine.run([0]).times


def test_timed_parts_add_up_within_a_step_and_not_across(logger, written, clock):
    def step(engine, repeats):
        for _ in range(repeats):
            with timed(engine, "forward"), timed(engine, "forward"):
                clock.spend(1)

    engine = Engine(step)
    logger.attach(engine, MetricLoggingHandler("train"), Events.ITERATION_COMPLETED)
    engine.run([3, 0, 2])
    assert written().scalars("timing-train/forward") == [(1, 3), (3, 2)]


def test_timed_lets_errors_through():
    with pytest.raises(KeyError), timed(echo(), "part"):
        raise KeyError


def test_wrong_arguments():
    with pytest.warns(TrackerWarning, match="records nothing"):
        TimeHandler("idle")
    with pytest.raises(TypeError, match="Engine"):
        add_time_handlers(None)
    with pytest.raises(TypeError, match="name"):
        timed(echo(), 3)
    with pytest.raises(ValueError, match="not an event"):
        TimeHandler("a", True).attach(echo(), Events.STARTED, "finished")
    with pytest.raises(ValueError, match="swallow"):
        TimeHandler("a", True).attach(echo(), Events.STARTED, Events.EXCEPTION_RAISED)
