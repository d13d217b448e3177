"""Findings: what was wrong with a run, in plain sentences."""

import functools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.finding import Cause, Finding
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.diagnosis.curves import is_a_loss, is_reinforcement_learning
from ignite_trackers.diagnosis.losses import LossWatch, counts_as_a_loss, is_gradient_norm, is_harmless_nan
from ignite_trackers.diagnosis.memory import MemoryGrowth
from ignite_trackers.diagnosis.nan_origin import NanOrigin
from ignite_trackers.diagnosis.rates import is_a_rate
from ignite_trackers.diagnosis.skipped_steps import SkippedSteps
from ignite_trackers.diagnosis.slowdown import Slowdown
from ignite_trackers.diagnosis.waiting import Waiting
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.engine.optimizers import as_optimizers, hookable
from ignite_trackers.monitors.activations import ActivationMonitor
from ignite_trackers.monitors.base import SingleMonitor
from ignite_trackers.monitors.evaluations import EvaluatorHealth
from ignite_trackers.monitors.stall import StallMonitor
from ignite_trackers.monitors.system import SystemMonitor
from ignite_trackers.monitors.wall_clock import WallClock
from ignite_trackers.windows.accumulator import Layout
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.tap import Row, RowTap

_TICKS_LEFT_TO_THE_WINDOW = 8  # Rows that have waited this long for their window are looked at without it.
_SECONDS_FOR_THE_LOCK = 1.0
_MOST_NAMES = 1000
_KINDS = ["nonfinite", "spike", "diverged", "collapsed", "data_bound", "slowdown"]


class HealthMonitor(SingleMonitor):
    """Finds NaN, losses that spike, diverge or collapse, skipped steps, lost time, and memory that keeps growing.

    It writes no keys. Each finding is said once through the `ignite_trackers` logger of `logging`, stored with the
    run, and repeated when training ends. Memory is watched only beside a `SystemMonitor`.

    Args:
        optimizers: an optimizer or a dict of them, to notice skipped steps. `setup_tracking` gives its own.

    Attributes:
        findings: those so far, each a `Finding`.

    Example:
        >>> monitor = HealthMonitor()
        >>> handle = monitor.attach(trainer)
        >>> state = trainer.run(loader)
        >>> monitor.findings
        []
    """

    def __init__(self, optimizers: Any = None) -> None:
        self.optimizers = as_optimizers(optimizers)
        self._losses = LossWatch()
        self._skipped = SkippedSteps()
        self._of_windows: list[Any] = []
        self._origin = NanOrigin()
        self._tap = RowTap(self._look_at_batch)
        self._explained: Finding | None = None
        self._training: dict[str, tuple[float, int]] = {}  # Each loss's sum, and of how many iterations.
        self._last_weight = 0.0
        self._names: set[str] = set()  # Of the step's losses and metrics.
        self._own_rank: int | None = None  # None in a process that is on its own.
        self._ticks: deque[float] = deque(maxlen=_TICKS_LEFT_TO_THE_WINDOW)
        self._lock = threading.RLock()

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        WallClock.of(engine, attachment)
        self._engine = attachment.engine
        context = context_of(engine)
        context.tap = self._tap
        attachment.on(Events.STARTED, self._begin, Order.MEASURE)
        attachment.on(Events.STARTED, self._note_checks, Order.LAST_MEASURE)
        attachment.on(RUN_ENDS, self._look_before_the_last_window, Order.MEASURE)
        attachment.on(RUN_ENDS, self._end, Order.LAST_MEASURE)
        attachment.on_remove(context.drop_tap)
        for index, optimizer in enumerate(filter(None, map(hookable, self.optimizers.values()))):
            attachment.on_remove(optimizer.register_step_pre_hook(functools.partial(_on_step, self, not index)).remove)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        """What is found in its results becomes one of this monitor's findings."""
        watching = EvaluatorHealth(tag, trainer, self._on_evaluators_nan, self._on_overfitting, self._training_up_to)
        watching.is_default = self.is_default
        return watching.attach(evaluator)

    def _on_evaluators_nan(self, key: str, iteration: int, rank: int, where: str) -> None:
        with self._lock:
            self._report_all([self._losses.nonfinite(key, False, iteration, rank, where)], is_warned_of=True)

    def _on_overfitting(self, finding: Finding) -> None:
        with self._lock:
            if not is_reinforcement_learning(self._names_in_the_run()) and self._losses.is_news(finding):
                self._report_all([finding])

    def _training_up_to(self, iteration: int) -> dict[str, tuple[float, int]]:
        """With the rows that still wait for their window. They stay, since that knows more about a NaN in them."""
        with self._lock:
            totals = dict(self._training)
            for layout, numbers, weight, at in list(self._tap.on_host):
                for column, name in _columns_of(layout)[0] if weight and at <= iteration else ():
                    total, count = totals.get(name, (0, 0))
                    totals[name] = (total + numbers[column], count + 1)
            return totals

    def on_window(self, means: Means) -> None:
        window = means.window
        with self._lock:
            rows = list(self._tap.take(window.iteration))
            self._origin.see_gradients(rows, window)
            # The window knows on which rank a NaN came first.
            found = [
                self._nonfinite(key, window.section("loss"), iteration, self._named(rank), knows_all_ranks=True)
                for key, iteration, rank in window.nonfinite()
            ]
            found += self._look(rows)
            found += [finding for detector in self._of_windows for finding in detector.see(window)]
            self._report_all(found, is_warned_of=True)

    def on_abort(self, engine: Engine) -> None:
        self._tap.copy()
        self._look_now(math.inf)

    def state_dict(self) -> dict[str, Any]:
        """What the detectors of losses have seen. Times and memory start afresh, since the machine may be another."""
        self._look_now(math.inf)
        return self._losses.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses.load_state_dict(state)

    def _begin(self, engine: Engine) -> None:
        with self._lock:
            if not engine.state.iteration:
                self._losses = LossWatch()
                self._skipped = SkippedSteps()
                self._origin.forget()
            if not self._of_windows or not engine.state.iteration:
                self._of_windows = [Waiting(context_of(engine).spans), Slowdown(), MemoryGrowth()]

    def _note_checks(self, engine: Engine) -> None:
        context = context_of(engine)
        self._own_rank = global_rank() if context.exchange else None
        self._ticks.clear()
        monitors = context.monitors
        optional = {
            "straggler": context.exchange,
            "memory_growth": any(isinstance(monitor, SystemMonitor) for monitor in monitors),
            "stall": any(isinstance(monitor, StallMonitor) for monitor in monitors),
        }
        self.note_checked(*_KINDS, *(kind for kind, is_checked in optional.items() if is_checked))

    def before_close(self, engine: Engine) -> None:
        if self._skipped.has_seen_a_step:
            self.note_checked("skipped_steps")

    def on_clock_tick(self) -> None:
        rows = self._tap.on_host
        self._ticks.append(rows[-1][3] if rows else -math.inf)
        if not self.reads_windows():
            self._look_now(math.inf)
        elif self._tap:
            self._look_now(self._ticks[0] if len(self._ticks) == self._ticks.maxlen else -math.inf)

    def _look_before_the_last_window(self, engine: Engine) -> None:
        """What another rank finds then reaches the writer before it closes."""
        self._tap.copy()
        if not self.reads_windows() or self._own_rank:
            self._look_now(math.inf)

    def _end(self, engine: Engine) -> None:
        if self._tap:  # The last rows are still on a device.
            context = context_of(engine)
            look = functools.partial(self._look_now, math.inf, waits=True)
            context.pipeline.submit([context.pipeline.waiting_for_device(look, context.errors)])

    def _look_now(self, up_to: float, waits: bool = False) -> None:
        if self._lock.acquire(timeout=_SECONDS_FOR_THE_LOCK):
            try:
                rows = list(self._tap.take(up_to, waits))
                self._origin.see_gradients(rows)
                self._report_all(self._look(rows))
            finally:
                self._lock.release()

    def _look(self, rows: Iterable[Row]) -> list[Finding | None]:
        """Each rank looks at its own values, and one that doesn't read the windows passes on what it finds."""
        found: list[Finding | None] = []
        curves: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        short = set()
        last_layout = None
        for layout, numbers, weight, iteration in rows:
            if not weight:  # A batch with nothing to score.
                continue
            if not math.isfinite(sum(numbers)):
                found += self._nonfinite_in(layout, numbers, iteration)
            if layout is not last_layout:
                last_layout = layout
                losses, rate_column, names = _columns_of(layout)
                self._names.update(names if len(self._names) < _MOST_NAMES else ())
            if rate_column is not None and not self.optimizers:
                self._losses.rates.note(iteration, numbers[rate_column])
            if losses:
                if 3 * weight < self._last_weight:
                    short.add(iteration)
                self._last_weight = weight
                for column, name in losses:
                    steps, values = curves[name]
                    steps.append(iteration)
                    values.append(numbers[column])
                if self.optimizers and (finding := self._skipped.see(iteration)):
                    found.append(finding)
        for name, (_, values) in curves.items():
            total, count = self._training.get(name, (0, 0))
            if count or len(self._training) < _MOST_NAMES:
                self._training[name] = (total + sum(values), count + len(values))
        shapes = [
            finding
            for name, (steps, values) in curves.items()
            for finding in self._losses.see(name, steps, values, self._own_rank, short)
        ]
        if shapes and not is_reinforcement_learning(self._names_in_the_run()):
            found += shapes
        in_order = sorted(filter(None, found), key=lambda finding: finding.step or 0)
        return [finding for finding in in_order if finding.kind == "nonfinite" or self._losses.is_news(finding)]

    def _names_in_the_run(self) -> list[str]:
        engine = self._engine()
        if engine is None:
            return []
        context = context_of(engine)
        names = [*self._names, *(name for _, name in list(context.recorded))]
        return [*names, *(key for writer in list(context.writers) for key in list(writer.plain_keys))]

    def _look_at_batch(self, rows: list[Row], batch: Any) -> None:
        iteration = self._origin.look_at_batch(rows, batch)
        if iteration is not None and (activations := self._activations()):
            activations.hold_batch(iteration)

    def _activations(self) -> ActivationMonitor | None:
        engine = self._engine()
        monitors = context_of(engine).monitors if engine else []
        return next((each for each in monitors if isinstance(each, ActivationMonitor)), None)

    def _nonfinite_in(self, layout: Layout, numbers: list[float], iteration: int) -> Iterable[Finding | None]:
        for section in ("loss", "metrics"):  # If both are hit, the finding names the loss.
            losses = [key.name for key in layout.keys if key.section == "loss"] if section == "loss" else []
            for key, value in zip(layout.keys, numbers, strict=True):
                if key.section == section and not math.isfinite(value):
                    yield self._nonfinite(key.name, losses, iteration, self._own_rank, self._own_rank is None)

    def _nonfinite(
        self, key: str, losses: Collection[str], iteration: int, rank: int | None, knows_all_ranks: bool
    ) -> Finding | None:
        if is_harmless_nan(key, losses):
            return None
        is_loss = counts_as_a_loss(key, losses)
        cause = None
        if is_loss and self._losses.is_first_in_a_loss(iteration):
            cause = self._origin.cause(iteration, rank == self._own_rank, knows_all_ranks, self._activations())
        if cause:  # Averaged gradients don't say on which rank a NaN among them was born.
            return self._explain(key, cause, rank if cause.iteration == iteration else None)
        return self._losses.nonfinite(key, is_loss, iteration, rank)

    def _explain(self, key: str, cause: Cause, rank: int | None) -> Finding | None:
        finding = self._losses.explained(key, cause, rank)
        self._explained = finding or self._explained
        if finding and rank is not None and rank == self._own_rank:  # No other rank can know it.
            self.send_to_readers([finding, True, cause])
        return finding

    def on_rank_message(self, content: list[Any]) -> None:
        finding = Finding(*content[0])
        if finding.rank == self._own_rank:
            return
        key = finding.key or ""
        with self._lock:
            if content[2:]:
                self._report_all([self._explain(key, Cause(*content[2]), finding.rank)])
            elif finding.kind == "nonfinite":
                self._report_all([self._losses.nonfinite(key, content[1], finding.step or 0, finding.rank)])
            elif self._losses.is_news(finding):
                self._report_all([finding])

    def _named(self, rank: int) -> int | None:
        return None if self._own_rank is None else rank

    def _report_all(self, findings: Iterable[Finding | None], is_warned_of: bool = False) -> None:
        for finding in sorted(filter(None, findings), key=lambda finding: finding.step or 0):
            kind, message, step, key, rank = finding
            is_explained = finding is self._explained
            if not self.reads_windows() and not is_explained:
                self.send_to_readers([finding, self._losses.has_nonfinite_loss()])
            # The reducer warns of a window's NaN, though it doesn't know the cause.
            quiet = is_warned_of and kind == "nonfinite" and not is_gradient_norm(key or "") and not is_explained
            rank = global_rank() if self._own_rank is None and kind in ("nonfinite", "spike") else rank
            self.report(kind, message, key, step=step, rank=rank, quiet=quiet, repeats=is_explained)


@functools.lru_cache(maxsize=256)
def _columns_of(layout: Layout) -> tuple[list[tuple[int, str]], int | None, list[str]]:
    """The columns and names of the losses whose shape is watched, the column of a learning rate, and all names.

    Of a loss that several handlers see, one counts.
    """
    columns = {}
    names = {key.name: column for column, key in enumerate(layout.keys) if key.section in ("loss", "metrics")}
    for column, key in enumerate(layout.keys):
        if key.section == "loss" and key.reduction == "mean" and not key.is_share and is_a_loss(key.name):
            columns[key.name] = column
    rate_column = next((column for name, column in names.items() if is_a_rate(name)), None)
    return [(column, name) for name, column in columns.items()], rate_column, list(names)


def _on_step(monitor: HealthMonitor, is_first: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (engine := monitor._engine()) is not None:
        iteration = engine.state.iteration
        monitor._skipped.on_step(iteration, optimizer)
        # The first group is often a backbone that is held still.
        rate: Any = optimizer.param_groups[-1].get("lr") if optimizer.param_groups else None
        if is_first and (isinstance(rate, (int, float)) or getattr(rate, "is_cpu", False)):
            monitor._losses.rates.note(iteration, float(rate))
