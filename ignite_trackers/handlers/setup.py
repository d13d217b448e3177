"""Everything in one call."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.core.checks import as_step, check_function, check_name, check_seconds
from ignite_trackers.core.config import as_mapping
from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.core.finding import KINDS
from ignite_trackers.core.keys import Patterns, as_patterns
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.engine.attachment import Order, check_engine
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.optimizers import as_optimizers
from ignite_trackers.engine.reducer import BY_SETUP, BY_USER, Reducer, reducer_of
from ignite_trackers.engine.reducer_options import ReducerOptions, check_writer_in_group
from ignite_trackers.engine.timing import add_time_handlers
from ignite_trackers.handlers.loggers.follower import Confidence
from ignite_trackers.handlers.loggers.logger import TrackerLogger, attachments_of
from ignite_trackers.handlers.metric_logging import MetricLoggingHandler
from ignite_trackers.handlers.record_jobs import Derived
from ignite_trackers.handlers.several_sets import warn_of_several_sets
from ignite_trackers.handlers.state import StepTransform, step_for
from ignite_trackers.handlers.visualization import VisualizationHandler, Visualizer
from ignite_trackers.monitors.base import Monitor
from ignite_trackers.monitors.environment import EnvironmentMonitor
from ignite_trackers.monitors.gradients import GradientMonitor
from ignite_trackers.monitors.health import HealthMonitor
from ignite_trackers.monitors.setup import SetupMonitor
from ignite_trackers.monitors.stall import StallMonitor
from ignite_trackers.monitors.system import SystemMonitor
from ignite_trackers.monitors.throughput import ThroughputMonitor
from ignite_trackers.monitors.time_budget import TimeMonitor
from ignite_trackers.trackers.registry import Trackers, make_trackers
from ignite_trackers.trackers.tensorboard.server import server_flags
from ignite_trackers.windows.outputs import OutputTransform
from ignite_trackers.writer.resume import position_before
from ignite_trackers.writer.run_writer import WriterOptions

_TRAIN = "train"
_ITERATION = Events.ITERATION_COMPLETED
# Some evaluators override `run` and fire no other event, so that their reducer never sees them start.
_LONE_EPOCH = Events.EPOCH_COMPLETED(event_filter=lambda engine, _: context_of(engine).subscriptions is None)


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
    derived: Mapping[str, Callable[[Any], Any]] | None = None,
    class_names: Iterable[Any] | None = None,
    exclude: Patterns = (),
    visualizers: Mapping[str, Visualizer] | None = None,
    local_evaluators: str | Collection[str] = (),
    group: Any = None,
    timeout: float = 60.0,
    backend: str | None = None,
    batch_size: Any = None,
    reductions: Mapping[str, str] | None = None,
    serve: bool | Mapping[str, Any] = False,
    rank: int = 0,
    strict: bool = False,
    on_existing: str = "auto",
    mask: Patterns = (),
    unmask: Patterns = (),
    capture_output: bool = False,
    ignore_findings: str | Iterable[str] = (),
    trainer_metric_names: str | Iterable[str] | None = "all",
    evaluator_metric_names: str | Iterable[str] | None = "all",
    **tensorboard_options: Any,
) -> TrackerLogger:
    """Attach timers, reducers, handlers and monitors to a trainer and its evaluators. Call it on every rank.

    A second call for the same trainer closes and replaces the first.

    Args:
        output_path: the run's folder.
        trainer: it is tagged "train".
        optimizers: an optimizer or a dict of them.
        evaluators: a dict of engines by tag, or one engine, which is tagged "val". Each of their runs gives one point,
            at the trainer's step. One that you tag "train" is logged as "train_eval".
        log_every_iters: the length of a window.
        log_every_secs: the length of a window in seconds, in place of `log_every_iters`.
        model: also log the norms of its gradients and weights, check its mode, and say where a NaN was born.
        monitors: your own, and configured ones of ours, each in place of the default of its kind.
        global_step_transform: the trainer's step, such as `lambda engine, _: (engine.state.iteration + 3) // 4`.
        output_transform: reshapes the trainer's output, as for `MetricLoggingHandler`.
        derived: as for `MetricLoggingHandler`, for each engine that has the keys that a function reads.
        class_names, exclude: as for `MetricLoggingHandler`.
        visualizers: functions as for `VisualizationHandler`, by tag. An evaluator's is called when it has run, and
            the trainer's after each epoch.
        local_evaluators: the tags of evaluators that run on the writing rank alone.
        group, timeout, backend, batch_size, reductions: as for `DistributedReducer`.
        serve: also start TensorBoard's server. A dict gives the options of `TrackerLogger.serve`.
        trackers, config, name, rank, strict, on_existing, mask, unmask, capture_output: as for `TrackerLogger`.
        ignore_findings: the kinds of finding not to look for. The report says that they were not checked.
        trainer_metric_names, evaluator_metric_names: the entries of `state.metrics` to log.
        tensorboard_options: `flush_secs`, `filename_suffix` and `purge_step`, as for `TensorboardLogger`.

    Example:
        >>> with setup_tracking("runs/a", trainer, optimizer, {"val": evaluator}, trackers=["jsonl"]) as logger:
        ...     state = trainer.run(loader, max_epochs=2)
    """
    engines = _tag_engines(trainer, evaluators)
    renamed = {_TRAIN: _tag_for_train(evaluators)} if isinstance(evaluators, Mapping) and _TRAIN in evaluators else {}
    local = [renamed.get(tag, tag) for tag in as_patterns(local_evaluators, "local_evaluators")]
    visualizers = visualizers or {}
    if unknown := [tag for tag in (*local, *visualizers) if tag not in engines]:
        raise ValueError(f"{unknown[0]!r} is not the tag of an engine. The tags are: {', '.join(engines)}")
    every = window_length(log_every_iters, log_every_secs)
    check_function(global_step_transform, "global_step_transform")
    cadence = _ITERATION if log_every_secs else _ITERATION(every=every)

    def trainers_step(engine: Engine, event: Any) -> int:
        return step_for(trainer, _ITERATION, global_step_transform, context_of(trainer).errors)

    # All parts are made before any is attached, so that a wrong argument leaves the engines as they were.
    writer_options = WriterOptions(output_path, name, rank, on_existing, masker=SecretMasker(mask, unmask))
    config = None if config is None else as_mapping(config)
    purge_after = position_before(tensorboard_options.pop("purge_step", None))
    server_options = serve if isinstance(serve, Mapping) else {}
    server_flags("", server_options)  # It raises for a wrong one.
    trackers = make_trackers(trackers, tensorboard=_tracker_options(tensorboard_options))
    monitors = _choose_monitors(monitors, model, optimizers, ErrorReporter(strict))
    ignored = check_kinds(ignore_findings, monitors)
    exclude = as_patterns(exclude, "exclude")
    if class_names is not None and not isinstance(class_names, Collection):
        class_names = list(class_names)
    derived = None if derived is None else Derived(derived)  # One for all engines, of which one has to have its keys.
    reducer_options = {}
    handlers: dict[str, list[Any]] = {}
    for tag in engines:
        training = tag == _TRAIN
        reducer_options[tag] = ReducerOptions(
            group=None if tag in local else group,
            local=tag in local,
            timeout=timeout,
            backend=backend,
            batch_size=batch_size,
            reductions=reductions,
            output_transform=output_transform if training else None,
            name=tag,
        )
        handler = MetricLoggingHandler(
            tag,
            optimizers if training else None,
            global_step_transform=global_step_transform if training else trainers_step,
            output_transform=output_transform if training else None,
            exclude=exclude,
            class_names=class_names,
            derived=derived,
            metric_names=trainer_metric_names if training else evaluator_metric_names,
        )
        handler.expects_loss = training
        handlers[tag] = [handler]
        if tag in visualizers:
            handlers[tag].append(VisualizationHandler(tag, visualizers[tag], trainers_step))
    check_writer_in_group(group, rank, ErrorReporter(strict))
    if rank == global_rank():
        writer_options.check_folder(trackers)
    if renamed and rank == global_rank():
        announce(f"{_TRAIN!r} is the trainer's tag, so the evaluator with that tag is logged as {renamed[_TRAIN]!r}.")

    tracking = new_attachment(trainer, "tracking")
    logger = TrackerLogger(
        output_path,
        trackers,
        name=name,
        config=config,
        rank=rank,
        strict=strict,
        on_existing=on_existing,
        mask=mask,
        unmask=unmask,
        capture_output=capture_output,
    )
    tracking.on_remove(logger.close)
    with contextlib.ExitStack() as on_error:
        on_error.push(logger)  # The caller gets no logger that it could close.
        attachments = attachments_of(logger)
        attachments.hide_after(purge_after)
        attachments.follower.consider(trainer, _TRAIN, Confidence.CERTAIN)
        attachments.keep(add_time_handlers(trainer))
        _announce_replaced_reducers(engines)
        attachments.keep(Reducer(trainer, cadence, reducer_options[_TRAIN], BY_SETUP, log_every_secs).attachment)
        # Handlers write last, so that they see the metrics and learning rates of those that the user adds later.
        for handler, event in zip(handlers[_TRAIN], (cadence, Events.EPOCH_COMPLETED), strict=False):
            attachments.attach(trainer, handler, event, Order.LAST_WRITE)
        attachments.ignore_findings(ignored, engines.values())
        for monitor in monitors:
            attachments.keep(monitor.attach(trainer))
        for tag, evaluator in list(engines.items())[1:]:
            _attach_evaluator(logger, evaluator, reducer_options[tag], handlers[tag])
            if rank == global_rank():
                attachments.keep(warn_of_several_sets(evaluator, tag, trainer))
            attachments.cover_other_ranks(evaluator, handlers[tag][0], rank, lambda: trainers_step(trainer, None))
            for monitor in monitors:
                if (watching := monitor.on_evaluator(trainer, tag, evaluator)) is not None:
                    attachments.keep(watching)
        if serve or isinstance(serve, Mapping):
            logger.serve(**server_options)
        on_error.pop_all()
    return logger


def window_length(log_every_iters: int | None, log_every_secs: float | None) -> int:
    """In iterations. It raises if either argument is wrong."""
    every = 1 if log_every_iters is None else as_step(log_every_iters, "log_every_iters")
    if every < 1:
        raise ValueError(f"log_every_iters must be at least 1, not {every}")
    if log_every_secs is not None:
        check_seconds(log_every_secs, "log_every_secs")
    return every


def _announce_replaced_reducers(engines: Mapping[str, Engine]) -> None:
    for tag, engine in engines.items():
        if (earlier := reducer_of(context_of(engine))) and earlier.role == BY_USER and global_rank() == 0:
            announce(
                f"setup_tracking replaces the DistributedReducer on {tag!r}, which gets no more results. Give that "
                "one's options to setup_tracking instead."
            )


def _attach_evaluator(logger: TrackerLogger, evaluator: Engine, options: ReducerOptions, handlers: list[Any]) -> None:
    attachments = attachments_of(logger)
    attachments.keep(add_time_handlers(evaluator))
    attachments.keep(Reducer(evaluator, Events.COMPLETED, options, BY_SETUP).attachment)
    extras = attachments.keep(new_attachment(evaluator))
    extras.on(Events.STARTED, lambda _: attachments.write_closed_windows())
    for handler in handlers:
        attachments.attach(evaluator, handler, Events.COMPLETED, Order.LAST_WRITE)
        extras.on(_LONE_EPOCH, handler, Order.LAST_WRITE, (logger, _LONE_EPOCH))


def _tracker_options(options: dict[str, Any]) -> dict[str, Any]:
    """Ignite's `setup_tb_logging` hands further keywords to `SummaryWriter`. Two of those mean nothing here."""
    if unknown := options.keys() - {"flush_secs", "filename_suffix", "comment", "max_queue"}:
        raise TypeError(f"setup_tracking() got an unexpected keyword argument {min(unknown)!r}")
    return {name: value for name, value in options.items() if name in ("flush_secs", "filename_suffix")}


def _choose_monitors(given: Iterable[Monitor], model: Any, optimizers: Any, errors: ErrorReporter) -> list[Monitor]:
    chosen: list[Monitor] = [TimeMonitor(), ThroughputMonitor(), SystemMonitor(), EnvironmentMonitor()]
    chosen += [HealthMonitor(), StallMonitor(), SetupMonitor(model)]
    if model is not None:
        chosen.append(GradientMonitor(model, optimizers))
    for default in chosen:
        default.is_default = True
    for monitor in given:
        if not isinstance(monitor, Monitor):
            raise TypeError(f"monitors takes instances of Monitor, such as [ThroughputMonitor()], not {monitor!r}")
        replaced = [earlier for earlier in chosen if earlier is monitor or monitor.replaces(earlier)]
        if not all(earlier.is_default or earlier is monitor for earlier in replaced):
            kind = type(monitor).__name__
            errors.report(kind, f"Two {kind}s would log the same keys, so only the later one is attached. Pass one.")
        chosen = [earlier for earlier in chosen if not any(earlier is other for other in replaced)] + [monitor]
    for monitor in chosen:
        if isinstance(monitor, (HealthMonitor, SetupMonitor)) and not monitor.optimizers:
            monitor.optimizers = as_optimizers(optimizers)
    return chosen


def check_kinds(kinds: str | Iterable[str], monitors: list[Monitor]) -> list[str]:
    """A monitor of the user's may have any."""
    listed = list(as_patterns(kinds, "ignore_findings"))
    are_all_ours = all(type(monitor).__module__.startswith("ignite_trackers.") for monitor in monitors)
    for kind in listed:
        if kind == "failed" or (are_all_ours and kind not in KINDS):
            raise ValueError(f"ignore_findings takes some of {', '.join(KINDS)}, and not {kind!r}")
    return listed


def _tag_engines(trainer: Engine, evaluators: Engine | Mapping[str, Engine] | None) -> dict[str, Engine]:
    check_engine(trainer, "trainer")
    tagged = {} if evaluators is None else evaluators
    if not isinstance(tagged, Mapping):
        tagged = {"val": tagged}
    for tag, evaluator in tagged.items():
        check_name(tag, "an evaluator's tag")
        check_engine(evaluator, "an evaluator")
    engines = {_TRAIN: trainer}
    engines.update({_tag_for_train(tagged) if tag == _TRAIN else tag: evaluator for tag, evaluator in tagged.items()})
    if len(set(map(id, engines.values()))) < len(engines):
        raise ValueError("One engine was given under two tags, so each of its runs would be logged under both.")
    return engines


def _tag_for_train(taken: Collection[str]) -> str:
    """For an evaluator that the user has tagged like the trainer, whose losses and times would share its curves."""
    tag = f"{_TRAIN}_eval"
    while tag in taken:
        tag += "_"
    return tag
