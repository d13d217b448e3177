"""Traces a model for TensorBoard's graph view, and leaves it exactly as it was."""

import contextlib
import inspect
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ignite_trackers.core.device import is_dtensor
from ignite_trackers.media.files import Graph


class Model(torch.nn.Module):
    """Takes and returns flat tensors, which is all that tracing understands. Its name heads the drawing."""

    def __init__(self, model: torch.nn.Module, names: list[str] | None) -> None:
        super().__init__()
        self.model = model
        self._names = names

    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        output = self.model(**dict(zip(self._names, inputs, strict=True))) if self._names else self.model(*inputs)
        return tuple(_tensors_in(output))


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping):
        yield from _tensors_in(list(output.values()))
    elif isinstance(output, (list, tuple)):
        for item in output:
            yield from _tensors_in(item)
    elif hasattr(output, "__dataclass_fields__"):
        yield from _tensors_in(vars(output))


def trace_graph(model: Any, inputs: Any) -> Graph:
    """`inputs` is one argument or a tuple of them. A mapping whose keys all name arguments is taken as keywords."""
    # Only one rank draws, so nothing here may talk to the others, as DDP's and FSDP's forward would.
    while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module
    if any(map(is_dtensor, model.parameters())) or any("FullySharded" in type(m).__name__ for m in model.modules()):
        raise TypeError("a sharded model can't be traced on one rank; draw it before you shard it")
    keywords = isinstance(inputs, Mapping) and inputs.keys() <= inspect.signature(model.forward).parameters.keys()
    if keywords:
        arguments = tuple(inputs.values())
    else:
        arguments = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with _left_as_it_is(model), torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the trace holds for these inputs only, which is all that is asked.
        return Graph(_graph_def(Model(model, list(inputs) if keywords else None), arguments))


def _graph_def(model: torch.nn.Module, arguments: tuple[Any, ...]) -> bytes:
    """`SummaryWriter.add_graph` gives no access to its result, and prints its errors."""
    from torch.utils.tensorboard._pytorch_graph import graph

    with contextlib.redirect_stdout(io.StringIO()):
        return bytes(graph(model, arguments, use_strict_trace=False)[0].SerializeToString())


@contextlib.contextmanager
def _left_as_it_is(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for module, training in modes:
            module.training = training
