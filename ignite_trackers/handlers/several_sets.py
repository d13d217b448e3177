"""Notices one evaluator that is run on several data sets, whose scores then share its curves."""

from collections.abc import Sequence, Sized
from typing import Any

from ignite.engine import Engine, Events

from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.context import context_of, new_attachment


def warn_of_several_sets(evaluator: Engine, tag: str, trainer: Engine) -> Attachment:
    """Other data at the same step shows it, and so does going back to earlier data. A set that is made anew doesn't."""
    earlier: list[Any] = []  # The last two sets.
    last_iteration = -1

    def check(engine: Engine) -> None:
        nonlocal last_iteration
        data = _data_set(engine.state.dataloader)
        is_at_the_same_step = trainer.state.iteration == last_iteration
        last_iteration = trainer.state.iteration
        if data is None or (earlier and data is earlier[-1]):
            return
        if earlier and (data is earlier[0] or (is_at_the_same_step and _differ(data, earlier[-1]))):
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


def _differ(first: Any, second: Any) -> bool:
    """Two lists or ranges of one length may be the same data, made twice."""
    return not (isinstance(first, Sequence) and isinstance(second, Sequence)) or len(first) != len(second)
