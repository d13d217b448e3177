"""`wrong_mode`: dropout or batch norm is active in an evaluation, or stays off in training after one."""

import functools
import itertools
from collections.abc import Callable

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
_EARLY_EPOCHS = 3
_RATES_OF_DROPOUT = ("dropout", "drop_prob")  # Those of attention, recurrent layers and stochastic depth.


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    if any(type(rate := vars(module).get(name)) is float and rate > 0 for name in _RATES_OF_DROPOUT):
        return True
    # As in F.dropout(x, 0.5, self.training), unless that is a layer's name, or its rate is set to 0.
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    has_no_rate = any(
        "drop" in name and not value for name, value in vars(module).items() if type(value) in (int, float)
    )
    return {"dropout", "training"} <= set(names) and not has_no_rate and not hasattr(module, "dropout")


def _layers_with_a_mode(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if _depends_on_mode(module)}


def _described(name: str, layer: nn.Module) -> str:
    return f"{plain_name(name) or 'model'!r} ({type(layer).__name__})"


class _ModeCheck(Check):
    """Only a call shows the mode: a step may set it and put it back, or may use another model."""

    def watch_calls(self, layers: dict[str, nn.Module], on_call: Callable[[dict[str, nn.Module]], object]) -> None:
        """Until `finish`, pass on those of some `layers` that are about to run."""
        assert self.model is not None
        if self.traced_hooks:  # One more hook there would have it compiled again.
            return
        # No hook runs inside compiled code, but one on the wrapper around it does.
        for module in self.model.modules():
            is_wrapper = is_instance(module, "torch._dynamo", "OptimizedModule")
            if is_wrapper or getattr(module, "_compiled_call_impl", None):
                parts = set(module.modules())
                inside = {name: layer for name, layer in layers.items() if layer in parts}
                layers = {name: layer for name, layer in layers.items() if layer not in parts}
                if is_wrapper and inside:
                    self.hook(module.register_forward_pre_hook, lambda *_, inside=inside: on_call(inside))
        for name in spread(list(layers), _MOST_HOOKS):
            one = {name: layers[name]}
            self.hook(layers[name].register_forward_pre_hook, lambda *_, one=one: on_call(one))

    def parents_of(self, name: str) -> list[nn.Module]:
        """From the model itself inwards."""
        assert self.model is not None
        path = name.split(".")
        return [self.model.get_submodule(".".join(path[:length])) for length in range(len(path))]


class EvaluationModeCheck(_ModeCheck):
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
        self.watch_calls(_layers_with_a_mode(self.model), self._on_call)
        self.listen(Events.ITERATION_COMPLETED, functools.partial(self._judge, tag), evaluator)
        self.listen(RUN_ENDS, lambda _: self.finish(), evaluator)

    @guarded
    def _on_call(self, layers: dict[str, nn.Module]) -> None:
        """A layer that was switched on by itself, as for Monte Carlo dropout, has a parent that is off."""
        self._was_called = True
        for name, layer in layers.items():
            if layer.training and all(parent.training for parent in self.parents_of(name)):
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
                "makes the scores wrong. Call model.eval() in its step."
            )
            self.report(_KIND, message, step=self.iteration())


class TrainingModeCheck(_ModeCheck):
    """Whenever the model is found off, it watches the next steps.

    A model that has come back on after an earlier such gap, and now doesn't, was switched off on purpose. So was one
    that has been frozen since.
    """

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._layers: dict[str, nn.Module] = {}  # Those that were on at first.
        self._epochs = self._steps_off = 0
        self._off_since: int | None = None
        self._gap = ""
        self._harmless_gaps: set[str] = set()
        self._modes: set[bool] = set()  # Of the calls with gradients in this step.
        self.listen(Events.ITERATION_COMPLETED, self._find_layers)
        attachment.on(Events.EPOCH_STARTED, self._begin_epoch, Order.MEASURE)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        attachment = new_attachment(evaluator)
        attachment.on(Events.STARTED, lambda _: trainer.state.iteration or self._note_layers(), Order.MEASURE)
        attachment.on(Events.ITERATION_COMPLETED, lambda _: self._look(trainer), Order.MEASURE)
        return attachment

    def before_close(self, engine: Engine) -> None:
        """An evaluation that we don't know of is taken for one only early in the run."""
        if self._epochs <= _EARLY_EPOCHS:
            self._look(engine)

    def _begin_epoch(self, engine: Engine) -> None:
        self._epochs += 1
        self.before_close(engine)

    def _find_layers(self, engine: Engine) -> None:
        if self._off_since is None:
            self.finish()
            self._note_layers()
        if self._layers:
            self.note_checked(_KIND)

    @guarded
    def _note_layers(self) -> None:
        assert self.model is not None
        layers = _layers_with_a_mode(self.model)
        self._layers = {name: layer for name, layer in layers.items() if self._is_on(name, layer)}
        self._trainable = sum(weight.requires_grad for weight in self.model.parameters())

    def _is_on(self, name: str, layer: nn.Module) -> bool:
        """A layer that is off while its parent is on has been frozen by itself, and doesn't show an evaluation."""
        return layer.training or self.parents_of(name)[-1].training

    @guarded
    def _look(self, trainer: Engine) -> None:
        if self._off_since is not None or not self._layers:
            return
        state = trainer.state
        is_between_epochs = state.epoch_length and state.iteration % state.epoch_length == 0
        self._gap = "between epochs" if is_between_epochs else "within an epoch"
        self._gap = self._gap if state.iteration else "before training"
        if self._gap not in self._harmless_gaps and not any(itertools.starmap(self._is_on, self._layers.items())):
            self._off_since = state.iteration
            self._steps_off = 0
            self._modes = set()
            self.listen(Events.ITERATION_STARTED, self._begin_watching)
            self.listen(Events.ITERATION_COMPLETED, self._after_iteration)

    @guarded
    def _begin_watching(self, engine: Engine) -> None:
        """From the second step on. Most programs have switched the model on by then, and get no hook."""
        if self._steps_off == 1:
            self.watch_calls(self._layers, self._on_call)

    @guarded
    def _on_call(self, layers: dict[str, nn.Module]) -> None:
        if torch.is_grad_enabled():
            self._modes.update(itertools.starmap(self._is_on, layers.items()))

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        assert self.model is not None
        if engine.state.iteration == self._off_since:
            return
        self._steps_off += 1
        has_trained_off = self._modes == {False} or self._steps_off == 1
        has_trained_off = has_trained_off and not any(itertools.starmap(self._is_on, self._layers.items()))
        self._modes = set()
        if not has_trained_off or self._trainable > sum(weight.requires_grad for weight in self.model.parameters()):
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
