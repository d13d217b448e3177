"""The base class of all monitors."""

from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_name
from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import announce
from ignite_trackers.core.finding import Finding, finding_line
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.core.threads import start_ticking, stop_ticking
from ignite_trackers.distributed.messages import Messages
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order, check_engine
from ignite_trackers.engine.context import EngineContext, context_of, new_attachment
from ignite_trackers.engine.monitor_hooks import MonitorHooks, overrides, shown
from ignite_trackers.engine.reducer import ensure_reducer, reducer_of, remove_hidden_reducer
from ignite_trackers.windows.stats import MetricKey
from ignite_trackers.writer.foreground_sink import ForegroundSink


class Monitor(MonitorHooks):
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

    findings: list[Finding]
    _reported: set[Any]
    _checked: set[str]
    _context: EngineContext | None = None
    _listening: Messages | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Sets up the state here, so that a subclass need not call `super().__init__()`."""
        monitor = super().__new__(cls)
        monitor.findings = []
        monitor._reported = set()
        monitor._checked = set()
        return monitor

    def __init__(self) -> None:
        pass

    def attach(self, engine: Engine) -> Attachment:
        """Watch `engine`. Its `MetricLoggingHandler` writes the keys.

        With a reducer, attach the monitor on every rank. Without one, it covers this process.
        """
        check_engine(engine)
        context = self._context = context_of(engine)
        for earlier in list(context.monitors):
            if isinstance(earlier, Monitor) and (earlier is self or self.replaces(earlier)):
                context.detach(id(earlier))
        ensure_reducer(engine)
        attachment = new_attachment(engine, id(self))
        context.monitors.append(self)
        attachment.on_remove(lambda: _remove(self, context))
        attachment.on(Events.STARTED, self._forget_at_a_fresh_start)
        try:
            self.on_attach(engine, attachment)
        except BaseException:
            attachment.remove()  # Half of a monitor would go on running, and nobody would have its handle.
            raise
        if overrides(self, "on_clock_tick") or overrides(self, "on_rank_message"):
            attachment.on(Events.STARTED, self._start_background_hooks, Order.LAST_MEASURE)
            attachment.on(RUN_ENDS, self._stop_background_hooks, Order.LAST_MEASURE)
            attachment.on_remove(self._stop_background_hooks)
        return attachment

    def replaces(self, other: "Monitor") -> bool:
        """Whether attaching this monitor removes `other`. By default, it replaces only the default of its kind."""
        return other.is_default and isinstance(self, type(other))

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        """Add event handlers with `attachment.on(event, function)`, so that they are removed with the monitor."""

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment | None:
        """Called by `setup_tracking` for each evaluator. What it returns is removed when the logger closes."""
        return None

    def measure(self, section: str, values: Mapping[str, Any], reduction: str = "mean", is_share: bool = False) -> None:
        """Add numbers to the open window, from the training thread. `means.section(section)` has them, reduced.

        With `is_share`, each rank's result is worked out first, and then their mean.
        """
        if self._context:
            self._context.measure(MetricKey(section, reduction=reduction, is_share=is_share), values)

    def note(self, name: str, content: Any) -> None:
        """Store plain data in the `notes` of the next record. A function is called for it in the background."""
        check_name(name, "name")
        for subscription in self._context.subscriptions.all() if self._context and self._context.subscriptions else ():
            subscription.notes[name] = content

    def note_checked(self, *kinds: str) -> None:
        """Have the run list these kinds of finding as checked. Call it once they really could have been found."""
        subscriptions = self._context.subscriptions if self._context else None
        new = [kind for kind in kinds if kind not in self._checked]
        for subscription in subscriptions.all() if subscriptions and new else ():
            subscription.notes["checked"] = [*subscription.notes.get("checked", ()), *new]
            self._checked.update(new)

    def report(
        self,
        kind: str,
        message: str,
        key: str | None = None,
        *,
        step: int | None = None,
        rank: int | None = None,
        quiet: bool = False,
        repeats: bool = False,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a `Finding` with the run at once, say it unless `quiet`, and repeat it when training ends.

        One with the same `kind`, `key` and `step` is reported once, unless it `repeats`. Without a `step` it gets the
        window's. `notes` are plain data to store beside it.
        """
        check_name(kind, "kind")
        check_name(message, "message")
        is_ignored = self._context is not None and kind in self._context.ignored_findings
        if is_ignored or ((kind, key, step) in self._reported and not repeats):
            return
        self._reported.add((kind, key, step))
        window = shown.window
        step = window.iteration if step is None and window else step
        finding = Finding(storable(kind), storable(message), step and int(step), key and str(key), rank and int(rank))
        self.findings.append(finding)
        is_reporting_rank = window.is_reporting_rank if window else global_rank() == 0
        if context := self._context:
            context.findings += [finding] if is_reporting_rank else []
            finding = context.placed(finding)
            _store(finding, plain_config(notes or {}, context.errors, "notes"), context)
        if is_reporting_rank and not quiet:
            announce(finding_line(finding))

    def reads_windows(self) -> bool:
        """Whether this rank gets `on_window`. Those do that write, are strict or have a monitor of yours with it."""
        reducer = reducer_of(self._context) if self._context else None
        return reducer is None or reducer.is_needed_here()

    def send_to_readers(self, content: Any) -> None:
        """Send a rare message, which JSON can hold, to `on_rank_message` on the ranks that read the windows."""
        if self._context and (exchange := self._context.exchange) and exchange.name:
            exchange.messages.send(self._topic(), content)

    def _topic(self) -> str:
        """The class that has the hook, since another rank may have a subclass."""
        return type(self).on_rank_message.__qualname__

    def _start_background_hooks(self, engine: Engine) -> None:
        context = context_of(engine)
        if overrides(self, "on_clock_tick"):
            start_ticking(self.on_clock_tick, context.errors)
        if overrides(self, "on_rank_message") and context.exchange and self.reads_windows():
            self._listening = context.exchange.messages
            self._listening.listen(self._topic(), self.on_rank_message, context.errors)

    def _stop_background_hooks(self, _: object = None) -> None:
        stop_ticking(self.on_clock_tick)
        if self._listening:
            self._listening.stop_listening(self.on_rank_message)
            self._listening = None

    def _forget_at_a_fresh_start(self, engine: Engine) -> None:
        self._checked.clear()  # The notes of an earlier run may be hidden or moved.
        if not engine.state.iteration:
            self._reported.clear()


class SingleMonitor(Monitor):
    """A monitor with fixed keys, of which a second on one engine would only repeat the first."""

    def replaces(self, other: Monitor) -> bool:
        return type(other) is type(self) or super().replaces(other)


def _store(finding: Finding, notes: dict[str, Any], context: EngineContext) -> None:
    """Our loggers write it at once, ahead of records that aren't finished. Ignite's get it with their next record."""
    for writer in set(context.writers):
        if not writer.is_muted():
            writer.log_finding(finding, notes)
    for subscription in context.subscriptions.all() if context.subscriptions else ():
        if isinstance(subscription.sink, ForegroundSink):
            subscription.findings.append(finding._asdict())


def _remove(monitor: Monitor, context: EngineContext) -> None:
    context.monitors = [other for other in context.monitors if other is not monitor]
    if not context.monitors and not context.recorded:
        remove_hidden_reducer(context)
