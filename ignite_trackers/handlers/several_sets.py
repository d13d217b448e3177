"""Notices one evaluator that is run on several data sets, whose scores then share its curves."""

import contextlib
from collections.abc import Sized
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.context import context_of, new_attachment


def warn_of_several_sets(evaluator: Engine, tag: str, trainer: Engine) -> Attachment:
    """Other data at the same step shows it, and so does going back to earlier data. A set that is made anew doesn't."""
    earlier: list[Any] = []  # The last two sets.
    last_iteration = -1
    is_last_kept = False  # Whether the program has used the last one twice, and so doesn't make its sets anew.

    def check(engine: Engine) -> None:
        nonlocal last_iteration, is_last_kept
        data = _data_set(engine.state.dataloader)
        is_at_the_same_step = trainer.state.iteration == last_iteration
        last_iteration = trainer.state.iteration
        if data is None:
            return
        if earlier and data is earlier[-1]:
            is_last_kept = True
            return
        is_other = earlier and (is_last_kept or _length(data) != _length(earlier[-1]))
        is_last_kept = False
        if earlier and (data is earlier[0] or (is_at_the_same_step and is_other)):
            context_of(engine).errors.report(
                ("several sets", tag),
                f"The evaluator {tag!r} is run on more than one data set, and all their scores share its curves. To "
                'part them, make an evaluator for each set, as in evaluators={"train": train_evaluator, "val": '
                "val_evaluator}.",
            )
        earlier[:] = [*earlier[-1:], data]

    attachment = new_attachment(evaluator)
    attachment.on(Events.EPOCH_COMPLETED, check)
    return attachment


def _data_set(loader: Any) -> Any:
    """None for an iterator, which is another object each time. A progress bar has its loader as `iterable`."""
    loader = getattr(loader, "iterable", loader)
    data = getattr(loader, "dataset", loader)
    return data if data is not loader or isinstance(data, Sized) else None


def _length(data: Any) -> int | None:
    """An iterable data set may have a `__len__` that raises."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data)
    return None
