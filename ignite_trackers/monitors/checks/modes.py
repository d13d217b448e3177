"""`wrong_mode`: dropout or batch norm is active in an evaluation, or stays off in training after one."""

import functools
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import nn

from ignite_trackers.core.keys import plain_name
from ignite_trackers.core.libraries import is_instance
from ignite_trackers.diagnosis.tensors import spread
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment, Order
from ignite_trackers.engine.context import new_attachment
from ignite_trackers.monitors.checks.base import Check, guarded

_KIND = "wrong_mode"
_EVALUATIONS = 3
_MOST_HOOKS = 4
_ITERATIONS_OFF = 3
_RATES_OF_DROPOUT = ("dropout", "drop_prob")  # Those of attention, recurrent layers and stochastic depth.


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return any(type(rate := vars(module).get(name)) is float and rate > 0 for name in _RATES_OF_DROPOUT)


def _layers_with_a_mode(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if _depends_on_mode(module)}


def _described(name: str, layer: nn.Module) -> str:
    return f"{plain_name(name) or 'model'!r} ({type(layer).__name__})"


class EvaluationModeCheck(Check):
    """Only a call shows the mode: the step may set it and put it back, or may evaluate another model."""

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._is_found = self._was_called = False
        self._active: str | None = None

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        attachment = new_attachment(evaluator)
        runs_left = iter(range(_EVALUATIONS))

        def begin(engine: Engine) -> None:
            if not self._is_found and next(runs_left, None) is not None:
                self._watch_first_step(tag, engine)

        attachment.on(Events.STARTED, begin, Order.MEASURE)
        return attachment

    @guarded
    def _watch_first_step(self, tag: str, evaluator: Engine) -> None:
        assert self.model is not None
        self.finish()
        layers = _layers_with_a_mode(self.model)
        if not layers or self.traced_hooks:  # One more hook there would have it compiled again.
            return
        # No hook runs inside compiled code, but one on the wrapper around it does.
        compiled = [each for each in self.model.modules() if is_instance(each, "torch._dynamo", "OptimizedModule")]
        for wrapper in compiled:
            inside = {name: layer for name, layer in layers.items() if layer in set(wrapper.modules())}
            layers = {name: layer for name, layer in layers.items() if name not in inside}
            self.hook(wrapper.register_forward_pre_hook, functools.partial(self._on_call, inside))
        for name in spread(list(layers), _MOST_HOOKS):
            self.hook(layers[name].register_forward_pre_hook, functools.partial(self._on_call, {name: layers[name]}))
        self.listen(Events.ITERATION_COMPLETED, functools.partial(self._judge, tag), evaluator)
        self.listen(RUN_ENDS, lambda _: self.finish(), evaluator)

    @guarded
    def _on_call(self, layers: dict[str, nn.Module], *_: Any) -> None:
        """A layer that was switched on by itself, as for Monte Carlo dropout, has a parent that is off."""
        assert self.model is not None
        self._was_called = True
        for name, layer in layers.items():
            path = name.split(".")
            parents = [self.model.get_submodule(".".join(path[:length])) for length in range(len(path))]
            if layer.training and all(parent.training for parent in parents):
                self._active = self._active or _described(name, layer)

    @guarded
    def _judge(self, tag: str, evaluator: Engine) -> None:
        self.finish()
        if self._was_called:
            self.note_checked(_KIND)
        if self._active:
            self._is_found = True
            message = (
                f"The evaluator {tag!r} runs the model in training mode, so {self._active} is active there. That "
                "makes the scores wrong, and batch norm learns from their data. Call model.eval() in its step."
            )
            self.report(_KIND, message, step=self.iteration())


class TrainingModeCheck(Check):
    """Whenever the model is found off, it watches the next steps.

    A model that has come back on after an earlier such gap, and now doesn't, was switched off on purpose.
    """

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._layers: dict[str, torch.nn.Module] = {}  # Those that were on in the first step.
        self._epochs = 0
        self._off_since: int | None = None
        self._gap = ""
        self._harmless_gaps: set[str] = set()
        self.listen(Events.ITERATION_COMPLETED, self._find_layers)
        attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.MEASURE)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        attachment = new_attachment(evaluator)
        attachment.on(Events.ITERATION_COMPLETED, lambda _: self._look(trainer), Order.MEASURE)
        return attachment

    def before_close(self, engine: Engine) -> None:
        """An evaluation that we don't know of is taken for one only early in the run."""
        if self._epochs <= 2:
            self._look(engine)

    def _begin_epoch(self, engine: Engine) -> None:
        self._epochs += 1
        self.before_close(engine)

    @guarded
    def _find_layers(self, engine: Engine) -> None:
        assert self.model is not None
        self.finish()
        if self.model.training:
            self._layers = {name: layer for name, layer in _layers_with_a_mode(self.model).items() if layer.training}
        if self._layers:
            self.note_checked(_KIND)

    @guarded
    def _look(self, trainer: Engine) -> None:
        assert self.model is not None
        if self._layers and self._off_since is None and not self.model.training:
            state = trainer.state
            is_between_epochs = state.epoch_length and state.iteration % state.epoch_length == 0
            self._gap = "between epochs" if is_between_epochs else "within an epoch"
            if self._gap not in self._harmless_gaps:
                self._off_since = state.iteration
                self._steps_off = 0
                self.listen(Events.ITERATION_COMPLETED, self._after_iteration)

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        assert self.model is not None
        if engine.state.iteration == self._off_since:
            return
        self._steps_off += 1
        if self.model.training or any(layer.training for layer in self._layers.values()):
            self._harmless_gaps.add(self._gap)
            self._off_since = None
            self.finish()
        elif self._steps_off >= _ITERATIONS_OFF:
            self.finish()
            message = (
                f"The model has stayed in evaluation mode since iteration {self._off_since}, so training goes on with "
                f"{_described(*next(iter(self._layers.items())))} and its like switched off. Call model.train() after "
                "each evaluation, or at the start of the step."
            )
            self.report(_KIND, message, step=self._off_since)
