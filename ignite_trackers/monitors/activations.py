"""What each module puts out: its scale, and which one gave the first NaN."""

import functools
import io
import math
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch.utils._pytree import tree_map_only

from ignite_trackers.core.device import HostCopy, is_capturing
from ignite_trackers.core.keys import plain_name
from ignite_trackers.core.ranks import global_rank
from ignite_trackers.diagnosis.tensors import local_part, stacked, tensors_in
from ignite_trackers.engine.attachment import Attachment, Order
from ignite_trackers.engine.context import context_of
from ignite_trackers.engine.recording import is_replay
from ignite_trackers.media.files import File
from ignite_trackers.monitors.base import Monitor
from ignite_trackers.monitors.hooks import Hook
from ignite_trackers.windows.means import Means

_SCALES = "activation scales"
_MOST_LOOKS = 10_000  # In one step.
_MOST_BIRTHS = 1000
_MOST_UNREAD = 1000
_LATEST_BATCHES = 5  # The host may be some steps ahead of the device.
_LARGEST_BATCH = 2**28


class _Place(NamedTuple):
    module: str
    is_input: bool


class _Step(NamedTuple):
    """The lowest and the highest number at each place, in the order of the forward pass."""

    iteration: int
    places: list[_Place]
    extremes: HostCopy


class ActivationMonitor(Monitor):
    """Names the module in which a loss's first NaN was born. It costs one operation for each module in each step.

    Keys: `health-{tag}/activation_max/{module}`, the largest size of a number in its output, in the window's last
    step. The `HealthMonitor` makes the finding. A mask of `-inf` is no fault, and doesn't count.

    Code under `torch.compile` or in a CUDA graph isn't seen.

    Args:
        keep_batch: also attach the batch that did it, as `nonfinite_batch.pt`. For that it copies each batch of up to
            256 MiB, and holds ten at most.

    Example:
        >>> with setup_tracking("runs/a", trainer, trackers=["jsonl"], monitors=[ActivationMonitor(model)]):
        ...     state = trainer.run(loader)
        >>> len(read_run("runs/a").scalars("health-train/activation_max/model"))
        1
    """

    def __init__(self, model: torch.nn.Module, *, keep_batch: bool = False) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._keep_batch = keep_batch
        self._modules = {
            name: each for name, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule)
        }
        self._is_in_step = self._has_read = False
        self._looks: list[tuple[_Place, torch.Tensor, torch.Tensor]] = []
        self._looked_at: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._last: tuple[list[_Place], torch.Tensor] | None = None
        self._lock = threading.RLock()
        self._unread: deque[_Step] = deque(maxlen=_MOST_UNREAD)
        self._births: dict[int, _Place] = {}
        self._masks: set[_Place] = set()  # Where there has been -inf in a step without NaN.
        self._bad_before: set[_Place] = set()
        self._batches: dict[int, Any] = {}
        self._first_nan: list[int] = []  # The iteration of the loss's, if the host has seen that at once.

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        self._engine = attachment.engine
        for name, module in self._modules.items():
            before = Hook(functools.partial(self._look, _Place(name, True)))
            after = Hook(functools.partial(self._look, _Place(name, False)))
            attachment.on_remove(module.register_forward_pre_hook(before, with_kwargs=True).remove)
            attachment.on_remove(module.register_forward_hook(after).remove)
        for event, action, order in [
            (Events.ITERATION_STARTED, self._begin_step, Order.LAST_MEASURE),
            (Events.ITERATION_COMPLETED, self._end_step, Order.MEASURE),
        ]:
            attachment.on(event, functools.partial(self._attempt, action), order)

    def _attempt(self, action: Any, *args: Any) -> None:
        if (engine := self._engine()) is not None:
            context_of(engine).errors.attempt("ActivationMonitor", action, *args)

    def _begin_step(self, engine: Engine) -> None:
        self._is_in_step = True
        self._looks = []
        batch = engine.state.batch
        if self._keep_batch and sum(tensor.nbytes for _, tensor in tensors_in(batch)) <= _LARGEST_BATCH:
            # A copy, since the step may change it, and the loader may use its memory again.
            self._batches[engine.state.iteration] = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), batch)

    def _look(self, place: _Place, module: Any, *given: Any) -> None:
        if self._is_in_step and len(self._looks) < _MOST_LOOKS and not is_replay() and not is_capturing():
            self._attempt(self._take_extremes, place, given if place.is_input else given[-1])

    def _take_extremes(self, place: _Place, values: Any) -> None:
        """Most inputs are an earlier module's output, and need no second look."""
        for _, tensor in tensors_in(values):
            if not tensor.is_floating_point() or tensor.element_size() < 2 or tensor.is_inference():
                continue
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # It can't leave `vmap`. No public call tells.
                continue
            known, version = self._looked_at.get(id(tensor), (lambda: None, -1))
            if (known() is not tensor or version != tensor._version) and (local := local_part(tensor)).numel():
                self._looked_at[id(tensor)] = (weakref.ref(tensor), tensor._version)
                self._looks.append((place, *torch.aminmax(local)))

    def _end_step(self, engine: Engine) -> None:
        looks = self._looks
        self._is_in_step = False
        self._looks = []
        self._looked_at = {}
        if looks:
            extremes = stacked([each for _, *both in looks for each in both]).view(-1, 2)
            extremes = extremes.float() if extremes.element_size() < 4 else extremes
            self._last = ([place for place, _, _ in looks], extremes)
            self._unread.append(_Step(engine.state.iteration, self._last[0], HostCopy(extremes)))
        elif self._last is None and engine.state.output is not None:
            message = "The ActivationMonitor saw no module run in the step. It can't see into torch.compile."
            context_of(engine).errors.announce_once("no activations", message)
        if self._lock.acquire(blocking=False):  # Another thread may be waiting for the device in it.
            try:
                self._read(-math.inf)
                self._drop_batches(engine.state.iteration)
            finally:
                self._lock.release()

    def _read(self, up_to: float) -> None:
        """The steps that have come from the device. It waits for those up to that iteration."""
        while self._unread and (self._unread[0].iteration <= up_to or self._unread[0].extremes.ready()):
            iteration, places, copy = self._unread.popleft()
            extremes = copy.read()
            rows = np.flatnonzero(~np.isfinite(extremes).all(1)).tolist()
            broken = {places[row] for row in rows if not extremes[row, 1] < math.inf}
            # Minus infinity counts only where it is new, which nothing can be in the first step.
            harmless = self._masks if self._has_read else set(places)
            known = self._bad_before | (harmless - broken) if rows else ()
            new = [places[row] for row in rows if places[row] not in known]
            if new:
                self._births[iteration] = new[0]
            if len(self._births) > _MOST_BIRTHS:
                del self._births[next(iter(self._births))]
            self._masks.update([] if broken else [places[row] for row in rows])
            self._bad_before = broken
            self._has_read = True

    def _drop_batches(self, iteration: int) -> None:
        """A NaN from a backward pass shows one step later, so the batch before a guilty one stays too."""
        guilty = [*list(self._births)[-1:], *self._first_nan] if self._first_nan else list(self._births)[-2:]
        kept = {*range(iteration - _LATEST_BATCHES, iteration + 1), *guilty, *(each - 1 for each in guilty)}
        self._batches = {number: batch for number, batch in self._batches.items() if number in kept}

    def before_close(self, engine: Engine) -> None:
        if self._last:
            places, extremes = self._last
            sizes = extremes.nan_to_num(math.nan, math.inf, 0).abs().amax(1)
            outputs = {_name(place): size for place, size in zip(places, sizes, strict=True) if not place.is_input}
            self.measure(_SCALES, outputs, "last")

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        return {f"health-{tag}/activation_max": means.section(_SCALES)}

    def hold_batch(self, iteration: int) -> None:
        """For the `HealthMonitor`, on the training thread: the loss has its first NaN."""
        self._first_nan = [iteration]

    def explain(self, iteration: int, has_bad_batch: bool) -> str | None:
        """For the `HealthMonitor`, in the background: where this rank's NaN of that iteration was born.

        A batch may have NaN that does no harm, as for missing labels. It is blamed only if no module is.
        """
        with self._lock:
            self._read(iteration)
            place = self._births.get(iteration)
        if has_bad_batch and (place is None or place == _Place("", True)):
            return None
        if place is None:
            return (
                "The model's outputs were finite, so it was born after them, in the loss." if self._has_read else None
            )
        module = f"{_name(place)!r} ({type(self._modules[place.module]).__name__})"
        if place == _Place("", True):
            return "It was in the model's input already, so it came with the batch or from the code before the model."
        if place.is_input:
            parent = _name(_Place(place.module.rpartition(".")[0], False))
            return f"It was born in the forward pass of {parent!r}, in the code that makes the input of {module}."
        return f"It was born in the forward pass of {module}. Look at its operations, and at the size of its weights."

    def store_batch(self, iteration: int) -> str:
        """For the `HealthMonitor`, in the background. Gives a sentence about it, if it was asked for."""
        engine = self._engine()
        if not self._keep_batch or engine is None:
            return ""
        if (batch := self._batches.get(iteration)) is None:
            return "Its batch was too large to keep, or is no longer held."
        buffer = io.BytesIO()
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, batch), buffer)
        for writer in set(context_of(engine).writers):
            if writer.has_trackers:
                writer.log({"nonfinite_batch.pt": File(buffer.getvalue())}, has_step=False)
                return "The batch is attached as nonfinite_batch.pt."
            path = writer.log_dir / f"nonfinite_batch.rank{global_rank()}.pt"  # This rank has no other way to the run.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(buffer.getvalue())
            return f"The batch is in {path}, on that rank's machine."
        return ""


def _name(place: _Place) -> str:
    return plain_name(f"{place.module}.").removesuffix(".") or "model"
