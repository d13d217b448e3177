"""What the checks share: the model and optimizers, and hooks that go when a check is done."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from ignite.engine import Engine, Events
from torch.utils.hooks import unserializable_hook

from ignite_trackers.core.device import is_capturing
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.keys import plain_name
from ignite_trackers.core.libraries import if_imported
from ignite_trackers.diagnosis.tensors import spread
from ignite_trackers.engine.attachment import AnyEvents, Attachment, Order
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.monitors.base import Monitor
from ignite_trackers.monitors.hooks import Hook

Method = TypeVar("Method", bound=Callable[..., Any])

_MOST_PROBES = 6
_log = logging.getLogger("ignite_trackers")


def guarded(method: Method) -> Method:
    """A model that a check can't make sense of ends that check. That is no warning, since nobody asked for it."""

    @functools.wraps(method)
    def attempt(check: "Check", *args: Any) -> Any:
        try:
            return None if check.has_failed else method(check, *args)
        except Exception:
            check.has_failed = True
            _log.debug("%s has failed.", type(check).__name__, exc_info=True)
            return None

    return attempt  # type: ignore[return-value]


class Check(Monitor):
    """A monitor for one kind of bug. Most need only the first steps, and then `finish`, so that they cost nothing.

    Attributes:
        optimizers: by the prefix of their keys.
        traced_hooks: the handles of those that `finish` has had to leave.
    """

    is_default = True  # So that ranks which write nothing need not read the windows for it.
    has_failed = False

    def __init__(self, model: torch.nn.Module | None, optimizers: dict[str, Any]) -> None:
        self.model = model
        self.optimizers = optimizers
        self.traced_hooks: list[Any] = []
        self._open: list[Attachment] = []
        self._hooks: list[Any] = []
        self._gradient_hooks: list[Any] = []
        self._graphs_before = 0

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._engine = attachment.engine
        attachment.on_remove(self._remove_all)

    def listen(self, events: AnyEvents, action: Callable[[Engine], object], engine: Engine | None = None) -> None:
        """Until `finish`, call it before the user's handlers, by default on the trainer."""
        engine = engine or self._engine()
        assert engine is not None
        self._open.append(new_attachment(engine))
        self._open[-1].on(events, lambda engine: self.finish() if self.has_failed else action(engine), Order.MEASURE)

    def at_the_first_step(self, begin: Callable[[], object]) -> None:
        """Or after it if there are lazy weights, which take no hook until the first forward pass has made them."""
        groups = [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        is_lazy = any(torch.nn.parameter.is_lazy(weight) for group in groups for weight in group.get("params", ()))

        def once(_: Engine) -> None:
            self.finish()
            begin()

        self.listen(Events.ITERATION_COMPLETED if is_lazy else Events.ITERATION_STARTED, once)

    def hook(self, register: Callable[[Any], Any], action: Callable[..., object]) -> None:
        """Until `finish`, give a hook to a module's or an optimizer's `register_…` method."""
        if not self._hooks:
            self._graphs_before = _graphs_compiled()
        hook = Hook(lambda *args: None if is_capturing() else action(*args))
        self._hooks.append((register(hook), hook))

    def hook_gradient(self, register: Callable[[Any], Any], action: Callable[[torch.Tensor], object]) -> None:
        """Until `finish`, give a hook to a weight's `register_hook` or `register_post_accumulate_grad_hook`."""
        hook = Hook(lambda tensor: None if is_capturing() else action(tensor))
        self._gradient_hooks.append(register(unserializable_hook(hook)))

    def finish(self) -> None:
        """A hook that `torch.compile` may have traced stays, switched off, since taking it away would recompile."""
        while self._open:
            self._open.pop().remove()
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()
        has_compiled = _graphs_compiled() != self._graphs_before
        while self._hooks:
            handle, hook = self._hooks.pop()
            hook.is_on = False
            if has_compiled and not hook.has_run:
                self.traced_hooks.append(handle)
            else:
                handle.remove()

    def report_later(self, find: Callable[[], Finding | None]) -> None:
        """For evidence that is still on a device. The pipeline calls `find`, which may wait for it."""
        if (engine := self._engine()) is not None:
            context = context_of(engine)
            job = functools.partial(self.report_now, find)
            context.pipeline.submit([context.pipeline.waiting_for_device(job, context.errors)])

    @guarded
    def report_now(self, find: Callable[[], Finding | None]) -> None:
        if finding := find():
            self.report(finding.kind, finding.message, finding.key, step=finding.step, rank=finding.rank)

    def iteration(self) -> int:
        engine = self._engine()
        return 0 if engine is None else engine.state.iteration

    def name_of(self, weight: torch.Tensor) -> str:
        """For a message."""
        for name, own in self.model.named_parameters() if self.model is not None else ():
            if own is weight:
                return repr(plain_name(name))
        return f"the parameter of shape {tuple(weight.shape)}"

    def _remove_all(self) -> None:
        self.finish()
        while self.traced_hooks:
            self.traced_hooks.pop().remove()


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    weights = [weight for group in optimizer.param_groups for weight in group.get("params", ())]
    return [weight for weight in weights if not torch.nn.parameter.is_lazy(weight)]


def probes_among(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """A few that get gradients stand for all."""
    usable = [weight for weight in weights if not torch.nn.parameter.is_lazy(weight) and weight.requires_grad]
    return spread(usable, _MOST_PROBES)


def optimizer_name(prefix: str) -> str:
    return f"the optimizer {prefix[:-1]!r}" if prefix else "the optimizer"


def _graphs_compiled() -> int:
    """Only Dynamo's private counters tell whether it has been at work."""
    counters = if_imported("torch._dynamo.utils", "counters") or {}
    return int(counters.get("stats", {}).get("unique_graphs", 0))
