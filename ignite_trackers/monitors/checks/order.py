"""`same_order`: a shuffling `DistributedSampler` never gets `set_epoch`."""

from typing import Any

from ignite.distributed import DistributedProxySampler
from ignite.engine import Engine, Events
from torch.utils.data import DistributedSampler, SequentialSampler

from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.monitors.checks.base import Check, guarded

_KIND = "same_order"


class OrderCheck(Check):
    """It counts passes over the loader, since an epoch may be shorter or longer than one.

    Two passes in one order are no proof while the run goes on: `set_epoch` may only be one behind.
    """

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._first: tuple[int, ...] | None = None  # What settled the order of the first batch.
        self._iterations = 0
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)
        attachment.on(RUN_ENDS, self._end_run, Order.MEASURE)

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        loader: Any = engine.state.dataloader
        sampler = _shuffling_sampler(loader)
        order = None if sampler is None else (id(getattr(loader, "dataset", None)), sampler.epoch, sampler.seed)
        if self._first is None and order:
            self._first = order
            self._length = len(loader)
        if not order or order != self._first or self._length < 2:
            if order and order != self._first:
                self.note_checked(_KIND)
            self._first = None
            self._iterations = 0
            self.finish()
            return
        self._iterations += 1
        if self._iterations > 2 * self._length:
            self._report(engine)

    def _end_run(self, engine: Engine) -> None:
        if self._first and self._iterations > self._length and (engine.state.max_epochs or 1) > 1:
            self._report(engine)

    def _report(self, engine: Engine) -> None:
        self._first = None
        self.finish()
        self.note_checked(_KIND)
        message = (
            "The loader's DistributedSampler shuffles by its epoch, and that never changes, so every pass has the "
            "same batches in the same order. Call sampler.set_epoch(trainer.state.epoch) at Events.EPOCH_STARTED."
        )
        self.report(_KIND, message, step=engine.state.iteration)


def _shuffling_sampler(loader: Any) -> "DistributedSampler[Any] | None":
    """Not a subclass with an order of its own, which may shuffle in any way."""
    for owner in (getattr(loader, "batch_sampler", None), loader):
        sampler: Any = getattr(owner, "sampler", None)
        iterate = getattr(type(sampler), "__iter__", None)
        if iterate is DistributedSampler.__iter__ and sampler.shuffle:
            return sampler  # type: ignore[no-any-return]
        if iterate is DistributedProxySampler.__iter__ and _draws_from_the_seed(sampler.sampler):
            return sampler  # type: ignore[no-any-return]
    return None


def _draws_from_the_seed(sampler: Any) -> bool:
    """Ignite's proxy seeds torch with its epoch. That settles the order of torch's samplers without a generator."""
    is_torchs = type(sampler).__module__ == SequentialSampler.__module__
    return is_torchs and not isinstance(sampler, SequentialSampler) and getattr(sampler, "generator", None) is None
