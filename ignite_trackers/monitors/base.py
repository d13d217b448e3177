"""The base class of all monitors."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_name
from ignite_trackers.core.errors import announce
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.distributed.board import Board, Listener
from ignite_trackers.engine.attachment import Attachment, check_engine
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.engine.monitor_runner import finding_line, running
from ignite_trackers.engine.reducer import FOR_MONITORS, ensure_reducer
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.writer.run_writer import RunWriter


class Monitor:
    """Watches an engine's windows, adds keys of its own, and reports findings. Most need only `on_window`.

    If a hook raises, there is one warning and training goes on.

    Attributes:
        findings: those that it has reported.

    Example:
        >>> class Doubled(Monitor):
        ...     def on_window(self, means):
        ...         if means.losses["mse"] > 100:
        ...             self.report("high_loss", "The loss is above 100.", key="mse")
        ...         return {"doubled": 2 * means.losses["mse"]}
        >>> with setup_tracking("runs/a", trainer, trackers=["jsonl"], monitors=[Doubled()]):
        ...     state = trainer.run(loader)
        >>> len(read_run("runs/a").scalars("doubled"))
        1
    """

    is_default = False
    findings: list[Finding]
    _reported: set[Any]
    _context: EngineContext | None = None
    _listening: Board | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Sets up the state here, so that a subclass need not call `super().__init__()`."""
        monitor = super().__new__(cls)
        monitor.findings = []
        monitor._reported = set()
        return monitor

    def __init__(self) -> None:
        pass

    def attach(self, engine: Engine) -> Attachment:
        """Watch `engine`. Its `MetricLoggingHandler` writes the keys.

        With a reducer, attach the monitor on every rank. Without one, it covers this process.
        """
        check_engine(engine)
        context = self._context = context_of(engine)
        for earlier in list(context.monitors.monitors):
            if isinstance(earlier, Monitor) and (earlier is self or self.replaces(earlier)):
                context.remove_part(id(earlier))
        ensure_reducer(engine)
        attachment = new_attachment(engine, id(self))
        context.monitors.monitors.append(self)
        attachment.on_remove(lambda: _remove(self, context))
        attachment.on(Events.STARTED, self._forget_at_a_fresh_start)
        self.on_attach(engine, attachment)
        return attachment

    def replaces(self, other: "Monitor") -> bool:
        """Whether attaching this monitor removes `other`. By default, it replaces only the default of its kind."""
        return other.is_default and isinstance(self, type(other))

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        """Add event handlers with `attachment.on(event, function)`, so that they are removed with the monitor."""

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment | None:
        """Called by `setup_tracking` for each evaluator. What it returns is removed when the logger closes."""
        return None

    def before_close(self, engine: Engine) -> None:
        """The last chance to `measure` something for the window. Called on the training thread."""

    def before_save(self, engine: Engine) -> None:
        """Like `before_close`, for an open window that is checkpointed, or cut short by an error."""

    def on_abort(self, engine: Engine) -> None:
        """Called when the logger closes in the middle of a run, as after an error, before `before_save`."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values that travel in the logger's checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the result of `state_dict`."""

    def on_window(self, means: Means) -> Mapping[str, Any] | None:
        """Called once for each window, in order, on every rank and off the training thread. The result is logged."""
        return None

    def current_values(self, tag: str) -> Mapping[str, Any] | None:
        """Values to log that this process has right now. Called on the training thread, when a handler writes."""
        return None

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        """Values to log for all windows since a handler's last write, taken as one. It may add to the record's notes.

        Unlike `on_window`, it is called for each handler, and only where that writes.
        """
        return None

    def measure(self, section: str, values: Mapping[str, Any], reduction: str = "mean", is_share: bool = False) -> None:
        """Add numbers to the open window, from the training thread. `means.section(section)` has them, reduced.

        With `is_share`, each rank's result is worked out first, and then their mean.
        """
        if self._context:
            self._context.measure(MetricKey(section, reduction=reduction, is_share=is_share), values)

    def note(self, name: str, content: Any) -> None:
        """Store plain data in the `notes` of the next record. A function is called for it in the background."""
        for notes in self._pending_notes():
            notes[name] = content

    def report(
        self,
        kind: str,
        message: str,
        key: str | None = None,
        *,
        step: int | None = None,
        rank: int | None = None,
        quiet: bool = False,
    ) -> None:
        """Store a `Finding` with the run, say it unless `quiet`, and repeat it when training ends.

        One with the same `kind`, `key` and `step` is reported once. Without a `step` it gets the window's.
        """
        check_name(kind, "kind")
        check_name(message, "message")
        if (kind, key, step) in self._reported:
            return
        self._reported.add((kind, key, step))
        result = running.result
        step = result.iteration if step is None and result else step
        finding = Finding(storable(kind), storable(message), step and int(step), key and str(key), rank and int(rank))
        self._publish(finding, quiet)

    def _say_again(
        self, kind: str, message: str, step: int | None, rank: int | None = None, notes: dict[str, Any] | None = None
    ) -> None:
        """Like `report`, for a finding that may repeat, and with further `notes` for its record."""
        self._publish(Finding(kind, storable(message), step, None, rank), False, notes)

    def _publish(self, finding: Finding, quiet: bool, more_notes: dict[str, Any] | None = None) -> None:
        """One that belongs to no window is written at once, since no window may follow. Stock loggers have to wait."""
        result = running.result
        self.findings.append(finding)
        if result:
            running.report.findings.append(finding)
        elif self._context:
            for logger in set(self._context.loggers):
                logger.log_notes({"findings": [finding._asdict()], **(more_notes or {})}, finding.step)
            for notes in self._pending_notes(only_stock=True):
                notes.setdefault("findings", []).append(finding._asdict())
        if result.is_reporting_rank if result else global_rank() == 0:
            if self._context:
                self._context.monitors.unsummed.append(finding)
            if not quiet:
                announce(finding_line(finding))

    def _reads_on_every_rank(self) -> bool:
        return not self.is_default and type(self).on_window is not Monitor.on_window

    def _forget_at_a_fresh_start(self, engine: Engine) -> None:
        if not engine.state.iteration:
            self._reported.clear()

    def _pending_notes(self, only_stock: bool = False) -> list[dict[str, Any]]:
        subscriptions = self._context.subscriptions if self._context else None
        by_logger = subscriptions.by_logger() if subscriptions else []
        return [each.notes for logger, each in by_logger if not (only_stock and _is_ours(logger))]

    def _is_reader(self) -> bool:
        """Whether this rank reads the windows. One that doesn't leaves it to those that do to store what it finds."""
        return self._context is None or self._context.closer is None or bool(self._context.closer.is_read())

    def _board(self) -> tuple[Board, str] | None:
        """The way to the other ranks' monitors of this engine, and the engine's name there."""
        exchange = self._context.exchange() if self._context else None
        group = exchange and exchange.group()
        return (Board.of(group), exchange.reducer_name) if exchange and group else None

    def _post(self, topic: str, content: Any) -> None:
        if found := self._board():
            found[0].post(f"{found[1]} {topic}", content)

    def _listen(self, topic: str, listener: Listener) -> None:
        if self._context and self._is_reader() and (found := self._board()):
            found[0].listen(f"{found[1]} {topic}", listener, self._context.errors)
            self._listening = found[0]

    def _stop_listening(self, listener: Listener) -> None:
        if self._listening:
            self._listening.leave(listener)
            self._listening = None


class SingleMonitor(Monitor):
    """A monitor with fixed keys, of which a second on one engine would only repeat the first."""

    def replaces(self, other: Monitor) -> bool:
        return type(other) is type(self) or super().replaces(other)


def _remove(monitor: Monitor, context: EngineContext) -> None:
    runner = context.monitors
    runner.monitors = [other for other in runner.monitors if other is not monitor]
    if not runner.monitors and not context.recorded and context.reducer and context.reducer.role == FOR_MONITORS:
        context.remove_part("reducer")


def _is_ours(logger: object) -> bool:
    """The loggers' modules import this one, so their class can't be named here."""
    return isinstance(vars(logger).get("_sink"), RunWriter)
