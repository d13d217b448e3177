"""What the pipeline does with each closed window, whichever handlers write it."""

import functools

from ignite_trackers.core.errors import ErrorReporter, announce
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.core.threads import Job
from ignite_trackers.diagnosis.losses import is_gradient_norm, is_harmless_nan
from ignite_trackers.engine.context import EngineContext
from ignite_trackers.engine.monitor_hooks import overrides, show_window
from ignite_trackers.windows.stats import COUNT
from ignite_trackers.windows.totals import RESTORED, ranks_without_their_numbers
from ignite_trackers.windows.window import Window


def is_needed_here(context: EngineContext) -> bool:
    """Whether anything on this rank needs the windows' numbers. If not, it merges nothing."""
    if context.exchange is None or global_rank() == context.exchange.ranks[0]:
        return True
    is_written = context.subscriptions and any(each.sink.has_trackers for each in context.subscriptions.all())
    # The default monitors matter only where their values are written.
    return bool(is_written) or any(overrides(each, "on_window") and not each.is_default for each in context.monitors)


def window_jobs(context: EngineContext, window: Window, check: Job | None, errors: ErrorReporter) -> list[Job]:
    """Wait for the window, add its counts to the totals, `check` it, and show it to each monitor."""
    pipeline = context.pipeline
    jobs: list[Job] = [pipeline.receiving(window, errors), functools.partial(context.totals.add, window)]
    jobs += [check] if check else []
    for monitor in context.monitors:
        if overrides(monitor, "on_window"):
            show = functools.partial(show_window, monitor, window)
            keep = functools.partial(window.monitor_values.setdefault, id(monitor))
            jobs.append(pipeline.guarded(type(monitor).__name__, id(monitor), show, keep, errors, must_run=True))
    return [*jobs, functools.partial(setattr, window, "is_processed", True)]


def check_window(
    context: EngineContext, window: Window, name: str | None, has_views: bool, errors: ErrorReporter
) -> None:
    """Warn if a mean is not what it seems. One rank warns for all, but under `strict` each raises."""
    if window.is_read and (errors.strict or window.is_reporting_rank):
        _check_resume(window)
        if "nonfinite" not in context.ignored_findings:
            _check_numbers(window, name, errors)
        if has_views:
            _check_views(window, errors)


def _check_numbers(window: Window, name: str | None, errors: ErrorReporter) -> None:
    for key, iteration, rank in window.nonfinite():
        if is_gradient_norm(key) or is_harmless_nan(key, window.section("loss")):
            continue
        where = f"at iteration {iteration}"
        if name not in (None, "train"):
            where = f"at iteration {window.batch_number(iteration, rank)} of {name!r}"
        message = f"{key!r} was NaN or infinite {where} on rank {rank}."
        errors.report(("nonfinite", name, key), f"{message} Look at that step, and at the update before it.")


def _check_views(window: Window, errors: ErrorReporter) -> None:
    counts = window.rank_stats[COUNT]
    has_view = counts[:, [bool(key.view) for key in window.keys]].any(1)
    if has_view.any() and (counts.any(1) & ~has_view).any():
        errors.report(
            "views",
            "A handler's output_transform is known only on some ranks, so its means cover only those. "
            "Give the output_transform to the DistributedReducer on every rank.",
        )


def _check_resume(window: Window) -> None:
    if window.section(RESTORED.section) and (short := ranks_without_their_numbers(window)):
        announce(
            f"The checkpoint lacked the open window of {short} of {len(window.ranks)} ranks, so the means at iteration "
            f"{window.iteration} have only their iterations since the resume. To keep all, call the logger's "
            "state_dict and load_state_dict on every rank, as Ignite's Checkpoint does."
        )
