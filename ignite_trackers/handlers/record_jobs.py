"""The pipeline's jobs that fill in a handler's record: the means, `derived`, and what the monitors say."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ignite_trackers.core.checks import check_function, check_name
from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.keys import under
from ignite_trackers.core.threads import Job
from ignite_trackers.engine.context import EngineContext
from ignite_trackers.engine.monitor_hooks import MonitorHooks, call_hook, overrides
from ignite_trackers.engine.subscriptions import Subscription
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.pipeline import Pipeline
from ignite_trackers.windows.window import Window
from ignite_trackers.writer.pending import PendingRecord


class CurrentValues(NamedTuple):
    """Stands in for a window's `Means` where there is no reducer."""

    iteration: int
    losses: dict[str, float]
    metrics: dict[str, float]
    timings: dict[str, float]

    @classmethod
    def of(cls, pending: PendingRecord) -> "CurrentValues":
        record = pending.record
        return cls(
            record.step, *(under(f"{name}-{record.phase}/", record.scalars) for name in ("loss", "metrics", "timing"))
        )


class Derived(dict[str, Callable[[Any], Any]]):
    """The user's functions by name. Several handlers may share them, and each gets those whose keys its engine has."""

    def __init__(self, functions: Mapping[str, Callable[[Any], Any]]) -> None:
        if not isinstance(functions, Mapping):
            raise TypeError(f"derived must map names to functions, not be a {type(functions).__name__}")
        for name, function in functions.items():
            check_name(name, "a name in derived")
            check_function(function, f"derived[{name!r}]", optional=False)
        super().__init__(functions)
        self._lacking: dict[str, KeyError | None] = {}  # None once any engine has had the keys.

    def jobs(self, pipeline: Pipeline, pending: PendingRecord, means: Callable[[], Any]) -> list[Job]:
        """`means` gives None for a window that has turned out to be empty."""
        add = functools.partial(pending.add, f"metrics-{pending.record.phase}/")
        return [
            pipeline.guarded(
                f"derived[{name!r}]", name, functools.partial(self._compute, name, means), add, pending.errors
            )
            for name in self
        ]

    def _compute(self, name: str, means: Callable[[], Any]) -> dict[str, Any] | None:
        if (values := means()) is None:
            return None
        lacking = self._lacking.get(name, False)
        self._lacking[name] = None
        try:
            return {name: self[name](values)}
        except OverflowError:  # As from math.exp of a loss that has diverged.
            return {name: math.inf}
        except KeyError as error:
            if lacking is not None:
                self._lacking[name] = KeyError(*error.args)
            return None

    def report_unused(self, errors: ErrorReporter) -> None:
        for name, error in self._lacking.items():
            if error is not None:
                message = f"derived[{name!r}] was never logged: no window had the key {error}."
                errors.report(("derived", name), f"{message} Use a name as the step gives it, without `loss-train/`.")


def record_jobs(
    context: EngineContext,
    subscription: Subscription,
    given_notes: dict[str, Any],
    pending: PendingRecord,
    add_window: Callable[[Window], Any] | None,
    derived: Derived | None,
) -> list[Job]:
    """They finish `pending` with the windows that the subscription has now, and with those notes.

    `add_window` adds the handler's own keys for those windows as one, and gives what `derived` is to read. Without it,
    the windows are left out.
    """
    pipeline = context.pipeline
    errors = pending.errors
    windows = subscription.windows if add_window else []
    window: Window | None = None
    for_derived = None
    notes: dict[str, Any] = {}

    def add_means() -> None:
        nonlocal window, for_derived
        if add_window and windows[-1].is_read and (merged := Window.of_several(windows)).keys:
            window = merged
            for_derived = add_window(window)
            if window.way:
                notes["combined_by"] = window.way
            for values in window.monitor_values.values():
                add_monitor_values(pending, values)

    def summarize(monitor: MonitorHooks) -> dict[str, Any] | None:
        return call_hook(monitor, "summarize", Means(window), pending.record.phase, notes) if window else None

    jobs = [pipeline.waiting_for_device(pending.read_device, errors)] if pending.waits_for_device() else []
    for name, note in given_notes.items():
        if callable(note):
            keep = functools.partial(notes.setdefault, name)
            jobs.append(pipeline.guarded(f"The note {name!r}", ("note", name), note, keep, errors))
        else:
            notes[name] = note
    if windows:
        jobs += [] if windows[-1].is_read else [pipeline.receiving(windows[-1], errors)]
        jobs.append(functools.partial(errors.attempt, "Writing a window", add_means))
        jobs += derived.jobs(pipeline, pending, lambda: for_derived) if derived else []
        add = functools.partial(add_monitor_values, pending)
        for monitor in context.monitors:
            if overrides(monitor, "summarize"):
                call = functools.partial(summarize, monitor)
                jobs.append(pipeline.guarded(type(monitor).__name__, id(monitor), call, add, errors))
    jobs.append(functools.partial(_add_notes, pending, notes, subscription))
    return [*jobs, pipeline.waiting_for_device(pending.finish, errors)]


def add_monitor_values(pending: PendingRecord, values: Mapping[str, Any]) -> None:
    """The key of a nested mapping counts as a prefix, so `exclude` matches its entries with and without it."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            pending.add(f"{key}/", value)
        else:
            pending.add("", {key: value})


def _add_notes(pending: PendingRecord, notes: dict[str, Any], subscription: Subscription) -> None:
    """As plain data, since a note that JSON can't hold would cost the whole record."""
    plain = plain_config(notes, pending.errors, "notes") if notes else {}
    if isinstance(plain.get("environment"), dict):  # Each logger masks the command by its own options.
        plain["environment"] = subscription.sink.masker.environment(plain["environment"])
    if findings := subscription.findings[:]:
        del subscription.findings[: len(findings)]
        plain["findings"] = findings
    pending.record.notes = plain or None
