"""The sizes of gradients and weights."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from ignite.engine import Engine

from ignite_trackers.core.device import is_dtensor
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.patterns import Patterns, as_patterns, matches
from ignite_trackers.handlers.attachment import Attachment
from ignite_trackers.handlers.context import EngineContext, context_of
from ignite_trackers.handlers.monitors.base import Monitor
from ignite_trackers.handlers.outputs import as_optimizers
from ignite_trackers.media.histogram import Histogram
from ignite_trackers.metrics.accumulator import Source
from ignite_trackers.metrics.result import WindowResult
from ignite_trackers.writer.pending import PendingRecord

_SUMS, _STEPS, _READY = "gradient sums", "gradient steps", "gradient values"


class GradientMonitor(Monitor):
    """Takes gradients as the optimizer is about to use them: accumulated, unscaled and clipped.

    Keys: `grad-{tag}/norm` and `norm_max`, the mean and the highest over the window's optimizer steps, without those
    that AMP skipped; `grad-{tag}/weight_norm`, at the window's end. With a dict of optimizers, each one's name comes
    before `norm`. For a model sharded into DTensors, `norm` is the root of the mean square and there is no maximum.

    Args:
        optimizers: an optimizer or a dict of them. Without any, only weights are logged.
        per_layer: also `norm/{parameter}` and `weight_norm/{parameter}`.
        histograms: also `histogram/{parameter}`, at the window's first optimizer step, and `weight_histogram/…`.
        include: glob patterns of the parameters that get keys of their own. The totals cover all.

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
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise TypeError("The norms of FullyShardedDataParallel's flat shards would be wrong. Use fully_shard.")
        self._optimizers, patterns = as_optimizers(optimizers), as_patterns(include, "include")
        for optimizer in self._optimizers.values():
            if not hasattr(optimizer, "register_step_pre_hook"):
                raise TypeError(
                    f"Gradients are taken at a torch optimizer's step, and {type(optimizer).__name__} is none"
                )
        model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        named = [(name, w) for name, w in model.named_parameters() if w.is_floating_point() or w.is_complex()]
        self._names = {weight: name.replace("_orig_mod.", "") for name, weight in named}
        self._chosen = {name for name in self._names.values() if matches(name, patterns)}
        self._per_layer, self._histograms = per_layer, histograms
        self._sharded = any(map(is_dtensor, self._names))
        self._gradient_histograms: dict[str, Histogram] = {}
        self._errors = ErrorReporter()

    def _connect(self, engine: Engine, attachment: Attachment) -> None:
        for prefix, optimizer in self._optimizers.items():
            hook = torch.compiler.disable(functools.partial(self._at_step, context_of(engine), prefix))
            attachment.on_remove(optimizer.register_step_pre_hook(hook).remove)

    def _at_step(self, context: EngineContext, prefix: str, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._errors.attempt("GradientMonitor", self._measure_gradients, context, prefix, optimizer)

    @torch.no_grad()
    def _measure_gradients(self, context: EngineContext, prefix: str, optimizer: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"] if weight in self._names)
        gradients = {self._names[weight]: weight.grad for weight in weights if weight.grad is not None}
        if not gradients:
            return
        # A fused optimizer gets its gradients still scaled, and is told on the device whether to skip the step.
        scale, overflowed = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        norms = self._norms(f"{prefix}norm", gradients, scale, overflowed)
        steps = {f"{prefix}norm": 1.0 if overflowed is None else (overflowed == 0).reshape(())}
        context.measured(Source(_SUMS, share=self._sharded, how="sum"), norms)
        context.measured(Source(_STEPS, share=self._sharded, how="sum"), steps)
        if not self._sharded:
            context.measured(Source(_READY, how="max"), {f"{prefix}norm_max": norms[f"{prefix}norm"]})
        for name, gradient in gradients.items() if self._histograms else ():
            if name in self._chosen and name not in self._gradient_histograms:
                values = _dense(gradient)
                self._gradient_histograms[name] = Histogram(values if scale is None else values / scale)

    def _norms(
        self, key: str, tensors: Mapping[str, torch.Tensor], scale: Any = None, overflowed: Any = None
    ) -> dict[str, torch.Tensor]:
        """If sharded, squares in place of norms, scaled so that their mean over the ranks is the whole's."""
        each = _norm_of_each([_dense(tensor) for tensor in tensors.values()])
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
        if weights := {name: weight for weight, name in self._names.items() if not torch.nn.parameter.is_lazy(weight)}:
            source = Source(_READY, share=self._sharded, how="last")
            context_of(engine).measured(source, self._norms("weight_norm", weights))

    def current(self, tag: str) -> Mapping[str, Any]:
        if not self._histograms:
            return {}
        gradients, self._gradient_histograms = self._gradient_histograms, {}
        weights = {name: functools.partial(Histogram, w) for w, name in self._names.items() if name in self._chosen}
        return {f"grad-{tag}": {"histogram": gradients, "weight_histogram": weights}}

    def report(self, result: WindowResult, tag: str, draft: PendingRecord, notes: dict[str, Any]) -> None:
        if self._sharded and result.partial:
            return
        values, sums = dict(result.section(_READY)), result.section(_SUMS)
        for total, steps in result.section(_STEPS).items():
            if steps:
                values.update({key: sums[key] / steps for key in sums if key == total or key.startswith(f"{total}/")})
            else:
                values.pop(f"{total}_max", None)
        draft.add_numbers(f"grad-{tag}/", {key: math.sqrt(v) if self._sharded else v for key, v in values.items()})


def _dense(tensor: Any) -> torch.Tensor:
    dense: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return dense.coalesce().values() if dense.is_sparse else dense


def _shards(tensor: Any) -> int:
    placements = enumerate(tensor.placements) if is_dtensor(tensor) else ()
    return math.prod(tensor.device_mesh.size(axis) for axis, placement in placements if not placement.is_replicate())


def _norm_of_each(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The private `_foreach_norm`, which gradient clipping uses too, takes all tensors in a few kernels."""
    narrow = all(tensor.element_size() <= 4 and not tensor.is_complex() for tensor in tensors)
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float32 if narrow else None)  # A half would overflow.
    device = norms[0].device
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms])
