"""`double_softmax`: a loss that takes logits is given probabilities."""

import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_trackers.core.keys import plain_name
from ignite_trackers.diagnosis.tensors import tensors_in
from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.monitors.checks.base import Check, guarded, probes_among, weights_of

_KIND = "double_softmax"
_MOST_GRAPHS = 3  # A GAN has one for each of its parts.
_MOST_ITERATIONS = 100
_MOST_NODES = 2000  # The loss is near the root.
# By the name of a node in the graph: the loss, and what it takes.
_LOSSES = {
    "LogSoftmax": "cross_entropy or log_softmax, which takes logits",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits, which takes logits",
    "NllLoss": "nll_loss, which takes the result of log_softmax",
    "NllLoss2D": "nll_loss, which takes the result of log_softmax",
}
_PROBABILITIES = {"Softmax": torch.nn.Softmax, "Sigmoid": torch.nn.Sigmoid}
# Any other operation between the two, as in attention, a mixture or a temperature, shows that it is meant.
_ONLY_MOVES_NUMBERS = re.compile(
    r"(Unsafe)?View|Reshape\w*|(Uns|S)queeze|Permute|T|Transpose|Clone|ToCopy|Slice|Select|Index|Alias"
)
_INSIDE_THE_MODEL = re.compile(r"(Add)?[Mm]m|Bmm|Convolution")


class LogitsCheck(Check):
    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        super().on_attach(engine, attachment)
        self._found: tuple[str, str] | None = None
        self._iterations = 0
        self._walked: list[Any] = []  # The roots of the graphs that have been, until the iteration's end.
        self.at_the_first_step(self._begin)

    @guarded
    def _begin(self) -> None:
        self._thread = threading.get_ident()
        groups = [weights_of(optimizer) for optimizer in self.optimizers.values()]
        if self.model is not None:
            groups.append(list(self.model.parameters()))
        for weights in groups:
            for weight in probes_among(weights):
                self.hook_gradient(weight.register_hook, self._walk)
        self.listen(Events.ITERATION_COMPLETED, self._after_iteration)

    @guarded
    def _walk(self, _: torch.Tensor) -> None:
        roots = [root for root in _roots_of_the_backward_pass(self._thread) if root not in self._walked]
        if roots and len(self._walked) < _MOST_GRAPHS:
            self._walked += roots
            self._found = self._found or next(_probabilities_as_logits(roots), None)

    @guarded
    def _after_iteration(self, engine: Engine) -> None:
        self._iterations += 1
        if self._walked or self._iterations >= _MOST_ITERATIONS:
            self.finish()
        if any(_kind(root) != "CompiledFunction" for root in self._walked):
            self.note_checked(_KIND)
        self._walked = []
        if self._found:
            activation, loss = self._found
            *_, (name, last) = self.model.named_modules() if self.model is not None else [("", None)]
            where = f"a {activation.lower()}"
            if isinstance(last, _PROBABILITIES[activation]):  # One further inside may be an innocent attention's.
                where = f"the module {plain_name(name)!r} ({activation})"
            message = (
                f"The probabilities from {where} go straight into {_LOSSES[loss]}. That flattens the gradients, and "
                f"keeps the loss high. Take the {activation.lower()} out, and give the loss what it takes."
            )
            self.report(_KIND, message, step=engine.state.iteration)


def _roots_of_the_backward_pass(thread: int) -> list[Any]:
    """Most steps return their loss as a number, and a hook isn't told whose gradient it gets.

    So the loss is read from the argument of the `backward` call that the training thread is waiting in.
    """
    backward = torch.autograd.backward.__code__
    calls = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread]) if frame.f_code is backward]
    losses = tensors_in(calls[-1].f_locals["tensors"]) if calls else ()
    return [loss.grad_fn for _, loss in losses if loss.grad_fn is not None]


def _probabilities_as_logits(roots: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """The kinds of each activation and of the loss that it goes into."""
    nodes = list(roots)
    seen = set(nodes)
    for node in nodes:
        if _kind(node) in _LOSSES:
            source = node.next_functions[0][0]
            while source is not None and _ONLY_MOVES_NUMBERS.fullmatch(_kind(source)):
                source = source.next_functions[0][0]
            if source is not None and _kind(source) in _PROBABILITIES:
                yield _kind(source), _kind(node)
        children = [child for child, _ in node.next_functions if child is not None]
        if _INSIDE_THE_MODEL.fullmatch(_kind(node)):
            continue
        # 1 + nll_loss(probabilities) is the mean absolute error, which is used against noisy labels.
        if _kind(node) == "Add" and [*map(_kind, children)] == ["NllLoss"]:
            continue
        nodes += [child for child in children if child not in seen and len(nodes) < _MOST_NODES]
        seen.update(children)


def _kind(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())
