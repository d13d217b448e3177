"""The sizes of gradients and weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.checks import check_name
from ignite_trackers.core.device import is_capturing, is_dtensor
from ignite_trackers.core.errors import announce
from ignite_trackers.core.keys import Patterns, as_patterns, matches
from ignite_trackers.diagnosis.nan_origin import GRADIENT_SUMS
from ignite_trackers.engine.attachment import RUN_ENDS, Attachment
from ignite_trackers.engine.context import EngineContext, context_of
from ignite_trackers.engine.optimizers import as_optimizers, hookable
from ignite_trackers.media.histogram import Histogram
from ignite_trackers.monitors.base import Monitor
from ignite_trackers.windows.means import Means

# Checkpoints store these names.
_STEPS = "gradient steps"
_READY = "gradient values"


class GradientMonitor(Monitor):
    """Takes gradients as the optimizer is about to use them: accumulated, unscaled and clipped.

    Every step counts, also through a wrapper or with a closure. For the norm before clipping, record what the clipping
    returns: `record_metric("grad_norm", clip_grad_norm_(model.parameters(), 1.0))`.

    Keys: `grad-{tag}/norm` and `norm_max`, the mean and the highest over the window's optimizer steps, without those
    that AMP skipped; `grad-{tag}/weight_norm`, at the window's end. With a dict of optimizers, each one's name comes
    before `norm`. For a model sharded into DTensors, `norm` is the root of the mean square and there is no maximum.

    Args:
        optimizers: an optimizer or a dict of them. Without any, only weights are logged.
        per_layer: also `norm/{parameter}` and `weight_norm/{parameter}`.
        histograms: also `histogram/{parameter}`, at the window's first optimizer step, and `weight_histogram/…`.
        include: glob patterns of the parameters that get keys of their own. The totals cover all.
        name: goes before `norm` and the like, to tell several models apart. Of several monitors without one, the
            last keeps the plain keys, and the others get their optimizer's name, or `model_1` and so on.

    Example:
        >>> monitor = GradientMonitor(model, optimizer, per_layer=True, include="*weight")
        >>> logger = setup_tracking("runs/a", trainer, optimizer, monitors=[monitor])
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Any = None,
        *,
        per_layer: bool = False,
        histograms: bool = False,
        include: Patterns = "*",
        name: str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if name is not None:
            check_name(name, "name")
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise TypeError("The norms of FullyShardedDataParallel's flat shards would be wrong. Use fully_shard.")
        self._optimizers = as_optimizers(optimizers)
        self._patterns = as_patterns(include, "include")
        self._model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        self._chosen: set[str] = set()
        self._names: dict[torch.Tensor, str] = {}
        self._foreign: set[int] = set()  # Parameters that an optimizer has and the model doesn't.
        self._measured: set[str] = set()
        self._per_layer = per_layer
        self._histograms = histograms
        self._sharded = False
        self._find_parameters()
        self._gradient_histograms: dict[str, Histogram] = {}
        self._began_at = 0
        self._name = name
        self._label = f"{name}/" if name else ""

    def replaces(self, other: Monitor) -> bool:
        is_same = isinstance(other, GradientMonitor) and self._subject() == other._subject()
        return is_same or super().replaces(other)

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        attachment.on(Events.STARTED, self._begin)
        for prefix, optimizer in self._optimizers.items():
            hook = torch.compiler.disable(functools.partial(self._at_step, context_of(engine), prefix))
            if (inner := hookable(optimizer)) is not None:
                attachment.on_remove(inner.register_step_pre_hook(hook).remove)
        attachment.on(RUN_ENDS, self._report_unmeasured)

    def _find_parameters(self) -> None:
        """Called before each use, since `fully_shard` swaps the model's parameters and frees their memory."""
        named = [(key, w) for key, w in self._model.named_parameters() if w.is_floating_point() or w.is_complex()]
        if len(named) != len(self._names) or not all(weight in self._names for _, weight in named):
            self._names = {weight: key.replace("_orig_mod.", "") for key, weight in named}
            self._chosen = {key for key in self._names.values() if matches(key, self._patterns)}
            self._sharded |= any(map(is_dtensor, self._names)) or hasattr(self._model, "reshard")

    def _report_unmeasured(self, engine: Engine) -> None:
        for prefix, optimizer in self._optimizers.items():
            # A plain optimizer that never ran its hook simply took no step.
            is_plain = hookable(optimizer) is optimizer and type(optimizer).__module__.startswith("torch.optim")
            if prefix not in self._measured and not is_plain and engine.state.iteration > self._began_at:
                context_of(engine).errors.report(
                    ("no gradients", prefix),
                    f"No gradient norm was logged: {type(optimizer).__name__} showed no step on the model's "
                    'parameters. Pass the optimizer that it wraps, or use record_metric("grad_norm", ...).',
                )

    def _subject(self) -> tuple[Any, ...]:
        return self._name, id(self._model), set(map(id, self._optimizers.values()))

    def _begin(self, engine: Engine) -> None:
        self._began_at = engine.state.iteration
        monitors = context_of(engine).monitors
        unnamed = [each for each in monitors if isinstance(each, GradientMonitor) and not each._name]
        if self in unnamed[:-1] and not self._label:
            names = [*self._optimizers]
            self._label = names[0] if len(names) == 1 and names[0] else f"model_{unnamed.index(self) + 1}/"
            announce(f"One of several GradientMonitors logs as '{self._label}norm' and so on. Its name= sets that.")

    def _at_step(self, context: EngineContext, prefix: str, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_capturing():
            message = "The optimizer's step is captured in a CUDA graph, whose replays log no gradient norm."
            context.errors.announce_once(
                "captured step", f"{message} Compute it in the graph, and record_metric it after each replay."
            )
            self._measured.add(prefix)
            return None
        measure = functools.partial(
            context.errors.attempt, "GradientMonitor", self._measure_gradients, prefix, optimizer
        )
        # With a closure there are no gradients yet. The first argument is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _then_once(kwargs["closure"], measure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _then_once(args[1], measure), *args[2:]), kwargs
        measure()
        return None

    def _prefix(self, optimizer_prefix: str) -> str:
        return self._label if optimizer_prefix == self._label else self._label + optimizer_prefix

    @torch.no_grad()
    def _measure_gradients(self, optimizer_prefix: str, optimizer: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        if not all(weight in self._names or id(weight) in self._foreign for weight in weights):
            self._find_parameters()
            self._foreign.update(id(weight) for weight in weights if weight not in self._names)
        gradients = {self._names[weight]: weight.grad for weight in weights if weight in self._names}
        # An optimizer may step on copies of the weights in full precision. Those have no names.
        gradients = gradients or {f"#{index}": weight.grad for index, weight in enumerate(weights)}
        if not gradients:
            return
        self._measured.add(optimizer_prefix)
        prefix = self._prefix(optimizer_prefix)
        # A fused optimizer gets its gradients still scaled, and is told on the device whether to skip the step.
        scale = getattr(optimizer, "grad_scale", None)
        overflowed = getattr(optimizer, "found_inf", None)
        norms = self._norms(f"{prefix}norm", gradients, scale, overflowed)
        steps = {f"{prefix}norm": 1.0 if overflowed is None else (overflowed == 0).reshape(())}
        self.measure(GRADIENT_SUMS, norms, "sum", self._sharded)
        self.measure(_STEPS, steps, "sum", self._sharded)
        if not self._sharded:
            self.measure(_READY, {f"{prefix}norm_max": norms[f"{prefix}norm"]}, "max")
        if not self._histograms:
            return
        for name, gradient in gradients.items():
            if name in self._chosen and name not in self._gradient_histograms:
                values = _dense(gradient)
                self._gradient_histograms[name] = Histogram(values if scale is None else values / scale)

    def _norms(
        self, key: str, tensors: Mapping[str, torch.Tensor], scale: Any = None, overflowed: Any = None
    ) -> dict[str, torch.Tensor]:
        """If sharded, squares in place of norms, scaled so that their mean over the ranks is the whole's."""
        each = norm_of_each([_dense(tensor) for tensor in tensors.values()])
        each = each if scale is None else each / scale
        each = each if overflowed is None else torch.where(overflowed > 0, 0, each)
        if self._sharded:
            each = torch.stack([square * _shards(t) for square, t in zip(each.square(), tensors.values(), strict=True)])
        norms = {key: each.sum() if self._sharded else torch.linalg.vector_norm(each)}
        if self._per_layer:
            norms.update({f"{key}/{name}": n for name, n in zip(tensors, each, strict=True) if name in self._chosen})
        return norms

    @torch.no_grad()
    def before_close(self, engine: Engine) -> None:
        if weights := self._weights():
            self.measure(_READY, self._norms(f"{self._label}weight_norm", weights), "last", self._sharded)

    def _weights(self) -> dict[str, torch.Tensor]:
        self._find_parameters()
        return {name: weight for weight, name in self._names.items() if not torch.nn.parameter.is_lazy(weight)}

    def current_values(self, tag: str) -> Mapping[str, Any] | None:
        if not self._histograms:
            return None
        gradients = self._gradient_histograms
        self._gradient_histograms = {}
        weights = {name: functools.partial(Histogram, w) for name, w in self._weights().items() if name in self._chosen}
        return {f"grad-{tag}": {f"{self._label}histogram": gradients, f"{self._label}weight_histogram": weights}}

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        if self._sharded and means.partial:
            return None
        ready = means.section(_READY)
        values = _with_layers(ready, f"{self._label}weight_norm")
        for prefix in self._optimizers:
            key = f"{self._prefix(prefix)}norm"
            if steps := means.section(_STEPS).get(key):
                values.update(
                    {name: total / steps for name, total in _with_layers(means.section(GRADIENT_SUMS), key).items()}
                )
                values.update(_with_layers(ready, f"{key}_max"))
        return {f"grad-{tag}": {key: math.sqrt(value) if self._sharded else value for key, value in values.items()}}


def _then_once(closure: Callable[..., Any], action: Callable[[], object]) -> Callable[..., Any]:
    """An optimizer such as L-BFGS calls its closure many times. The first gives the gradient at the step's start."""
    waiting = [action]

    @functools.wraps(closure)
    def observed(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        while waiting:
            waiting.pop()()
        return loss

    return observed


def _with_layers(values: Mapping[str, float], total: str) -> dict[str, float]:
    return {key: value for key, value in values.items() if key == total or key.startswith(f"{total}/")}


def _dense(tensor: Any) -> torch.Tensor:
    dense: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return dense.coalesce().values() if dense.is_sparse else dense


def _shards(tensor: Any) -> int:
    placements = enumerate(tensor.placements) if is_dtensor(tensor) else ()
    return math.prod(tensor.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())


def norm_of_each(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The private `_foreach_norm`, which gradient clipping uses too, takes all tensors in a few kernels."""
    narrow = all(tensor.element_size() <= 4 and not tensor.is_complex() for tensor in tensors)
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float32 if narrow else None)  # A half would overflow.
    device = norms[0].device
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms])
