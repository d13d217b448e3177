"""Everything in one call."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_function, check_name, check_seconds
from ignite_trackers.core.flatten import as_step
from ignite_trackers.core.patterns import Patterns, as_patterns
from ignite_trackers.handlers.attachment import Attachment, Order, check_engine
from ignite_trackers.handlers.context import context_of
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.monitors.base import Monitor
from ignite_trackers.handlers.monitors.environment import EnvironmentMonitor
from ignite_trackers.handlers.monitors.gradients import GradientMonitor
from ignite_trackers.handlers.monitors.health import HealthMonitor
from ignite_trackers.handlers.monitors.system import SystemMonitor
from ignite_trackers.handlers.monitors.throughput import ThroughputMonitor
from ignite_trackers.handlers.monitors.time_budget import TimeMonitor
from ignite_trackers.handlers.outputs import OutputTransform
from ignite_trackers.handlers.reducing.reducer import DistributedReducer
from ignite_trackers.handlers.steps import StepTransform, step_for
from ignite_trackers.handlers.timing import add_time_handlers
from ignite_trackers.handlers.visualization import VisualizationHandler, Visualizer
from ignite_trackers.trackers.registry import Trackers, make_trackers

_TRAIN = "train"
_ITERATION = Events.ITERATION_COMPLETED
# Some evaluators override `run` and fire no other event, so that their reducer never sees them start.
_LONE_EPOCH = Events.EPOCH_COMPLETED(event_filter=lambda engine, _: context_of(engine).inboxes is None)


def setup_tracking(
    output_path: str | os.PathLike[str],
    trainer: Engine,
    optimizers: Any = None,
    evaluators: Engine | Mapping[str, Engine] | None = None,
    log_every_iters: int | None = 100,
    *,
    log_every_secs: float | None = None,
    trackers: Trackers = ("tensorboard", "jsonl", "console"),
    config: Any = None,
    name: str | None = None,
    model: Any = None,
    monitors: Iterable[Monitor] = (),
    global_step_transform: StepTransform | None = None,
    output_transform: OutputTransform | None = None,
    class_names: Iterable[Any] | None = None,
    exclude: Patterns = (),
    visualizers: Mapping[str, Visualizer] | None = None,
    local_evaluators: str | Collection[str] = (),
    group: Any = None,
    timeout: float = 60.0,
    batch_size: Any = None,
    reductions: Mapping[str, str] | None = None,
    serve: bool = False,
    rank: int = 0,
    strict: bool = False,
    on_existing: str = "auto",
) -> TrackerLogger:
    """Attach timers, reducers, handlers and monitors to a trainer and its evaluators. Call it on every rank.

    A second call for the same trainer closes and replaces the first.

    Args:
        output_path: the run's folder.
        trainer: it is tagged "train".
        optimizers: an optimizer or a dict of them.
        evaluators: a dict of engines by tag, or one engine, which is tagged "val". Each of their runs gives one point,
            at the trainer's step.
        log_every_iters: the length of a window.
        log_every_secs: the length of a window in seconds, in place of `log_every_iters`.
        model: also log the norms of its gradients and weights.
        monitors: configured monitors, each in place of the default one of its kind.
        global_step_transform: the trainer's step, such as `lambda engine, _: (engine.state.iteration + 3) // 4`.
        output_transform: reshapes the trainer's output, as for `MetricLoggingHandler`.
        class_names, exclude: as for `MetricLoggingHandler`.
        visualizers: functions as for `VisualizationHandler`, by tag. An evaluator's is called when it has run, and
            the trainer's after each epoch.
        local_evaluators: the tags of evaluators that run on the writing rank alone.
        group, timeout, batch_size, reductions: as for `DistributedReducer`.
        serve: also start TensorBoard's server.
        trackers, config, name, rank, strict, on_existing: as for `TrackerLogger`.

    Example:
        >>> with setup_tracking("runs/a", trainer, optimizer, {"val": evaluator}, trackers=["jsonl"]) as logger:
        ...     state = trainer.run(loader, max_epochs=2)
    """
    engines = _tag_engines(trainer, evaluators)
    local, visualizers = as_patterns(local_evaluators, "local_evaluators"), visualizers or {}
    if unknown := [tag for tag in (*local, *visualizers) if tag not in engines]:
        raise ValueError(f"{unknown[0]!r} is not the tag of an engine. The tags are: {', '.join(engines)}")
    every = 1 if log_every_iters is None else as_step(log_every_iters, "log_every_iters")
    if every < 1:
        raise ValueError(f"log_every_iters must be at least 1, not {every}")
    if log_every_secs is not None:
        check_seconds(log_every_secs, "log_every_secs")
    check_function(global_step_transform, "global_step_transform")
    cadence = _ITERATION if log_every_secs else _ITERATION(every=every)

    def trainers_step(engine: Engine, event: Any) -> int:
        return step_for(trainer, _ITERATION, global_step_transform)

    # All parts are made before any is attached, so that a wrong argument leaves the engines as they were.
    naming: dict[str, Any] = {"exclude": as_patterns(exclude, "exclude")}
    naming["class_names"] = (
        class_names if class_names is None or isinstance(class_names, Collection) else list(class_names)
    )
    reducing: dict[str, Any] = {
        "timeout": timeout,
        "batch_size": batch_size,
        "reductions": reductions,
        "strict": strict,
    }
    reducers, handlers = {}, {}
    for tag in engines:
        training = tag == _TRAIN
        transform = output_transform if training else None
        where: dict[str, Any] = {"local": True} if tag in local else {"group": group}
        reducers[tag] = DistributedReducer(name=tag, output_transform=transform, **where, **reducing)
        handlers[tag] = MetricLoggingHandler(
            tag,
            optimizers if training else None,
            global_step_transform=global_step_transform if training else trainers_step,
            output_transform=transform,
            **naming,
        )
    pictures = {tag: VisualizationHandler(tag, function, trainers_step) for tag, function in visualizers.items()}
    trackers, monitors = make_trackers(trackers), _choose_monitors(monitors, model, optimizers)

    replaced = context_of(trainer).replace(trainer, "tracking")
    logger = TrackerLogger(
        output_path, trackers, name=name, config=config, rank=rank, strict=strict, on_existing=on_existing
    )
    replaced.on_remove(logger.close)
    wiring = logger._wiring
    wiring.follow(trainer, _TRAIN)
    for tag, engine in engines.items():
        training = tag == _TRAIN
        wiring.keep(add_time_handlers(engine))
        closes = cadence if training else Events.COMPLETED
        wiring.keep(reducers[tag].attach(engine, closes, every_secs=log_every_secs if training else None))
        # Last, so that it sees the metrics and learning rates of handlers that the user attaches later.
        wiring.attach(engine, handlers[tag], closes, Order.LAST_WRITE)
        if tag in pictures:
            wiring.attach(engine, pictures[tag], Events.EPOCH_COMPLETED if training else closes, Order.LAST_WRITE)
        if not training:
            for handler in filter(None, (handlers[tag], pictures.get(tag))):
                wiring.keep(Attachment(engine)).on(_LONE_EPOCH, handler, Order.LAST_WRITE, (logger, _LONE_EPOCH))
            wiring.keep(Attachment(trainer)).on(Events.EPOCH_STARTED, reducers[tag]._keeper.realign_runs, Order.REDUCE)
            wiring.keep(Attachment(engine)).on(Events.STARTED, lambda _: wiring.write_closed_windows())
    for monitor in monitors:
        wiring.keep(monitor.attach(trainer))
        for tag, engine in engines.items():
            if tag != _TRAIN and (watching := monitor.watch_evaluator(trainer, tag, engine)) is not None:
                wiring.keep(watching)
    if serve:
        logger.serve()
    return logger


def _choose_monitors(given: Iterable[Monitor], model: Any, optimizers: Any) -> list[Monitor]:
    defaults = [TimeMonitor(), ThroughputMonitor(), SystemMonitor(), EnvironmentMonitor(), HealthMonitor()]
    gradients = [] if model is None else [GradientMonitor(model, optimizers)]
    chosen = [*defaults, *gradients, *given]
    if not all(isinstance(monitor, Monitor) for monitor in chosen):
        raise TypeError("monitors takes a list of this package's monitors, such as [ThroughputMonitor(tokens=len)]")
    return list({type(monitor): monitor for monitor in chosen}.values())


def _tag_engines(trainer: Engine, evaluators: Engine | Mapping[str, Engine] | None) -> dict[str, Engine]:
    check_engine(trainer, "trainer")
    tagged = {} if evaluators is None else evaluators if isinstance(evaluators, Mapping) else {"val": evaluators}
    for tag, evaluator in tagged.items():
        check_name(tag, "an evaluator's tag")
        check_engine(evaluator, "an evaluator")
    if _TRAIN in tagged:
        raise ValueError(f"{_TRAIN!r} is the trainer's tag. Give the evaluator another, such as 'train_eval'.")
    engines = {_TRAIN: trainer, **tagged}
    if len(set(map(id, engines.values()))) < len(engines):
        raise ValueError("One engine was given under two tags, so each of its runs would be logged under both.")
    return engines
