"""Times the engine's events and parts of its step."""

import time
from contextlib import AbstractContextManager

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_name
from ignite_trackers.core.errors import warn
from ignite_trackers.engine.attachment import AnyEvents, Attachment, Order, check_engine, check_events
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.windows.stopwatch import Stopwatch

_SHORTEST_SPAN = 1e-9  # A coarse clock can show no time at all, which has no inverse.


class TimeHandler:
    """Puts the time between two events into `engine.state.times`.

    Args:
        name: what is being timed.
        freq: write `num_{name}_per_sec`.
        period: write `secs_per_{name}`.

    On a GPU it also writes `device_secs_per_{name}`, as soon as the GPU has got that far.

    Example:
        >>> handle = TimeHandler("epoch", period=True).attach(trainer, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)
        >>> "secs_per_epoch" in trainer.run(loader).times
        True
    """

    def __init__(self, name: str, freq: bool = False, period: bool = False) -> None:
        check_name(name, "name")
        if not freq and not period:
            warn(f"TimeHandler({name!r}) records nothing: set freq or period")
        self.name = name
        self.freq = freq
        self.period = period

    def start_timing(self, engine: Engine) -> None:
        """Start the clock. It can be added as a handler of any event."""
        self._timer(engine).start(engine)

    def end_timing(self, engine: Engine) -> None:
        """Write the time since `start_timing`, if that has been called since the last end."""
        self._timer(engine).end(engine)

    def _timer(self, engine: Engine) -> "_Timer":
        timers = context_of(engine).timers
        key = (self.name, self.freq, self.period)
        timer: _Timer = timers.get(key) or timers.setdefault(key, _Timer(context_of(engine), *key))
        return timer

    def attach(self, engine: Engine, start: AnyEvents, end: AnyEvents) -> Attachment:
        """Time from after the other handlers of `start` to before those of `end`. Replaces a timer of this name."""
        check_events(engine, start)
        check_events(engine, end)
        attachment = new_attachment(engine, f"timer {self.name}")
        attachment.on(start, self._timer(engine).start, Order.START_CLOCKS, tiny=True)
        attachment.on(end, self._timer(engine).end, Order.STOP_CLOCKS, tiny=True)
        return attachment


class _Timer(Stopwatch):
    """One `TimeHandler` on one engine, with all that can be worked out ahead, since it runs at every iteration."""

    def __init__(self, context: EngineContext, name: str, freq: bool, period: bool) -> None:
        super().__init__()
        self._new_times = context.new_times
        self._period_key = f"secs_per_{name}" if period else ""
        self._freq_key = f"num_{name}_per_sec" if freq else ""
        self._device_key = f"device_secs_per_{name}" if period or freq else ""
        context.timer_keys.update([self._period_key, self._freq_key, self._device_key])

    def end(self, engine: Engine) -> None:
        if self._started is not None and self._start_mark is None:  # Without a GPU, `stop` and `lap` come to this.
            seconds: float | None = time.perf_counter() - self._started
            self._started = device_seconds = None
        else:
            self.stop()
            seconds, device_seconds = self.lap()
        times = engine.state.times
        if seconds is not None and self._period_key:
            times[self._period_key] = self._new_times[self._period_key] = seconds
        if seconds is not None and self._freq_key:
            times[self._freq_key] = self._new_times[self._freq_key] = 1 / (seconds or _SHORTEST_SPAN)
        if device_seconds is not None and self._device_key:
            times[self._device_key] = self._new_times[self._device_key] = device_seconds


def add_time_handlers(engine: Engine) -> Attachment:
    """Time the step (`secs_per_iter`, `num_iter_per_sec`) and the wait for its batch (`secs_per_get_batch`).

    Example:
        >>> handle = add_time_handlers(trainer)
        >>> sorted(key for key in trainer.run(loader).times if "_per_" in key)
        ['num_iter_per_sec', 'secs_per_get_batch', 'secs_per_iter']
    """
    check_engine(engine)
    both = new_attachment(engine, "time handlers")
    step = TimeHandler("iter", freq=True, period=True)
    data = TimeHandler("get_batch", period=True)
    both.on_remove(step.attach(engine, Events.ITERATION_STARTED, Events.ITERATION_COMPLETED).remove)
    both.on_remove(data.attach(engine, Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED).remove)
    return both


def timed(engine: Engine, name: str) -> AbstractContextManager[None]:
    """Time a part of the step, logged as `timing-{tag}/{name}`. Repeats within one step add up.

    Example:
        >>> def step(engine, batch):
        ...     with timed(engine, "forward"):
        ...         return model(batch).mean()
    """
    check_engine(engine)
    check_name(name, "name")
    context = context_of(engine)
    if not context.spans:
        new_attachment(engine, "spans").on(Events.ITERATION_COMPLETED, _finish_spans, Order.STOP_CLOCKS)
    return context.spans.span(name)


def _finish_spans(engine: Engine) -> None:
    context = context_of(engine)
    context.span_times = context.spans.take()
    context.new_times.update(context.span_times)
