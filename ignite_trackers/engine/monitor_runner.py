"""Shows each closed window to an engine's monitors, in order, off the training thread."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import printable
from ignite_trackers.core.keys import by_class_name
from ignite_trackers.core.threads import Worker, wait_until
from ignite_trackers.engine import late_windows
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.result import WindowResult
from ignite_trackers.writer.pending import Fill, PendingRecord

PATIENCE_SECONDS = 10.0
_LEAST_WAIT_SECONDS = 0.05  # Even past the deadline, which a GPU that was far behind may have used up.
_MOST_WAITING = 1024


class MonitorHooks(Protocol):
    """The hooks that `Monitor` documents."""

    def _reads_on_every_rank(self) -> bool: ...
    def before_close(self, engine: Engine) -> None: ...
    def before_save(self, engine: Engine) -> None: ...
    def on_abort(self, engine: Engine) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def on_window(self, means: Means) -> Mapping[str, Any] | None: ...
    def current_values(self, tag: str) -> Mapping[str, Any] | None: ...
    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None: ...


class WindowReport:
    """What the monitors have made of a window, once it is `done`. `values` has those of each monitor by its id."""

    def __init__(self) -> None:
        self.values: dict[int, dict[str, Any]] = {}
        self.findings: list[Finding] = []
        self.done = True

    @classmethod
    def of_several(cls, reports: Iterable["WindowReport"]) -> "WindowReport":
        """Of two values under one key, the later stays."""
        merged = cls()
        for report in reports:
            merged.findings += report.findings
            for monitor, values in report.values.items():
                merged.values.setdefault(monitor, {}).update(values)
        return merged


class _Running(threading.local):
    """The window that this thread is showing to monitors, if any, and its report."""

    result: WindowResult | None = None
    report = WindowReport()


running = _Running()


class MonitorRunner:
    """The monitors of one engine, their thread, and their findings."""

    def __init__(self) -> None:
        self.monitors: list[MonitorHooks] = []
        self.unsummed: list[Finding] = []
        self._worker = Worker("monitors")

    def call(self, hook: str, errors: ErrorReporter, *args: Any) -> dict[int, dict[str, Any]]:
        """Call a hook of every monitor. Gives the values that each returned, by its id."""
        return _call(list(self.monitors), hook, errors, *args)

    def submit(self, result: WindowResult, errors: ErrorReporter, check: Callable[..., object] | None) -> WindowReport:
        """Have the thread wait for the window's numbers, and give it to `check` and then to the monitors."""
        report = WindowReport()
        monitors = list(self.monitors)

        def job() -> None:
            running.result = result
            running.report = report
            try:
                if errors.attempt("Reading a window", result.read) and result.keys:
                    if check:
                        check(result)
                    report.values = _call(monitors, "on_window", errors, Means(result))
            finally:
                running.result = None
                report.done = True
            errors.attempt("Writing a late window", late_windows.write_arrived)

        if len(self._worker.jobs) >= _MOST_WAITING and result.has_arrived():
            errors.report(
                "slow monitors", "The monitors are slower than training, so they skip some windows. Use longer ones."
            )
        elif self.monitors or check:
            report.done = False
            self._worker.submit(job)
        return report

    def run_last(self, job: Callable[[], object], errors: ErrorReporter) -> None:
        """Have the thread do it after the run's windows, and then end."""
        self._worker.submit(lambda: errors.attempt("A monitor", job))
        self._worker.finish(_LEAST_WAIT_SECONDS)

    def has_reader(self) -> bool:
        """Whether the user has attached a monitor that looks at windows. The defaults matter only where they write."""
        return any(monitor._reads_on_every_rank() for monitor in self.monitors)

    def states(self, errors: ErrorReporter) -> dict[str, Any]:
        states = {name: errors.attempt(name, monitor.state_dict) for name, monitor in self._by_name().items()}
        return {name: state for name, state in states.items() if state}

    def load_states(self, states: Mapping[str, Any], errors: ErrorReporter) -> None:
        for name, monitor in self._by_name().items():
            if name in states:
                errors.attempt(name, monitor.load_state_dict, states[name])

    def _by_name(self) -> dict[str, MonitorHooks]:
        return by_class_name(self.monitors, type)

    def add_current(self, pending: PendingRecord) -> None:
        _add_values(pending, self.call("current_values", pending.errors, pending.record.phase))

    def filler(self, result: WindowResult | None, reports: list[WindowReport], notes: dict[str, Any]) -> Fill:
        """What puts the monitors' keys, findings and notes for a handler's window into its record."""
        monitors = list(self.monitors)  # By the time that the record is finished, they may have been removed.

        def fill(pending: PendingRecord) -> None:
            made = {name: note() if callable(note) else note for name, note in notes.items()}
            if result is not None and monitors:
                means = Means(result)
                report = _wait_for(reports, means.window.arrived_at, pending.errors)
                _add_values(pending, report.values)
                _add_values(pending, _call(monitors, "summarize", pending.errors, means, pending.record.phase, made))
                if report.findings:
                    made["findings"] = [*made.get("findings", ()), *(finding._asdict() for finding in report.findings)]
            pending.record.notes = made or None

        return fill

    def finish(self, seconds: float) -> None:
        """Let the thread end once it has no work, and wait that long for it."""
        self._worker.finish(seconds)

    def sum_up(self, _: object = None) -> None:
        """Repeat the findings, unless a window is still to be seen. Then it is left to the logger's `close`."""
        if self.unsummed and not self._worker.jobs:
            lines = [f"  {finding_line(finding)}" for finding in self.unsummed]
            self.unsummed = []
            announce("\n".join(["Findings of this run:", *lines]))


def _call(monitors: list[MonitorHooks], hook: str, errors: ErrorReporter, *args: Any) -> dict[int, dict[str, Any]]:
    returned = {id(each): errors.attempt(type(each).__name__, _call_hook, each, hook, args) for each in monitors}
    return {monitor: values for monitor, values in returned.items() if values}


def _wait_for(reports: list[WindowReport], arrived_at: float, errors: ErrorReporter) -> WindowReport:
    """A monitor that hangs must not keep the losses from the trackers."""
    seconds = max(arrived_at + PATIENCE_SECONDS - time.monotonic(), _LEAST_WAIT_SECONDS)
    if reports and not wait_until(lambda: reports[-1].done, seconds):
        errors.report(
            "slow monitors", "A monitor is slower than training, so some records lack its values. Use longer windows."
        )
    return WindowReport.of_several(reports)


def _call_hook(monitor: MonitorHooks, hook: str, args: tuple[Any, ...]) -> dict[str, Any] | None:
    try:
        returned = getattr(monitor, hook)(*args)
    except SystemExit as error:
        raise RuntimeError(f"{hook} called sys.exit. To end a run, call the engine's terminate()") from error
    if returned is not None and not isinstance(returned, Mapping):
        raise TypeError(f"{hook} must return a mapping of keys to values, or None, not a {type(returned).__name__}")
    return dict(returned) if returned else None


def _add_values(pending: PendingRecord, by_monitor: Mapping[int, Mapping[str, Any]]) -> None:
    """The key of a nested mapping counts as a prefix, so `exclude` matches its entries with and without it."""
    for values in by_monitor.values():
        for key, value in values.items():
            if isinstance(value, Mapping):
                pending.add(f"{key}/", value)
            else:
                pending.add("", {key: value})


def finding_line(finding: Finding) -> str:
    return printable(f"{finding.kind}: {finding.message}")
